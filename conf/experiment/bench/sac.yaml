# @package _global_
defaults:
  - override /algorithm: sac
env: {id: Pendulum-v1}
runner: {fragment_length: 1}
buffer: {n_step: 1}
model: {hidden: [256, 256], layer_norm: false}
algorithm: {batch_size: 256, replay_ratio: 1, learning_starts: 100, lr_schedule: constant, noise_hold: 1, actor_lr: 1e-3, critic_lr: 1e-3}
stop: {default_steps: 4_000}
compile: true
