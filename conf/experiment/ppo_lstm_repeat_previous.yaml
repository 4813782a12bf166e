# @package _global_
defaults:
  - override /model: lstm
env: {id: "popgym:popgym-RepeatPreviousEasy-v0"}
runner: {num_envs: 16, fragment_length: 102}
algorithm: {gamma: 0.5, batch_size: 320, epochs: 4, lr: 3e-3}
stop: {default_steps: 60_000}
