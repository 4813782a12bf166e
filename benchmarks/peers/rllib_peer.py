"""RLlib's PPO with one shared policy: `rllib_peer.py ppo_multi|simple_spread THREADS STEPS`.

Sampling and learning both run in this process, beside a local Ray that listens on loopback alone.
"""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

os.environ |= {"RAY_ENABLE_AUTO_CONNECT": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
sys.path.append(str(Path(__file__).parents[1]))

import ray
import torch
from mpe2 import simple_spread_v4
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune import register_env
from three_cartpoles import CartPoles

MATCHED = {
    "train_batch_size_per_learner": 1024,
    "minibatch_size": 768,
    "num_epochs": 4,
    "lr": 3e-4,
    "use_kl_loss": False,
}
WORKLOADS = {
    "ppo_multi": (CartPoles, MATCHED),
    "simple_spread": (simple_spread_v4.parallel_env, MATCHED | {"lr": 1e-3, "lambda_": 0.95, "vf_clip_param": 1e9}),
}


def main(workload: str, threads: str, steps: str) -> None:
    torch.set_num_threads(int(threads))
    with mock.patch("ray._private.node.Node.start_api_server"):  # it would ask cloud metadata services where it is
        ray.init("local", num_cpus=1, include_dashboard=False)
    make, training = WORKLOADS[workload]
    register_env("game", lambda _: ParallelPettingZooEnv(make()))
    algorithm = (
        PPOConfig()
        .environment("game", disable_env_checking=True)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False})
        .training(**training)
        .debugging(seed=0)
        .build_algo()
    )
    marks = [(0, 0.0)]
    while marks[-1][0] < int(steps):
        sampled = algorithm.train()["env_runners"]
        marks.append((sampled["num_env_steps_sampled_lifetime"], time.perf_counter()))
    (first, start), (last, end) = marks[len(marks) // 4 + 1], marks[-1]
    # RLlib sums the returns of a game's three agents, and rltrain averages them.
    print(
        json.dumps({"rate": float(last - first) / (end - start), "return": float(sampled["episode_return_mean"]) / 3})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
