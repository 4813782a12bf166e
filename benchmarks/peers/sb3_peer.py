"""Stable-Baselines3, or SBX which has the same API: `sb3_peer.py WORKLOAD THREADS STEPS [sbx]`.

A workload is a name, or a `workloads.Shape` as JSON.
"""

import importlib
import json
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

SMALL, WIDE = {"net_arch": [64, 64]}, {"net_arch": [256, 256]}
WORKLOADS = {
    "ppo_small": ("PPO", "CartPole-v1", 8, SMALL, {"n_steps": 128, "batch_size": 256, "n_epochs": 4}),
    "ppo_wide": (
        "PPO",
        "CartPole-v1",
        256,
        SMALL,
        {"n_steps": 64, "batch_size": 4096, "n_epochs": 2, "learning_rate": 1e-3},
    ),
    "ppo_mujoco": ("PPO", "HalfCheetah-v5", 8, SMALL, {"n_steps": 256, "batch_size": 64, "n_epochs": 10}),
    "dqn": (
        *("DQN", "CartPole-v1", 1, WIDE),
        {"batch_size": 64, "train_freq": 256, "gradient_steps": 128, "learning_starts": 1000, "learning_rate": 2.3e-3}
        | {"buffer_size": 100_000, "target_update_interval": 10, "exploration_fraction": 0.4},
    ),
    "sac": ("SAC", "Pendulum-v1", 1, WIDE, {"batch_size": 256, "learning_starts": 100, "learning_rate": 1e-3}),
    # No peer has XQC. CrossQ is its forerunner, which has no atoms and no target network.
    "xqc": (
        *("CrossQ", "Hopper-v5", 1, {"net_arch": {"pi": [128] * 2, "qf": [128] * 3}}),
        {"batch_size": 128, "learning_starts": 100, "policy_delay": 2, "train_freq": 8, "gradient_steps": 8},
    ),
}


class Clock(BaseCallback):
    """Notes the time at the start of each rollout, so that a rate covers whole iterations."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[int, float]] = []

    def _on_rollout_start(self) -> None:
        self.marks.append((self.num_timesteps, time.perf_counter()))

    def _on_step(self) -> bool:
        return True


class Batched(VecEnv):
    """A vector env that spends a step on each reset. Left as it is, that step counts as one, which favours the peer."""

    def __init__(self, batch, observation_space, action_space) -> None:
        self.batch = batch
        super().__init__(batch.num_envs, observation_space, action_space)

    def reset(self):
        return self.batch.reset()[0]

    def step_async(self, actions) -> None:
        self.actions = actions

    def step_wait(self):
        obs, rewards, terminated, truncated, _ = self.batch.step(self.actions)
        done, infos = terminated | truncated, [{}] * self.num_envs
        for env in np.flatnonzero(done):
            infos[env] = {"terminal_observation": obs[env].copy(), "TimeLimit.truncated": truncated[env]}
        return obs, rewards, done, infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.batch, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def close(self) -> None:
        self.batch.close()

    set_attr = env_method = None  # there are no single envs, and PPO asks for none


def make_envs(env_id: str, num_envs: int, seed: int = 0) -> VecEnv:
    """The implementation that rltrain steps: CartPole has a native one."""
    if env_id != "CartPole-v1" or num_envs < 4:
        return make_vec_env(env_id, num_envs, seed=seed)
    (native := gym.make_vec(env_id, num_envs)).reset(seed=seed)
    return VecMonitor(Batched(native, native.single_observation_space, native.single_action_space))


def from_shape(algorithm: str, env: str, num_envs: int, fragment: int, batch: int, passes: int, hidden: list) -> tuple:
    replay = {"train_freq": fragment, "gradient_steps": passes, "learning_starts": 100, "buffer_size": 100_000}
    settings = {"n_steps": fragment, "n_epochs": passes} if algorithm == "ppo" else replay
    rate = 1e-3 if algorithm == "sac" else 3e-4
    return (
        algorithm.upper(),
        env,
        num_envs,
        {"net_arch": hidden},
        settings | {"batch_size": batch, "learning_rate": rate},
    )


def main(workload: str, threads: str, steps: str, library: str = "stable_baselines3") -> None:
    torch.set_num_threads(int(threads))
    algorithm, env_id, num_envs, policy, settings = WORKLOADS.get(workload) or from_shape(**json.loads(workload))
    env = make_envs(env_id, num_envs)
    shape = env.observation_space.shape
    kind = "MultiInputPolicy" if shape is None else "CnnPolicy" if len(shape) == 3 else "MlpPolicy"
    if shape is None and "desired_goal" in env.observation_space.spaces:
        settings["replay_buffer_class"] = HerReplayBuffer
    model = getattr(importlib.import_module(library), algorithm)(kind, env, policy_kwargs=policy, seed=0, **settings)
    clock = Clock()
    model.learn(int(steps), callback=clock)
    # The first quarter holds the warm-up and JAX's compiling.
    (first, start), (last, end) = clock.marks[len(clock.marks) // 4 + 1], clock.marks[-1]
    returns = [episode["r"] for episode in model.ep_info_buffer][-20:]
    print(json.dumps({"rate": (last - first) / (end - start), "return": float(np.mean(returns)) if returns else None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
