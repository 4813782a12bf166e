"""Acting with a trained policy."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.accelerate import Accelerator
from rltrain.errors import NonFiniteError, UserError, unknown
from rltrain.persistence.policy_file import PolicyFile
from rltrain.persistence.trust import trusting
from rltrain.policy.actor import Actor
from rltrain.policy.lineup import Agent
from rltrain.policy.module import PolicyModule
from rltrain.sampling.episode_stats import read_info
from rltrain.spaces import CENTRAL, with_entry, with_mask, write_observation
from rltrain.trees import Tree, all_finite, tree_map


class Policy:
    """Raw observations in, env-ready actions out. It remembers each agent's episode so far, until `reset`."""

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
        self._actors: dict[Agent, tuple[PolicyModule, Actor]] = {}
        self._started: set[Agent] = set()

    def reset(self) -> None:
        """Start a new episode: clear memory and lookback."""
        self._started.clear()
        for module in self.modules.values():
            module.accelerator.epoch += 1

    def act(
        self, obs: Tree, *, agent: Agent = None, reward: float | None = None, info: Mapping[str, Any] | None = None
    ) -> Tree:
        """`reward` is what the previous action earned. It and `info` are needed only by a policy that reads them."""
        module, actor = self._actors.get(agent) or self._add_actor(agent)
        inputs, spaces, first = actor.inputs, module.spaces, agent not in self._started
        obs = with_mask(obs, info) if spaces.mask_from_info else obs
        if isinstance(inputs["obs"], dict) and CENTRAL in inputs["obs"]:
            obs = with_entry(obs, CENTRAL, tree_map(lambda unused: unused[0], inputs["obs"][CENTRAL]))
        write_observation(inputs["obs"], 0, obs, spaces.observation)
        if not all_finite(inputs["obs"]):
            raise NonFiniteError("The observation holds a NaN or an infinity, so any action would be arbitrary.")
        for name in inputs:
            if name == "first":
                inputs[name][0] = first
            elif name == "rewards" and not first:
                inputs[name][0] = _required(reward, "reward")
            elif name.startswith("infos."):
                inputs[name][0] = read_info(_required(info, "info"), name.removeprefix("infos."), 0.0)
        self._started.add(agent)
        return tree_map(lambda actions: actions.copy()[0], actor()["env_actions"])

    def _add_actor(self, agent: Agent) -> tuple[PolicyModule, Actor]:
        if agent is None and None not in self.policy_of:
            raise UserError(f"This run has several agents. Call policy.act(obs, agent={next(iter(self.policy_of))!r}).")
        if agent not in self.policy_of:
            raise unknown("agent", str(agent), map(str, self.policy_of))
        module = self.modules[self.policy_of[agent]]
        rng = self._rng if self._explore or not module.algorithm.learns else None
        return self._actors.setdefault(agent, (module, Actor(module, 1, module.accelerator, rng)))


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
    compile: bool = False,
    plugins: Sequence[str] | None = None,
    trust: bool = False,
) -> Policy:
    """The policy of a run, or of a file in it such as `best.zip`. It acts greedily unless `explore` is set.

    `plugins` replaces the run's local plugin files, where those have moved or are to count as edited. `trust` lets
    somebody else's policy run the code that it names.
    """
    saved = PolicyFile(run_dir)
    with trusting(trust):
        modules = saved.modules(Accelerator(device, compile=compile, cuda_graphs=compile), plugins)
    return Policy(modules, saved.policy_of, explore=explore, seed=seed)
