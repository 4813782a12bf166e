# @package _global_
defaults:
  - override /env: atari
  - override /connector: [frame_stack, clip_reward]
model: {hidden: []}
runner: {num_envs: 32, fragment_length: 64}
algorithm: {batch_size: 256, epochs: 4, lr: 4e-4, entropy_weight: 0.01}
metrics: {every_steps: 20_000}
stop: {default_steps: 2_000_000}
