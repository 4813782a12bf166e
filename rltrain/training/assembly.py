"""Builds the parts that a config selects."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from rltrain.accelerate import Accelerator
from rltrain.accelerate.peers import Peers
from rltrain.accelerate.replay import WORTH_A_RECORD
from rltrain.config.compatibility import check_needs
from rltrain.config.overriding import with_suggestions, with_values
from rltrain.config.problem import DataSize, Problem
from rltrain.config.registry import Registry
from rltrain.config.schema import Config
from rltrain.datasets.dataset import Dataset
from rltrain.errors import UserError
from rltrain.estimation.estimator import Estimator, can_estimate, usual_gamma
from rltrain.persistence.policy_file import PolicyFile
from rltrain.policy.lineup import Agent
from rltrain.policy.module import PolicyModule
from rltrain.policy.rule import names_a_rule
from rltrain.protocols import Company, EnvSource, Runner, RunnerSetup
from rltrain.sampling.evaluation import Evaluator
from rltrain.spaces import Spaces
from rltrain.support.means import Means
from rltrain.support.seeding import derive_seed, global_generators, repeatable_gpu
from rltrain.training.budget import Budget, check_memory, choose_device, choose_threads
from rltrain.training.callbacks import Callback
from rltrain.training.crew.learner import SharedLearner
from rltrain.training.crew.shares import runner_config, share, with_equal_envs
from rltrain.training.feed import with_dataset
from rltrain.training.handover import Handover
from rltrain.training.inheritance import with_inherited
from rltrain.training.learner import Learner
from rltrain.training.roster import Roster, against_opponent, build_roster
from rltrain.training.self_play import SelfPlay
from rltrain.training.warm_start import steady_statistics, warm_start


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assembly:
    config: Config
    """With all that was chosen on the way."""
    budget: Budget
    runner: Runner
    roster: Roster
    policies: dict[str, PolicyModule]
    """All that act in training: the roster's, and self-play's snapshots."""
    learners: dict[str, Learner]
    evaluator: Evaluator | None
    estimator: Estimator | None
    """In the evaluator's place, for an offline run with no env."""
    callbacks: list[Callback]
    logged: Means
    watched: bool
    """Whether any callback or third party's logger can reach into the run."""


def assemble(
    config: Config,
    stack: contextlib.ExitStack,
    *,
    env: Callable[..., Any] | None = None,
    callbacks: Sequence[Callback] = (),
    stored: Mapping[str, Any] | None = None,
    job: int | None = None,
    chosen: Collection[str] = (),
    peers: Peers | None = None,
    renewal: int = 0,
) -> Assembly:
    """Whatever needs closing goes on `stack`. Nothing is written, so a refusal leaves no trace.

    `stored` is the checkpoint that the run is about to go on from. `job` is its number in a sweep. `chosen` are the
    keys of the user's overrides. Among `peers`, it builds one learner's share, and only the first gets what watches
    the run. A `renewal` gives the envs new seeds.
    """
    rank = peers.rank if peers else 0
    for package, error in Registry(config.plugins).broken.items() if not rank else ():
        logging.getLogger("rltrain").warning("Going on without %s, which failed to import (%s).", package, error)
    starts_warm = bool(config.init_from and not stored)
    saved = PolicyFile(str(config.init_from)) if starts_warm and not names_a_rule(config.init_from) else None
    if saved:
        config = with_inherited(config, saved, {*chosen, *["env.id"] * (env is not None)})
    inherited = saved.hyperparameters() if saved else {} if starts_warm else None
    check_needs(config)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    source, logged = config.env.build(env), Means()
    if hasattr(source, "reserve"):
        stack.callback(source.close)
        config = _with_simulator(config, source)
    if source is not None:
        config = with_suggestions(config, problem_of(config, source.agents(), source, inherited=inherited))
    watched = callbacks or any(part.plugin.package != "rltrain" for part in (*config.callback, *config.logger))
    company: Company = "jobs" if job is not None or peers else "callbacks" if watched else "none"
    config = with_equal_envs(config)
    own = runner_config(config, rank, renewal)
    setup = RunnerSetup(config=own, env=source, log=logged.add, company=company)
    runner: Runner = own.runner.build(setup)
    stack.callback(runner.close)
    online = runner.steps_per_action > 0
    budget = Budget.of(config.stop, online=online)
    if config.dataset.path and online:
        runner = with_dataset(runner, setup)
    problem = problem_of(config, runner.agents(), source, getattr(runner, "data", None), inherited)
    if source is None or problem.data:  # only now is all known, and the runner's settings are past changing
        unset = frozenset(key for key in config.unset if not key.startswith("runner."))
        config = with_suggestions(dataclasses.replace(config, unset=unset), problem)
    estimates = not rank and source is None and problem.data and config.eval.episodes and can_estimate(problem.spaces)
    if estimates and problem.data and job is not None and config.eval.gamma is None:  # the jobs' estimates must compare
        config = with_values(config, {"eval.gamma": usual_gamma(problem.data.longest_episode)})
    config, roster = _settle_hardware(config, runner, problem, stored or {}, job)
    stack.enter_context(repeatable_gpu(derive_seed(config.seed, "globals"), torch.device(config.device)))
    if starts_warm:
        warm_start(config, saved, roster, source)
        for name in roster.trained:
            steady_statistics(roster.modules[name], budget.env_steps + (problem.data.steps if problem.data else 0))
    check_memory(roster.modules.values(), runner.steps_per_action * (getattr(runner, "fragment_length", None) or 0))
    learners = {}
    for name in roster.trained:
        given = roster.modules[name], runner, source if None in roster.policy_of else None, roster.agents_of(name)
        learners[name] = SharedLearner(*given, peers) if peers else Learner(*given)
    for learner in learners.values():
        stack.callback(learner.buffer.close)
        learner.handover = Handover.of(learner.module, budget) if config.init_from else None

    evaluates = not rank and source is not None and config.eval.episodes > 0
    players = against_opponent(config, roster.modules, roster.lineup) if evaluates else None

    callbacks = [] if rank else [*(part.build() for part in config.callback), *callbacks]
    policies, lineup = roster.modules, roster.lineup
    if config.self_play.pool:
        self_play = SelfPlay(config, roster)
        policies, lineup, callbacks = policies | self_play.modules, self_play.lineup, [self_play, *callbacks]
        if runner.steps_per_action < len(lineup.seatings):
            least = len(lineup.seatings) * config.learners
            raise UserError(f"Self-play needs an env for each side. Pass runner.num_envs={least} or more.")
    runner.start(policies, lineup)  # first, so that a simulator that is open already goes to training

    evaluator = None
    if players:
        shared = hasattr(source, "reserve") and _must_share(config, source) and online
        config = _with_final_evaluation_only(config, source.name) if shared else config
        evaluator = Evaluator(config, source, *players, scored=roster.trained, horizon=runner.horizon, shared=shared)
        stack.callback(evaluator.close)
    estimator = None
    if estimates:
        gamma = config.value("algorithm.gamma") if config.eval.gamma is None else config.eval.gamma
        dataset = Dataset(config.dataset, spaces=problem.spaces, plugins=config.plugins)
        estimator = Estimator(dataset, problem.spaces, gamma, config.seed)
    return Assembly(
        config=config,
        budget=budget,
        runner=runner,
        roster=roster,
        policies=policies,
        learners=learners,
        evaluator=evaluator,
        estimator=estimator,
        callbacks=callbacks,
        logged=logged,
        watched=bool(watched or callbacks),
    )


