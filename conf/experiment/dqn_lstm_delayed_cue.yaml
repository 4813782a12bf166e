# @package _global_
defaults:
  - override /algorithm: dqn
  - override /model: lstm
env: {id: "rltrain_plugins.envs.delayed_cue:DelayedCue"}
model: {hidden: [64]}
buffer: {capacity: 50_000}
algorithm: {batch_size: 320, replay_ratio: 0.125, target_every: 32, epsilon_steps: 4_000}
eval: {episodes: 100}
stop: {default_steps: 10_000}
