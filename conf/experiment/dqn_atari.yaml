# @package _global_
defaults:
  - override /algorithm: dqn
  - override /env: atari
runner: {num_envs: 8, fragment_length: 4}
buffer: {capacity: 100_000, n_step: 3}
algorithm:
  batch_size: 32
  replay_ratio: 0.25
  learning_starts: 10_000
  lr: 1e-4
  lr_schedule: constant
  dueling: true
  target_every: 250
  epsilon_final: 0.01
  epsilon_steps: 100_000
metrics: {every_steps: 10_000}
stop: {default_steps: 1_000_000}
