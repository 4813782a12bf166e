"""Single Gymnasium envs behind the batched interface."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.protocols import Arrivals
from rltrain.spaces import write_observation, zeros
from rltrain.trees import Tree, assign, leaves, tree_map
from rltrain_plugins.envs import contract, snapshot
from rltrain_plugins.envs.factories import call_all


class LoopingEnv:
    """An env that ends is reset within the same step, and its final observation arrives just before the new one."""

    turn_based = False

    def __init__(
        self,
        envs: Sequence[gym.Env],
        *,
        horizon: int | None = None,
        infos: bool = False,
        sibling: snapshot.Reading | None = None,
        seed_bits: int = 31,
    ) -> None:
        self.envs, self.env_steps, self._snapshots = envs, 0, snapshot.Snapshots(envs, sibling)
        count = len(envs)
        self._space, self._horizon, self._seed_bits = envs[0].observation_space, horizon, seed_bits
        self._lengths = [0] * count
        # Where each open episode began (a seed, or a generator's state), and the actions since.
        self._origins: list[Any] = [None] * count
        self._actions: collections.deque[Tree] = collections.deque(maxlen=snapshot.LONGEST_REPLAY)
        self._final_obs = zeros(self._space, count)
        self._infos: list[Any] = [{} for _ in envs]
        obs, never, first = zeros(self._space, count), np.zeros(count, bool), np.zeros(count, bool)
        self._now = Arrivals(
            0, np.arange(count), obs, np.zeros(count), never, never, first, self._infos if infos else None
        )

    def reset(self, seed: int) -> Sequence[Arrivals]:
        for i, env_seed in enumerate(np.random.SeedSequence(seed).generate_state(len(self.envs)).tolist()):
            env_seed %= 2**self._seed_bits
            self.envs[i].action_space.seed(env_seed)
            self._start_episode(i, env_seed)
        self._snapshots.after_first_reset()
        return (self._now,)

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        now, batch, space, lengths = self._now, actions[0], self._space, self._lengths
        now.first[:], flat = False, type(batch) is np.ndarray
        self._actions.append(tree_map(np.ndarray.copy, batch))
        ended: list[tuple[int, float, bool, Any]] = []
        target, rewards, infos, horizon = now.obs, now.rewards, self._infos, self._horizon
        shape, dtype = (target.shape[1:], target.dtype) if type(target) is np.ndarray else (None, None)
        for i, env in enumerate(self.envs):
            try:
                result = env.step(batch[i] if flat else _row(batch, i))
            except (TypeError, ValueError) as error:
                contract.explain_step(env, error)
                raise
            try:
                obs, reward, terminated, truncated, info = result
                rewards[i], ends = reward, bool(terminated or truncated)
                usual = reward is not None and (type(info) is dict or isinstance(info, Mapping))
            except (TypeError, ValueError):
                usual = False
            if not usual:
                obs, rewards[i], terminated, truncated, info = contract.mended_step(env, result)
                ends = terminated or truncated
            lengths[i] += 1
            if ends or lengths[i] == horizon:
                write_observation(self._final_obs, len(ended), obs, space)
                ended.append((i, rewards[i], bool(terminated), None if now.infos is None else copy.deepcopy(info)))
                self._start_episode(i, None)
                continue
            infos[i] = info
            if type(obs) is np.ndarray and obs.dtype is dtype and obs.shape == shape:  # nothing is left to check
                target[i] = obs
            else:
                write_observation(target, i, obs, space)
        self.env_steps += len(lengths)
        if not ended:
            return (now,)
        for _ in range(len(self._actions) - max(lengths)):
            self._actions.popleft()
        return self._finals(ended), now

    def _finals(self, ended: list[tuple[int, float, bool, Any]]) -> Arrivals:
        slots, rewards, flags, infos = zip(*ended, strict=True)
        obs, terminated = tree_map(lambda leaf: leaf[: len(ended)], self._final_obs), np.array(flags, bool)
        return Arrivals(
            0, np.array(slots), obs, np.array(rewards), terminated, ~terminated, np.zeros_like(terminated), infos
        )

    def _start_episode(self, i: int, seed: int | None) -> None:
        env = self.envs[i]
        self._origins[i] = contract.generator_state(env) if seed is None else seed
        obs, self._infos[i] = env.reset(seed=seed)
        write_observation(self._now.obs, i, obs, self._space)
        self._lengths[i], self._now.rewards[i], self._now.first[i] = 0, 0, True

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        return call_all(self.envs, method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "snapshots": self._snapshots.capture(),
            "origins": list(self._origins),
            "lengths": list(self._lengths),
            "actions": tree_map(lambda *batches: np.stack(batches), *self._actions) if self._actions else None,
            "obs": tree_map(np.copy, self._now.obs),
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Play each open episode again, which can be checked. Failing that, the attributes must be the whole env."""
        logged = 0 if state["actions"] is None else len(leaves(state["actions"])[0])
        self._actions.clear()
        self._actions.extend(_row(state["actions"], tick) for tick in range(logged))
        restored = True
        for i, saved in zip(range(len(self.envs)), state["snapshots"], strict=True):
            replayed = False
            if (
                state["origins"][i] is not None
                and state["lengths"][i] <= logged
                and not self._snapshots.suffices(saved)
            ):
                self._snapshots.restore(i, saved, arrays=False)  # a curriculum's level must be set before the reset
                with contextlib.suppress(Exception):  # the actions may be those that it has failed on
                    replayed = self._replay(i, state)
            self._snapshots.restore(i, saved)
            restored &= replayed or saved["complete"]
        self._origins, self._lengths = state["origins"], state["lengths"]
        assign(self._now.obs, ..., state["obs"])
        return restored

    def _replay(self, i: int, state: dict[str, Any]) -> bool:
        env, origin = self.envs[i], state["origins"][i]
        if isinstance(origin, dict):
            contract.set_generator_state(env, origin)
        self._start_episode(i, None if isinstance(origin, dict) else origin)
        for batch in itertools.islice(self._actions, len(self._actions) - state["lengths"][i], None):
            obs, _, terminated, truncated, _ = env.step(copy.deepcopy(_row(batch, i)))
            if terminated or truncated:
                return False
            write_observation(self._now.obs, i, obs, self._space)
        return all(leaves(tree_map(lambda now, saved: np.array_equal(now[i], saved[i]), self._now.obs, state["obs"])))

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _row(batch: Tree, i: int) -> Tree:
    return tree_map(lambda leaf: leaf[i], batch)
