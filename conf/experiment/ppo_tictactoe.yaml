# @package _global_
defaults:
  - override /env: pettingzoo
env: {id: classic/tictactoe-v3}
runner: {num_envs: 48, fragment_length: 48}
model: {hidden: [128, 128], activation: relu}
algorithm: {epochs: 4, lr: 2e-3, entropy_weight: 0.05}
self_play: {pool: 20, every_steps: 10_000}
eval: {opponent: random, episodes: 1000}
stop: {default_steps: 400_000}
