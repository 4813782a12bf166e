# @package _global_
defaults:
  - override /algorithm: sac
env: {id: Pendulum-v1}
algorithm: {batch_size: 256, replay_ratio: 1, learning_starts: 100}
stop: {default_steps: 4_000}
compile: true
