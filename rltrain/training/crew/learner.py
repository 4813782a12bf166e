"""A policy that is trained by several learners, as one of them sees it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rltrain.accelerate.peers import Peers
from rltrain.accelerate.pooling import Exchange
from rltrain.episodes.buffer import Batch, Buffer
from rltrain.episodes.columnar import Episodes
from rltrain.policy.module import PolicyModule
from rltrain.protocols import Agent, EnvSource, Runner
from rltrain.training.crew import dealing
from rltrain.training.learner import Learner
from rltrain.trees import tree_map


class SharedLearner(Learner):
    """It is given all learners' steps. Its connectors see them all, and so stay as a single learner's would.

    Its algorithm and its buffer get its own.
    """

    def __init__(
        self, module: PolicyModule, runner: Runner, env: EnvSource | None, agents: Sequence[Agent], peers: Peers
    ) -> None:
        super().__init__(module, runner, env, agents, rank=peers.rank, learners=peers.size)
        module.setup.share = peers.rank, peers.size
        self.own_chunks: slice | None = None
        """Of the next episodes. Without them, those are a piece of the dataset, which every learner reads."""
        self._peers, self._exchange = peers, Exchange(peers)
        self._draws: Any = _AgreedDraws(self.buffer, peers)
        self._processed: Episodes | None = None

    def process(self, episodes: Episodes) -> None:
        self._pipeline.process(episodes)
        self._statistics.before_learning(episodes)
        self._processed = self._own(episodes)
        if self._processed.steps:
            self._algorithm.process(self._processed)

    def store(self, episodes: Episodes, *, logged: bool) -> None:
        own, self._processed = self._own(episodes) if self._processed is None else self._processed, None
        super().store(own, logged=logged)

    def batches(self, fresh_steps: int) -> Iterator[Batch]:
        return self._algorithm.batches(self._draws, fresh_steps)

    def update(self, batch: Batch) -> torch.Tensor | None:
        with self._exchange.serving():
            priorities = super().update(batch)
        return None if hasattr(batch["index"], "borrowed") else priorities

    def _own(self, episodes: Episodes) -> Episodes:
        if self.own_chunks is not None:
            return episodes.select(self.own_chunks)
        if not episodes.steps:
            return episodes
        places = np.arange(self._statistics.steps - episodes.steps, self._statistics.steps)
        owners = dealing.owners(places, self._logged_steps, self._peers.size)
        return dealing.only(episodes, owners == self._peers.rank, self.module.lookback)


class _AgreedDraws:
    """The buffer as a schedule sees it, so that all learners' schedules run in step.

    A learner that has nothing to draw borrows another's batch. Blank rows would not do: a loss may divide by its mask.
    """

    def __init__(self, buffer: Buffer, peers: Peers) -> None:
        self._buffer, self._peers = buffer, peers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def __len__(self) -> int:
        return sum(self._peers.counts(len(self._buffer)))

    def __iter__(self) -> Iterator[Batch]:
        own = iter(self._buffer)
        while (batch := self._agreed(next(own, None))) is not None:
            yield batch

    def sample(self) -> Batch:
        return self._agreed(self._buffer.sample() if len(self._buffer) else None) or self._buffer.sample()

    def _agreed(self, batch: Batch | None) -> Batch | None:
        peers = self._peers
        rows = peers.counts(-1 if batch is None else len(batch["index"]))
        if min(rows) > 0 or min(rows) == max(rows):
            return batch
        lender, letters = rows.index(max(rows)), {}
        if peers.rank == lender:
            lent = tree_map(lambda values: values.to("cpu", copy=True), batch)
            letters = {rank: lent for rank in peers.others if rows[rank] <= 0}
        for borrowed in peers.post(letters).values():
            borrowed["index"].borrowed = True
            return borrowed
        return batch
