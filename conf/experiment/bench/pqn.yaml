# @package _global_
defaults:
  - override /algorithm: pqn
env: {id: Acrobot-v1}
runner: {num_envs: 4, fragment_length: 128}
model: {hidden: [120, 84], norm_gains: true}
algorithm: {batch_size: 128, epochs: 4, lr: 2.5e-4}
stop: {default_steps: 100_000}
compile: true
