# @package _global_
env: {id: HalfCheetah-v5}
runner: {num_envs: 8, fragment_length: 256}
model: {hidden: [64, 64], activation: tanh, layer_norm: false}
algorithm: {batch_size: 64, epochs: 10, lr: 3e-4, lr_schedule: constant, gamma: 0.99, gae_lambda: 0.95, log_std: 0, noise_hold: 1}
stop: {default_steps: 40_000}
compile: true
