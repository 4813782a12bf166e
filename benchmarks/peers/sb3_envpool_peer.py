"""Stable-Baselines3 on EnvPool: `sb3_envpool_peer.py WORKLOAD THREADS STEPS POOL_THREADS`."""

import json
import sys

import envpool
import numpy as np
import torch
from gymnasium.spaces import Box
from sb3_peer import WORKLOADS, Batched, Clock
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor


class Pool(Batched):
    """SB3 wants an env that has ended to be reset in the same step. One call resets all of those."""

    def __init__(self, pool) -> None:
        actions = pool.action_space
        if isinstance(actions, Box):
            actions = Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        super().__init__(pool, pool.observation_space, actions)

    def step_wait(self):
        obs, rewards, done, infos = super().step_wait()
        if len(ended := np.flatnonzero(done)):
            first, info = self.batch.reset(ended)
            obs[info["env_id"]] = first
        return obs, rewards, done, infos


def main(workload: str, threads: str, steps: str, pool_threads: str) -> None:
    torch.set_num_threads(int(threads))
    _, env_id, num_envs, policy, settings = WORKLOADS[workload]
    pool = envpool.make(env_id, "gymnasium", num_envs=num_envs, num_threads=int(pool_threads), seed=0)
    model, clock = PPO("MlpPolicy", VecMonitor(Pool(pool)), policy_kwargs=policy, seed=0, **settings), Clock()
    model.learn(int(steps), callback=clock)
    (first, start), (last, end) = clock.marks[len(clock.marks) // 4 + 1], clock.marks[-1]
    latest = [float(episode["r"]) for episode in model.ep_info_buffer][-20:]
    print(json.dumps({"rate": (last - first) / (end - start), "return": sum(latest) / len(latest) if latest else None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
