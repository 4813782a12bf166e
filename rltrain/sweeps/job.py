"""One job of a sweep. It starts, resumes or merely reads its run, so launching it twice does no harm."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rltrain.config import compose, references, typed
from rltrain.config.arguments import is_override
from rltrain.config.overriding import with_overrides
from rltrain.config.registry import KINDS
from rltrain.config.schema import Config
from rltrain.errors import UserError, unknown
from rltrain.persistence.layout import CONFIG_FILE, RESULT_FILE
from rltrain.persistence.migrations import VERSION
from rltrain.sweeps import backends, isolation
from rltrain.sweeps.folder import JobRecord, Objective, Plan, Stint, SweepFolder

_log = logging.getLogger("rltrain")
_GRACE_SECONDS = 3600 if "SLURM_JOB_ID" in os.environ else 30


def run_job(composed: DictConfig, sweep: SweepFolder, *, in_worker: bool) -> float | None:
    """The objective, or `None` for a job that has not finished. A failure is recorded and not raised."""
    settings, plan = HydraConfig.get(), sweep.read_plan()
    given: Any = settings.sweep
    stint = _stint(OmegaConf.to_container(given.stint) if "stint" in given else None, int(settings.job.num))
    folder = os.path.relpath(Path(settings.runtime.output_dir).resolve(), sweep.path)
    job = JobRecord(stint.number, folder, compose.task_overrides(settings), seeds=plan.seeds)
    if in_worker:
        # The launching process answers Ctrl-C. A worker that died of it would take the others along, unsaved.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    attempt = functools.partial(_attempt, composed, job, stint, sweep, plan)
    if os.environ.get(isolation.IN_PROCESS) or backends.class_name(settings.launcher) in backends.SUBMITIT:
        attempt(in_worker=in_worker)
    elif not sweep.stop_flag.exists() and (death := isolation.call(functools.partial(attempt, in_worker=True))):
        _record_death(job, sweep, death)
    recorded = sweep.job(job.number)
    return Objective.parse(plan.objective).value((recorded and not recorded.error and sweep.result(recorded)) or {})


def record_lost_job(sweep: SweepFolder, overrides: list[str], number: int, cause: str) -> None:
    """For one that Hydra launched with these overrides and this number, and that may have died before it began."""
    given = (compose.parse(line).value() for line in overrides if line.startswith(f"{Stint.KEY}="))
    number = _stint(next(given, None), number).number
    own = [line for line in overrides if not compose.parse(line).is_hydra_override()]
    _record_death(JobRecord(number, str(number), own, seeds=sweep.read_plan().seeds), sweep, cause)


def _stint(given: Any, number: int) -> Stint:
    return Stint(**given) if given else Stint(number)


def _record_death(job: JobRecord, sweep: SweepFolder, cause: str) -> None:
    if sweep.stop_flag.exists():  # the signal was for the whole sweep
        return
    with sweep.lock(job.number):
        sweep.write_job(dataclasses.replace(sweep.job(job.number) or job, error=cause))
    _log.error("Job %d failed: %s", job.number, cause)


def _attempt(
    composed: DictConfig, job: JobRecord, stint: Stint, sweep: SweepFolder, plan: Plan, *, in_worker: bool
) -> None:
    objective = Objective.parse(plan.objective)
    with sweep.lock(job.number):
        if sweep.stop_flag.exists():
            return
        if earlier := sweep.job(job.number):
            if earlier.overrides != job.overrides:
                sweep.stop_flag.touch()
                _log.error("Job %d was %s, and would now be %s.", job.number, earlier.overrides, job.overrides)
                return
            if plan.search and sweep.scores(stint, objective) is not None:
                return  # also if it failed: another outcome would change the rounds that followed it
            job.pauses, job.taken = earlier.pauses, earlier.taken
        sweep.write_job(job)
        try:
            values = []
            for run, own in zip(job.runs, [_seeded(composed, seed) for seed in job.seeds] or [composed], strict=True):
                result = _train(own, run, stint, sweep, plan)
                _check_objective(result, sweep, plan)
                values.append(objective.value(result))
            job.pauses += [values] * (stint.until < 1)
        except KeyboardInterrupt:
            if not in_worker:
                raise
        except UserError as error:
            job.error = references.hidden(str(error))
            _log.error("Job %d failed: %s", job.number, error)
        except Exception as error:
            job.error = references.hidden(traceback.format_exception_only(error)[-1].strip())
            _log.error("Job %d failed:\n%s", job.number, traceback.format_exc().rstrip())
        sweep.write_job(job)


def _seeded(composed: DictConfig, seed: int) -> DictConfig:
    own = copy.deepcopy(composed)
    own.seed = seed
    return own


def _runs(sweep: SweepFolder) -> list[JobRecord]:
    return [run for job in sweep.jobs() for run in job.runs]


def _train(composed: DictConfig, job: JobRecord, stint: Stint, sweep: SweepFolder, plan: Plan) -> dict[str, Any]:
    directory = sweep.path / job.folder
    for other in _runs(sweep) if (directory / CONFIG_FILE).exists() else ():
        if other.folder == job.folder and other.overrides != job.overrides and not other.error:
            raise UserError(f"Job {other.number} has the same folder. Put ${{hydra.job.num}} in hydra.sweep.subdir.")
    if not plan.changes and (result := sweep.result(job)):
        return result
    with _requeue_after_saving(sweep) as requeue_is_due, _unfinished_if_paused(job, sweep):
        from rltrain.sweeps import retuning, stopping
        from rltrain.training import launch

        callbacks = [
            stopping.PauseAt(stint.until),
            stopping.StopWhen(lambda: requeue_is_due() or isolation.is_orphan() or sweep.stop_flag.exists()),
            *[retuning.FollowConfig()] * (stint.changes is not None),
        ]
        _log.info("%s", _announcement(job, stint, plan))
        if (directory / CONFIG_FILE).exists():
            if stint.changes:
                retuning.rewrite_config(directory, stint.changes)
            return launch.resume(directory, plan.changes, callbacks=callbacks).metrics
        config = (plan.config_version < VERSION and _like_an_earlier_job(job, sweep)) or typed.from_composed(composed)
        config = with_overrides(typed.to_dict(config), plan.changes, config.unset) if plan.changes else config
        config = dataclasses.replace(config, threads=config.threads or 1)
        overrides = job.overrides + plan.changes
        return launch.start(
            config, directory, overrides=overrides, sweep=plan.name, job=job.number, callbacks=callbacks
        ).metrics


def _announcement(job: JobRecord, stint: Stint, plan: Plan) -> str:
    """With only the overrides that set it apart."""
    if stint.stage:
        return f"Job {job.number} goes on" + f" with {' '.join(stint.changes or ())}" * bool(stint.changes)
    typed_out = map(compose.parse, filter(is_override, plan.arguments))
    is_fixed = {item.get_key_element(): not item.is_sweep_override() for item in typed_out}
    return " ".join(
        [f"Job {job.number}:", *(line for line in job.overrides if not is_fixed.get(line.partition("=")[0]))]
    )


@contextlib.contextmanager
def _unfinished_if_paused(job: JobRecord, sweep: SweepFolder) -> Iterator[None]:
    """A paused run writes a result, which would keep it from resuming. After a kill, one may be there at the start."""

    def drop() -> None:
        if sweep.result(job) is None:
            (sweep.path / job.folder / RESULT_FILE).unlink(missing_ok=True)

    drop()
    try:
        yield
    finally:
        drop()


def _like_an_earlier_job(job: JobRecord, sweep: SweepFolder) -> Config | None:
    """The defaults have changed since the launch, and the jobs must still differ by their overrides alone."""
    from rltrain.persistence.saved_run import SavedRun

    for other in _runs(sweep):
        differing = [override for override in job.overrides if override not in other.overrides]
        selects = {compose.parse(override).key_or_group for override in differing} & {*KINDS, "experiment"}
        if not selects and (sweep.path / other.folder / CONFIG_FILE).exists():
            return SavedRun(sweep.path / other.folder, differing).config
    _log.warning("No job like job %d ran before rltrain was upgraded, so it has today's defaults.", job.number)
    return None


def _check_objective(result: dict[str, Any], sweep: SweepFolder, plan: Plan) -> None:
    """A grid can do without an evaluation, which leaves that metric empty. A search cannot."""
    objective = Objective.parse(plan.objective)
    logged = [name for name, value in result.items() if isinstance(value, int | float)]
    if objective.metric in logged or (objective.metric in result and not plan.search):
        return
    scored = (any(job.pauses) or objective.value(sweep.result(job) or {}) is not None for job in sweep.jobs())
    if plan.search and not any(scored):
        sweep.stop_flag.touch()  # it would go on blind
    if objective.metric in result:
        raise UserError(f"This run has no {objective.metric}. Stint evaluation on, or choose another objective.")
    fix = "" if plan.search else " To rank by another, resume the sweep with objective=NAME."
    raise unknown("objective", objective.metric, logged, hint=f"A run's result.json lists its metrics.{fix}")


@contextlib.contextmanager
def _requeue_after_saving(sweep: SweepFolder) -> Iterator[Callable[[], bool]]:
    """submitit's handler of SIGUSR2 requeues the job and exits on the spot. Hold it back until the run is saved."""
    if not hasattr(signal, "SIGUSR2") or not callable(requeue := signal.getsignal(signal.SIGUSR2)):
        yield lambda: False
        return
    received: list[int] = []
    signal.signal(signal.SIGUSR2, lambda number, frame: received.append(number))
    try:
        yield lambda: bool(received)
    except (KeyboardInterrupt, SystemExit) as stop:
        # Slurm preempts with SIGTERM, and sends SIGUSR2 some time later. After scancel, it kills the job instead.
        deadline = time.monotonic() + (_GRACE_SECONDS if isinstance(stop, SystemExit) else 0)
        while not received and not sweep.stop_flag.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        if received:
            requeue(signal.SIGUSR2, None)
        raise
    finally:
        signal.signal(signal.SIGUSR2, requeue)
