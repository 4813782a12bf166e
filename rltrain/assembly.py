"""Builds the parts that a config selects."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rltrain import datasets
from rltrain.accelerate import Accelerator
from rltrain.budget import choose_device, choose_threads
from rltrain.config.compatibility import check_needs
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.evaluation import Evaluator
from rltrain.learner import Learner
from rltrain.metrics import Means
from rltrain.persistence.checkpoints import Checkpoints
from rltrain.persistence.policy_file import PolicyFile
from rltrain.persistence.saver import Saver
from rltrain.protocols import Callback, Runner, RunnerSetup
from rltrain.registry import Registry
from rltrain.roster import Roster, build_roster
from rltrain.run import Run
from rltrain.self_play import SelfPlay


def assemble(
    config: Config,
    directory: Path,
    checkpoints: Checkpoints,
    stack: contextlib.ExitStack,
    *,
    env: Callable[..., Any] | None,
    callbacks: Sequence[Callback],
    resuming: bool,
) -> tuple[Run, Runner, Saver]:
    """Whatever needs closing goes on `stack`. Nothing is written, so a refusal leaves no trace."""
    for package, error in Registry(config.plugins).broken.items():
        logging.getLogger("rltrain").warning("Going on without %s, which failed to import (%s).", package, error)
    check_needs(config)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    source, logged = config.env.build(env), Means()
    setup = RunnerSetup(config=config, env=source, log=logged.add)
    runner: Runner = config.runner.build(setup)
    stack.callback(runner.close)
    if config.dataset.path and runner.steps_per_action:
        runner = datasets.with_dataset(runner, setup)
    config, roster = _settle_hardware(config, runner)
    if config.init_from and not resuming:
        saved = PolicyFile(config.init_from)
        for name, agent in {name: agent for agent, name in roster.policy_of.items() if name in roster.trained}.items():
            saved.initialize(roster.modules[name], saved.policy_for(agent))

    learners = {name: Learner(roster.modules[name], online=runner.steps_per_action > 0) for name in roster.trained}
    for learner in learners.values():
        stack.callback(learner.buffer.close)
    evaluator = None
    if source is not None and config.eval.episodes:
        evaluator = Evaluator(
            config, source, roster.modules, roster.lineup, scored=roster.trained, horizon=runner.horizon
        )
        stack.callback(evaluator.close)
    saver = Saver(roster, checkpoints)
    callbacks = [*(part.build() for part in config.callback), *callbacks, saver]
    policies, lineup = roster.modules, roster.lineup
    if config.self_play.pool:
        self_play = SelfPlay(config, roster)
        policies, lineup, callbacks = policies | self_play.modules, self_play.lineup, [self_play, *callbacks]
        if runner.steps_per_action < len(lineup.seatings):
            raise UserError(
                f"Self-play needs an env for each side. Pass runner.num_envs={len(lineup.seatings)} or more."
            )
    run = Run(
        config=config,
        directory=directory,
        runner=runner,
        learners=learners,
        policies=list(roster.modules),
        evaluator=evaluator,
        callbacks=callbacks,
        logged=logged,
    )
    runner.start(policies, lineup)
    return run, runner, saver


def _settle_hardware(config: Config, runner: Runner) -> tuple[Config, Roster]:
    """Build on the CPU, choose device and threads by the networks' size, and build again if that means a GPU."""
    torch.set_num_threads(1)

    def build(device: str) -> Roster:
        accelerator = Accelerator(device, cuda_graphs=config.compile != "false", strict=config.compile == "true")
        return build_roster(config, runner.agents(), accelerator)

    roster = build("cpu")
    device = choose_device(config.device, roster.modules.values())
    threads = config.threads or (choose_threads(roster.modules.values()) if device == "cpu" else 1)
    roster = roster if device == "cpu" else build(device)
    torch.set_num_threads(threads)
    return dataclasses.replace(config, device=device, threads=threads), roster
