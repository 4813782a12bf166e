# @package _global_
env: {id: Pendulum-v1}
stop: {default_steps: 100_000}
