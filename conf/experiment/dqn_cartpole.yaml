# @package _global_
defaults:
  - override /algorithm: dqn
env: {id: CartPole-v1}
stop: {default_steps: 50_000}
