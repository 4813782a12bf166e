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

Ending = tuple[int, bool, Any]
"""The row of an env whose episode has ended, whether it terminated, and its last info."""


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
        self._lengths, self._rows = np.zeros(count, np.int64), range(count)
        # Where each open episode began (a seed, or a generator's state), and the actions since.
        self._origins: list[Any] = [None] * count
        self._actions: collections.deque[Tree] = collections.deque(maxlen=snapshot.LONGEST_REPLAY)
        self._final_obs = zeros(self._space, count)
        self._infos: list[Any] = [{} for _ in envs]
        obs, never, first = zeros(self._space, count), np.zeros(count, bool), np.zeros(count, bool)
        self._now = Arrivals(
            0, np.arange(count), obs, np.zeros(count), never, never, first, self._infos if infos else None
        )

    def _everywhere(self, method: str, *args: Any) -> list[Any]:
        """Joins the lists that a method gives for each share of the rows. Here there is only one share."""
        return getattr(self, method)(*args)

    def _own(self) -> Sequence[gym.Env]:
        return self.envs[self._rows.start : self._rows.stop]

    def reset(self, seed: int) -> Sequence[Arrivals]:
        self._everywhere("_reset_rows", np.random.SeedSequence(seed).generate_state(len(self.envs)).tolist())
        self._snapshots.after_first_reset()
        self._lengths[:], self._now.rewards[:], self._now.first[:] = 0, 0, True
        return (self._now,)

    def _reset_rows(self, seeds: list[int]) -> list[Any]:
        for i in self._rows:
            self.envs[i].action_space.seed(seed := seeds[i] % 2**self._seed_bits)
            self._start_episode(i, seed)
        return []

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        now, lengths = self._now, self._lengths
        self._actions.append(tree_map(np.ndarray.copy, actions[0]))
        lengths += 1
        ended = self._everywhere("_step_rows", actions[0])
        now.first[:] = False
        self.env_steps += len(lengths)
        if not ended:
            return (now,)
        rows, flags, infos = zip(*ended, strict=True)
        slots, terminated = np.array(rows), np.array(flags, bool)
        obs, rewards = tree_map(lambda leaf: leaf[slots], (self._final_obs, now.rewards))
        lengths[slots], now.rewards[slots], now.first[slots] = 0, 0, True
        for _ in range(len(self._actions) - int(lengths.max())):
            self._actions.popleft()
        return Arrivals(0, slots, obs, rewards, terminated, ~terminated, np.zeros_like(terminated), infos), now

    def _step_rows(self, batch: Tree) -> list[Ending]:
        now, space, flat = self._now, self._space, type(batch) is np.ndarray
        ended: list[Ending] = []
        target, rewards, infos, envs = now.obs, now.rewards, self._infos, self.envs
        shape, dtype = (target.shape[1:], target.dtype) if type(target) is np.ndarray else (None, None)
        at_horizon = set(np.flatnonzero(self._lengths == self._horizon).tolist()) if self._horizon else ()
        for i in self._rows:
            env = envs[i]
            try:
                result = env.step(batch[i] if flat else _row(batch, i))
            except (TypeError, ValueError) as error:
                contract.explain_step(env, error)
                raise
            try:
                obs, reward, terminated, truncated, info = result
                rewards[i], ends = reward, bool(terminated or truncated)
                usual = reward is not None and (type(info) is dict or isinstance(info, Mapping))
            except TypeError, ValueError:
                usual = False
            if not usual:
                obs, rewards[i], terminated, truncated, info = contract.mended_step(env, result)
                ends = terminated or truncated
            if ends or i in at_horizon:
                write_observation(self._final_obs, i, obs, space)
                ended.append((i, bool(terminated), None if now.infos is None else copy.deepcopy(info)))
                self._start_episode(i, None)
                continue
            infos[i] = info
            if type(obs) is np.ndarray and obs.dtype is dtype and obs.shape == shape:  # nothing is left to check
                target[i] = obs
            else:
                write_observation(target, i, obs, space)
        return ended

    def _start_episode(self, i: int, seed: int | None) -> None:
        env = self.envs[i]
        self._origins[i] = contract.generator_state(env) if seed is None else seed
        obs, self._infos[i] = env.reset(seed=seed)
        write_observation(self._now.obs, i, obs, self._space)

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._everywhere("_call_rows", method, args, kwargs)

    def _call_rows(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return call_all(self._own(), method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        snapshots, origins = zip(*self._everywhere("_capture_rows"), strict=True)
        return {
            "snapshots": list(snapshots),
            "origins": list(origins),
            "lengths": self._lengths.tolist(),
            "actions": tree_map(lambda *batches: np.stack(batches), *self._actions) if self._actions else None,
            "obs": tree_map(np.copy, self._now.obs),
        }

    def _capture_rows(self) -> list[tuple[dict[str, Any], Any]]:
        rows = slice(self._rows.start, self._rows.stop)
        return list(zip(self._snapshots.capture(rows), self._origins[rows], strict=True))

    def restore(self, state: dict[str, Any]) -> bool:
        restored = all(self._everywhere("_restore_rows", state))
        self._lengths[:] = state["lengths"]
        assign(self._now.obs, ..., state["obs"])
        return restored

    def _restore_rows(self, state: dict[str, Any]) -> list[bool]:
        """Play each open episode again, which can be checked. Failing that, the attributes must be the whole env."""
        logged = 0 if state["actions"] is None else len(leaves(state["actions"])[0])
        self._actions.clear()
        self._actions.extend(_row(state["actions"], tick) for tick in range(logged))
        restored = []
        for i in self._rows:
            saved, replayed = state["snapshots"][i], False
            if (
                state["origins"][i] is not None
                and state["lengths"][i] <= logged
                and not self._snapshots.suffices(saved)
            ):
                self._snapshots.restore(i, saved, arrays=False)  # a curriculum's level must be set before the reset
                with contextlib.suppress(Exception):  # the actions may be those that it has failed on
                    replayed = self._replay(i, state)
            self._snapshots.restore(i, saved)
            restored.append(replayed or saved["complete"])
        self._origins = list(state["origins"])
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
        self._close_rows()

    def _close_rows(self) -> None:
        for env in self._own():
            env.close()


def _row(batch: Tree, i: int) -> Tree:
    return tree_map(lambda leaf: leaf[i], batch)
