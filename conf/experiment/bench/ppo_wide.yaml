# @package _global_
env: {id: CartPole-v1}
runner: {num_envs: 256, fragment_length: 64}
model: {hidden: [64, 64], activation: tanh, layer_norm: false}
algorithm: {batch_size: 4096, epochs: 2, lr: 1e-3, lr_schedule: constant, gamma: 0.99, gae_lambda: 0.95}
stop: {default_steps: 1_000_000}
compile: true
