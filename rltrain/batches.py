"""From a buffer's raw batch to what a loss sees. This is tensor code, compiled with the loss."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rltrain.connectors import zero_unless
from rltrain.episodes.columnar import Episodes, concatenated_ranges
from rltrain.minibatches import minibatches, view_gather
from rltrain.networks import Observations, Sequences
from rltrain.protocols import Batch
from rltrain.trees import Tree, tree_map
from rltrain.views import ABSENT

if TYPE_CHECKING:
    from rltrain.policy_module import PolicyModule

_PER_SEQUENCE = ("index", "weights", "seq_lens", "started", "next_position")


class Batches:
    def __init__(self, module: "PolicyModule") -> None:
        self._module = module

    def observations(self, raw: Mapping[str, Tree], prefix: str = "") -> Observations:
        """Single steps. With memory, each is a sequence of one that starts from its stored state."""
        values, action_mask = self._module.pipeline.forward(raw, prefix)
        past = self._past(raw)
        return Observations(values, action_mask, Sequences(1, past) if past else None)

    def prepare(self, raw: Batch) -> Batch:
        views = [*self._module.pipeline.views, *self._module.state_views]
        batch = {name: value for name, value in raw.items() if name.removeprefix("next_") not in views}
        if self._module.model.seq_len:
            batch = self._flatten_sequences(batch, raw)
        else:
            batch["obs"] = self.observations(raw)
            if "next_obs" in raw:
                batch["next_obs"] = self.observations(raw, "next_")
            if "mask" not in batch:
                batch["mask"] = torch.ones_like(raw["rewards"])
        for connector in self._module.pipeline.connectors:
            connector.adjust_batch(batch)
        return batch

    def priority(self, per_step: Tensor, raw: Batch) -> Tensor:
        """A sequence's priority mixes the largest and the mean of its steps'; Kapturowski et al. 2019."""
        if not self._module.model.seq_len:
            return per_step
        mask = raw["mask"]
        per_step = zero_unless(mask > 0, per_step.view_as(mask))
        return 0.9 * per_step.amax(1) + 0.1 * per_step.sum(1) / mask.sum(1).clamp(min=1)

    def on_rows(self, function: Callable[[Observations], Tensor]) -> Callable[[Episodes], np.ndarray]:
        compiled = self._module.accelerator(torch.no_grad()(lambda raw: function(self.observations(raw))))

        def on_rows(episodes: Episodes) -> np.ndarray:
            rows = concatenated_ranges(episodes.starts, episodes.lengths + 1)
            size = min(max(self._module.batch_size, 256), 1024)
            blocks = np.pad(rows, (0, -len(rows) % size), constant_values=ABSENT).reshape(-1, size)
            views = self._module.pipeline.views | self._module.state_views
            gathers = {name: view_gather(episodes, view, blocks) for name, view in views.items()}
            results = [compiled(raw).to("cpu") for raw in minibatches(gathers, len(blocks))]
            values = torch.cat(results).numpy()[: len(rows)]
            column = np.zeros((episodes.offsets[-1], *values.shape[1:]), values.dtype)
            column[rows] = values
            return column

        return on_rows

    def _past(self, raw: Mapping[str, Tree]) -> dict[str, Tensor]:
        return {name.removeprefix("state."): raw[name] for name in self._module.state_views}

    def _flatten_sequences(self, batch: Batch, raw: Batch) -> Batch:
        real, started = raw["mask"] > 0, raw["started"]
        steps = {name: zero_unless(real, value) for name, value in batch.items() if name not in _PER_SEQUENCE}
        flat = tree_map(lambda value: value.flatten(0, 1), steps)
        flat["weights"] = raw["weights"].unsqueeze(1).expand_as(real).flatten()
        burn_in = self._module.model.burn_in

        def observations(length: int, positions: Tensor | None) -> Observations:
            window = {name: raw[name] for name in self._module.pipeline.views}
            values, mask = self._module.pipeline.forward(tree_map(lambda v: v[:, :length].flatten(0, 1), window))
            sequences = Sequences(length, self._past(raw), started, burn_in, positions)
            mask = None if mask is None else sequences.pick(mask.unflatten(0, (-1, length)))
            return Observations(values, mask, sequences)

        flat["obs"] = observations(burn_in + real.shape[1], None)
        if "next_position" in raw:
            flat["next_obs"] = observations(started.shape[1], raw["next_position"])
        return flat
