# @package _global_
defaults:
  - override /connector: [normalize_obs, normalize_reward]
env: {id: Pendulum-v1}
runner: {num_envs: 16, fragment_length: 128}
model: {activation: relu}
# With less noise, some seeds settle for a constant torque that never swings up from the bottom.
algorithm: {gamma: 0.98, gae_lambda: 0.9, epochs: 10, lr: 2e-3, entropy_weight: 0.03, log_std: 0.3}
stop: {default_steps: 100_000}
