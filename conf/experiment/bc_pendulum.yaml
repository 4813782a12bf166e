# @package _global_
# Pass dataset.path: logged steps of Pendulum-v1.
defaults:
  - override /algorithm: bc
env: {id: Pendulum-v1}
eval: {every_steps: 1_000}
stop: {default_steps: 3_000}
