"""Every learner but the first. It builds its share of the run, and then does as it is told."""

import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rltrain.accelerate.peers import Peers
from rltrain.config import typed
from rltrain.episodes.buffer import StampedRows
from rltrain.episodes.columnar import Episodes
from rltrain.persistence.trust import trusting
from rltrain.support.pickling import portable, register
from rltrain.support.seeding import derive_seed, global_generators, global_state, set_global_state
from rltrain.support.signals import leave, on_stop_signals
from rltrain.training.assembly import Assembly, assemble
from rltrain.training.crew.member import Member
from rltrain.training.crew.orders import Brief, HeldRows, Order
from rltrain.training.crew.resizing import keep_dataset_position
from rltrain.training.driver import learn
from rltrain.training.mixing import checkpoint_state


def serve(open_store: Callable[[], Any], learners: int, rank: int, place: int, address: str) -> None:
    """The whole life of a process that the first learner has started. That one reports whatever goes wrong here."""
    logging.basicConfig(format=f"Learner {rank}: %(message)s")
    peers = Peers(rank, learners, place)
    with contextlib.closing(peers):
        peers.connect(open_store(), address)
        with contextlib.suppress(Exception):
            follow(peers)


def follow(peers: Peers, env: Any = None) -> Any:
    """Returns the run's result. A signal is passed on to the first learner, which saves the run and ends it."""
    signals: list[int] = []

    def on_signal(number: int) -> None:
        if signals:
            leave(number)
        signals.append(number)

    with on_stop_signals(on_signal), contextlib.ExitStack() as stack:
        try:
            brief = peers.post({})[0]
            if isinstance(brief, Order):  # the run was finished already
                return brief.arguments[0]
            follower = _Follower(_built(brief, peers, env, stack), peers, signals)
            peers.post({0: None})
            return follower.obey()
        except Exception as error:
            peers.fail(error)
            raise


def _built(brief: Brief, peers: Peers, env: Any, stack: contextlib.ExitStack) -> Assembly:
    sys.path[:] = dict.fromkeys([*brief.import_path, *sys.path])
    if os.path.isdir(brief.directory):
        stack.enter_context(contextlib.chdir(brief.directory))
    config = typed.from_dict(brief.values)
    register(brief.registered)
    if (device := torch.device(config.device)).type == "cuda":
        config.device = f"cuda:{((device.index or 0) + peers.place) % max(1, torch.cuda.device_count())}"
    stack.enter_context(global_generators(derive_seed(config.seed, "globals", peers.rank, brief.renewal)))
    env = env if brief.env is None else pickle.loads(brief.env)
    with trusting(True):  # the first learner has had consent to all that these configs name
        return assemble(config, stack, env=env, stored=brief.stored, peers=peers, renewal=brief.renewal)


class _Follower:
    def __init__(self, parts: Assembly, peers: Peers, signals: Sequence[int]) -> None:
        self._parts, self._peers, self._signals, self._member = parts, peers, signals, Member(parts, peers)
        self._accelerator = self._member.accelerator
        self._runner_state: dict[str, Any] = {}
        self._rows: list[np.ndarray] = []

    def obey(self) -> Any:
        peers = self._peers
        while True:
            order = peers.post({}).get(0)
            if order is None:  # it is for another
                peers.post({})
            elif order.method == "iterate":
                self._iterate(*order.arguments)
            elif order.method == "end":
                return order.arguments[0]
            else:
                try:
                    reply = getattr(self, order.method)(*order.arguments)
                except Exception as error:
                    reply = portable(error, f"learner {peers.rank}")
                peers.post({0: reply})

    def _iterate(self, news: Mapping[str, Any], compile: bool, starting: bool) -> None:
        self._member.likeness.take(news)
        self._accelerator.compile, self._accelerator.starting = compile, starting
        self._accelerator.epoch += 1
        self._rows = []
        self._parts.runner.sync()
        try:
            sample = self._member.sample()
        except Exception:  # the first learner has it too, and will want to save
            return
        learn(sample, self._parts.learners)
        self._member.settle(next(iter(self._signals), None))
        for learner in self._parts.learners.values():
            learner.module.modes.rest()

    def begin(self, weights: Mapping[str, Any], learners: Mapping[str, Any], changes: dict[str, int]) -> None:
        for name, module in self._parts.policies.items():
            module.load_state_dict(weights[name])
        for name, learner in self._parts.learners.items():
            learner.load_state_dict(learners[name])
            learner.module.setup.metrics.take()  # the first learner has these
        self._accelerator.changes = changes

    def call_envs(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self._parts.runner.call_envs(method, *args, **kwargs)

    def state_dict(self, after_failure: bool) -> dict[str, Any]:
        # Envs that have failed may not answer. Those of the last checkpoint then stand in.
        with contextlib.suppress(*[Exception] * after_failure):
            self._runner_state = self._parts.runner.state_dict()
        self._rows = []
        buffers = {name: self._held(checkpoint_state(each.buffer)) for name, each in self._parts.learners.items()}
        return {"runner": self._runner_state, "buffers": buffers, "generators": global_state(self._accelerator.device)}

    def rows(self, number: int, slots: Any) -> np.ndarray:
        return np.asarray(self._rows[number][slots])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._parts.runner.load_state_dict(state["runner"])
        for name, learner in self._parts.learners.items():
            learner.buffer.load_state_dict(state["buffers"][name])
        set_global_state(state["generators"], self._accelerator.device)

    def keep_dataset_position(self, state: dict[str, Any]) -> None:
        keep_dataset_position(self._parts, state)

    def refill(self, policy: str, part: int, episodes: Episodes) -> None:
        self._parts.learners[policy].refill(part, episodes)

    def _held(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._held(item) for name, item in value.items()}
        if not isinstance(value, StampedRows):
            return value
        self._rows.append(value.data)
        return HeldRows(len(self._rows) - 1, value.stamps, value.clock)
