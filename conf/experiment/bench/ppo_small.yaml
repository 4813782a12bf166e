# @package _global_
env: {id: CartPole-v1}
runner: {num_envs: 8, fragment_length: 128}
algorithm: {batch_size: 256, epochs: 4, lr: 3e-4, lr_schedule: constant}
stop: {default_steps: 200_000}
compile: true
