"""An env's rules for goals, in Gymnasium's convention, as functions of many rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain import UserError

_REWARD, _TERMINATED = "compute_reward", "compute_terminated"


class GoalRules:
    """`call(method, achieved, desired, info)` reaches the env. `goals` are a few that it has seen."""

    def __init__(self, call: Callable[..., Any], goals: np.ndarray) -> None:
        self._call, self._takes_batches = call, dict[str, bool]()
        try:
            self.success = float(call(_REWARD, goals[0], goals[0], {}))
            """The reward at a goal."""
        except LookupError as error:
            raise UserError(
                f"buffer=hindsight calls {_REWARD} with an empty info, but it reads {error}. Compute the reward from "
                "the two goals alone."
            ) from None
        try:
            self.terminates = bool(call(_TERMINATED, goals[0], goals[0], {}))
            """Whether reaching a goal ends an episode."""
        except UserError, NotImplementedError:  # the method is optional
            self.terminates = False
        # A method for single goals may accept a batch and get it wrong. No axis of a goal is as long as this one.
        achieved = goals[np.arange(max((2, *goals.shape[1:])) + 1) % len(goals)]
        desired = np.concatenate([achieved[:1], achieved[:-1] + 1])
        for method in (_REWARD, _TERMINATED)[: 1 + self.terminates]:
            self._takes_batches[method] = False
            one_by_one = self._on_rows(method, achieved, desired)
            try:
                at_once = call(method, achieved, desired, np.full(len(achieved), {}))
            except TypeError, ValueError:
                continue
            self._takes_batches[method] = np.shape(at_once) == one_by_one.shape and np.allclose(at_once, one_by_one)

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return self._on_rows(_REWARD, achieved, desired).astype(np.float32)

    def reached(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Where the goal ends the episode."""
        return self._on_rows(_TERMINATED, achieved, desired) != 0 if self.terminates else np.zeros(len(achieved), bool)

    def _on_rows(self, method: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._takes_batches[method]:
            return np.asarray(self._call(method, achieved, desired, np.full(len(achieved), {})))
        return np.array([self._call(method, *pair, {}) for pair in zip(achieved, desired, strict=True)]).reshape(-1)
