# @package _global_
defaults:
  - override /env: pettingzoo
env: {id: "mpe2:mpe/simple_spread-v4"}
runner: {num_envs: 8, fragment_length: 125}
algorithm: {gamma: 0.9, gae_lambda: 0.7, epochs: 6, lr: 2e-3}
eval: {episodes: 200}
stop: {default_steps: 100_000}
