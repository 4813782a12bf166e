# @package _global_
defaults:
  - override /connector: [normalize_obs, normalize_reward]
  - override /env: pettingzoo
env: {id: "mpe2:mpe/simple_spread-v4"}
runner: {num_envs: 8, fragment_length: 125}
algorithm: {gamma: 0.9, entropy_weight: 0.01, epochs: 6, lr: 1e-3}
eval: {episodes: 200}
stop: {default_steps: 100_000}
