# @package _global_
defaults:
  - override /algorithm: xqc
env: {id: HalfCheetah-v5}
# The sizes and pace of Palenicek et al. 2025, which want a GPU.
buffer: {n_step: 1}
model: {hidden: [256, 256, 256, 256]}
algorithm:
  critic_hidden: [512, 512, 512, 512]
  atoms: 101
  batch_size: 256
  replay_ratio: 2
  actor_every: 3
  actor_lr: 3e-4
  critic_lr: 3e-4
  alpha_lr: 3e-4
  lr_schedule: {floor: 3e-5}
  tau: 0.005
stop: {default_steps: 100_000}
