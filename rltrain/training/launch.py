"""Training and resuming, from a config to a run directory with a result."""

import contextlib
import dataclasses
import inspect
import json
import logging
import os
import pickle
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from rltrain.accelerate.peers import LearnerLost, Peers
from rltrain.config import arguments, compose, references, typed
from rltrain.config.arguments import Argument
from rltrain.config.overriding import check_resumable, with_values
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.persistence import provenance, run_folder, sources
from rltrain.persistence.checkpoints import Checkpoints
from rltrain.persistence.layout import CONFIG_FILE, POLICY_FILE, RESULT_FILE
from rltrain.persistence.migrations import VERSION
from rltrain.persistence.saved_run import GIVEN_IN_PYTHON, SavedRun, settings_to_repeat, write_config
from rltrain.persistence.sources import Sources
from rltrain.persistence.trust import trusting
from rltrain.protocols import Runner
from rltrain.support import files, pickling, states
from rltrain.support.console import command_line
from rltrain.support.seeding import derive_seed, global_generators
from rltrain.support.signals import leave
from rltrain.training import gifts
from rltrain.training.assembly import Assembly, assemble
from rltrain.training.callbacks import Callback
from rltrain.training.crew.follower import follow
from rltrain.training.crew.hosts import start_followers
from rltrain.training.crew.launchers import launched
from rltrain.training.crew.leader import Leader
from rltrain.training.crew.orders import Brief, Order
from rltrain.training.crew.shares import learners_in
from rltrain.training.driver import drive
from rltrain.training.interrupts import INTERRUPTED, deferred_signals
from rltrain.training.run import Run
from rltrain.training.saver import Saver
from rltrain.training.session import Session

log = logging.getLogger("rltrain")
EnvFactory = Callable[..., Any] | Any
"""A class or a factory, or a vector env itself."""


@dataclass(frozen=True)
class Result:
    """How a run ended, and where its files are."""

    run_dir: Path
    env_steps: int
    updates: int
    train_seconds: float
    eval_return_mean: float | None
    stop_reason: str
    metrics: dict[str, Any]
    """All of `result.json`: the above, and the last value of every metric."""

    @classmethod
    def read(cls, run_dir: Path) -> Result:
        values = json.loads((run_dir / RESULT_FILE).read_bytes())
        return cls(run_dir=run_dir, metrics=values, **{name: values[name] for name in _HEADLINE})

    def __str__(self) -> str:
        evaluation = "" if self.eval_return_mean is None else f", evaluation return {self.eval_return_mean:.4g}"
        counts = f"{self.env_steps:,} env steps, {self.updates:,} updates, {self.train_seconds:.1f} s"
        return f"{counts}{evaluation}\nSaved in {self.run_dir}"


_HEADLINE = ("env_steps", "updates", "train_seconds", "eval_return_mean", "stop_reason")


def train(
    overrides: Argument | Sequence[Argument] = (),
    more: Sequence[str] = (),
    *,
    env: EnvFactory | None = None,
    callbacks: Sequence[Callback] = (),
    trust: bool = False,
) -> Result:
    """Train as the command line would. `env` takes the place of `env.id`: a class, a factory or a vector env.

    `overrides` may also be a YAML file or a dict of settings, with `more` overrides laid over it. `trust` lets the runs
    that the overrides name, as opponents say, run their own code.
    """
    if isinstance(overrides, str | os.PathLike | Mapping):
        overrides = overrides.split() if isinstance(overrides, str) and not os.path.isfile(overrides) else [overrides]
    with trusting(trust):
        lines = list(map(compose.without_secrets, arguments.expand([*overrides, *more], settings_to_repeat)))
    composed = compose.compose(lines)
    config = typed.from_composed(composed)
    if env is not None:
        config = with_values(config, {"env.id": _name_of(env)})
    with trusting(trust):
        return start(config, Path(composed.hydra.run.dir), overrides=lines, env=env, callbacks=callbacks)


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
    with launched(config.learners if job is None else 1) as peers:
        if peers and peers.rank:
            return _follow(peers, env)
        with run_folder.locked(directory):
            run_folder.check_free(directory)
            return _execute(config, directory, env, callbacks, _Origin(overrides, sweep, job), peers)


