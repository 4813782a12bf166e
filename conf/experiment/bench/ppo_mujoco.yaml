# @package _global_
env: {id: HalfCheetah-v5}
runner: {num_envs: 8, fragment_length: 256}
algorithm: {batch_size: 64, epochs: 10, lr: 3e-4, lr_schedule: constant}
stop: {default_steps: 40_000}
compile: true
