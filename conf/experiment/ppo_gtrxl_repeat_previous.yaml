# @package _global_
defaults:
  - ppo_lstm_repeat_previous
  - override /model: gtrxl
  - _self_
