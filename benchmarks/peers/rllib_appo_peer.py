"""RLlib's APPO on CartPole until a return: `rllib_appo_peer.py SEED GOAL SECONDS ENV_RUNNERS`.

The settings are those of its example `cartpole_appo.py`. It reports twice a second where it would every ten, and on
the latest 20 episodes as rltrain does, so that it is not kept past the goal. Its learner is in this process, and its
Ray listens on loopback alone.
"""

import json
import math
import os
import sys
import time
from unittest import mock

os.environ |= {"RAY_ENABLE_AUTO_CONNECT": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import psutil
import ray
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig


def main(seed: int, goal: int, seconds: int, env_runners: int) -> None:
    born = psutil.Process().create_time()
    torch.set_num_threads(1)
    with mock.patch("ray._private.node.Node.start_api_server"):  # it would ask cloud metadata services where it is
        ray.init("local", num_cpus=env_runners + 1, num_gpus=0, include_dashboard=False)
    algorithm = (
        APPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=env_runners, num_envs_per_env_runner=16)
        .learners(num_learners=0)  # a remote learner would open torch's rendezvous store on every interface
        .training(circular_buffer_iterations_per_batch=2, vf_loss_coeff=0.05, entropy_coeff=0.0)
        .rl_module(model_config=DefaultModelConfig(vf_share_layers=True))
        .reporting(min_time_s_per_iteration=0.5, metrics_num_episodes_for_smoothing=20)
        .debugging(seed=seed)
        .build_algo()
    )
    built, latest = time.perf_counter(), {"episode_return_mean": 0, "num_env_steps_sampled_lifetime": 0}
    while latest["episode_return_mean"] < goal and time.time() - born < seconds:
        sampled = algorithm.train().get("env_runners", {})
        # An iteration in which no episode has ended reports NaN.
        latest |= {name: value for name in latest if not math.isnan(value := float(sampled.get(name, math.nan)))}
        print(f"{time.perf_counter() - built:.1f} s", latest, file=sys.stderr)
    training, (mean, steps) = time.perf_counter() - built, latest.values()
    algorithm.stop()
    ray.shutdown()
    print(json.dumps({"reached": mean >= goal, "return": mean, "env_steps": steps, "train_seconds": training}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
