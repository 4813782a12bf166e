"""`rltrain record RUN`: plays a run's policy, and writes the episodes as a Minari dataset or a CSV file."""

import argparse
from pathlib import Path

from rltrain.commands.options import add_trust
from rltrain.errors import UserError
from rltrain.persistence.trust import trusting


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rltrain record", description="Write a policy's play as a dataset.")
    parser.add_argument("run", type=Path, help="the run's folder, or a rule as file.py:name")
    parser.add_argument("overrides", nargs="*", help="such as env.id=Pendulum-v1, seed=1 or eval.horizon=500")
    parser.add_argument("--episodes", type=int, default=100, help="how many to play (default: %(default)s)")
    acting = parser.add_mutually_exclusive_group()
    acting.add_argument("--explore", dest="actions", action="store_const", const="exploring", help="act as in training")
    acting.add_argument("--random", dest="actions", action="store_const", const="random", help="ignore the policy")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--output", type=Path, help="a new folder or .csv file (default: RUN/datasets/ACTIONS-vN)")
    target.add_argument("--id", help="a new id among Minari's local datasets, such as pendulum/expert-v0")
    parser.set_defaults(actions="greedy")
    add_trust(parser)
    options = parser.parse_intermixed_args(arguments)
    with trusting(options.trust):
        _record(options)


def _record(options: argparse.Namespace) -> None:
    if options.episodes < 1:
        raise UserError(f"--episodes {options.episodes} would record nothing. Pass 1 or more.")

    from rltrain.persistence.rule_run import open_player
    from rltrain.serving.recording import record

    run = open_player(options.run, options.overrides)
    folder = options.output or _next_free(run.directory / "datasets", options.actions)
    folder, summary = record(run, options.episodes, options.actions, folder=folder, dataset_id=options.id)
    print(f"Recorded {summary}\nSaved in {folder}")


def _next_free(parent: Path, name: str) -> Path:
    version = 0
    while (parent / f"{name}-v{version}").exists():
        version += 1
    return parent / f"{name}-v{version}"
