# @package _global_
defaults:
  - override /algorithm: sac
  - override /model: lstm
env:
  id: Pendulum-v1
  wrappers: [{id: "rltrain_plugins.envs.wrappers:KeepEntries", kwargs: {entries: [0, 1]}}]
model: {hidden: [64, 64], max_seq_len: 8, burn_in_len: 4, prev_action: true}
runner: {fragment_length: 8}
buffer: {capacity: 100_000, n_step: 3}
algorithm:
  gamma: 0.95
  batch_size: 256
  replay_ratio: 0.5
  tau: 0.02
  actor_lr: 2e-3
  critic_lr: 2e-3
  lr_schedule: linear # at a constant rate this high, the last updates can spoil the policy
stop: {default_steps: 20_000}
