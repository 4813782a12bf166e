# Each option's settings and their defaults are in its dataclass: `rltrain algorithm=ppo --help` prints them.
defaults:
  - settings
  - model: auto
  - runner: local
  - buffer: rollout
  - connector: []
  - callback: []
  - logger: [console, jsonl]
  - algorithm: ppo  # an option can bring only the groups above its own
  - env: gymnasium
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
