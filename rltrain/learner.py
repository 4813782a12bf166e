"""A policy that is being trained, with its buffer."""

from collections.abc import Iterator
from typing import Any

import torch

from rltrain.episodes.columnar import Episodes
from rltrain.policy_module import PolicyModule
from rltrain.protocols import Batch, Buffer
from rltrain.trees import tree_map


class Learner:
    def __init__(self, module: PolicyModule, *, online: bool = True) -> None:
        self.module = module
        spec = module.batch_spec(stored_states=online)
        self.buffer: Buffer = module.config.buffer.build(spec)
        self.updates = 0
        # Plain attributes: a submodule look-up costs a microsecond, and these are read at every env step.
        self._pipeline, self._algorithm, self._rows = module.pipeline, module.algorithm, spec.batch_size

    def process(self, episodes: Episodes) -> None:
        self._pipeline.process(episodes)
        self._algorithm.process(episodes)

    def batches(self, fresh_steps: int) -> Iterator[Batch]:
        return self._algorithm.batches(self.buffer, fresh_steps)

    def update(self, batch: Batch) -> torch.Tensor | None:
        """Learn from a batch, and return priorities if both the algorithm and the buffer deal in them."""
        rows = batch["index"].shape[0]
        if not rows:
            return None
        priorities = self._algorithm.update(batch if rows == self._rows else _padded(batch, self._rows))
        self.updates += 1
        if priorities is None or not self.buffer.prioritized:
            return None
        self.check_finite()
        return priorities.cpu()[:rows]

    def observe(self, episodes: Episodes) -> None:
        self._pipeline.observe(episodes, self.module.accelerator.tensors)

    def check_finite(self) -> None:
        for step in self.module.setup.steps:
            step.check_finite()

    def take_metrics(self) -> dict[str, float]:
        self.check_finite()
        metrics = self.module.setup.metrics.take()
        for step in self.module.setup.steps:
            metrics |= step.take_metrics()
        return metrics | self.module.hyperparameters.values

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "algorithm": self.module.setup.state_dict(),
            "buffer": getattr(self.buffer, "checkpoint_state", self.buffer.state_dict)(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self.module.setup.load_state_dict(state["algorithm"])
        self.buffer.load_state_dict(state["buffer"])


def _padded(batch: Batch, rows: int) -> Batch:
    """A new shape would be a new compile."""
    batch = {"mask": torch.ones_like(batch["rewards"])} | batch
    return tree_map(lambda values: torch.cat([values, values.new_zeros(rows - len(values), *values.shape[1:])]), batch)
