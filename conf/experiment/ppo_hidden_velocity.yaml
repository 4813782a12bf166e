# @package _global_
# CartPole without its velocities: a stack of frames brings them back.
defaults:
  - override /connector: [frame_stack]
env:
  id: CartPole-v1
  wrappers: [{id: "rltrain_plugins.envs.wrappers:KeepEntries", kwargs: {entries: [0, 2]}}]
algorithm: {epochs: 10, lr: 2e-3}
stop: {default_steps: 200_000}
