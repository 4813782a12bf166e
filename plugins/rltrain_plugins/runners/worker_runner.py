"""The runner behind `runner=subprocess` and `runner=ray`."""

import contextlib
import dataclasses
import functools
import logging
import os
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain import PolicyModule, UserError, pickling, setting
from rltrain.protocols import Lineup, RunnerSetup, Sample
from rltrain_plugins.runners.local import LocalConfig, LocalRunner
from rltrain_plugins.runners.worker import Recipe
from rltrain_plugins.runners.worker_pool import Pool, Transport
from rltrain_plugins.runners.worker_stream import StreamingPool
from rltrain_plugins.runners.worker_weights import Weights


@dataclass(kw_only=True)
class WorkersConfig(LocalConfig):
    workers: int | None = setting(
        None, "Processes that share the envs; by default 2, or 1 for one env", at_least=1, at_most=4096
    )
    overlap: bool = setting(False, "Sample the next fragment while this one is learned from, one iteration behind")
    asynchronous: bool = setting(False, "Workers sample on and on, and an iteration takes the first fragments to come")
    max_lag: int = setting(16, "If asynchronous, drop a fragment whose weights are more iterations old", at_least=0)
    surplus: str = setting(
        "drop", "If asynchronous workers outrun the learner: drop fragments, or pause them", choices=("drop", "pause")
    )
    timeout: float = setting(300.0, "Seconds that a worker may take over a fragment before it is replaced", above=0)
    max_restarts: int = setting(3, "Replacements of one worker in a row, before the run ends", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overlap and self.asynchronous:
            raise UserError(
                "runner.overlap=true keeps the workers in step, and runner.asynchronous=true does not. "
                "Pass runner.asynchronous=false, or leave runner.overlap out."
            )


class WorkerRunner(LocalRunner):
    """Statistics need no merging: workers only read them, and the learner updates them from the fragments."""

    def __init__(self, config: WorkersConfig, setup: RunnerSetup) -> None:
        super().__init__(config, setup)
        if os.name != "posix":
            raise UserError("Workers need Linux or macOS. Use runner=local, or run under WSL.")
        if count := getattr(self._source, "num_envs", None):
            raise UserError(
                f"Workers cannot divide the {count} envs of {self._source.name}. Use runner=local, or a factory that "
                "takes num_envs and can be called in each worker."
            )
        self.config, self.workers = config, config.workers or min(2, config.num_envs)
        if self.workers > config.num_envs:
            logging.getLogger("rltrain").warning(
                "Each worker needs an env, so %d envs run, not runner.num_envs=%d.", self.workers, config.num_envs
            )
            self.steps_per_action = self.workers
        self._open = contextlib.ExitStack()
        self._asked_at: int | None = None
        """The version of the weights with which the next fragment was asked for, if it has been."""
        self._fragments: list[Sample] | None = None

    def connect(self) -> Transport:
        raise NotImplementedError

    def start(self, policies: Mapping[str, PolicyModule], lineup: Lineup) -> None:
        self._accelerator = next(iter(policies.values())).accelerator
        config, recipe = self.config, self._recipe(policies, lineup)
        transport = self._open.enter_context(contextlib.closing(self.connect()))
        self._weights = Weights(policies, transport.share)
        streaming = functools.partial(StreamingPool, max_lag=config.max_lag)
        pool: Pool = (streaming if config.asynchronous else Pool)(
            transport, recipe, self._weights, timeout=config.timeout, max_restarts=config.max_restarts
        )
        self._pool = self._open.enter_context(contextlib.closing(pool))
        pool.start()

    def _recipe(self, policies: Mapping[str, PolicyModule], lineup: Lineup) -> Recipe:
        try:
            source = pickling.dumps(self._source)
        except (pickle.PicklingError, TypeError) as error:
            raise UserError(
                f"The env {self._source.name} cannot be sent to workers ({error}). Create that object inside the env "
                "or its factory, or move the env to a file and name it: env.id=my_env.py:MyEnv"
            ) from None
        settings = self.sampler_settings()
        shares = np.array_split(np.arange(self.steps_per_action), self.workers)
        return Recipe(
            import_path=[os.path.abspath(folder) for folder in sys.path],
            directory=os.getcwd(),
            registered=pickling.registrations(),
            source=source,
            policies={name: pickling.dumps((module.config_values, module.spaces)) for name, module in policies.items()},
            lineup=pickling.dumps(lineup),
            shares=[dataclasses.replace(settings, num_envs=len(envs), first_env=int(envs[0])) for envs in shares],
            seed=self._setup.config.seed,
            strict=self._accelerator.strict,
        )

    def sync(self) -> None:
        self._weights.update()

    def sample(self) -> Sample:
        pool, log = self._pool, self._setup.log
        fragments, version = self._streamed(pool) if isinstance(pool, StreamingPool) else self._in_step()
        log("policy_lag", self._weights.version - version)
        log("worker_restarts", pool.restarts)
        log("weight_bytes", self._weights.shared_bytes)
        log("fragment_bytes", pool.received_bytes)
        self._weights.shared_bytes = pool.received_bytes = 0
        return Sample.joined(fragments)

    def _streamed(self, pool: StreamingPool) -> tuple[list[Sample], float]:
        """The first fragments to come, and the mean version of their weights."""
        # The first update may be compiled, and workers would take the compiler's cores for steps that are dropped.
        pauses = self.config.surplus == "pause" or self._accelerator.starting
        fragments = pool.take(self.config.fragment_length, compile=self._accelerator.compile, pauses=pauses)
        for name, total in pool.backlog.totals.items():
            self._setup.log(name, total)
        return [fragment.sample for fragment in fragments], float(np.mean([fragment.version for fragment in fragments]))

    def _in_step(self) -> tuple[list[Sample], float]:
        """A fragment of each worker, and the version of their weights."""
        asked_at = self._ask() if self._asked_at is None else self._asked_at
        try:
            fragments = self._collect()
        finally:
            self._asked_at = self._fragments = None
        if self.config.overlap:
            self._ask()
        return fragments, asked_at

    def _ask(self) -> int:
        self._pool.begin_sampling(self.config.fragment_length, compile=self._accelerator.compile)
        self._asked_at = self._weights.version
        return self._asked_at

    def _collect(self) -> list[Sample]:
        """Wait for the fragments under way, if any are. After that the workers are free for other requests."""
        if self._asked_at is not None and self._fragments is None:
            self._fragments = self._pool.finish()
        return self._fragments or []

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        self._collect()
        return self._pool.call_envs(pickling.dumps((method, args, kwargs)))

    def state_dict(self) -> dict[str, Any]:
        """A resumed run goes without the fragments that were under way or waiting. Their steps were never counted."""
        self._collect()
        return self._pool.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pool.load_state_dict(state)

    def close(self) -> None:
        self._open.close()
