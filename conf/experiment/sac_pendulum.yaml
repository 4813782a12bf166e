# @package _global_
defaults:
  - override /algorithm: sac
env: {id: Pendulum-v1}
stop: {default_steps: 20_000}
