# @package _global_
defaults:
  - override /algorithm: dqn
  - override /env: pettingzoo
env: {id: classic/tictactoe-v3}
runner: {num_envs: 24, fragment_length: 8}
model: {hidden: [128, 128]}
algorithm: {batch_size: 128, replay_ratio: 0.125, epsilon_final: 0.2, epsilon_steps: 60_000, gamma: 0.95}
self_play: {pool: 20, every_steps: 10_000}
eval: {opponent: random, episodes: 1000}
stop: {default_steps: 200_000}
