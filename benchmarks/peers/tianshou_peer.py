"""Tianshou's Rainbow with the settings of `experiment=bench/rainbow`: `tianshou_peer.py rainbow THREADS STEPS`."""

import json
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import RainbowDQN
from tianshou.algorithm.modelfree.c51 import C51Policy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, PrioritizedVectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.discrete import NoisyLinear
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn

ENV, FRAGMENT, UPDATES, BATCH, WIDTH, ATOMS, WARM_UP = "CartPole-v1", 32, 8, 64, 128, 64, 1000


class Network(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        after = nn.LayerNorm(WIDTH, elementwise_affine=False), nn.ReLU()
        noisy = NoisyLinear(WIDTH, WIDTH), *after, NoisyLinear(WIDTH, (1 + actions) * ATOMS)
        self.layers = nn.Sequential(nn.Linear(inputs, WIDTH), *after, *noisy)

    def forward(self, obs: np.ndarray, state: None = None, info: object = None) -> tuple:
        value, advantages = self.layers(torch.as_tensor(obs)).unflatten(1, (-1, ATOMS)).tensor_split([1], dim=1)
        return (value + advantages - advantages.mean(1, keepdim=True)).softmax(-1), state


def main(_: str, threads: str, steps: str) -> None:
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    env, envs = gym.make(ENV), DummyVectorEnv([lambda: gym.make(ENV)])
    network = Network(*env.observation_space.shape, int(env.action_space.n))
    policy = C51Policy(network, env.action_space, num_atoms=ATOMS, v_min=0, v_max=100, eps_training=0.01)
    optimizer = AdamOptimizerFactory(lr=1e-3)
    rainbow = RainbowDQN(policy=policy, optim=optimizer, n_step_return_horizon=3, target_update_freq=32)
    buffer = PrioritizedVectorReplayBuffer(100_000, 1, alpha=0.6, beta=0.4)
    collector, marks, returns = Collector(rainbow, envs, buffer, exploration_noise=True), [], []
    collector.reset(gym_reset_kwargs={"seed": 0})
    with policy_within_training_step(policy):
        for step in range(FRAGMENT, int(steps) + 1, FRAGMENT):
            returns.extend(collector.collect(n_step=FRAGMENT).returns)
            for _ in range(UPDATES * (step > WARM_UP)):
                rainbow.update(buffer, BATCH)
            marks.append((step, time.perf_counter()))
    (first, start), (last, end) = marks[len(marks) // 4], marks[-1]
    print(json.dumps({"rate": (last - first) / (end - start), "return": float(np.mean(returns[-20:]))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
