# @package _global_
# Pass dataset.path: logged steps of CartPole-v1.
defaults:
  - override /algorithm: bc
env: {id: CartPole-v1}
eval: {every_steps: 1_000}
stop: {default_steps: 3_000}
