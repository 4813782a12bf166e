# @package _global_
defaults:
  - ppo_lstm_repeat_previous
  - override /model: gru
  - _self_
