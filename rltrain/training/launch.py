"""Training and resuming, from a config to a run directory with a result."""

import contextlib
import inspect
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from omegaconf import OmegaConf

from rltrain.config import compose, typed
from rltrain.config.overriding import check_resumable, with_values
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.persistence import provenance
from rltrain.persistence.checkpoints import Checkpoints
from rltrain.persistence.layout import CONFIG_FILE, POLICY_FILE, RESULT_FILE
from rltrain.persistence.migrations import VERSION, VERSION_KEY
from rltrain.persistence.saved_run import GIVEN_IN_PYTHON, SavedRun
from rltrain.support import files
from rltrain.support.seeding import derive_seed, global_generators
from rltrain.training.assembly import assemble
from rltrain.training.callbacks import Callback
from rltrain.training.driver import drive
from rltrain.training.interrupts import INTERRUPTED, deferred_signals
from rltrain.training.run import Run
from rltrain.training.saver import Saver
from rltrain.training.session import Session

EnvFactory = Callable[..., Any]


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

    @classmethod
    def read(cls, run_dir: Path) -> "Result":
        values = json.loads((run_dir / RESULT_FILE).read_text())
        return cls(run_dir=run_dir, metrics=values, **{name: values[name] for name in _HEADLINE})

    def __str__(self) -> str:
        evaluation = "" if self.eval_return_mean is None else f", evaluation return {self.eval_return_mean:.4g}"
        counts = f"{self.env_steps:,} env steps, {self.updates:,} updates, {self.train_seconds:.1f} s"
        return f"{counts}{evaluation}\nSaved in {self.run_dir}"


_HEADLINE = ("env_steps", "updates", "train_seconds", "eval_return_mean", "stop_reason")


def train(
    overrides: Sequence[str] = (), *, env: EnvFactory | None = None, callbacks: Sequence[Callback] = ()
) -> Result:
    """Train as the command line would. `env` is a class or factory that takes the place of `env.id`."""
    overrides = overrides.split() if isinstance(overrides, str) else list(overrides)
    composed = compose.compose(overrides)
    config = typed.from_composed(composed)
    if env is not None:
        config = with_values(config, {"env.id": _name_of(env)})
    return start(config, Path(composed.hydra.run.dir), overrides=overrides, env=env, callbacks=callbacks)


def start(
    config: Config,
    directory: Path,
    *,
    overrides: Sequence[str] = (),
    sweep: str | None = None,
    job: int | None = None,
    env: EnvFactory | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """A new run. `overrides` and `sweep` are for the record, and `job` is its number in that sweep."""
    directory = directory.resolve()
    with _locked(directory):
        if (directory / CONFIG_FILE).exists():
            raise UserError(
                f"{directory} already holds a run. Continue it with `rltrain resume {directory}`, "
                "or choose another hydra.run.dir."
            )
        return _execute(config, directory, env, callbacks, origin=(overrides, sweep), job=job)


def resume(
    run_dir: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    env: EnvFactory | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Continue a run in its own directory, from its newest whole checkpoint. The overrides can raise the budget."""
    saved = SavedRun(run_dir, overrides)
    check_resumable(overrides, run_dir)
    if env is None and saved.config.value("env.id") == GIVEN_IN_PYTHON:
        raise UserError("This run's env was given in Python. Pass it again, as env=..., or name it with env.id.")
    with _locked(saved.directory):
        if (saved.directory / RESULT_FILE).exists() and not any(
            item.lstrip("+").startswith("stop.") for item in overrides
        ):
            logging.getLogger("rltrain").info(
                "This run is finished. To train on, raise stop.env_steps or stop.updates."
            )
            return Result.read(saved.directory)
        return _execute(saved.config, saved.directory, env, callbacks, origin=None)


def _execute(
    config: Config,
    directory: Path,
    env: EnvFactory | None,
    callbacks: Sequence[Callback],
    origin: tuple[Sequence[str], str | None] | None,
    job: int | None = None,
) -> Result:
    checkpoints = Checkpoints(directory, keep=config.checkpoint.keep)
    state = None if origin else checkpoints.load_newest()
    # Only a run that was killed before its first step starts over.
    if not origin and not state and ((directory / POLICY_FILE).exists() or not config.checkpoint.enabled):
        raise UserError(f"{directory} has no checkpoint. To keep its weights, start a run with init_from={directory}.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(global_generators(derive_seed(config.seed, "globals")))
        parts = assemble(
            config, stack, env=env, callbacks=callbacks, stored=state["policies"] if state else None, job=job
        )
        values = typed.to_dict(parts.config)
        record = provenance.record(directory, values, *origin) if origin else provenance.read(directory)
        session = Session(parts, directory, record, Saver(config.checkpoint, directory, parts.roster, checkpoints))
        session.open(state, stack)
        # From here on, the folder is a run.
        files.write_text(directory / CONFIG_FILE, OmegaConf.to_yaml(values | {VERSION_KEY: VERSION}))
        (directory / RESULT_FILE).unlink(missing_ok=True)
        with deferred_signals(session.run):
            session.start()
            parts.runner.sync()
            drive(parts.runner, parts.learners, session)
            session.save()
            if session.run.stop_reason == INTERRUPTED:
                logging.getLogger("rltrain").warning("Saved. Continue with: rltrain resume %s", directory)
            else:
                findings = session.finish()
                _write_result(session.run, findings)
    return Result.read(directory)


def _write_result(run: Run, findings: list[str]) -> None:
    counters = {"env_steps": run.env_steps, "updates": run.updates, "train_seconds": run.seconds}
    values = {**dict.fromkeys(_HEADLINE), **run.metrics, **run.timers, **counters, "stop_reason": run.stop_reason}
    files.write_json(run.directory / RESULT_FILE, values | {"diagnosis": findings})


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """The system drops this lock when its process dies, however it dies."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is training in {directory}. Stop it, or choose another folder.") from None
    try:
        yield
    finally:
        if [path.name for path in directory.iterdir()] == [".lock"]:  # the run was refused
            (directory / ".lock").unlink()
            with contextlib.suppress(OSError):
                directory.rmdir()
        lock.release()


def _name_of(factory: EnvFactory) -> str:
    """An `env.id` by which later commands find the factory again, where there can be one."""
    module, name = inspect.getmodule(factory), getattr(factory, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not factory:
        return GIVEN_IN_PYTHON
    return f"{module.__name__ if module.__package__ or not module.__file__ else module.__file__}:{name}"
