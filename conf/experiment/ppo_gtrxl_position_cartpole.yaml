# @package _global_
defaults:
  - ppo_lstm_position_cartpole
  - override /model: gtrxl
  - _self_
