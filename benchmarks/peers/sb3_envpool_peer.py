"""Stable-Baselines3 on EnvPool: `sb3_envpool_peer.py WORKLOAD THREADS STEPS POOL_THREADS`."""

import json
import sys

import envpool
import numpy as np
import torch
from gymnasium.spaces import Box
from sb3_peer import WORKLOADS, Clock
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecMonitor


class Pool(VecEnv):
    """SB3 wants an env that has ended to be reset in the same step. One call resets all of those."""

    def __init__(self, pool) -> None:
        self.pool, actions = pool, pool.action_space
        if isinstance(actions, Box):
            actions = Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        super().__init__(pool.num_envs, pool.observation_space, actions)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions) -> None:
        self.actions = actions

    def step_wait(self):
        obs, rewards, terminated, truncated, _ = self.pool.step(self.actions)
        done, infos = terminated | truncated, [{} for _ in range(self.num_envs)]
        if len(ended := np.flatnonzero(done)):
            for env in ended:
                infos[env] = {"terminal_observation": obs[env].copy(), "TimeLimit.truncated": truncated[env]}
            first, info = self.pool.reset(ended)
            obs[info["env_id"]] = first
        return obs, rewards, done, infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.pool, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def close(self) -> None:
        self.pool.close()

    set_attr = env_method = None  # a pool has no single envs, and PPO asks for none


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
