"""From a buffer's raw batch to what a loss sees. This is tensor code, compiled with the loss."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from rltrain.accelerate import Accelerator
from rltrain.episodes.buffer import Batch
from rltrain.episodes.columnar import Episodes, concatenated_ranges
from rltrain.episodes.minibatches import minibatches
from rltrain.episodes.views import ABSENT, View, take
from rltrain.policy.connectors import zero_unless
from rltrain.policy.networks import Memory, Model, Observations, Sequences
from rltrain.policy.pipeline import Pipeline
from rltrain.trees import Tree, blank_rows, leaves, tree_map

_NOT_STEPS = ("index", "weights", "seq_lens", "started", "next_position")
_CHUNKS_AT_ONCE = 32


def _in_blocks(rows: np.ndarray, size: int) -> np.ndarray:
    return np.pad(rows, (0, -len(rows) % size), constant_values=ABSENT).reshape(-1, size)


def _column(episodes: Episodes, blocks: np.ndarray, results: list[Tensor]) -> np.ndarray:
    """Each block's results at its rows, and zeros elsewhere."""
    rows, values = blocks.ravel(), torch.cat(results).numpy(force=True)
    column = blank_rows(values, episodes.offsets[-1])
    column[rows[rows != ABSENT]] = values[rows != ABSENT]
    return column


