"""Continue a run from its newest whole checkpoint, or every unfinished job of a sweep."""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from rltrain.commands.options import add_trust
from rltrain.config import compose
from rltrain.config.overriding import check_resumable
from rltrain.errors import UserError
from rltrain.persistence.layout import CONFIG_FILE
from rltrain.persistence.trust import trusting
from rltrain.sweeps.folder import SweepFolder


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rltrain resume", description=__doc__)
    parser.add_argument("run", metavar="RUN_OR_SWEEP", help="or one of a run's checkpoints")
    parser.add_argument("overrides", nargs="*", help="such as stop.env_steps=1000000")
    parser.add_argument("--drop-callbacks", action="store_true", help="go on without those that were given in Python")
    add_trust(parser)
    options = parser.parse_intermixed_args(arguments)
    with trusting(options.trust):
        _resume(options)


def _resume(options: argparse.Namespace) -> None:
    # Loggers record the command line.
    sys.argv[1:], overrides = ([*map(compose.without_secrets, lines)] for lines in (sys.argv[1:], options.overrides))
    sweep = SweepFolder(Path(options.run))
    if sweep.exists():
        _resume_sweep(sweep, overrides)
        return

    from rltrain.training.launch import resume

    print(resume(options.run, overrides, drop_callbacks=options.drop_callbacks))


def _resume_sweep(sweep: SweepFolder, overrides: list[str]) -> None:
    """Launch it again as it was launched. Each job finds its own run, and does what is left of it."""
    from rltrain.commands import train

    plan, changes = sweep.admitted_plan(), []
    for override in map(compose.parse, overrides):
        line = str(override.input_line)
        if override.is_hydra_override():
            plan.arguments.append(line)
        elif plan.search:
            raise UserError(
                f"{override.key_or_group} cannot change in a resumed search, since its trials would no longer compare. "
                "With Optuna, raise hydra.sweeper.n_trials to search on."
            )
        elif override.key_or_group == "objective":
            plan.objective = str(override.value())
        else:
            changes.append(line)
    folder = QuotedString(str(sweep.path).replace("${", r"\${"), Quote.single).with_quotes()
    # Relative paths in the arguments mean what they meant then.
    with contextlib.chdir(plan.cwd if Path(plan.cwd).is_dir() else "."):
        _check(sweep, changes)
        plan = dataclasses.replace(plan, changes=plan.changes + changes)
        train.main([*plan.arguments, f"hydra.sweep.dir={folder}"], resumed=plan)


def _check(sweep: SweepFolder, changes: list[str]) -> None:
    """The changes stay in the plan, so a bad one must not get there."""
    if not changes:
        return

    from rltrain.persistence.saved_run import SavedRun

    runs = [sweep.path / job.folder for job in sweep.jobs() if (sweep.path / job.folder / CONFIG_FILE).exists()]
    if not runs:
        raise UserError(f"No job of {sweep.path} has started, so launch a new sweep with these settings.")
    check_resumable(changes, SavedRun(runs[0], changes).config, sweep.path / "JOB")
