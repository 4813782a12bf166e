"""A sweep, seen from the process that launches it: from its plan to its table."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
from hydra.core.utils import env_override
from omegaconf import DictConfig

from rltrain.config import compose
from rltrain.config.arguments import literal
from rltrain.config.sweepers import SEARCH_TARGET
from rltrain.errors import UserError
from rltrain.persistence.migrations import VERSION
from rltrain.support.console import command_line
from rltrain.support.signals import leave, on_stop_signals
from rltrain.sweeps import backends, isolation, search, table
from rltrain.sweeps.folder import SCHEDULE_FILE, SEARCH_FILE, Objective, Plan, SweepFolder
from rltrain.sweeps.job import record_lost_job

_log = logging.getLogger("rltrain")
_FILES = ("multirun.yaml", "optimization_results.yaml", SEARCH_FILE, SCHEDULE_FILE)


@contextlib.contextmanager
def launched(config: DictConfig, arguments: list[str], resumed: Plan | None) -> Iterator[SweepFolder]:
    """Hydra runs the jobs inside this block. `config` is what it is about to build its sweeper and launcher from."""
    sweep = SweepFolder(Path(config.hydra.sweep.dir))
    if sweep.exists() and not resumed:
        raise UserError(
            f"{sweep.path} already holds a sweep. Continue it with `{_resume_command(sweep)}`, "
            "or choose another hydra.sweep.dir."
        )
    for name in (name for name in _FILES if (sweep.path / name).exists() and not resumed):
        raise UserError(
            f"{sweep.path} already holds {name}, which a sweep would write. Choose another hydra.sweep.dir."
        )
    plan = _plan(config, arguments, resumed)
    launcher = backends.class_name(config.hydra.launcher)
    on_cluster = launcher == "SlurmLauncher"
    with contextlib.ExitStack() as stack:
        stack.enter_context(env_override(backends.set_up_launcher(config)))
        try:
            stack.enter_context(sweep.lock("launcher").acquire(blocking=False))
        except filelock.Timeout:
            raise UserError(f"Another process is running the sweep in {sweep.path}. Stop it first.") from None
        sweep.stop_flag.unlink(missing_ok=True)
        sweep.write_plan(plan)
        stack.callback(isolation.release)
        if launcher in backends.SUBMITIT:
            stack.enter_context(isolation.lenient_submitit(functools.partial(record_lost_job, sweep)))
        if not on_cluster:
            stack.enter_context(on_stop_signals(lambda number: _stop_jobs(sweep, number)))
        try:
            yield sweep
        except Exception:
            if not on_cluster:
                sweep.wait_for_running_jobs()
            # A sweeper has nothing to conclude from jobs that all failed, and those have said why.
            if not sweep.jobs() or not all(job.error for job in sweep.jobs()):
                raise
        except BaseException:
            if on_cluster:
                _log.warning("The jobs that were submitted go on. scancel ends them.")
            raise
        finally:
            _conclude(sweep, plan, resumed)
    failed = sum(bool(job.error) for job in sweep.jobs())
    if failed or sweep.stop_flag.exists():
        stopped = "The sweep was stopped early, and " if sweep.stop_flag.exists() else ""
        raise UserError(f"{stopped}{failed} of {len(sweep.jobs())} jobs failed.")


def _plan(config: DictConfig, arguments: list[str], resumed: Plan | None) -> Plan:
    name = f"{time.strftime('%Y-%m-%d-%H-%M-%S')}-{uuid.uuid4().hex[:4]}"
    plan = resumed or Plan(name, arguments, os.getcwd(), config_version=VERSION)
    objective = plan.objective or str(config.objective)
    overrides = list(map(compose.parse, compose.task_overrides(config.hydra)))
    given = {override.key_or_group for override in overrides}
    is_offline = config.dataset.path and not config.env.get("id", True) and not config.init_from
    if is_offline and not resumed and objective == "eval_return_mean" and given.isdisjoint(["objective", "env.id"]):
        objective = "estimated_value"
    for override in overrides:
        if override.key_or_group == "objective" and override.is_sweep_override():
            raise UserError(f"A sweep has one objective, so {override.input_line} cannot work. Name one metric.")
    plan = dataclasses.replace(plan, objective=objective)
    is_search = config.hydra.sweeper["_target_"] == SEARCH_TARGET
    if resumed and is_search != plan.search:
        raise UserError("hydra/sweeper cannot change in a resumed sweep. Start another.")
    return search.planned(config, plan, resuming=bool(resumed)) if is_search else plan


def _conclude(sweep: SweepFolder, plan: Plan, resumed: Plan | None) -> None:
    if not sweep.jobs():
        if not resumed:
            sweep.discard()
        return
    print(f"\n{table.ranking(sweep, Objective.parse(plan.objective))}\n\nSaved in {sweep.path}", flush=True)
    if (sweep.path / SCHEDULE_FILE).exists():
        path = str(sweep.path / SCHEDULE_FILE)
        replay = f"hydra.sweeper.replay={path if re.fullmatch(r'[\w./-]+', path, re.ASCII) else literal(path)}"
        kept = (item for item in plan.arguments if not item.startswith("hydra.sweep.dir="))
        print(f"Replay the winner's schedule with: {command_line(*kept, replay)}", flush=True)
    record = sweep.read_search()
    is_over = record.finished if record else all(job.error or sweep.result(job) for job in sweep.jobs())
    if sweep.stop_flag.exists() or not is_over:
        _log.warning("Continue the sweep with: %s", _resume_command(sweep))


def _resume_command(sweep: SweepFolder) -> str:
    return command_line("resume", sweep.path)


def _stop_jobs(sweep: SweepFolder, number: int) -> None:
    """joblib kills its workers as soon as an exception reaches it, so the jobs must have saved by then."""
    if not sweep.stop_flag.exists():
        sweep.stop_flag.touch()
        _log.warning("Waiting for the running jobs to save. Interrupt again to quit now.")
        sweep.wait_for_running_jobs()
    leave(number)
