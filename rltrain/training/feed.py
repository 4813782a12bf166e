"""Hands a dataset to a learner, as a runner would hand over fresh steps."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Box, Space

from rltrain.config.problem import DataSize
from rltrain.datasets.dataset import Dataset
from rltrain.datasets.summary import Summary
from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError
from rltrain.policy.connectors import Connector
from rltrain.policy.lineup import Lineup
from rltrain.policy.module import PolicyModule
from rltrain.protocols import Runner, RunnerSetup, Sample
from rltrain.spaces import Spaces, space_tree, zeros
from rltrain.trees import Tree, blank_rows, tree_map

log = logging.getLogger("rltrain")

_KEPT_BYTES = 1 << 28  # a dataset up to this size is read only once


class Feed:
    """Reads the whole dataset once when it is built, so that bad data stops a run before it starts."""

    def __init__(self, setup: RunnerSetup) -> None:
        self._config = config = setup.config
        if not config.replays:
            raise UserError(
                f"A dataset needs a replay buffer, and {config.algorithm} has {config.buffer}. "
                "Use an algorithm that replays, such as algorithm=cql, or leave dataset.path out."
            )
        agents = setup.env.agents() if setup.env else {}
        if set(agents) - {None}:
            raise UserError("A dataset holds the steps of one agent, and this env has several. Use a single-agent env.")
        time_limit = setup.env.time_limit if setup.env else None
        self._dataset = Dataset(config.dataset, spaces=agents.get(None), time_limit=time_limit, plugins=config.plugins)
        self.summary = Summary()
        self._kept: deque[Episodes] = deque()
        for piece in self._dataset.survey(self.summary):
            self._kept.append(piece)
            if self.summary.bytes > _KEPT_BYTES:
                self._kept.clear()
        self.spaces: Spaces = self._dataset.spaces or Spaces(*self.summary.spaces(config.dataset))
        if self._dataset.spaces is None:
            log.info(
                "Action space: %s. To set it, pass env.id, dataset.actions or dataset.action_bounds.",
                self.spaces.action,
            )
        self._given = 0
        self._stream: Iterator[Episodes] | None = None
        self._withheld = np.zeros(len(self.summary.lengths), bool)

    def start(
        self, policies: Mapping[str, PolicyModule], *, online: bool, withheld: np.ndarray | None = None
    ) -> Episodes:
        """Return the episodes that the mask `withheld` keeps from the learner."""
        (self._module,) = policies.values()
        self._columns = self._module.batch_spec(stored_states=online).columns or {}
        if any(name.startswith("infos") for name in self._module.columns):
            raise UserError("A connector reads the env's infos, which datasets do not give. Leave that connector out.")
        for connector in self._module.pipeline.connectors:
            if type(connector).to_env is not Connector.to_env:
                raise UserError(
                    f"{type(connector).__name__} maps actions, which logged ones cannot undo. Leave it out."
                )
        parts = []
        if withheld is not None and withheld.any():
            self._withheld = withheld
            parts = [self._for_policy(piece.select(withheld[piece.ids])) for piece in self._kept or self._dataset]
        return Episodes.concatenate(parts)

    def sample(self) -> Sample | None:
        """The next piece, which causes no update; `None` after the last."""
        if self._stream is None:
            source = (self._kept.popleft() for _ in range(len(self._kept))) if self._kept else self._dataset
            self._stream = itertools.islice(source, self._given, None)
        piece = next(self._stream, None)
        if piece is None:
            return None
        self._given += 1
        withheld = self._withheld[piece.ids]
        episodes = self._for_policy(piece.select(~withheld) if withheld.any() else piece)
        return Sample({self._module.name: episodes}, {}, env_steps=0, pace=0)

    def _for_policy(self, piece: Episodes) -> Episodes:
        module, rows = self._module, piece.offsets.item(-1)
        actions = _like(zeros(self.spaces.action, 0), piece.columns["actions"])
        actions = tree_map(_clipped, space_tree(self.spaces.action), actions)
        logged = piece.columns | {"actions": module.accelerator.on_arrays(module.pipeline.action_map.from_env, actions)}
        columns = {
            name: _like(blank, logged[name]) if name in logged else blank_rows(blank, rows)
            for name, blank in self._columns.items()
        }
        return replace(piece, columns=columns, policy=module.name)

    def state_dict(self) -> dict[str, Any]:
        return {"given": self._given, "read": str(self.summary)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["read"] != str(self.summary):
            raise UserError(
                f"{self._config.dataset.path} has changed: the run read {state['read']}, and now it has "
                f"{self.summary}. Restore the data, or start a new run with init_from."
            )
        self._given = state["given"]


def _clipped(space: Space, actions: np.ndarray) -> np.ndarray:
    return actions.clip(space.low, space.high) if isinstance(space, Box) else actions


def _like(blank: Tree, values: Tree) -> Tree:
    return tree_map(lambda like, leaf: leaf.reshape(-1, *like.shape[1:]).astype(like.dtype, copy=False), blank, values)


def with_dataset(runner: Runner, setup: RunnerSetup) -> Runner:
    """An online runner that first puts `dataset.path` into replay."""
    return cast(Runner, _DatasetFirst(runner, Feed(setup)))


class _DatasetFirst:
    def __init__(self, runner: Runner, feed: Feed) -> None:
        self._runner, self._feed = runner, feed
        self.data = DataSize(feed.summary.steps, feed.summary.bytes, int(feed.summary.lengths.max()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def start(self, policies: Mapping[str, PolicyModule], lineup: Lineup) -> None:
        self._feed.start(policies, online=True)
        self._runner.start(policies, lineup)

    def sample(self) -> Sample:
        return self._feed.sample() or self._runner.sample()

    def state_dict(self) -> dict[str, Any]:
        return {"dataset": self._feed.state_dict(), "runner": self._runner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.load_state_dict(state["dataset"])
        if "runner" in state:
            self._runner.load_state_dict(state["runner"])
