"""Checks and starts a search: `hydra/sweeper=optuna`, `halving` or `pbt`."""

import contextlib
import dataclasses
import importlib
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from rltrain.errors import UserError, require
from rltrain.support.fields import check_ranges
from rltrain.sweeps.folder import Objective, Plan, SweepFolder
from rltrain.sweeps.loop import SearchLoop, StoppedError
from rltrain.sweeps.search_space import SearchSpace

_MODULES = {"optuna": "optuna_search", "halving": "halving", "pbt": "pbt"}


def run(hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
    settings: Any = OmegaConf.to_object(config.hydra.sweeper)
    method = importlib.import_module(f"rltrain.sweeps.{_MODULES[settings._method_]}")
    launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)
    with contextlib.suppress(StoppedError):
        method.search(SearchLoop(config, hydra_context, launcher, SweepFolder(Path(config.hydra.sweep.dir))), settings)


def planned(config: DictConfig, plan: Plan, *, resuming: bool) -> Plan:
    """The plan of a search, once nothing in it is found to be wrong."""
    settings: Any = OmegaConf.to_object(config.hydra.sweeper)
    check_ranges(settings, "hydra.sweeper.")
    shape: Any = OmegaConf.to_container(config.hydra.sweeper)
    del shape["max_batch_size"]
    if settings._method_ == "optuna":
        require("optuna", extra="optuna")
        if resuming and settings.storage:
            raise UserError(
                "A search with hydra.sweeper.storage cannot be resumed as a whole. Resume its runs one by one. "
                "Launching it again adds trials to the same study."
            )
        plan = dataclasses.replace(plan, objective=_directed(plan.objective, settings.direction))
        shape = {"_method_": "optuna"}
    elif settings.rounds > 1:
        _check_pausable(config)
    for key in (key for key, value in plan.shape.items() if shape.get(key) != value):
        name = "hydra/sweeper" if key == "_method_" else f"hydra.sweeper.{key}"
        raise UserError(f"{name} cannot change in this search, since its earlier rounds depend on it. Start another.")
    seeds = SearchSpace.of(config, first_release=plan.config_version == 1).seeds
    return dataclasses.replace(plan, search=True, seeds=seeds, shape=shape)


def _directed(objective: str, direction: Any) -> str:
    wanted = Objective.parse(objective)
    if isinstance(direction, list):
        raise UserError("A search has one objective. Drop hydra.sweeper.direction, and pass objective=NAME or -NAME.")
    if direction not in (None, "minimize", *["maximize"] * (not wanted.minimize)):
        raise UserError(f"hydra.sweeper.direction={direction} does not fit objective={objective}. Drop it.")
    return f"-{wanted.metric}" if direction == "minimize" else objective


def _check_pausable(config: DictConfig) -> None:
    stop = config.stop
    if not config.checkpoint.enabled:
        raise UserError("This search pauses its trials and resumes them. Drop checkpoint.enabled=false.")
    if stop.episode_return is not None and not (stop.env_steps or stop.updates or stop.seconds):
        raise UserError("This search compares its trials at shares of their budget. Set one, such as stop.env_steps.")
