"""Steps envs with policies, and returns whole fragments."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rltrain.accelerate import Accelerator
from rltrain.episodes.columnar import Episodes
from rltrain.errors import NonFiniteError, UserError
from rltrain.policy_module import PolicyModule
from rltrain.protocols import Agent, Arrivals, EnvRequest, EnvSource, Sample
from rltrain.sampling.actor import Actor
from rltrain.sampling.episode_stats import EpisodeStats, info_metrics, read_info
from rltrain.sampling.tape import Tape
from rltrain.seeding import derive_seed
from rltrain.spaces import split_mask
from rltrain.trees import Tree, assign, leaves, tree_map


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    num_envs: int
    explore: bool = True
    horizon: int | None = None
    soft_horizon: bool = False
    no_done_at_end: bool = False
    info_metrics: Mapping[str, Any] = field(default_factory=dict)
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    stream: int = 0
    """Samplers that feed one buffer need different streams, which keeps their episode ids apart."""


class Sampler:
    def __init__(
        self,
        source: EnvSource,
        policies: Mapping[str, PolicyModule],
        groups: Mapping[str, Sequence[Agent]],
        settings: SamplerSettings,
        accelerator: Accelerator,
    ) -> None:
        self._policies, self._groups, self._settings, self._accelerator = policies, groups, settings, accelerator
        self._env_name = source.name
        reads_infos = any(name.startswith("infos") for policy in groups for name in policies[policy].columns)
        request = EnvRequest(
            num_envs=settings.num_envs,
            groups=list(groups.values()),
            horizon=None if settings.soft_horizon else settings.horizon,
            infos=reads_infos or bool(info_metrics(settings.info_metrics)),
            kwargs=settings.env_kwargs,
        )
        self.envs = source.make(request)
        self._lanes: list[_Lane] = []

    def reset(self, seed: int) -> None:
        """Start new episodes in every env."""
        self._lanes = [
            _Lane(self._policies[name], agents, self._settings, self._accelerator, self._env_name, seed)
            for name, agents in self._groups.items()
        ]
        for arrivals in self.envs.reset(derive_seed(seed, "envs")):
            self._lanes[arrivals.group].receive(arrivals)

    def sample(self, ticks: int) -> Sample:
        """Step every env `ticks` times."""
        lanes, envs, steps_before = self._lanes, self.envs, self.envs.env_steps
        for _ in range(ticks):
            for arrivals in envs.step([lane.act() for lane in lanes]):
                lanes[arrivals.group].receive(arrivals)
        episodes, finished = {}, {}
        for lane in lanes:
            episodes[lane.policy], ended = lane.cut()
            if ended is not None:
                finished[lane.policy] = ended
        return Sample(episodes, finished, envs.env_steps - steps_before)

    def state_dict(self) -> dict[str, Any]:
        lanes = [{name: part.state_dict() for name, part in lane.parts.items()} for lane in self._lanes]
        return {"envs": self.envs.state_dict(), "lanes": lanes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.envs.load_state_dict(state["envs"])
        for lane, saved in zip(self._lanes, state["lanes"], strict=True):
            for name, part in lane.parts.items():
                part.load_state_dict(saved[name])


class _Lane:
    """One policy's share of the envs: its actor, its tape and its episodes' statistics."""

    def __init__(
        self,
        module: PolicyModule,
        agents: Sequence[Agent],
        settings: SamplerSettings,
        accelerator: Accelerator,
        env_name: str,
        seed: int,
    ) -> None:
        self.policy, self._module, self._env_name = module.name, module, env_name
        self._no_done_at_end = settings.no_done_at_end
        slots, metrics = settings.num_envs * len(agents), info_metrics(settings.info_metrics)
        soft_horizon = settings.horizon if settings.soft_horizon else None
        columns = module.columns | {f"metric.{key}": np.zeros(0) for key in metrics}
        rng = np.random.default_rng(derive_seed(seed, module.name, "actor")) if settings.explore else None
        self._actor = Actor(module, slots, accelerator, rng)
        self._tape = Tape(
            columns, slots=slots, lookback=module.lookback, soft_horizon=soft_horizon, first_id=settings.stream << 40
        )
        self._stats = EpisodeStats(slots, metrics, soft_horizon)
        self.parts: dict[str, Any] = {"actor": self._actor, "tape": self._tape, "stats": self._stats}
        self._info_columns = [name for name in columns if name.startswith(("infos", "metric."))]
        self._inputs = [name for name in self._actor.inputs if name in columns]
        self._masked = split_mask(columns["obs"])[1] is not None
        self._continuous = any(leaf.dtype.kind == "f" for leaf in leaves(columns["actions"]))

    def receive(self, arrivals: Arrivals) -> None:
        tape = self._tape
        tape.append(arrivals)
        if "first" in self._actor.inputs:
            self._actor.inputs["first"][: len(arrivals.first)] = arrivals.first
        for name in self._info_columns:
            assert arrivals.infos is not None
            self._store_infos(name, arrivals.infos)
        if self._masked:
            self._check_mask(arrivals)

    def act(self) -> Tree:
        columns, rows, inputs = self._tape.columns, self._tape.newest, self._actor.inputs
        for name in self._inputs:
            _copy_rows(inputs[name], columns[name], rows)
        outputs = self._actor()
        env_actions = outputs.pop("env_actions")
        for name, values in outputs.items():
            assign(columns[name], rows, values)
        if self._continuous and not _finite(outputs["actions"]):
            self._check_env(tree_map(lambda column: column[: self._tape.size], columns))
            raise NonFiniteError(f"Policy '{self.policy}' chose a NaN or infinite action. Lower the learning rate.")
        return env_actions

    def cut(self) -> tuple[Episodes, dict[str, np.ndarray] | None]:
        episodes, plan = self._tape.cut(self.policy)
        self._check_env(episodes.columns)
        if self._no_done_at_end:
            ended = episodes.terminated | episodes.truncated
            episodes = dataclasses.replace(episodes, terminated=np.zeros_like(ended), truncated=ended)
        return episodes, self._stats.add(episodes, plan) if len(episodes) else None

    def _store_infos(self, name: str, infos: Sequence[Mapping[str, Any]]) -> None:
        kind, _, key = name.partition(".")
        column = self._tape.columns[name][self._tape.newest]
        for row, info in enumerate(infos):
            value = read_info(info, key, math.nan if kind == "metric" else 0.0) if key else copy.deepcopy(info)
            try:
                column[row] = value
            except (TypeError, ValueError):
                raise UserError(f"info['{key}'] is {value!r}, not numbers of shape {column.shape[1:]}.") from None

    def _check_mask(self, arrivals: Arrivals) -> None:
        for mask in leaves(split_mask(arrivals.obs)[1]):
            able = mask.reshape(len(mask), -1).any(axis=1) | arrivals.terminated | arrivals.truncated
            if not able.all():
                raise UserError(f"{self._env_name} gave an action mask with no legal action before its episode ended.")

    def _check_env(self, columns: Mapping[str, Tree]) -> None:
        for name, noun in (("obs", "observation"), ("rewards", "reward")):
            if not _finite(columns[name]):
                raise NonFiniteError(f"The env {self._env_name} returned a NaN or infinite {noun}. Fix the env.")


def _finite(values: Tree) -> bool:
    if type(values) is np.ndarray:
        return values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size
    return all(map(_finite, leaves(values)))


def _copy_rows(target: Tree, column: Tree, rows: slice) -> None:
    if type(target) is np.ndarray:
        target[:] = column[rows]
    else:
        tree_map(lambda part, source: _copy_rows(part, source, rows), target, column)
