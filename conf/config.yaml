# Each option's settings and their defaults are in its dataclass: `rltrain algorithm=ppo --help` prints them.
defaults:
  - settings
  - env: gymnasium
  - model: auto
  - runner: local
  - buffer: rollout
  - connector: []
  - callback: []
  - logger: [console, jsonl]
  - algorithm: ppo
  - _self_
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

connector: {}
callback: {}
logger: {}

hydra:
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
