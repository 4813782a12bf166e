"""Builds the parts that a config selects, drives them, and writes the run directory."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from rltrain import storage
from rltrain.accelerate import Accelerator
from rltrain.budget import choose_device, choose_threads
from rltrain.config import compose, typed
from rltrain.config.compatibility import check_needs
from rltrain.config.schema import Config
from rltrain.driver import drive
from rltrain.episodes.columnar import DEFAULT_POLICY
from rltrain.errors import UserError
from rltrain.evaluation import Evaluator
from rltrain.learner import Learner
from rltrain.metrics import Means
from rltrain.policy import POLICY_FILE, save_policy
from rltrain.policy_module import PolicyModule
from rltrain.protocols import Callback, Runner, RunnerSetup
from rltrain.run import Run
from rltrain.seeding import derive_seed, global_generators

CONFIG_FILE = "config.yaml"
RESULT_FILE = "result.json"


@dataclass(frozen=True)
class Result:
    run_dir: Path
    env_steps: int
    updates: int
    train_seconds: float
    eval_return_mean: float | None
    stop_reason: str
    metrics: dict[str, Any]
    """All of `result.json`: the above, and the last value of every metric."""


def train(
    overrides: Sequence[str] = (), *, env: Callable[..., Any] | None = None, callbacks: Sequence[Callback] = ()
) -> Result:
    """Train as the command line would. `env` is a class or factory that takes the place of `env.id`."""
    composed = compose.compose(overrides.split() if isinstance(overrides, str) else overrides)
    return run_config(typed.from_composed(composed), Path(composed.hydra.run.dir), env=env, callbacks=callbacks)


def run_config(
    config: Config, directory: Path, *, env: Callable[..., Any] | None = None, callbacks: Sequence[Callback] = ()
) -> Result:
    directory = directory.resolve()
    if (directory / CONFIG_FILE).exists():
        raise UserError(f"{directory} already holds a run. Choose another hydra.run.dir, or remove that folder.")
    check_needs(config)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_restoring_threads())
        stack.enter_context(global_generators(derive_seed(config.seed, "globals")))
        source, logged = config.env.build(env), Means()
        runner: Runner = config.runner.build(RunnerSetup(config=config, env=source, log=logged.add))
        stack.callback(runner.close)
        config, policies = _build_policies(config, runner)
        groups = {DEFAULT_POLICY: [None]}
        learners = {name: Learner(module) for name, module in policies.items()}
        for learner in learners.values():
            stack.callback(learner.buffer.close)
        evaluator = None
        if source is not None and config.eval.episodes:
            evaluator = Evaluator(config, source, policies, groups, runner.horizon)
            stack.callback(evaluator.close)
        callbacks = [*(part.build() for part in config.callback), *callbacks]
        run = Run(
            config=config,
            directory=directory,
            runner=runner,
            learners=learners,
            evaluator=evaluator,
            callbacks=callbacks,
            logged=logged,
        )
        runner.start(policies, groups)

        directory.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(OmegaConf.create(typed.to_dict(config)), directory / CONFIG_FILE)
        for part in config.logger:
            run.loggers.append(part.build(run))
            stack.callback(run.loggers[-1].close)
        run.start()
        drive(runner, learners, run)
        save_policy(directory / POLICY_FILE, policies)
        run.finish()
        return _write_result(run)


@contextlib.contextmanager
def _restoring_threads() -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _build_policies(config: Config, runner: Runner) -> tuple[Config, dict[str, PolicyModule]]:
    """Build on the CPU, settle the device and threads from the networks' size, and build again if that means a GPU."""
    torch.set_num_threads(1)

    def build(device: str) -> dict[str, PolicyModule]:
        accelerator = Accelerator(device, cuda_graphs=config.compile != "false", strict=config.compile == "true")
        return {DEFAULT_POLICY: PolicyModule(DEFAULT_POLICY, config, runner.agents()[None], accelerator)}

    policies = build("cpu")
    device = choose_device(config.device, policies.values())
    threads = config.threads or (choose_threads(policies.values()) if device == "cpu" else 1)
    policies = policies if device == "cpu" else build(device)
    torch.set_num_threads(threads)
    return dataclasses.replace(config, device=device, threads=threads), policies


def _write_result(run: Run) -> Result:
    assert run.stop_reason is not None
    headline: dict[str, Any] = {
        "env_steps": run.env_steps,
        "updates": run.updates,
        "train_seconds": run.seconds,
        "eval_return_mean": run.metrics.get("eval_return_mean"),
        "stop_reason": run.stop_reason,
    }
    values = headline | {name: value for name, value in run.metrics.items() if name not in headline}
    storage.write_json(run.directory / RESULT_FILE, values)
    return Result(run_dir=run.directory, metrics=values, **headline)
