# @package _global_
defaults:
  - bench/ppo_small
  - override /model: lstm
  - _self_
model: {width: 64, hidden: [64], max_seq_len: 128}
stop: {default_steps: 100_000}
