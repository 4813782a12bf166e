"""The first learner's side. To the driver and to callbacks, it is one runner with all the run's envs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from rltrain.accelerate.peers import LearnerLost, Peers
from rltrain.episodes.buffer import StampedRows
from rltrain.protocols import Sample
from rltrain.training.assembly import Assembly
from rltrain.training.crew.member import Member
from rltrain.training.crew.orders import Brief, HeldRows, Order


class Leader:
    def __init__(self, parts: Assembly, peers: Peers, brief: Brief) -> None:
        self._parts, self._peers, self._member = parts, peers, Member(parts, peers)
        self._begun = False
        self.signal: int | None = None
        """One that has asked a follower to stop."""
        self._ask(dict.fromkeys(peers.others, brief))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parts.runner, name)

    def sample(self) -> Sample:
        parts, accelerator = self._parts, self._member.accelerator
        if not self._begun:
            weights = {name: _on_host(module.state_dict()) for name, module in parts.policies.items()}
            learners = {name: _on_host(learner.state_dict(buffer=False)) for name, learner in parts.learners.items()}
            self._ask_all("begin", weights, learners, accelerator.changes)
            self._begun = True
        order = Order("iterate", (self._member.likeness.news(), accelerator.compile, accelerator.starting))
        self._peers.post(dict.fromkeys(self._peers.others, order))
        return self._member.sample()

    def settle(self) -> None:
        self.signal = self._member.settle()

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        own = self._parts.runner.call_envs(method, *args, **kwargs)
        return own + [each for results in self._ask_all("call_envs", method, args, kwargs).values() for each in results]

    def others_state(self, *, after_failure: bool) -> dict[str, Any]:
        """What only the followers have: their envs, buffers and generators."""
        states = self._ask_all("state_dict", after_failure)
        return {str(rank): self._with_rows(state, rank) for rank, state in states.items()}

    def load_others(self, states: Mapping[str, Any]) -> None:
        for rank, state in states.items():
            self.tell(int(rank), "load_state_dict", _read(state))

    def tell(self, rank: int, method: str, *arguments: Any) -> Any:
        return self._ask({rank: Order(method, arguments)})[rank]

    def dismiss(self, result: Any) -> None:
        with contextlib.suppress(LearnerLost):  # the run is whole without it
            self._peers.post(dict.fromkeys(self._peers.others, Order("end", (result,))))

    def _ask_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self._ask(dict.fromkeys(self._peers.others, Order(method, arguments)))

    def _ask(self, letters: Mapping[int, Any]) -> dict[int, Any]:
        self._peers.post(letters)
        replies = self._peers.post({})
        for failure in (reply for reply in replies.values() if isinstance(reply, Exception)):
            raise failure
        return replies

    def _with_rows(self, value: Any, rank: int) -> Any:
        if isinstance(value, dict):
            return {name: self._with_rows(item, rank) for name, item in value.items()}
        if isinstance(value, HeldRows):
            return StampedRows(cast(np.ndarray, _FarRows(self, rank, value.number)), value.stamps, value.clock)
        return value


class _FarRows:
    def __init__(self, leader: Leader, rank: int, number: int) -> None:
        self._leader, self._rank, self._number = leader, rank, number

    def __getitem__(self, slots: Any) -> np.ndarray:
        return self._leader.tell(self._rank, "rows", self._number, slots)


def _read(value: Any) -> Any:
    """A checkpoint gives rows as it reads them."""
    if isinstance(value, dict):
        return {name: _read(item) for name, item in value.items()}
    return list(value) if isinstance(value, Iterator) else value


def _on_host(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _on_host(item) for name, item in value.items()}
    if type(value) is list:
        return list(map(_on_host, value))
    return value.detach().cpu() if hasattr(value, "detach") else value
