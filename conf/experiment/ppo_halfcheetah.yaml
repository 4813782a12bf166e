# @package _global_
env: {id: HalfCheetah-v5}
stop: {default_steps: 1_000_000}
