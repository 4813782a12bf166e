"""Stable-Baselines3 on Pong, set up as `experiment=bench/ppo_atari` is: `sb3_atari_peer.py ppo_atari THREADS STEPS`."""

import json
import sys

import numpy as np
import torch
from sb3_peer import Clock
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

WORKLOADS = {
    "ppo_atari": {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
    | {"learning_rate": 2.5e-4, "clip_range": 0.1, "ent_coef": 0.01},
}


def main(workload: str, threads: str, steps: str) -> None:
    torch.set_num_threads(int(threads))
    # The envs stay in this process: on two cores, SubprocVecEnv is the slower.
    env = VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", 8, seed=0), 4)
    model, clock = PPO("CnnPolicy", env, seed=0, device="cpu", **WORKLOADS[workload]), Clock()
    model.learn(int(steps), callback=clock)
    env.close()
    (first, start), (last, end) = clock.marks[len(clock.marks) // 4 + 1], clock.marks[-1]
    returns = [episode["r"] for episode in model.ep_info_buffer][-20:]
    print(json.dumps({"rate": (last - first) / (end - start), "return": float(np.mean(returns)) if returns else None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
