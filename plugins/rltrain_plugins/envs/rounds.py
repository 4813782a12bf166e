"""Fewer envs, and shorter episodes, from a vector env that can only step and reset all of its envs at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from rltrain import UserError, derive_seed
from rltrain.protocols import Arrivals
from rltrain.spaces import categories, split_mask
from rltrain.trees import Tree, assign, leaves, tree_map
from rltrain_plugins.envs.native import NativeEnv


class Rounds:
    """Shows the first `count` envs. The others go on unseen.

    An env that is cut at the horizon waits. From then on so does each that ends, and when all wait, all are reset.
    Every episode that begins is thus played out. One that waits arrives as episodes without steps, which count nowhere.
    """

    turn_based = False

    def __init__(self, envs: NativeEnv, count: int, horizon: int | None) -> None:
        self._envs, self._count, self._horizon = envs, count, horizon or np.inf
        self.env_steps, self.call, self.close = 0, envs.call, envs.close
        self._actions, self._total = envs.env.single_action_space, envs.env.num_envs
        self._seed, self._times, self._waiting = 0, np.zeros(count, np.int64), np.zeros(count, bool)
        self._unseen_mask: np.ndarray | None = None

    def reset(self, seed: int) -> Sequence[Arrivals]:
        self._seed, self._times, self._waiting = seed, np.zeros_like(self._times), np.zeros_like(self._waiting)
        return (self._seen(self._envs.reset(seed)[0]),)

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        if self._waiting.all():
            return self.reset(derive_seed(self._seed, "round"))
        *finals, now = self._envs.step([self._for_all(actions[0])])
        now, waited = self._seen(now), self._waiting
        playing = np.pad(~waited, (0, self._total - self._count))
        finals = [_rows(part, rows) for part in finals if len(rows := np.flatnonzero(playing[part.slots]))]
        going = ~waited & ~now.first
        self.env_steps += int(going.sum()) + sum(len(part.slots) for part in finals)
        self._times = (self._times + 1) * going
        ended = now.terminated | now.truncated
        cut = (self._times >= self._horizon) & ~ended
        closing = (waited | cut).any()
        absent = waited | (now.first & closing)
        self._waiting = absent | cut | (ended & closing)
        truncated = now.truncated | absent | cut
        return *finals, now._replace(terminated=now.terminated & ~absent, truncated=truncated, first=now.first | absent)

    def _seen(self, arrivals: Arrivals) -> Arrivals:
        if self._count == self._total:
            return arrivals
        if (mask := split_mask(arrivals.obs)[1]) is not None:
            self._unseen_mask = np.hstack([part.reshape(self._total, -1)[self._count :] for part in leaves(mask)])
        return _rows(arrivals, np.arange(self._count))

    def _for_all(self, actions: Tree) -> Tree:
        """Unseen envs do as the first, or take their first legal action."""
        if self._count == self._total:
            return actions
        actions = tree_map(lambda leaf: leaf[np.pad(np.arange(self._count), (0, self._total - self._count))], actions)
        if self._unseen_mask is not None:
            if not isinstance(self._actions, Discrete | MultiDiscrete):
                raise UserError(
                    f"With a mask over {self._actions}, all {self._total} envs must be played, and not {self._count}. "
                    "Give the env's factory a parameter num_envs, or raise eval.num_envs and eval.episodes."
                )
            counts, starts = categories(self._actions)
            first = [part.argmax(1) for part in np.split(self._unseen_mask != 0, counts.cumsum()[:-1], axis=1)]
            assign(actions, slice(self._count, None), np.stack(first, 1).reshape(-1, *counts.shape) + starts)
        return actions

    def state_dict(self) -> dict[str, Any]:
        own = {"seed": self._seed, "times": self._times, "waiting": self._waiting, "mask": self._unseen_mask}
        return self._envs.state_dict() | own

    def restore(self, state: dict[str, Any]) -> bool:
        self._seed, self._times, self._waiting = state["seed"], state["times"], state["waiting"]
        self._unseen_mask = state["mask"]
        return self._envs.restore(state)


def _rows(arrivals: Arrivals, rows: np.ndarray) -> Arrivals:
    infos = arrivals.infos and [arrivals.infos[row] for row in rows]
    return Arrivals(0, *tree_map(lambda leaf: leaf[rows], arrivals[1:7]))._replace(infos=infos)
