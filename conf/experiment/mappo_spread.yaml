# @package _global_
defaults:
  - ppo_spread
  - _self_
env: {central_critic: state}
