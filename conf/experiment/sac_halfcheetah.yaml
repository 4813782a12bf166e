# @package _global_
defaults:
  - override /algorithm: sac
env: {id: HalfCheetah-v5}
# For a long run, wider layers and slower rates than the defaults, in the env's own units.
normalize: false
runner: {fragment_length: 8}
model: {hidden: [256, 256], layer_norm: false}
algorithm:
  batch_size: 256
  learning_starts: 10_000
  actor_lr: 7e-4
  critic_lr: 7e-4
  alpha_lr: 7e-4
  lr_schedule: constant
  initial_alpha: 1
  target_entropy: null
  tau: 0.005
metrics: {every_steps: 10_000}
stop: {default_steps: 1_000_000}
