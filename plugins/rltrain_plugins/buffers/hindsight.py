"""Hindsight experience replay with the `future` strategy; Andrychowicz et al. 2017."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rltrain import PRESENT, Batch, Episodes, UserError, View, setting
from rltrain.spaces import ACHIEVED, DESIRED

from .gather import sum_rewards
from .goals import GoalRules
from .kernels import kernel
from .links import NEXT, STATUS, TERMINAL
from .prioritized import MaybePrioritizedConfig, PrioritizedBuffer

if TYPE_CHECKING:
    from rltrain import SingleAgentEpisode


@dataclass(kw_only=True)
class HindsightConfig(MaybePrioritizedConfig):
    goals: float = setting(4.0, "Steps that are served with a new goal, for each with its own", at_least=0)
    reach: int = setting(1000, "The most steps ahead that a new goal is taken from", at_least=1, at_most=100_000)


class HindsightBuffer(PrioritizedBuffer):
    """Serves a step, or a sequence, as if its goal had been one that its episode achieved later on."""

    config_class = HindsightConfig
    _mismatches = 0

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        spec = self.spec
        if spec.open_env is None:
            raise UserError("buffer=hindsight needs the env's compute_reward. Pass env.id, say.")
        if any(view.column == "rewards" for view in spec.views.values()):
            raise UserError("A policy that sees past rewards cannot have its goals changed. Leave the rewards out.")
        if spec.columns is not None:
            _check_goals(spec.columns["obs"])
        # A view is zeros outside its episode, and the new goal must stay out of those places.
        self._seen = [name for name, view in spec.views.items() if view.column == "obs"]
        shifts = {name: spec.views[name].shifts if spec.views[name].stacked else 0 for name in self._seen}
        present = {f"{name}.{PRESENT}": View(PRESENT, shift) for name, shift in shifts.items() if shift or spec.seq_len}
        self.spec = dataclasses.replace(spec, views={**spec.views, **present})
        self._env: Any = spec.open_env()

    @functools.cached_property
    def _rules(self) -> GoalRules:
        goals = self._read("obs", self._ring.slots(self._ring.oldest + np.arange(min(len(self), 8))), ACHIEVED)
        return GoalRules(lambda *arguments: self._env.call(*arguments)[0], goals)

    def add(self, episodes: Episodes | SingleAgentEpisode) -> None:
        episodes = episodes if isinstance(episodes, Episodes) else Episodes.from_episodes([episodes])
        if not len(rows := episodes.step_rows):
            return
        _check_goals(obs := episodes.columns["obs"])
        if "shaped_rewards" in episodes.columns:
            raise UserError(
                "buffer=hindsight computes rewards anew, so no connector may change them. Leave that one out."
            )
        super().add(episodes)
        paid = episodes.columns["rewards"][rows]
        due = self._rules.rewards(obs[ACHIEVED][rows + 1], obs[DESIRED][rows + 1])
        self._mismatches += (wrong := np.abs(paid - due) > 1e-3 * np.abs(due)).sum()
        if self._mismatches > 2 + self._ring.added / 10_000:  # rounding may tip a few over a threshold
            raise UserError(
                f"The env paid {paid[wrong][0]:g} where its compute_reward gives {due[wrong][0]:g}. buffer=hindsight "
                "needs them equal, so put the whole reward in compute_reward, and none in a wrapper or in `step`."
            )
        staying = 1 if self._rules.terminates else 1 / max(1 - self.spec.gamma, 1 / self.config.reach)
        self.spec.expect_return(self._rules.success * staying)

    def _batch(self, ids: np.ndarray, weights: np.ndarray | None = None) -> Batch:
        batch, share = super()._batch(ids, weights), self.config.goals / (1 + self.config.goals)
        changed = np.flatnonzero(self._random.random(len(ids)) < share)
        path, goal_slots = _walk(
            *(self._ring.links, self._ring.slots(ids[changed]), self._random.random(len(changed))),
            *((self.spec.seq_len or 1) + self.n_step - 1, self.config.reach),
        )
        goals = self._read("obs", goal_slots, ACHIEVED)
        for name in (prefix + name for name in self._seen for prefix in ("", "next_") if prefix + name in batch):
            desired, present = batch[name][DESIRED].numpy(), batch.pop(f"{name}.{PRESENT}", None)
            desired[changed] = np.expand_dims(goals, tuple(range(1, desired.ndim - goals.ndim + 1)))
            if present is not None:
                desired[~present.numpy()] = 0
        if len(changed):
            shape = (len(changed), *batch["rewards"].shape[1:])
            for name, values in zip(("rewards", "discounts"), self._returns(path, goals), strict=True):
                batch[name][changed] = torch.from_numpy(values.reshape(shape))
        return batch

    def _returns(self, path: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A termination that was not the old goal's doing stays."""
        rules, real = self._rules, path != 0
        slots, new = path[real], goals[np.nonzero(real)[1]]
        achieved = self._read("obs", slots, ACHIEVED)
        rewards, ends = np.zeros(path.shape, np.float32), np.zeros(path.shape, bool)
        rewards[real] = rules.rewards(achieved, new)
        failed = self._ring.links[slots, STATUS] == TERMINAL
        if failed.any():
            failed[failed] = ~rules.reached(achieved[failed], self._read("obs", slots[failed], DESIRED))
        ends[real] = failed | rules.reached(achieved, new)
        size = len(goals) * (self.spec.seq_len or 1)
        sums, discounts = np.empty(size, np.float32), np.empty(size, np.float32)
        sum_rewards(path, rewards, ends, self.n_step, float(self.spec.gamma), sums, discounts, np.empty(size, np.int64))
        return sums, discounts

    def close(self) -> None:
        super().close()
        self._env.close()


def _check_goals(obs: Any) -> None:
    if not (isinstance(obs, dict) and all(isinstance(obs.get(key), np.ndarray) for key in (ACHIEVED, DESIRED))):
        raise UserError(f"buffer=hindsight needs a Dict observation with {ACHIEVED} and {DESIRED}. Use buffer=uniform.")
    if obs[ACHIEVED].shape != obs[DESIRED].shape:
        raise UserError(f"{ACHIEVED} and {DESIRED} must have one shape, so that either can stand for the other.")


@kernel()
def _walk(
    links: np.ndarray, slots: np.ndarray, fractions: np.ndarray, depth: int, reach: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first `depth` rows from each slot on, as [depth, B], and a row drawn uniformly from the first `reach`."""
    path, counts = np.empty((max(depth, reach), len(slots)), np.uint32), np.ones(len(slots), np.int64)
    path[0] = slots
    for place in range(1, len(path)):  # the whole batch at each place, so that no load waits for the one before it
        going = 0
        for b in range(len(slots)):
            path[place, b] = row = links[path[place - 1, b], NEXT]
            counts[b] += row != 0 and place < reach
            going |= row
        if not going and place >= depth:
            break
    drawn = np.empty_like(slots)
    for b in range(len(slots)):
        drawn[b] = path[int(fractions[b] * counts[b]), b]
    return path[:depth], drawn
