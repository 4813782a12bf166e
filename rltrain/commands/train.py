"""`rltrain [overrides]`, as one Hydra job or a sweep of them."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from rltrain.config import compose, typed
from rltrain.console import show_notices
from rltrain.registry import CONF


def main(arguments: list[str]) -> None:
    overrides = [argument for argument in arguments if "=" in argument and not argument.startswith("-")]
    registry = compose.prepare(overrides)
    sys.argv[1:] = arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and rltrain decides what gets a traceback
    with compose.short_errors(registry):
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(job)()


def job(composed: DictConfig) -> float | None:
    """Train, and return the objective for a sweeper."""
    show_notices()
    settings = HydraConfig.get()
    directory = Path(settings.runtime.output_dir)
    try:
        config = typed.from_composed(composed)
        if settings.mode == RunMode.MULTIRUN:
            config = dataclasses.replace(config, threads=config.threads or 1)

        from rltrain import training

        result = training.start(config, directory, overrides=list(settings.overrides.task))
    finally:
        with contextlib.suppress(OSError):
            directory.rmdir()  # Hydra made it; a run that was refused leaves it empty
    print(result)
    return result.metrics.get(config.objective)
