"""One policy's share of the envs: its actor, its tape and its episodes' statistics."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from rltrain.accelerate import Accelerator
from rltrain.episodes.columnar import Episodes
from rltrain.errors import NonFiniteError, UserError
from rltrain.policy.actor import Actor
from rltrain.policy.lineup import Agent, Seat
from rltrain.policy.module import PolicyModule
from rltrain.protocols import Arrivals
from rltrain.sampling.episode_stats import EpisodeStats, info_metrics, read_info
from rltrain.sampling.settings import SamplerSettings
from rltrain.sampling.tape import Tape
from rltrain.spaces import check_choices, space_tree, split_mask
from rltrain.support.seeding import derive_seed
from rltrain.trees import Tree, all_finite, assign, leaves, tree_map


class Lane:
    def __init__(
        self,
        module: PolicyModule,
        seats: Sequence[Seat],
        settings: SamplerSettings,
        accelerator: Accelerator,
        earlier: Actor | None,
        *,
        agents: Sequence[Agent],
        turn_based: bool,
        env_name: str,
        seed: int,
    ) -> None:
        self.policy, self._env_name = module.name, env_name
        self._no_done_at_end, self._first_id = settings.no_done_at_end, settings.stream << 40
        metrics, soft_horizon = info_metrics(settings.info_metrics), settings.horizon if settings.soft_horizon else None
        columns = module.columns | {f"metric.{key}": np.zeros(0) for key in metrics}
        self._agents = None if None in agents else np.fromiter((agent for _, agent in seats), object)
        if self._agents is not None:
            columns["games"] = np.zeros((0, 2), np.int64)
        explores = settings.explore or not module.algorithm.learns
        rng = np.random.default_rng(derive_seed(seed, module.name, "actor")) if explores else None
        self._slots = len(seats)
        self._rows = len({env for env, _ in seats}) if turn_based else len(seats)
        self.actor = earlier or Actor(
            module, self._rows, accelerator, rng, None if self._agents is None else len(seats)
        )
        self.actor.restart(rng)
        self._tape = Tape(
            columns, slots=len(seats), lookback=module.lookback, soft_horizon=soft_horizon, first_id=self._first_id
        )
        numbers = {agent: number for number, agent in enumerate(agents)}
        labels = np.array([(settings.first_env + env, numbers[agent]) for env, agent in seats])
        self._stats = EpisodeStats(labels, metrics, soft_horizon)
        self.parts: dict[str, Any] = {"actor": self.actor, "tape": self._tape, "stats": self._stats}
        self._info_columns = [name for name in columns if name.startswith(("infos", "metric."))]
        self._inputs = [name for name in self.actor.inputs if name in columns]
        self._masked = split_mask(columns["obs"])[1] is not None
        kinds = {type(leaf) for leaf in leaves(space_tree(module.spaces.observation))}
        self._choices = module.spaces.observation if kinds & {Discrete, MultiDiscrete} else None
        self._continuous = any(leaf.dtype.kind == "f" for leaf in leaves(columns["actions"]))

    def receive(self, arrivals: Arrivals) -> None:
        tape, inputs = self._tape, self.actor.inputs
        tape.append(arrivals)
        if arrivals.games is not None:
            tape.columns["games"][tape.newest] = arrivals.games
        # More rows than the actor has are the finals of a turn-based game, which nobody acts on.
        if (count := len(arrivals.slots)) <= self._rows and self.actor.noise:
            self.actor.noise.renew(arrivals.first)
        if "first" in inputs and count <= self._rows:
            inputs["first"][:count] = arrivals.first
            if "slots" in inputs:
                inputs["slots"][:count], inputs["slots"][count:] = arrivals.slots, self._slots
        for name in self._info_columns:
            assert arrivals.infos is not None
            self._store_infos(name, arrivals.infos)
        if self._masked and len(arrivals.slots):
            self._check_mask(arrivals)

    def act(self) -> Tree:
        columns, rows, inputs = self._tape.columns, self._tape.newest, self.actor.inputs
        count = rows.stop - rows.start
        if not count:
            return None
        for name in self._inputs:
            _copy_rows(inputs[name], columns[name], rows)
        outputs = self.actor()
        if count < self._rows:
            outputs = tree_map(lambda values: values[:count], outputs)
        for name, values in outputs.items():
            if name != "env_actions":
                assign(columns[name], rows, values)
        if self._continuous and not all_finite(outputs["actions"]):
            self._check_env(tree_map(lambda column: column[: self._tape.size], columns))
            raise self._bad_action()
        return tree_map(np.ndarray.copy, outputs["env_actions"])  # an env may keep its action

    def _bad_action(self) -> NonFiniteError:
        return NonFiniteError(f"Policy '{self.policy}' chose a NaN or infinite action. Lower the learning rate.")

    def cut(self) -> tuple[Episodes, dict[str, np.ndarray] | None]:
        episodes, plan = self._tape.cut(self.policy)
        self._check(episodes)
        if self._agents is not None:
            games, env_t = episodes.columns.pop("games").T
            episodes.columns["env_t"] = env_t.copy()
            episodes.ids, episodes.agents = self._first_id + games[episodes.starts], self._agents[plan.slots]
        if self._no_done_at_end:
            ended = episodes.terminated | episodes.truncated
            episodes = dataclasses.replace(episodes, terminated=np.zeros_like(ended), truncated=ended)
        return episodes, self._stats.add(episodes, plan) if len(episodes) else None

    def _check(self, episodes: Episodes) -> None:
        self._check_env(episodes.columns)
        if self._choices is not None:  # final observations aside, which real envs let stray
            check_choices(self._choices, episodes.columns["obs"], episodes.step_rows)

    def _store_infos(self, name: str, infos: Sequence[Mapping[str, Any]]) -> None:
        kind, _, key = name.partition(".")
        column = self._tape.columns[name][self._tape.newest]
        for row, info in enumerate(infos):
            value = read_info(info, key, math.nan if kind == "metric" else 0.0) if key else copy.deepcopy(info)
            try:
                column[row] = value
            except TypeError, ValueError:
                raise UserError(f"info['{key}'] is {value!r}, not numbers of shape {column.shape[1:]}.") from None

    def _check_mask(self, arrivals: Arrivals) -> None:
        for mask in leaves(split_mask(arrivals.obs)[1]):
            able = mask.reshape(len(mask), -1).any(axis=1) | arrivals.terminated | arrivals.truncated
            if not able.all():
                whom = "" if self._agents is None else f" to agent '{self._agents[arrivals.slots[able.argmin()]]}'"
                raise UserError(
                    f"{self._env_name} gave an action mask with no legal action{whom}. Allow one, or end the episode."
                )

    def _check_env(self, columns: Mapping[str, Tree]) -> None:
        for name, noun in (("obs", "observation"), ("rewards", "reward")):
            if not all_finite(columns[name]):
                raise NonFiniteError(f"The env {self._env_name} returned a NaN or infinite {noun}. Fix the env.")


def _copy_rows(target: Tree, column: Tree, rows: slice) -> None:
    if type(target) is np.ndarray:
        target[: rows.stop - rows.start] = column[rows]
    else:
        tree_map(lambda part, source: _copy_rows(part, source, rows), target, column)
