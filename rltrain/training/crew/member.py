"""What every learner does, the first and its followers alike."""

import dataclasses
from collections.abc import Mapping
from typing import cast

from rltrain.accelerate.peers import Peers
from rltrain.episodes.values import object_array
from rltrain.protocols import Sample
from rltrain.support.pickling import portable
from rltrain.training.assembly import Assembly
from rltrain.training.crew.learner import SharedLearner
from rltrain.training.crew.likeness import Likeness
from rltrain.trees import as_arrays


class Member:
    def __init__(self, parts: Assembly, peers: Peers) -> None:
        self._peers, self._runner = peers, parts.runner
        self._learners = cast(Mapping[str, SharedLearner], parts.learners)
        self._means = [parts.logged, *(learner.module.setup.metrics for learner in parts.learners.values())]
        self.likeness = Likeness(parts.policies, peers, watched=parts.watched and not peers.rank)
        self.accelerator = next(iter(parts.policies.values())).accelerator

    def sample(self) -> Sample:
        """All learners' steps. If one's envs fail, each raises that error, and all are still in step."""
        peers = self._peers
        try:
            own = self._runner.sample()
        except Exception as error:
            peers.gather(portable(error, f"learner {peers.rank}"))
            raise
        from_dataset = own.pace == 0 or not self._runner.steps_per_action
        samples = peers.gather(None if from_dataset else self._labelled(own))
        for failure in (sample for sample in samples if isinstance(sample, Exception)):
            raise failure
        for name, learner in self._learners.items():
            learner.own_chunks = None
            if not from_dataset:
                counts = [len(sample.episodes.get(name, ())) for sample in samples]
                learner.own_chunks = slice(sum(counts[: peers.rank]), sum(counts[: peers.rank + 1]))
        return own if from_dataset else Sample.joined(samples)

    def settle(self, signal: int | None = None) -> int | None:
        """End an iteration's learning. The first learner gets the others' metrics, and any signal that they got."""
        totals = [means.totals for means in self._means] if self._peers.rank else []
        digests, logged, signals = zip(*self._peers.gather((self.likeness.digests(), totals, signal)), strict=True)
        self.likeness.settle(digests)
        for i, means in enumerate(self._means):
            if self._peers.rank:
                means.take()
            else:
                for theirs in logged[1:]:
                    means.merge(theirs[i])
        return next(filter(None, signals), None)

    def _labelled(self, sample: Sample) -> Sample:
        """With the numbers that its episodes and envs have in the whole run."""
        rank, size = self._peers.rank, self._peers.size
        episodes = {}
        for name, part in sample.episodes.items():
            ids = object_array([f"{rank} {id_}" for id_ in part.ids]) if part.ids.dtype == object else None
            if name in self._learners:
                ids = part.ids * size + rank if ids is None else ids
                episodes[name] = dataclasses.replace(part, columns=as_arrays(part.columns), ids=ids)
        first = rank * self._runner.steps_per_action
        finished = {name: {**table, "env": table["env"] + first} for name, table in sample.finished.items()}
        return sample._replace(episodes=episodes, finished=finished)
