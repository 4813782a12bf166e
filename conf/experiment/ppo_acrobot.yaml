# @package _global_
defaults:
  - override /connector: [normalize_obs, normalize_reward]
env: {id: Acrobot-v1}
runner: {num_envs: 16, fragment_length: 256}
algorithm: {gae_lambda: 0.94, epochs: 4, lr: 1e-3, entropy_weight: 0.005}
stop: {default_steps: 1_000_000}
