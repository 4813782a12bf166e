# @package _global_
defaults:
  - override /env: pettingzoo
env: {id: "benchmarks/three_cartpoles.py:CartPoles"}
runner: {num_envs: 8, fragment_length: 128}
algorithm: {batch_size: 768, epochs: 4, lr: 3e-4, lr_schedule: constant}
stop: {default_steps: 60_000}
compile: true
