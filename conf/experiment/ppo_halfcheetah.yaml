# @package _global_
defaults:
  - override /connector: [normalize_obs, normalize_reward]
env: {id: HalfCheetah-v5}
runner: {num_envs: 4, fragment_length: 256}
model: {hidden: [256, 256], activation: relu, init: uniform}
algorithm: {gamma: 0.98, gae_lambda: 0.9, batch_size: 128, epochs: 10, lr: 2e-4, clip: 0.1, log_std: -1.2}
metrics: {every_steps: 10_000}
stop: {default_steps: 1_000_000}
