"""Single Gymnasium envs behind the batched interface."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.errors import unknown
from rltrain.protocols import Arrivals
from rltrain.spaces import write_observation, zeros
from rltrain.trees import Tree, tree_map


class LoopingEnv:
    """An env that ends is reset within the same step, and its final observation arrives just before the new one."""

    def __init__(self, envs: Sequence[gym.Env], *, horizon: int | None = None, infos: bool = False) -> None:
        self.envs, self.env_steps = envs, 0
        count = len(envs)
        self._space, self._horizon = envs[0].observation_space, horizon
        self._lengths = [0] * count
        self._final_obs = zeros(self._space, count)
        self._infos: list[Any] = [{} for _ in envs]
        flags = [np.zeros(count, bool) for _ in range(3)]
        self._now = Arrivals(0, np.arange(count), zeros(self._space, count), np.zeros(count), *flags)
        self._now = self._now._replace(infos=self._infos if infos else None)

    def reset(self, seed: int) -> Sequence[Arrivals]:
        for i, env_seed in enumerate(np.random.SeedSequence(seed).generate_state(len(self.envs)).tolist()):
            self.envs[i].action_space.seed(env_seed)
            self._start_episode(i, env_seed)
        return (self._now,)

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        now, batch, space, lengths = self._now, actions[0], self._space, self._lengths
        now.first[:] = False
        ended = []
        for i, env in enumerate(self.envs):
            action = batch[i] if type(batch) is np.ndarray else tree_map(lambda leaf, i=i: leaf[i], batch)
            obs, now.rewards[i], terminated, truncated, info = env.step(action)
            lengths[i] += 1
            if terminated or truncated or lengths[i] == self._horizon:
                write_observation(self._final_obs, len(ended), obs, space)
                ended.append((i, now.rewards[i], terminated, None if now.infos is None else copy.deepcopy(info)))
                self._start_episode(i, None)
            else:
                write_observation(now.obs, i, obs, space)
                self._infos[i] = info
        self.env_steps += len(lengths)
        return (self._finals(ended), now) if ended else (now,)

    def _finals(self, ended: list[tuple[int, float, bool, Any]]) -> Arrivals:
        slots, rewards, flags, infos = zip(*ended, strict=True)
        obs, terminated = tree_map(lambda leaf: leaf[: len(ended)], self._final_obs), np.array(flags, bool)
        return Arrivals(
            0, np.array(slots), obs, np.array(rewards), terminated, ~terminated, np.zeros_like(terminated), infos
        )

    def _start_episode(self, i: int, seed: int | None) -> None:
        obs, self._infos[i] = self.envs[i].reset(seed=seed)
        write_observation(self._now.obs, i, obs, self._space)
        self._lengths[i], self._now.rewards[i], self._now.first[i] = 0, 0, True

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        if not self.envs[0].has_wrapper_attr(method):
            raise unknown("env method", method, (name for name in dir(self.envs[0].unwrapped) if name[0] != "_"))
        return [env.get_wrapper_attr(method)(*args, **kwargs) for env in self.envs]

    def close(self) -> None:
        for env in self.envs:
            env.close()
