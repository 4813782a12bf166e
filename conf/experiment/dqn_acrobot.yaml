# @package _global_
defaults:
  - override /algorithm: dqn
env: {id: Acrobot-v1}
stop: {default_steps: 100_000}
