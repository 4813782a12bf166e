"""Builds a run's policies from the mapping of agents in its config."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from rltrain.accelerate import Accelerator
from rltrain.config import typed
from rltrain.config.compatibility import check_needs
from rltrain.config.overriding import with_overrides, with_suggestions
from rltrain.config.problem import Problem
from rltrain.config.registry import Registry
from rltrain.config.schema import Config, PolicyConfig
from rltrain.episodes.columnar import DEFAULT_POLICY
from rltrain.errors import UserError, unknown
from rltrain.persistence.policy_file import PolicyFile, admitted_config
from rltrain.policy.lineup import Agent, Lineup
from rltrain.policy.module import PolicyModule
from rltrain.policy.rule import Rule, names_a_rule
from rltrain.spaces import Spaces

_OF_A_POLICY = ("algorithm", "buffer", "model", "connector", "normalize", "plugins")


@dataclass(frozen=True)
class Roster:
    modules: dict[str, PolicyModule]
    policy_of: dict[Agent, str]
    trained: list[str]

    @property
    def lineup(self) -> Lineup:
        return Lineup([self.policy_of])

    def agents_of(self, policy: str) -> list[Agent]:
        return [agent for agent, name in self.policy_of.items() if name == policy]


def build_roster(
    config: Config,
    agents: Mapping[Agent, Spaces],
    accelerator: Accelerator,
    problem: Problem,
    stored: Mapping[str, Any],
) -> Roster:
    """A policy with settings of its own takes them from the `stored` checkpoint: today's defaults may be others."""
    if None in agents and (config.policies or config.self_play.pool or config.eval.opponent):
        raise UserError(
            "policies, self_play and eval.opponent are for several agents. Pass env=pettingzoo, or drop them."
        )
    policy_of = _configured_mapping(config, agents) if config.policies else _default_mapping(config, agents)
    modules, trained = {}, []
    for name in dict.fromkeys(policy_of.values()):
        first, *others = (agent for agent, policy in policy_of.items() if policy == name)
        for other in (other for other in others if agents[other] != agents[first]):
            raise UserError(
                f"Policy '{name}' is shared by agents with unlike spaces: '{first}' has {agents[first]}, and '{other}' "
                f"has {agents[other]}. Give '{other}' a policy of its own."
            )
        entry = config.policies.get(name, PolicyConfig())
        written = [config.references.get(("policies", name, "overrides", i), o) for i, o in enumerate(entry.overrides)]
        entry = dataclasses.replace(entry, overrides=written)
        if name in stored.get("policies", ()) and (entry.algorithm or entry.overrides or entry.load):
            modules[name] = PolicyModule(name, _as_stored(stored, name, config), agents[first], accelerator)
        else:
            own_problem = dataclasses.replace(problem, spaces=agents[first], agents=1 + len(others))
            modules[name] = build_policy(name, entry, config, first, own_problem, accelerator)
        if modules[name].algorithm.learns and not (bool(entry.load) if entry.frozen is None else entry.frozen):
            check_needs(modules[name].config)
            trained.append(name)
    if not trained:
        raise UserError("No policy of this run learns. Choose an algorithm that does, or unfreeze a policy.")
    return Roster(modules, policy_of, trained)


def against_opponent(
    config: Config, modules: Mapping[str, PolicyModule], lineup: Lineup
) -> tuple[dict[str, PolicyModule], Lineup]:
    """Each agent in turn against any `eval.opponent`, which names an algorithm (such as `random`), a run or a rule."""
    if not config.eval.opponent:
        return dict(modules), lineup
    opponent, everyone, rival = str(config.eval.opponent), dict(modules), {}
    is_algorithm = Registry(config.plugins).find("algorithm", opponent) is not None
    entry = PolicyConfig(algorithm=opponent) if is_algorithm else PolicyConfig(load=opponent)
    for agent, policy in lineup.seatings[0].items():
        name = rival[agent] = f"opponent {agent}"
        spaces, accelerator = modules[policy].spaces, modules[policy].accelerator
        if names_a_rule(opponent):
            everyone[name] = Rule(name, opponent, config, spaces, accelerator)
        else:
            everyone[name] = build_policy(name, entry, config, agent, Problem(spaces=spaces), accelerator)
    return everyone, Lineup(lineup.one_against_the_rest(rival))


def build_policy(
    name: str, entry: PolicyConfig, config: Config, agent: Agent, problem: Problem, accelerator: Accelerator
) -> PolicyModule:
    overrides = [*([f"algorithm={entry.algorithm}"] if entry.algorithm else []), *entry.overrides]
    if not entry.load:
        if overrides:
            config = with_overrides(typed.to_dict(config), overrides)
            config = with_suggestions(config, dataclasses.replace(problem, seq_len=config.model.build().seq_len))
        return PolicyModule(name, config, problem.spaces, accelerator)
    saved = PolicyFile(entry.load)
    source = saved.policy_for(agent)
    config = _with_policy_of(with_overrides(saved.config_values(source), overrides), config)
    module = PolicyModule(name, config, problem.spaces, accelerator)
    saved.initialize(module, source, hyperparameters=entry.frozen is not False)
    return module


def _with_policy_of(source: Config, config: Config) -> Config:
    return dataclasses.replace(config, **{name: getattr(source, name) for name in _OF_A_POLICY})


def _as_stored(stored: Mapping[str, Any], name: str, config: Config) -> Config:
    """The run's plugin files may have moved since. A loaded policy has its own."""
    saved = stored["policies"][name]
    own = config.plugins if not config.policies[name].load else None
    return typed.from_dict(admitted_config(saved, stored["path"], own))


def _default_mapping(config: Config, agents: Mapping[Agent, Spaces]) -> dict[Agent, str]:
    """Agents with equal spaces share a policy, which takes the name of the first of them."""
    if not config.share_policies and None not in agents:
        return {agent: str(agent) for agent in agents}
    leaders: list[Agent] = []
    policy_of = {}
    for agent, spaces in agents.items():
        leaders += [] if any(agents[leader] == spaces for leader in leaders) else [agent]
        policy_of[agent] = str(next(leader for leader in leaders if agents[leader] == spaces))
    return policy_of if len(leaders) > 1 else dict.fromkeys(agents, DEFAULT_POLICY)


def _configured_mapping(config: Config, agents: Mapping[Agent, Spaces]) -> dict[Agent, str]:
    """An agent goes to the first policy with a pattern that matches it."""
    patterns = [(pattern, name) for name, entry in config.policies.items() for pattern in entry.agents or [name]]
    for pattern, name in patterns:
        if not any(fnmatchcase(str(agent), pattern) for agent in agents):
            raise unknown(f"agent in policies.{name}:", pattern, map(str, agents))
    policy_of = {}
    for agent in agents:
        matches = [name for pattern, name in patterns if fnmatchcase(str(agent), pattern)]
        if not matches:
            raise UserError(
                f"Agent '{agent}' has no policy. Add it to one, or pass \"policies.rest.agents=['*']\" last."
            )
        policy_of[agent] = matches[0]
    for name in (name for name in config.policies if name not in policy_of.values()):
        raise UserError(f"Policy '{name}' has no agent: earlier policies take all that it matches. List it first.")
    return policy_of
