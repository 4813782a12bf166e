# @package _global_
defaults:
  - override /env: pettingzoo
env: {id: "benchmarks/three_cartpoles.py:CartPoles"}
runner: {num_envs: 8, fragment_length: 128}
model: {hidden: [64, 64], activation: tanh, layer_norm: false}
algorithm:
  batch_size: 768
  epochs: 4
  lr: 3e-4
  lr_schedule: constant
  # RLlib's defaults
  gamma: 0.99
  gae_lambda: 1
  clip: 0.3
  value_weight: 1
  max_grad_norm: null
stop: {default_steps: 60_000}
compile: true
