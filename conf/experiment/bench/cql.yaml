# @package _global_
# Pass dataset.path: Pendulum steps in the D4RL layout.
defaults:
  - override /algorithm: cql
env: {id: Pendulum-v1}
model: {hidden: [256, 256], layer_norm: false}
algorithm: {batch_size: 256, num_actions: 10}
stop: {default_steps: 600}
metrics: {every_steps: 50}
compile: true
