# @package _global_
defaults:
  - override /env: atari
runner: {num_envs: 8, fragment_length: 128}
algorithm: {batch_size: 256, epochs: 4, lr: 2.5e-4, lr_schedule: constant, clip: 0.1, entropy_weight: 0.01}
eval: {episodes: 0}
stop: {default_steps: 10_240}
compile: true
