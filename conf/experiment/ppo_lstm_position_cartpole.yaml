# @package _global_
defaults:
  - override /model: lstm
env: {id: "popgym:popgym-PositionOnlyCartPoleEasy-v0"}
runner: {num_envs: 16, fragment_length: 100}
algorithm: {gamma: 0.98, batch_size: 320, epochs: 4, lr: 2e-3}
stop: {default_steps: 100_000}