def problem_of(
    config: Config,
    agents: Mapping[Agent, Spaces],
    source: EnvSource | None,
    data: DataSize | None = None,
    inherited: Mapping[str, float] | None = None,
) -> Problem:
    """With several agents, the first stands for all."""
    limits = [config.value("runner.horizon"), source.time_limit if source else config.dataset.time_limit]
    longest = data.longest_episode if data else None
    return Problem(
        spaces=next(iter(agents.values())),
        episode_steps=min(filter(None, limits), default=longest),
        env_steps=Budget.of(config.stop, online=True).env_steps,
        seq_len=config.model.build().seq_len,
        data=data,
        inherited=inherited,
        agents=len(agents),
    )


def _with_simulator(config: Config, source: Any) -> Config:
    """A simulator may be costly to make, so the one that shows its spaces is made as training needs it, and kept."""
    total = config.value("runner.num_envs")
    asked = total and share(total, config.learners)
    count = source.reserve(asked, {}) if config.runner.plugin.name == "local" else source.num_envs
    if count and asked not in (None, count) and "runner.num_envs" not in config.unset:
        raise UserError(
            f"{source.name} has {count} envs of its own, but runner.num_envs={total}. Leave that setting out, or "
            "give the env's factory a parameter num_envs."
        )
    changes: dict[str, Any] = {"runner.num_envs": count * config.learners} if count else {}
    if source.num_envs:
        changes["eval.num_envs"] = min(config.eval.num_envs, source.num_envs)
    if config.device == "auto" and source.device is not None and source.device.type == "cuda":
        changes["device"] = str(source.device)
    return dataclasses.replace(with_values(config, changes), unset=config.unset - set(changes))


def _must_share(config: Config, source: Any) -> bool:
    """Only the attempt shows whether a second simulator can be opened."""
    with global_generators(derive_seed(config.seed, "evaluation")):
        source.reserve(min(config.eval.num_envs, config.eval.episodes), config.eval.env_kwargs)
    return source.only_one


def _with_final_evaluation_only(config: Config, name: str) -> Config:
    """Any other would cut training's open episodes. The final one comes after the last checkpoint."""
    if any(part.plugin.name == "record_video" for part in config.callback):
        raise UserError(f"callback=[record_video] needs a second {name}. Film afterwards: rltrain eval RUN --video")
    logging.getLogger("rltrain").log(
        logging.WARNING if config.eval.every_steps else logging.INFO,
        "There is only one %s, so it is evaluated only at the end, in training's envs%s.",
        *(name, ", and eval.every_steps is left out" if config.eval.every_steps else ""),
    )
    return with_values(config, {"eval.every_steps": None})


def _settle_hardware(
    config: Config, runner: Runner, problem: Problem, stored: Mapping[str, Any], job: int | None
) -> tuple[Config, Roster]:
    """Build on the CPU, choose device and threads by the networks' size, and build again if that means a GPU."""
    torch.set_num_threads(1)

    def build(device: str) -> Roster:
        accelerator = Accelerator(
            device,
            cuda_graphs=config.compile != "false",
            strict=config.compile == "true",
            replay_after=WORTH_A_RECORD if config.compile == "auto" and config.learners == 1 else math.inf,
        )
        return build_roster(config, runner.agents(), accelerator, problem, stored)

    roster = build("cpu")
    device = choose_device(config.device, roster.modules.values(), job and job * config.learners)
    threads = config.threads or (choose_threads(roster.modules.values(), config.learners) if device == "cpu" else 1)
    roster = roster if device == "cpu" else build(device)
    torch.set_num_threads(threads)
    return dataclasses.replace(config, device=device, threads=threads), roster