def resume(
    run_dir: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    env: EnvFactory | None = None,
    callbacks: Sequence[Callback] = (),
    drop_callbacks: bool = False,
    trust: bool = False,
) -> Result:
    """Continue a run in its own directory, from its newest whole checkpoint. The overrides can raise the budget.

    Given an earlier checkpoint, it starts there, in a new directory. Callbacks that the run was given in Python must be
    given again, unless `drop_callbacks` is set. `trust` lets somebody else's run use the code that it names.
    """
    overrides, path = list(map(compose.without_secrets, overrides)), Path(run_dir).resolve()
    with trusting(trust), contextlib.ExitStack() as stack:
        saved = SavedRun(path, overrides)
        check_resumable(overrides, saved.config, run_dir)
        if env is None and saved.config.value("env.id") == GIVEN_IN_PYTHON:
            raise UserError("This run's env was given in Python. Pass it again, as env=..., or name it with env.id.")
        peers = stack.enter_context(launched(saved.config.learners))
        if peers and peers.rank:
            return _follow(peers, env)
        directory = saved.directory
        if path.is_file() and path not in (directory / POLICY_FILE, directory / CONFIG_FILE):
            if "run" not in states.load(path, version=VERSION):
                raise UserError(f"{run_dir} is no checkpoint. To train on from its weights, pass init_from={run_dir}.")
            if [path] != Checkpoints(directory, keep=1).paths()[-1:]:
                directory = run_folder.branch(directory, path)
                stack.push(lambda kind, *_: _discard_if_refused(directory, kind))
                log.info("The run has later checkpoints, so this one goes on in %s.", directory)
        stack.enter_context(run_folder.locked(directory))
        keys = [compose.parse(override).key_or_group for override in overrides]
        if (directory / RESULT_FILE).exists() and not any(key.startswith("stop.") for key in keys):
            log.info("This run is finished. To train on, raise stop.env_steps or stop.updates.")
            if peers:
                peers.post(dict.fromkeys(peers.others, Order("end", (Result.read(directory),))))
            return Result.read(directory)
        if saved.seal.has_own_facts and os.path.isdir(cwd := saved.seal.facts["cwd"]):
            stack.enter_context(contextlib.chdir(cwd))  # relative paths mean what they meant, in an env's code too
        dropped = ["callbacks"] * drop_callbacks + ["opponent"] * ("eval.opponent" in keys)
        return _execute(saved.config, directory, env, callbacks, _Resumption(saved.seal.sources, dropped), peers)


def _follow(peers: Peers, env: EnvFactory | None) -> Result:
    """In a process that a launcher has started. A run that was interrupted has no result."""
    return follow(peers, env) or leave(signal.SIGTERM)


def _discard_if_refused(branch: Path, failure: type[BaseException] | None) -> None:
    if failure is UserError and len(Checkpoints(branch, keep=1).paths()) == 1 and not (branch / POLICY_FILE).exists():
        shutil.rmtree(branch)


class _Origin(NamedTuple):
    overrides: Sequence[str]
    sweep: str | None
    job: int | None


class _Resumption(NamedTuple):
    sources: Sources
    dropped: list[str]
    """Of what the run was given, the kinds that the user has let go."""


