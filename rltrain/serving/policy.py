"""Acting with a trained policy."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, Space, Tuple

from rltrain.accelerate import Accelerator
from rltrain.accelerate.replay import WORTH_A_RECORD
from rltrain.distributions import Categorical
from rltrain.errors import NonFiniteError, UserError, unknown
from rltrain.persistence.policy_file import PolicyFile
from rltrain.persistence.trust import trusting
from rltrain.policy.actor import Actor
from rltrain.policy.lineup import Agent
from rltrain.policy.module import PolicyModule
from rltrain.policy.normalization import RewardScaler
from rltrain.sampling.episode_stats import read_info
from rltrain.spaces import CENTRAL, MASK, with_entry, with_mask, without_central, write_observation
from rltrain.trees import Tree, all_finite, tree_map

_MOST_ACTORS = 16  # each size of batch needs one


class Policy:
    """Raw observations in, env-ready actions out. It remembers each agent's episode so far, until `reset`.

    Every method also takes a batch of observations, on a first axis. Each of its rows is then an episode of its own.
    """

    def __init__(
        self,
        modules: Mapping[str, PolicyModule],
        policy_of: Mapping[Agent, str],
        *,
        explore: bool = False,
        seed: int | None = None,
    ) -> None:
        self.modules, self.policy_of = modules, policy_of
        self._explore, self._rng = explore, np.random.default_rng(seed)
        self._actors: dict[tuple[Agent, int, bool], Actor] = {}
        self._running: dict[Agent, Actor] = {}
        """The actor that holds each agent's open episodes."""

    def reset(self, rows: Any = None) -> None:
        """Start a new episode: clear memory and lookback. `rows` picks some of a batch, as a mask or as indices."""
        for actor in self._running.values():
            if "first" in actor.inputs:
                actor.inputs["first"][... if rows is None else rows] = True
        for module in self.modules.values():
            module.accelerator.epoch += 1

    def act(
        self,
        obs: Tree,
        *,
        agent: Agent = None,
        reward: Any = None,
        info: Mapping[str, Any] | None = None,
        explore: bool | None = None,
    ) -> Tree:
        """`reward` is what the previous action earned. It and `info` are needed only by a policy that reads them.

        With `explore`, the action is sampled as in training. By default that is as the policy was loaded.
        """
        actor, rows = self._shown(obs, agent, reward, info, self._explore if explore is None else explore)
        actions = tree_map(lambda actions: actions.copy()[rows], actor()["env_actions"])
        if "first" in actor.inputs:
            actor.inputs["first"][:] = False
        return actions

    def value(
        self, obs: Tree, *, agent: Agent = None, reward: Any = None, info: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """The critic's discounted return from here on, in the env's units. Ask before `act`: memory does not move."""
        module = self._module(agent)
        if without_central(module.spaces.observation) != module.spaces.observation:
            raise UserError("This policy's critic needs the central state, which a loaded policy does not get.")
        values, rows = self._ask("state_values", "critic", obs, agent, reward, info)
        for factor in (part.factor() for part in module.pipeline.modules() if isinstance(part, RewardScaler)):
            values = torch.where(factor > 0, values / factor, 0)
        return values.numpy(force=True)[rows]

    def probabilities(
        self, obs: Tree, *, agent: Agent = None, reward: Any = None, info: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """Of each discrete choice when it explores, on the last axis. Ask before `act`: memory does not move."""
        distribution, rows = self._ask("action_distribution", "action probabilities", obs, agent, reward, info)
        if not isinstance(distribution, Categorical):
            raise UserError(
                f"Only discrete actions have probabilities, and these are {self._module(agent).spaces.action}. To see "
                "their spread, draw some with policy.act(obs, explore=True)."
            )
        return distribution.log_probs.exp().numpy(force=True)[rows]

    def _ask(self, method: str, what: str, obs: Tree, agent: Agent, reward: Any, info: Any) -> tuple[Any, Any]:
        module = self._module(agent)
        if getattr(module.algorithm, method, None) is None:
            raise UserError(f"{module.config.algorithm} has no {what} to show: it lacks the method {method}.")
        actor, rows = self._shown(obs, agent, reward, info, self._explore)
        with torch.no_grad():
            return getattr(module.algorithm, method)(actor.peek()), rows

    def _module(self, agent: Agent) -> PolicyModule:
        if agent is None and None not in self.policy_of:
            raise UserError(f"This run has several agents. Call policy.act(obs, agent={next(iter(self.policy_of))!r}).")
        if agent not in self.policy_of:
            raise unknown("agent", str(agent), map(str, self.policy_of))
        return self.modules[self.policy_of[agent]]

    def _shown(self, obs: Tree, agent: Agent, reward: Any, info: Any, explore: bool) -> tuple[Actor, Any]:
        """The actor with its inputs filled in, and the index that takes its results to the shape that was given."""
        spaces = self._module(agent).spaces
        batch = _batch_of(obs, spaces.observation)
        actor, rows = self._actor(agent, batch[0] if batch else 1, explore), ... if batch else 0
        inputs = actor.inputs
        if spaces.mask_from_info:
            obs = with_mask(obs, info)
            obs[MASK] = obs[MASK].reshape(*batch, -1)
        if isinstance(inputs["obs"], dict) and CENTRAL in inputs["obs"]:
            obs = with_entry(obs, CENTRAL, tree_map(lambda unused: unused[rows], inputs["obs"][CENTRAL]))
        write_observation(inputs["obs"], rows, obs, spaces.observation, batch)
        if not all_finite(inputs["obs"]):
            raise NonFiniteError("The observation holds a NaN or an infinity, so any action would be arbitrary.")
        for name in inputs:
            if name == "rewards" and not inputs["first"].all():
                inputs[name][rows] = _required(reward, "reward")
            elif name.startswith("infos."):
                inputs[name][rows] = read_info(_required(info, "info"), name.removeprefix("infos."), 0.0)
        return actor, rows

    def _actor(self, agent: Agent, rows: int, explore: bool) -> Actor:
        running, key = self._running.get(agent), (agent, rows, explore)
        if (actor := self._actors.get(key)) is None:
            module = self._module(agent)
            rng = self._rng if explore or not module.algorithm.learns else None
            if len(self._actors) > _MOST_ACTORS + len(self.policy_of):
                del self._actors[next(iter(self._actors))]
            actor = self._actors[key] = Actor(module, rows, module.accelerator, rng)
        if actor is not running and "first" in actor.inputs:
            if running is None or running.inputs["first"].all():
                actor.inputs["first"][:] = True
            elif len(running.inputs["first"]) == rows:
                actor.take_over(running)
            else:
                raise UserError("This policy has memory, so a batch keeps its size. To change it, call policy.reset().")
        self._running[agent] = actor
        return actor


def _batch_of(obs: Tree, space: Space) -> tuple[int, ...]:
    """The length of the first axis, if the observation has one more than its space."""
    while isinstance(space, Dict | Tuple):
        keys = [key for key in space.spaces if key not in (MASK, CENTRAL)] if isinstance(space, Dict) else [0]
        is_added = keys == ["observation"] and not (isinstance(obs, Mapping) and "observation" in obs)
        try:
            obs, space = obs if is_added else obs[keys[0]], space.spaces[keys[0]]  # type: ignore[index]
        except LookupError, TypeError:
            return ()
    shape = obs.shape if hasattr(obs, "shape") else np.asarray(obs, object).shape
    return tuple(shape[:1]) if len(shape) == len(space.shape or ()) + 1 else ()


def _required(value: Any, name: str) -> Any:
    if value is None:
        raise UserError(f"This policy reads the env's {name}. Call policy.act(obs, {name}={name}).")
    return value


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    explore: bool = False,
    seed: int | None = None,
    device: str = "cpu",
    compile: bool | None = None,
    plugins: Sequence[str] | None = None,
    trust: bool = False,
) -> Policy:
    """The policy of a run, or of a file in it such as `best.zip`. It acts greedily unless `explore` is set.

    `compile=True` is fastest, after a wait. By default acting is replayed from a record, and with `False` it is eager.
    `plugins` replaces the run's local plugin files, where those have moved or are to count as edited. `trust` lets
    somebody else's policy run the code that it names.
    """
    saved = PolicyFile(run_dir)
    replay_after = WORTH_A_RECORD if compile is None else math.inf
    accelerator = Accelerator(device, compile=bool(compile), cuda_graphs=bool(compile), replay_after=replay_after)
    with trusting(trust):
        modules = saved.modules(accelerator, plugins)
    return Policy(modules, saved.policy_of, explore=explore, seed=seed)
