# @package _global_
env: {id: CartPole-v1}
stop: {default_steps: 100_000}
