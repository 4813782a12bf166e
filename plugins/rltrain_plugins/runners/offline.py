"""Fills the buffer from a dataset, and then only sets the pace of updates."""

import copy
import dataclasses
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rltrain import Batch, Budget, DataSize, Episodes, Feed, PolicyModule, Problem, UserError, masked_mean, setting
from rltrain.protocols import Agent, Lineup, RunnerSetup, Sample
from rltrain.spaces import Spaces
from rltrain.trees import leaves, tree_map
from rltrain_plugins.buffers import UniformBuffer

_USUAL_HOLDOUT = 0.05
_AGREEMENT = 0.1  # in the policy's units, so a twentieth of a bounded range


@dataclass(kw_only=True)
class OfflineConfig:
    holdout: float | None = setting(
        None,
        f"Share of the steps kept for evaluation; by default {_USUAL_HOLDOUT}, or 0 with an env",
        at_least=0,
        below=1,
    )
    holdout_steps: int = setting(10_000, "No more episodes are held out once they have this many steps", at_least=1)
    pace: int = setting(
        50, "Steps counted in each iteration; each brings algorithm.replay_ratio updates", at_least=1, at_most=2**20
    )

    def suggest(self, problem: Problem) -> dict[str, Any]:
        return {"buffer.capacity": max(problem.data.steps, problem.seq_len or 1)} if problem.data else {}


class OfflineRunner:
    steps_per_action = 0
    horizon = None

    def __init__(self, config: OfflineConfig, setup: RunnerSetup) -> None:
        self._config, self._budget = config, Budget.of(setup.config.stop, online=False)
        stop, evaluation = setup.config.stop, setup.config.eval
        if stop.episode_return is not None and not (setup.env and evaluation.episodes and evaluation.every_steps):
            raise UserError(
                "Offline, only an evaluation can meet stop.episode_return. Pass env.id and eval.every_steps=1000, say."
            )
        self._feed = Feed(setup)
        lengths = self._feed.summary.lengths
        share = config.holdout if config.holdout is not None else 0 if setup.env else _USUAL_HOLDOUT
        self._withheld = _choose_episodes(lengths, min(share * lengths.sum(), config.holdout_steps))
        self.data = DataSize(int(lengths[~self._withheld].sum()), self._feed.summary.bytes, int(lengths.max()))
        if share:
            logging.getLogger("rltrain").info(
                "Held out for evaluation: %d of the episodes, with %d steps. runner.holdout=0 trains on all.",
                self._withheld.sum(),
                lengths[self._withheld].sum(),
            )
        self._nothing = Episodes.from_episodes([])

    def agents(self) -> Mapping[Agent, Spaces]:
        return {None: self._feed.spaces}

    def start(self, policies: Mapping[str, PolicyModule], lineup: Lineup) -> None:
        self._held_out = self._feed.start(policies, online=False, withheld=self._withheld)
        (self._module,) = policies.values()

    def sample(self) -> Sample:
        return self._feed.sample() or Sample({self._module.name: self._nothing}, {}, env_steps=0, pace=self._pace())

    def _pace(self) -> int:
        """A shorter last iteration, so that the run ends on its budget."""
        algorithm = self._module.algorithm
        left = (self._budget.updates - algorithm.step.calls) / algorithm.updates_per_step
        return math.ceil(min(self._config.pace, left)) if left > 0 else self._config.pace

    def sync(self) -> None:
        """Nothing acts."""

    def evaluate(self) -> dict[str, float]:
        """The algorithm's metrics, and the policy's agreement with the logged actions, over the held-out steps."""
        if not len(self._held_out):
            return {}
        module = self._module
        episodes = dataclasses.replace(self._held_out, columns=dict(self._held_out.columns))
        copy.deepcopy(module.pipeline).process(episodes)  # a copy, since shaping rewards may update statistics
        module.algorithm.process(episodes)
        n_step = module.config.value("buffer.n_step") or 1
        spec = module.batch_spec(stored_states=False)
        buffer = UniformBuffer(capacity=episodes.steps, n_step=n_step, replacement=False, **vars(spec))
        buffer.add(episodes)
        means: dict[str, float] = defaultdict(float)
        for batch in buffer:
            for name, value in (module.measure(batch) | _action_metrics(module, batch)).items():
                means[f"heldout_{name}"] += value * len(batch["index"]) / episodes.steps
        buffer.close()
        return dict(means)

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise UserError("An offline run has no training envs. run.call_eval_envs reaches those of evaluation.")

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.load_state_dict(state)

    def close(self) -> None:
        """Files are open only while they are read."""


def _choose_episodes(lengths: np.ndarray, steps: float) -> np.ndarray:
    """A mask of episodes that reach `steps`, never of all. It is the same for every seed, so that runs compare."""
    order = np.random.default_rng(0).permutation(len(lengths))[:-1]
    chosen = np.zeros(len(lengths), bool)
    chosen[order] = lengths[order].cumsum() - lengths[order] < steps
    return chosen


@torch.no_grad()
def _action_metrics(module: PolicyModule, raw: Batch) -> dict[str, float]:
    batch = module.batches.prepare(module.accelerator.tensors(raw))
    greedy = module.algorithm.act(batch["obs"], None)["actions"]
    parts = leaves(
        tree_map(lambda chosen, logged: (chosen - logged).reshape(len(chosen), -1), greedy, batch["actions"])
    )
    gaps = torch.cat(parts, dim=1).abs()
    metrics = {"action_agreement": (gaps <= _AGREEMENT).all(1)}
    if gaps.is_floating_point():
        metrics["action_error"] = gaps.mean(1)
    return {name: masked_mean(values, batch["mask"]).item() for name, values in metrics.items()}
