# @package _global_
defaults:
  - override /algorithm: rainbow
env: {id: CartPole-v1}
runner: {fragment_length: 32}
buffer: {capacity: 100_000, n_step: 3}
model: {hidden: [128]}
algorithm: {batch_size: 64, replay_ratio: 0.25, learning_starts: 1000, atoms: 64, width: 128, target_every: 32}
stop: {default_steps: 10_000}
compile: true
