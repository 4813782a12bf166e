# @package _global_
defaults:
  - override /algorithm: dqn
env: {id: CartPole-v1}
runner: {fragment_length: 256}
buffer: {capacity: 100_000, n_step: 1}
algorithm:
  batch_size: 64
  replay_ratio: 0.5
  learning_starts: 1000
  double: false
  lr: 2.3e-3
  lr_schedule: constant
  epsilon_steps: 4_800
stop: {default_steps: 25_000}
compile: true
