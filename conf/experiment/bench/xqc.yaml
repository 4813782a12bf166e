# @package _global_
defaults:
  - override /algorithm: xqc
env: {id: Hopper-v5}
runner: {fragment_length: 8}
buffer: {n_step: 1}
model: {hidden: [128, 128]}
algorithm: {critic_hidden: [128, 128, 128], batch_size: 128, replay_ratio: 1, actor_every: 2, learning_starts: 100}
stop: {default_steps: 4_000}
compile: true
