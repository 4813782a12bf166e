# @package _global_
defaults:
  - override /algorithm: dqn
env: {id: CartPole-v1}
runner: {fragment_length: 256}
buffer: {capacity: 100_000, n_step: 1}
model: {hidden: [256, 256], layer_norm: false}
algorithm:
  batch_size: 64
  replay_ratio: 0.5
  learning_starts: 1000
  double: false
  dueling: false
  target_every: 128
  noise_hold: 1
  epsilon_final: 0.04
  lr: 2.3e-3
  lr_schedule: constant
  epsilon_steps: 4_800
stop: {default_steps: 25_000}
compile: true
