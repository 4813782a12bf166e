"""How long a run is: its stop conditions, and what follows from its length and size."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

import psutil
import torch

from rltrain.config.schema import Config, StopConfig
from rltrain.errors import UserError
from rltrain.policy.module import PolicyModule
from rltrain.trees import leaves

_COMPILE_SECONDS, _LOOP_SECONDS = 12.0, 8.0  # a cold compile, about, and what a memory model adds to it
HEAD_START = 0.1
"""A run that compiles meanwhile begins to after this share of its wait, so that a very short run never does."""
_ENV_SECONDS = 2e-5  # a step of Box2D or MuJoCo
_THREAD_WORK = 4_000_000  # rows times weights of an update that keep one thread busy; above that a GPU pays too


@dataclass(frozen=True)
class Budget:
    """The most that a run may spend of each. What has no limit is infinite."""

    env_steps: float
    updates: float
    seconds: float

    @classmethod
    def of(cls, stop: StopConfig, *, online: bool) -> Budget:
        """The default budget applies only where the user set no stop condition."""
        env_steps, updates = stop.env_steps, stop.updates
        if env_steps and not online:
            raise UserError(
                f"This runner steps no env, so stop.env_steps would never be met. Use stop.updates={env_steps}."
            )
        if not (env_steps or updates or stop.seconds or stop.episode_return is not None):
            env_steps, updates = (stop.default_steps, None) if online else (None, stop.default_steps)
        return cls(env_steps or math.inf, updates or math.inf, stop.seconds or math.inf)

    def reached(self, env_steps: int, updates: int, seconds: float) -> str | None:
        if env_steps >= self.env_steps:
            return "env_steps"
        return "updates" if updates >= self.updates else "seconds" if seconds >= self.seconds else None

    def progress(self, env_steps: int, updates: int, seconds: float) -> float:
        """From 0 to 1. The clock counts only where nothing else does, so that a seed reproduces wherever it can."""
        if self.env_steps == self.updates == math.inf:
            return seconds / self.seconds
        return max(env_steps / self.env_steps, updates / self.updates)


def check_memory(modules: Iterable[PolicyModule], fragment_steps: int) -> None:
    """Sizes that are each within their limits can still multiply to more than the machine has."""
    limit = psutil.virtual_memory().total
    for module in modules:
        row = 64 + sum(leaf.itemsize * math.prod(leaf.shape[1:]) for leaf in leaves(module.columns))
        frames = max(len(view.shifts) for view in module.pipeline.views.values())
        for what, size, keys in (
            ("A fragment", fragment_steps * row, "runner.num_envs or runner.fragment_length"),
            ("A batch", module.batch_size * row * frames, "algorithm.batch_size"),
        ):
            if size > limit:
                raise UserError(
                    f"{what} would take {size / 1e9:,.0f} GB, and the limit is this machine's {limit / 1e9:,.0f} GB. "
                    f"Lower {keys}."
                )


def _work(module: PolicyModule) -> int:
    rows = module.batch_size * module.algorithm.rows_per_step
    return rows * sum(weight.numel() for weight in module.parameters())


def choose_threads(modules: Iterable[PolicyModule], learners: int = 1) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // learners, 8, max(map(_work, modules)) // (_THREAD_WORK * learners)))


def choose_device(requested: str, modules: Iterable[PolicyModule], job: int | None = None) -> str:
    """The jobs of a sweep take the GPUs in turn."""
    if requested == "auto":
        requested = "cuda" if max(map(_work, modules)) >= _THREAD_WORK and torch.cuda.is_available() else "cpu"
    if requested == "cuda" and job is not None and (count := torch.cuda.device_count()) > 1:
        return f"cuda:{job % count}"
    return requested


def compiles_meanwhile(config: Config, modules: Iterable[PolicyModule]) -> bool:
    """Whether a run that waits can spare a core to compile its records. Memory models' are unrolled, and of no use."""
    if config.learners > 1 or config.device != "cpu":
        return False
    return all(
        not module.model.seq_len and (config.threads == 1 or _work(module) < 4 * _THREAD_WORK) for module in modules
    )


def compile_after(config: Config, budget: Budget, modules: Iterable[PolicyModule], steps_per_action: int) -> float:
    """The number of updates after which to compile: 0, infinity, or a wait for a run that a return may end.

    It depends on the config alone, never on timing or on the cache, so that a seed reproduces.
    """
    if config.compile != "auto":
        return 0 if config.compile == "true" else math.inf
    modules = list(modules)
    updates_per_step = sum(module.algorithm.updates_per_step for module in modules)
    # Seconds that compiling saves on each update, and on the acting between two updates.
    phases = max(sum(len(step.phases) for step in module.setup.steps) for module in modules)
    saving = 7e-4 * phases + max(map(_work, modules)) * 3e-11
    acting = modules[0].accelerator.eager_acting_seconds
    saving += acting / (steps_per_action * updates_per_step) if steps_per_action else 0
    # A memory model repeats its operations for each step of a sequence, in an eager update.
    unrolled = max((module.model.seq_len or 0) + module.model.burn_in for module in modules)
    cost = _COMPILE_SECONDS + _LOOP_SECONDS * bool(unrolled)
    break_even = cost / (saving + 4e-4 * unrolled)
    updates = min(budget.updates, budget.env_steps * updates_per_step)
    if updates < break_even or budget.seconds < 2 * cost:
        return math.inf
    if config.stop.episode_return is None:
        return 0
    if not compiles_meanwhile(config, modules):
        return break_even
    # Until the other process is done, about. An update and its acting take half as long again as compiling saves.
    return cost / (1.5 * saving + (_ENV_SECONDS / updates_per_step if steps_per_action else 0))
