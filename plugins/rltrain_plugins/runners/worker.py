"""What runs in a worker's process: a sampler, with its own envs and its own copy of the policies."""

import contextlib
import dataclasses
import logging
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rltrain import (
    Accelerator,
    PolicyModule,
    Sampler,
    SamplerSettings,
    derive_seed,
    global_generators,
    global_state,
    pickling,
    set_global_state,
)
from rltrain.protocols import Lineup, Sample
from rltrain_plugins.runners.worker_weights import load_weights


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a worker is built from. What may hold the user's code stays pickled until `import_path` is in place."""

    import_path: list[str]
    directory: str
    registered: list[pickling.Registration]
    source: bytes
    policies: Mapping[str, bytes]
    """The config, as plain values, and the spaces of each."""
    lineup: bytes
    shares: Sequence[SamplerSettings]
    """Of each worker."""
    seed: int
    strict: bool


class Reply(NamedTuple):
    value: Any
    notices: list[tuple[int, str]]
    failed: bool = False
    """If so, `value` is the exception."""


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.pending: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.pending.append((record.levelno, record.getMessage()))


class Worker:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._notices, self._open, self._index = _Notices(), contextlib.ExitStack(), 0
        log = logging.getLogger("rltrain")
        log.addHandler(self._notices)
        log.setLevel(logging.INFO)
        log.propagate = False

    def handle(self, request: bytes, weights: bytes | None) -> bytes:
        """The one entry point of every transport. A request is a method's name and its arguments."""
        notices = self._notices.pending = []
        try:
            if weights:
                load_weights(self._policies, weights)
            method, arguments = pickle.loads(request)
            return pickling.dumps(Reply(getattr(self, method)(*arguments), notices))
        except Exception as error:
            return pickling.dumps(Reply(pickling.portable(error, f"worker {self._index}"), notices, failed=True))

    def start(self, recipe: Recipe, index: int, life: int, envs: bytes | None, calls: Sequence[bytes]) -> None:
        """A replacement gets its `envs` as last saved, and the `calls` since, so that a curriculum carries on."""
        sys.path[:] = dict.fromkeys([*recipe.import_path, *sys.path])
        if os.path.isdir(recipe.directory):
            os.chdir(recipe.directory)
        self._recipe, self._index = recipe, index
        self._accelerator = Accelerator("cpu", compile=False, strict=recipe.strict)
        self._policies: dict[str, PolicyModule] = {}
        for name, pickled in recipe.policies.items():
            values, spaces = pickle.loads(pickled)
            self._policies[name] = PolicyModule.from_values(name, values, spaces, self._accelerator)
        self._source = pickle.loads(recipe.source)
        self._lineup: Lineup = pickle.loads(recipe.lineup)
        pickling.register(recipe.registered)
        self._begin_life(life)
        if envs:
            self._sampler.envs.restore(pickle.loads(envs))
        for call in calls:
            self.call_envs(call)
        if envs or calls:
            self._sampler.reset(self._seed)

    def _begin_life(self, life: int) -> None:
        """Each life has its own seed and its own range of episode ids."""
        self.close()
        self._life, shares = life, self._recipe.shares
        settings = dataclasses.replace(shares[self._index], stream=life * len(shares) + self._index)
        self._seed = derive_seed(self._recipe.seed, "worker", settings.stream)
        self._open.enter_context(global_generators(derive_seed(self._seed, "globals")))
        self._sampler = Sampler(self._source, self._policies, self._lineup, settings, self._accelerator)
        self._open.callback(self._sampler.envs.close)
        self._sampler.reset(self._seed)

    def sample(self, ticks: int, compile: bool) -> Sample:
        self._accelerator.compile = compile
        self._accelerator.epoch += 1
        return self._sampler.sample(ticks)

    def call_envs(self, call: bytes) -> list[Any]:
        method, args, kwargs = pickle.loads(call)
        return self._sampler.envs.call(method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        state = {"life": self._life, "sampler": self._sampler.state_dict(), "generators": global_state()}
        return state | {"changes": self._accelerator.changes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["life"] != self._life:
            self._begin_life(state["life"])
        self._sampler.load_state_dict(state["sampler"])
        self._accelerator.changes = state.get("changes", {})
        set_global_state(state["generators"])

    def close(self) -> None:
        self._open.close()
