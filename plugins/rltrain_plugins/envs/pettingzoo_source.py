"""`env=pettingzoo`: a registered id or a factory, with the parallel or the turn-based (AEC) API."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, flatdim

from rltrain import UserError, setting
from rltrain.distributions import mask_width
from rltrain.errors import require
from rltrain.protocols import Agent, BatchedEnv, EnvRequest
from rltrain.spaces import CENTRAL, MASK, Spaces, space_with_entry
from rltrain_plugins.envs import factories
from rltrain_plugins.envs.coercion import as_meant
from rltrain_plugins.envs.games import ParallelGame, TurnBasedGame
from rltrain_plugins.envs.multi_agent import MultiAgentEnv


@dataclass(kw_only=True)
class PettingZooConfig:
    id: str = setting("mpe2:mpe/simple_spread-v4", "A registry id, module:registry/id, or game.py:factory")
    kwargs: dict[str, Any] = setting({}, "Arguments of the env")
    wrappers: list[Any] = setting([], "Innermost first: module:name or {id: module:name, kwargs: {...}}")
    api: str = setting("auto", "For a registry id; auto prefers parallel", choices=("auto", "parallel", "aec"))
    central_critic: str = setting(
        "none", "What critics also see (MAPPO): state(), or all observations", choices=("none", "state", "joint")
    )


class PettingZooSource:
    time_limit = None

    def __init__(self, config: PettingZooConfig, maker: Callable[..., Any] | None) -> None:
        zoo = require("pettingzoo", extra="pettingzoo")
        self._config, self.name = config, config.id
        registries = {"parallel": zoo.parallel_registry, "aec": zoo.aec_registry}
        registries = registries if config.api == "auto" else {config.api: registries[config.api]}
        self._target = maker or factories.find(
            config.id, lambda: {k: v for r in reversed(registries.values()) for k, v in r.items()}
        )
        self._wrappers = [factories.wrapper(entry, "pettingzoo.utils.wrappers") for entry in config.wrappers]
        env = self._make_one({})
        if not isinstance(env, zoo.AECEnv | zoo.ParallelEnv):
            raise UserError(
                f"The env is a {type(env).__name__}, not a PettingZoo env. For Gymnasium, pass env=gymnasium."
            )
        self._turn_based = isinstance(env, zoo.AECEnv)
        try:
            turns = list((TurnBasedGame if self._turn_based else ParallelGame)(env).start(0))
            self._spaces = self._find_spaces(env, info_masks=any(MASK in turn.info for turn in turns))
        finally:
            env.close()

    def agents(self) -> Mapping[Agent, Spaces]:
        return self._spaces

    def make(self, request: EnvRequest) -> BatchedEnv:
        envs = factories.make_many(lambda: self._make_one(request.kwargs), request.num_envs)
        mode = self._config.central_critic
        central = {"none": None, "state": _state, "joint": self._joint}[mode]
        return MultiAgentEnv(
            envs, self._spaces, request, turn_based=self._turn_based, central=central, joint=mode == "joint"
        )

    def _make_one(self, overlay: Mapping[str, Any]) -> Any:
        kwargs = self._config.kwargs | dict(overlay)
        make = self._target if callable(self._target) else self._target.make
        factories.check_kwargs(make, kwargs, "env")
        env = make(**as_meant(make, kwargs))
        for wrap in self._wrappers:
            env = wrap(env)
        return env

    def _find_spaces(self, env: Any, *, info_masks: bool) -> dict[Agent, Spaces]:
        if not getattr(env, "possible_agents", None):
            raise UserError(f"{self.name} must list every agent that may join in possible_agents.")
        agents = {agent: Spaces(env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents}
        self._widths = {agent: flatdim(spaces.observation) for agent, spaces in agents.items()}
        central = self._central_space(env)
        for agent, spaces in agents.items():
            has_mask = isinstance(spaces.observation, Dict) and MASK in spaces.observation.spaces
            if info_masks and not has_mask and (width := mask_width(spaces.action)):
                spaces = Spaces(space_with_entry(spaces.observation, MASK, MultiBinary(width)), spaces.action, True)
            if central is not None:
                spaces = dataclasses.replace(spaces, observation=space_with_entry(spaces.observation, CENTRAL, central))
            agents[agent] = spaces
        return agents

    def _central_space(self, env: Any) -> Box | None:
        if self._config.central_critic == "joint":
            return Box(-np.inf, np.inf, (sum(self._widths.values()),))
        if self._config.central_critic == "none":
            return None
        try:
            state = np.asarray(env.state())
        except NotImplementedError:
            raise UserError(f"{self.name} has no state(). Pass env.central_critic=joint.") from None
        return Box(0, 255, state.shape, np.uint8) if state.dtype == np.uint8 else Box(-np.inf, np.inf, state.shape)

    def _joint(self, env: Any, latest: Mapping[Agent, np.ndarray]) -> np.ndarray:
        return np.concatenate([latest.get(agent, np.zeros(width)) for agent, width in self._widths.items()])


def _state(env: Any, latest: Mapping[Agent, np.ndarray]) -> np.ndarray:
    return env.state()
