# @package _global_
defaults:
  - override /env: atari
runner: {num_envs: 32, fragment_length: 64}
metrics: {every_steps: 20_000}
