"""Brings a learner's fresh steps to the running statistics of its connectors."""

import dataclasses
from typing import Any

from rltrain.episodes.columnar import Episodes
from rltrain.policy.module import PolicyModule

_MOST_WAITING = 256  # steps


class Statistics:
    def __init__(self, module: PolicyModule) -> None:
        self._pipeline, self._tensors = module.pipeline, module.accelerator.tensors
        views = (*module.pipeline.views.values(), *module.pipeline.chunk_views)
        self._columns = {"rewards", "shaped_rewards", *(view.column for view in views)} - {"infos"}
        self._waiting: list[Episodes] = []
        self.steps = self._taken = 0

    def before_learning(self, episodes: Episodes) -> None:
        if not self.steps:
            self._pipeline.prime(episodes, self._tensors)
        self.steps += episodes.steps
        if self._pipeline.defers:
            columns = {name: column for name, column in episodes.columns.items() if name in self._columns}
            self._waiting.append(dataclasses.replace(episodes, columns=columns))
            if self.steps - self._taken >= min(_MOST_WAITING, self._taken / 8):
                self.catch_up()

    def catch_up(self) -> None:
        if self._waiting:
            self._pipeline.catch_up(Episodes.concatenate(self._waiting), self._tensors)
            self._waiting, self._taken = [], self.steps

    def after_learning(self, episodes: Episodes) -> None:
        self._pipeline.observe(episodes, self._tensors)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint comes at any time, so it must leave the waiting steps waiting."""
        fields = [field.name for field in dataclasses.fields(Episodes)]
        joined = [Episodes.concatenate(self._waiting)] if self._waiting else []
        waiting = [{name: getattr(episodes, name) for name in fields} for episodes in joined]
        return {"steps": self.steps, "taken": self._taken, "waiting": waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self._taken = state["steps"], state["taken"]
        self._waiting = [Episodes(**fields) for fields in state["waiting"]]
