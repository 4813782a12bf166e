# @package _global_
defaults:
  - override /algorithm: sac
env: {id: HalfCheetah-v5}
runner: {fragment_length: 8}
algorithm: {learning_starts: 10_000, actor_lr: 7e-4, critic_lr: 7e-4, alpha_lr: 7e-4}
metrics: {every_steps: 10_000}
stop: {default_steps: 1_000_000}
