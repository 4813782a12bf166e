"""The conformance check for algorithms."""

from collections.abc import Sequence

import torch

from rltrain.policy.connectors import zero_unless
from rltrain.testing.networks import check_acting
from rltrain.testing.probe import ACTION_KINDS
from rltrain.testing.trial import configured, expect, same, trial
from rltrain.training.callbacks import Callback
from rltrain.training.run import Run


def check_algorithm(name: str, overrides: Sequence[str] = ()) -> None:
    """It learns, obeys masks and bounds, ignores padding and resumes exactly, with each kind of action that it takes.

    An algorithm that usually learns from a dataset needs the override `runner=local`.
    """
    overrides = [f"algorithm={name}", *overrides]
    declared = configured(overrides).algorithm.plugin.actions
    kinds = [kind for kind in ACTION_KINDS if declared is None or kind in declared]
    expect(kinds, f"This check has envs for {' and '.join(ACTION_KINDS)} actions, and {name} takes neither.")
    for kind in kinds:
        with trial([*overrides, f"env.kwargs.actions='{kind}'"], watch=_LearningWatch()) as run:
            check_acting(run)


class _LearningWatch(Callback):
    def on_start(self, run: Run) -> None:
        (self._learner,) = run.learners.values()
        self._initial = tuple(weight.detach().clone() for weight in self._learner.module.parameters())

    def on_iteration_end(self, run: Run) -> None:
        if run.stop_reason and run.updates:
            weights = tuple(weight.detach() for weight in self._learner.module.parameters())
            expect(not same(self._initial, weights), f"No weight has moved in {run.updates} updates.")
            self._check_padding()

    def _check_padding(self) -> None:
        batch = next(iter(self._learner.buffer))
        mask = batch.get("mask", torch.ones_like(batch["rewards"])).clone()
        mask[1::2] = 0
        batch = batch | {"mask": mask}
        with_rows = self._learner.module.measure(batch)
        with_zeros = self._learner.module.measure(zero_unless(torch.arange(len(mask)) % 2 == 0, batch))
        differing = [name for name in with_rows if not same(with_rows[name], with_zeros[name], tolerance=1e-4)]
        expect(not differing, f"Padding changes {', '.join(differing)}. Take means with masked_mean(x, batch['mask']).")