def _execute(
    config: Config,
    directory: Path,
    env: EnvFactory | None,
    callbacks: Sequence[Callback],
    how: _Origin | _Resumption,
    joined: Peers | None,
) -> Result:
    """`joined` are the learners that a launcher has started."""
    checkpoints, state, given = Checkpoints(directory, keep=config.checkpoint.keep), None, gifts.of(config, callbacks)
    if isinstance(how, _Resumption):
        state = checkpoints.load_newest()
        # Only a run that was killed before its first step starts over.
        if not state and ((directory / POLICY_FILE).exists() or not config.checkpoint.enabled):
            raise UserError(
                f"{directory} has no checkpoint. To keep its weights, start a run with init_from={directory}."
            )
        gifts.check(given, state["run"]["given"] if state else {}, how.dropped)
    # After the start, the policies that it was made from are in its checkpoints.
    references.check_set(
        {k: v for k, v in config.all_references.items() if not (state and k[0] in ("init_from", "policies"))}
    )
    renewal = 0
    if state and learners_in(state) != config.learners:
        renewal = state["run"]["counters"]["iterations"]
        checkpoints.forget_rows()
    peers = joined or (Peers(0, config.learners) if config.learners > 1 else None)
    sent_env = _pickled(env) if peers and not joined and env is not None else None
    with contextlib.ExitStack() as stack:
        stack.push(lambda kind, *_: _say_how_to_resume(directory, checkpoints, kind))
        stack.enter_context(global_generators(derive_seed(config.seed, "globals")))
        job, lines = (how.job, how.overrides) if isinstance(how, _Origin) else (None, ())
        chosen = [line.partition("=")[0].lstrip("+") for line in lines]
        parts = assemble(
            config,
            stack,
            env=env,
            callbacks=callbacks,
            stored=state,
            job=job,
            chosen=chosen,
            peers=peers,
            renewal=renewal,
        )
        values = typed.to_dict(parts.config)
        record = provenance.record(directory, how.overrides, how.sweep) if isinstance(how, _Origin) else None
        record = record or provenance.read(directory) or provenance.record(directory, (), None)
        copies = _copy_sources(directory, values, parts, how.sources if isinstance(how, _Resumption) else {})
        saver = Saver(config.checkpoint, directory, parts.roster, checkpoints, copies)
        leader = None
        if peers:
            if not joined:
                start_followers(peers, parts.runner, parts.config.device, stack)
            policies = {name: saved | {"weights": {}} for name, saved in saver.policy()["policies"].items()}
            brief = Brief(
                values=values,
                stored={"policies": policies, "path": directory / POLICY_FILE},
                renewal=renewal,
                import_path=list(map(os.path.abspath, sys.path)),
                directory=os.getcwd(),
                env=sent_env,
                registered=[] if joined else pickling.registrations(),
            )
            leader = Leader(parts, peers, brief)
            parts = dataclasses.replace(parts, runner=cast(Runner, leader))
        session = Session(parts, directory, record, saver, given)
        session.open(state, stack)
        write_config(directory, values, copies)  # from here on, the folder is a run
        (directory / RESULT_FILE).unlink(missing_ok=True)
        with deferred_signals(session.run):
            session.start()
            parts.runner.sync()
            with session.saved_if_an_env_fails():
                drive(parts.runner, parts.learners, session)
            session.save()
            if session.run.stop_reason == INTERRUPTED:
                log.warning("Saved. Continue with: %s", command_line("resume", directory))
            else:
                findings = session.finish()
                _write_result(session.run, findings)
            if leader:
                leader.dismiss(Result.read(directory) if session.run.finished else None)
        if leader and leader.signal and not session.run.finished:
            leave(leader.signal)
    return Result.read(directory)


def _pickled(env: EnvFactory) -> bytes:
    try:
        return pickling.dumps(env)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"The env cannot be sent to the other learners ({error}). Give a class or a factory that creates that "
            "object itself, or move the env to a file and name it: env.id=my_env.py:MyEnv"
        ) from None


def _say_how_to_resume(directory: Path, checkpoints: Checkpoints, failure: type[BaseException] | None) -> None:
    if failure is LearnerLost and checkpoints.paths():
        log.warning("Continue from the last checkpoint with: %s", command_line("resume", directory))


def _copy_sources(directory: Path, values: dict[str, Any], parts: Assembly, earlier: Sources) -> Sources:
    needed: dict[Path, Path] = {}
    for config in (values, *(module.config_values for module in parts.roster.modules.values())):
        needed |= sources.needed_by(config if config is values else config | {"env": {}})
    for file in (file for file in needed if str(file) in earlier):
        if sources.digest(file) != earlier[str(file)]["sha256"]:
            log.warning("%s has been edited, and the run goes on with it as it is now.", file)
    return sources.copy(directory, needed, earlier)


def _write_result(run: Run, findings: list[str]) -> None:
    counters = {"env_steps": run.env_steps, "updates": run.updates, "train_seconds": run.seconds}
    values = {**dict.fromkeys(_HEADLINE), **run.metrics, **run.timers, **counters, "stop_reason": run.stop_reason}
    files.write_json(run.directory / RESULT_FILE, values | {"diagnosis": findings})


def _name_of(factory: EnvFactory) -> str:
    """An `env.id` by which later commands find the factory again, where there can be one."""
    module, name = inspect.getmodule(factory), getattr(factory, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not factory:
        return GIVEN_IN_PYTHON
    return f"{module.__name__ if module.__package__ or not module.__file__ else module.__file__}:{name}"