class Batches:
    def __init__(self, pipeline: Pipeline, model: Model, accelerator: Accelerator, batch_size: int) -> None:
        self._pipeline, self._model, self._accelerator = pipeline, model, accelerator
        self._block_size = min(max(batch_size, 256), 1024)
        self.memories: dict[str, Memory] = {}
        self.state_views: dict[str, View] = {}

    def add_memory(self, name: str, memory: Memory) -> None:
        self.memories[name] = memory
        self.state_views[f"state.{name}"] = View(f"state.{name}", f"{-memory.depth}:-1")

    def observations(self, raw: Mapping[str, Tree], prefix: str = "") -> Observations:
        """Single steps. With memory, each is a sequence of one that starts from its stored state."""
        values, action_mask = self._pipeline.forward(raw, prefix)
        return Observations(values, action_mask, Sequences(1, self._past(raw)) if self.state_views else None)

    def prepare(self, raw: Batch) -> Batch:
        views = [*self._pipeline.views, *self.state_views]
        batch = {name: value for name, value in raw.items() if name.removeprefix("next_") not in views}
        if self._model.seq_len:
            batch = self._flatten_sequences(batch, raw)
        else:
            batch["obs"] = self.observations(raw)
            if "next_obs" in raw:
                batch["next_obs"] = self.observations(raw, "next_")
            if "mask" not in batch:
                batch["mask"] = torch.ones_like(raw["rewards"])
        self._pipeline.adjust_batch(batch)
        return batch

    def priority(self, per_step: Tensor, raw: Batch) -> Tensor:
        """A sequence's priority mixes the largest and the mean of its steps'; Kapturowski et al. 2019."""
        if not self._model.seq_len:
            return per_step
        mask = raw["mask"]
        per_step = zero_unless(mask > 0, per_step.view_as(mask))
        return 0.9 * per_step.amax(1) + 0.1 * per_step.sum(1) / mask.sum(1).clamp(min=1)

    def at(self, episodes: Episodes, blocks: np.ndarray) -> Iterator[Batch]:
        """What `observations` needs, for each block of rows."""
        views = self._pipeline.views | self.state_views
        return minibatches({name: episodes.locate(view, blocks) for name, view in views.items()}, len(blocks))

    def on_rows(self, function: Callable[[Observations], Tensor], last_only: bool) -> Callable[[Episodes], np.ndarray]:
        compiled = self._accelerator(torch.no_grad()(lambda raw: function(self.observations(raw))))

        def on_rows(episodes: Episodes) -> np.ndarray:
            rows = episodes.last_rows if last_only else concatenated_ranges(episodes.starts, episodes.lengths + 1)
            blocks = _in_blocks(rows, 16 if last_only else self._block_size)
            return _column(episodes, blocks, [compiled(raw) for raw in self.at(episodes, blocks)])

        return on_rows

    def revisit(self, function: Callable[[Observations, Tree], Tensor]) -> Callable[[Episodes], np.ndarray]:
        @torch.no_grad()
        def step(raw: Batch) -> tuple[Tensor, dict[str, Tensor]]:
            obs = self.observations(raw)
            return function(obs, raw["actions"]), obs.sequences.states if obs.sequences else {}

        compiled = self._accelerator(step)

        def revisit(episodes: Episodes) -> np.ndarray:
            views = self._pipeline.views | self.state_views | {"actions": View("actions")}
            episodes.columns |= {name: episodes.columns[name].copy() for name in self.state_views}
            blocks, results = self._in_order(episodes), []
            gathers = {name: episodes.locate(view, blocks) for name, view in views.items()}
            for i, rows in enumerate(blocks):  # each is gathered only now, since it reads the states of those before
                raw = {name: column[i] if at is None else take(column, at[i]) for name, (column, at) in gathers.items()}
                result, states = compiled(tree_map(torch.from_numpy, raw))
                results.append(result)
                for name, state in states.items():
                    episodes.columns[f"state.{name}"][rows[rows != ABSENT]] = state.numpy(force=True)[rows != ABSENT]
            return _column(episodes, blocks, results)

        return revisit

    def _in_order(self, episodes: Episodes) -> np.ndarray:
        """Blocks of the chunks' rows. With memory, a row comes in a later block than the one before it."""
        firsts = episodes.starts - np.minimum(episodes.lookback, self._model.burn_in)
        counts = episodes.last_rows + 1 - firsts
        if not self.memories:
            return _in_blocks(concatenated_ranges(firsts, counts), self._block_size)
        return np.concatenate([_in_blocks(firsts[counts > t] + t, _CHUNKS_AT_ONCE) for t in range(counts.max())])

    def _past(self, raw: Mapping[str, Tree]) -> dict[str, Tensor]:
        """The stored states. A dataset has none, so its sequences start blank, as episodes do."""
        like, past = leaves(raw["obs"])[0], {}
        for name, memory in self.memories.items():
            stored, shape = raw.get(f"state.{name}"), (len(like), memory.depth, memory.state_width)
            past[name] = torch.zeros(shape, device=like.device) if stored is None else stored
        return past

    def _flatten_sequences(self, batch: Batch, raw: Batch) -> Batch:
        """Padding becomes zeros here, since a mask alone would let a NaN through: 0 * NaN is NaN."""
        real, burn_in = raw["mask"] > 0, self._model.burn_in
        steps = {name: value for name, value in batch.items() if name not in _NOT_STEPS}
        steps["weights"] = raw["weights"].unsqueeze(1).expand_as(real)
        flat = tree_map(lambda value: value.flatten(0, 1), zero_unless(real, steps))
        started, past = raw["started"] & real[:, :1], zero_unless(real[:, 0], self._past(raw))

        def observations(read: Tensor, positions: Tensor | None) -> Observations:
            length = read.shape[1]
            window = {name: tree_map(lambda v: v[:, :length], raw[name]) for name in self._pipeline.views}
            window = tree_map(lambda value: value.flatten(0, 1), zero_unless(read, window))
            values, mask = self._pipeline.forward(window)
            sequences = Sequences(length, past, started, burn_in, positions)
            mask = None if mask is None else sequences.pick(mask.unflatten(0, (-1, length)))
            return Observations(values, mask, sequences)

        flat["obs"] = observations(torch.cat([started[:, :burn_in], real], dim=1), None)
        if "next_position" in raw:
            positions = torch.where(real, raw["next_position"], burn_in)
            reached = torch.arange(started.shape[1], device=real.device) <= positions.amax(1, keepdim=True)
            flat["next_obs"] = observations(started & reached, positions)
        return flat
