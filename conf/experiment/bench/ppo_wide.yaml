# @package _global_
env: {id: CartPole-v1}
runner: {num_envs: 256, fragment_length: 64}
algorithm: {batch_size: 4096, epochs: 2, lr: 1e-3, lr_schedule: constant}
stop: {default_steps: 1_000_000}
compile: true
