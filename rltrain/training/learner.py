"""A policy that is being trained, with its buffer."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rltrain.episodes.buffer import Batch, BatchSpec, Buffer
from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError
from rltrain.policy.module import PolicyModule
from rltrain.protocols import Agent, EnvRequest, EnvSource, Runner
from rltrain.training.crew.shares import buffer_part, share
from rltrain.training.handover import Handover
from rltrain.training.mixing import MixedBuffer, checkpoint_state, stores_of
from rltrain.training.statistics import Statistics
from rltrain.trees import as_arrays, tree_map


class Learner:
    def __init__(
        self,
        module: PolicyModule,
        runner: Runner | None = None,
        env: EnvSource | None = None,
        agents: Sequence[Agent] = (None,),
        *,
        rank: int = 0,
        learners: int = 1,
    ) -> None:
        self.module = module
        online, data = runner is None or runner.steps_per_action > 0, getattr(runner, "data", None)
        spec = dataclasses.replace(
            module.batch_spec(stored_states=online),
            fragment_length=getattr(runner, "fragment_length", None),
            hyperparameter=module.hyperparameters.add_for_buffer,
            agents=agents,
            open_env=None if env is None else functools.partial(env.make, EnvRequest(num_envs=1)),
        )
        if module.pipeline.scaler is not None:
            spec = dataclasses.replace(spec, expect_return=module.pipeline.scaler.expect)
        if spec.batch_size < learners:
            least = learners * (spec.seq_len or 1)
            raise UserError(f"Each learner needs a row of the batch. Pass algorithm.batch_size={least} or more.")
        self._spec, self._online, self._logged_steps = spec, online, data.steps if data else 0
        self.buffer = self._buffer(dataclasses.replace(spec, seed=spec.seed + 2 * rank), learners)
        self.handover: Handover | None = None
        self.updates = 0
        self._statistics = Statistics(module)
        # Plain attributes: a submodule look-up costs a microsecond, and these are read at every env step.
        self._pipeline, self._algorithm, self._rows = (
            module.pipeline,
            module.algorithm,
            share(spec.batch_size, learners),
        )
        readers = [self.buffer.add, *(part.process for part in (module.algorithm, *module.pipeline.processors))]
        all_cope = all(hasattr(method, "takes_tensors") for method in readers)
        self._needs_arrays = module.accelerator.device.type != "cpu" and not all_cope

    def new_buffer(self, learners: int) -> Buffer:
        """An empty one, as each of so many learners has. It is no part of the run."""
        return self._buffer(dataclasses.replace(self._spec, hyperparameter=BatchSpec().hyperparameter), learners)

    def refill(self, store: int, episodes: Episodes) -> None:
        if episodes.steps:
            stores_of(self.buffer)[store].refill(episodes)

    def _buffer(self, whole: BatchSpec, learners: int) -> Buffer:
        config, logged = self.module.config, share(self._logged_steps, learners)
        # Fresh steps push the oldest out, so leave room for as many again.
        room = logged * (1 + self._online)
        spec = dataclasses.replace(whole, batch_size=share(whole.batch_size, learners), least_capacity=room)
        build, mixes = buffer_part(config, learners).build, logged and self._online and spec.batch_size > 1
        return MixedBuffer(build, spec, config.dataset.share, logged) if mixes and config.dataset.share else build(spec)

    def process(self, episodes: Episodes) -> None:
        if self._needs_arrays:
            episodes.columns = as_arrays(episodes.columns)
        self._pipeline.process(episodes)
        self._statistics.before_learning(episodes)
        self._algorithm.process(episodes)

    def store(self, episodes: Episodes, *, logged: bool) -> None:
        """Steps from a dataset are `logged`, and none of them may be lost."""
        if not logged:
            self.buffer.add(episodes)
            return
        self._statistics.catch_up()  # no later steps may come
        buffer = stores_of(self.buffer)[0]
        before = len(buffer)
        buffer.add(episodes)
        if len(buffer) < before + episodes.steps:
            raise UserError(
                f"{self.module.config.buffer} holds {len(buffer):,} steps, and the dataset has more. "
                "Raise its capacity, or use buffer=uniform."
            )

    def batches(self, fresh_steps: int) -> Iterator[Batch]:
        return self._algorithm.batches(self.buffer, fresh_steps)

    def update(self, batch: Batch) -> torch.Tensor | None:
        """Learn from a batch, and return priorities if both the algorithm and the buffer deal in them."""
        rows = batch["index"].shape[0]
        if not rows:
            return None
        batch = batch if rows == self._rows else _padded(batch, self._rows)
        if self.handover and self.updates < self.handover.updates:
            priorities = self.handover.update(batch, self.updates)
        else:
            priorities = self._algorithm.update(batch)
        self.updates += 1
        if priorities is None or not self.buffer.prioritized:
            return None
        self.check_finite()
        return priorities.cpu()[:rows]

    def observe(self, episodes: Episodes) -> None:
        self._statistics.after_learning(episodes)

    def check_finite(self) -> None:
        for step in self.module.setup.steps:
            step.check_finite()

    def take_metrics(self) -> dict[str, float]:
        self.check_finite()
        metrics = self.module.setup.metrics.take()
        for step in self.module.setup.steps:
            metrics |= step.take_metrics()
        return metrics | self.module.hyperparameters.values

    def state_dict(self, *, buffer: bool = True) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "statistics": self._statistics.state_dict(),
            "modes": self.module.modes.state_dict(),
            "algorithm": self.module.setup.state_dict(),
            **({"buffer": checkpoint_state(self.buffer)} if buffer else {}),
            **({"handover": self.handover.state_dict()} if self.handover else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        self._statistics.load_state_dict(state["statistics"])
        self.module.modes.load_state_dict(state["modes"])
        self.module.setup.load_state_dict(state["algorithm"])
        if "buffer" in state:
            self.buffer.load_state_dict(state["buffer"])
        if self.handover:
            self.handover.load_state_dict(state["handover"])


def _padded(batch: Batch, rows: int) -> Batch:
    """A new shape would be a new compile."""
    batch = {"mask": torch.ones_like(batch["rewards"])} | batch
    return tree_map(lambda values: torch.cat([values, values.new_zeros(rows - len(values), *values.shape[1:])]), batch)
