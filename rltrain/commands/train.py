"""`rltrain [overrides]`, as one Hydra job or a sweep of them."""

import argparse
import contextlib
import functools
import operator
import os
import platform
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from rltrain.config import compose, references, typed
from rltrain.config.arguments import CONFIG_DIR, expand, is_override
from rltrain.config.registry import CONF, LIST_KINDS, SINGLE_KINDS
from rltrain.persistence.trust import is_given, trusting
from rltrain.support.console import show_notices
from rltrain.sweeps import backends, launching
from rltrain.sweeps.folder import Plan, SweepFolder
from rltrain.sweeps.job import run_job

_begin_sweep: ContextVar[Callable[[DictConfig], None]] = ContextVar("begin_sweep")


def main(arguments: list[str], resumed: Plan | None = None) -> None:
    trust = "--trust" in arguments or is_given()
    with trusting(trust):
        arguments = expand([item for item in arguments if item != "--trust"], _settings_to_repeat)
    arguments = list(map(compose.without_secrets, arguments))
    overrides, folders = (
        list(filter(is_override, arguments)),
        [item for item in arguments if item.startswith(CONFIG_DIR)],
    )
    flags = [item for item in arguments if item not in overrides + folders]
    registry = compose.prepare(overrides + folders)
    backends.require_extras(overrides)
    task, stand_ins = _Task(trust), _first_choices(overrides)
    sys.argv[1:] = [*stand_ins, *overrides, f"++hydra.callbacks.rltrain._target_={__name__}.SweepStart", *flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and rltrain decides what gets a traceback
    with compose.short_errors(registry), trusting(trust), contextlib.ExitStack() as stack:
        # joblib leaves the config of a job that it ran in this process, and later paths would be relative to its cwd.
        outer = HydraConfig.instance().cfg
        stack.callback(lambda: setattr(HydraConfig.instance(), "cfg", outer))

        def begin_sweep(config: DictConfig) -> None:
            del config.hydra.overrides.task[: len(stand_ins)]
            _conceal(config)
            task.sweep = stack.enter_context(launching.launched(config, arguments, resumed))

        _begin_sweep.set(begin_sweep)
        vars(sys.modules["hydra.main"])["get_args_parser"] = _hydras_parser
        try:
            hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(task)()
        except _PastHydra as wrapper:
            error = wrapper.error
        else:
            return
        raise error


def _hydras_parser() -> argparse.ArgumentParser:
    """The help of one of Hydra's flags is no string, which argparse refuses (hydra#3121)."""
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        parser = get_args_parser()
    finally:
        del argparse.ArgumentParser._check_help  # type: ignore[attr-defined]
    parser._option_string_actions["--shell-completion"].help = "Install or uninstall shell completion"
    return parser


def _settings_to_repeat(file: Path) -> dict[str, Any]:
    from rltrain.persistence.saved_run import settings_to_repeat  # it imports torch

    return settings_to_repeat(file)


def _conceal(config: DictConfig) -> None:
    """Hydra saves this config as it is, and a YAML file may have typed a secret out. Each job composes its own."""
    for path, text in references.strings(OmegaConf.to_container(config)):
        if path[0] != "hydra" and (safe := references.concealed(path, text)) != text:
            functools.reduce(operator.getitem, path[:-1], config)[path[-1]] = safe


def _first_choices(overrides: list[str]) -> list[str]:
    """Hydra first composes a sweep without the swept options, and would refuse the settings that only they have."""
    groups = (*SINGLE_KINDS, *LIST_KINDS, "experiment")
    swept = [item for item in map(compose.parse, overrides) if item.key_or_group in groups and item.is_choice_sweep()]
    return [f"{item.get_key_element()}={next(item.sweep_string_iterator())}" for item in swept]


class _PastHydra(BaseException):
    """Carries an error past Hydra, which adds a line of its own to a job's, and makes a warning of a callback's."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class SweepStart(Callback):
    """Only here is a sweep's config both composed, with all of Hydra's flags applied, and still open to change."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            _begin_sweep.get()(config)
        except Exception as error:
            raise _PastHydra(error) from None


class _Task:
    """What Hydra calls for each job. Launchers pickle it for their workers."""

    def __init__(self, trust: bool) -> None:
        self._trust = trust
        self.sweep: SweepFolder | None = None
        self._launcher = (os.getpid(), platform.node())

    def __call__(self, composed: DictConfig) -> float | None:
        show_notices()
        runtime = HydraConfig.get().runtime
        if runtime.cwd not in sys.path:
            sys.path.append(runtime.cwd)  # `module:Name` must not depend on hydra.job.chdir
        try:
            with trusting(self._trust):
                if self.sweep:
                    return run_job(composed, self.sweep, in_worker=self._launcher != (os.getpid(), platform.node()))
                _train_alone(composed, Path(runtime.output_dir))
                return None
        finally:
            with contextlib.suppress(OSError):
                Path(runtime.output_dir).rmdir()  # Hydra made it; a run that was refused leaves it empty


def _train_alone(composed: DictConfig, directory: Path) -> None:
    try:
        config = typed.from_composed(composed)

        from rltrain.training import launch

        print(launch.start(config, directory, overrides=compose.task_overrides(HydraConfig.get())))
    except Exception as error:
        raise _PastHydra(error) from None
