# @package _global_
defaults:
  - override /connector: [normalize_obs, normalize_reward]
env: {id: Pendulum-v1}
runner: {num_envs: 16, fragment_length: 128}
algorithm: {gamma: 0.9, epochs: 10, lr: 1e-3}
stop: {default_steps: 200_000}
