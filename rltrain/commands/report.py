"""Write one self-contained HTML page that compares runs, and its tables as CSV and JSON."""

import argparse
import functools
from pathlib import Path
from typing import Any

from rltrain.commands.options import add_trust
from rltrain.errors import UserError, require
from rltrain.persistence.trust import trusting


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rltrain report", description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="RUN_OR_SWEEP", help="or any folder above runs")
    parser.add_argument("--output", type=Path, help="default: report.html in the folder given, or here for several")
    parser.add_argument("--objective", help="the metric to rank by; --objective=-NAME ranks the lowest first")
    parser.add_argument("--baseline", action="append", default=[], metavar="FILE.py:NAME", help="a rule to rank too")
    add_trust(parser)
    options = parser.parse_intermixed_args(arguments)
    output = options.output or (options.paths[0] if len(options.paths) == 1 else Path()) / "report.html"
    if options.output and (output.suffix not in (".html", ".htm") or not output.parent.is_dir()):
        raise UserError(f"--output {output} must be a .html file in a folder that exists.")
    require("matplotlib", extra="report")

    from rltrain.report import ranking, tables
    from rltrain.report.page import render
    from rltrain.report.runs import read_runs
    from rltrain.report.searches import read_searches
    from rltrain.support import files
    from rltrain.sweeps.folder import SweepFolder

    files.check_replaceable(output, b"<title>rltrain")
    tables.check_replaceable(output)
    runs, sweep = read_runs(options.paths), SweepFolder(options.paths[0])
    objective = options.objective
    if not objective and sweep.exists():
        planned = sweep.read_plan().objective  # it may have been set by a resume, or by the sweeper's direction
        objective = planned if any(planned.removeprefix("-") in run.last for run in runs) else None
    searches, rules = read_searches([run.path for run in runs]), [functools.partial(_rule, n) for n in options.baseline]
    with trusting(options.trust):
        sections = ranking.sections(runs, objective, rules, searches)
    files.write_text(output, render(runs, sections, searches))
    tables.write(output, sections, searches)
    print(f"Saved in {output.resolve()}, with its tables beside it")


def _rule(reference: str, runs: Any) -> Any:
    from rltrain.report.baseline import baseline  # which imports torch

    return baseline(reference, runs)
