# @package _global_
env: {id: Acrobot-v1}
stop: {default_steps: 1_000_000}
