"""A rule among the runs of a report."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from rltrain.errors import UserError
from rltrain.estimation.players import estimate
from rltrain.persistence.rule_run import RuleRun
from rltrain.persistence.saved_run import SavedRun
from rltrain.policy.rule import names_a_rule
from rltrain.report.groups import Group
from rltrain.report.runs import LoggedRun
from rltrain.sampling.evaluation import Evaluator
from rltrain.training.roster import against_opponent

_MOST_SEEDS = 10
_OF_THE_TEST = ("env.kwargs", "env.wrappers", "eval.env_kwargs", "eval.horizon", "eval.opponent", "runner.horizon")


def baseline(reference: str, runs: Sequence[LoggedRun]) -> Group:
    """The rule, evaluated as the runs of one env were: once with each of their seeds."""
    if not names_a_rule(reference):
        raise UserError(f"--baseline takes a rule, as in rule.py:act, and not {reference}. List a run with the others.")
    for key in sorted({key for run in runs for key in run.settings if key.startswith(_OF_THE_TEST)}):
        if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs):
            raise UserError(f"The runs differ in {key}, so no one baseline fits. Report on each value's runs apart.")
    played, end = [], max(run.last[run.axis] for run in runs)
    for run in list({run.settings["seed"]: run for run in runs}.values())[:_MOST_SEEDS]:
        scores = _scores(reference, run)
        curves = {name: np.array([[0, end], [value, value]]) for name, value in scores.items()}
        played.append(dataclasses.replace(run, overrides={}, curves=curves, last=scores, finished=True))
    return Group(reference, played)


def _scores(reference: str, run: LoggedRun) -> dict[str, float]:
    episodes = run.settings.get("eval.episodes") or 100
    discount = [f"eval.gamma={run.last['estimate_gamma']}"] if "estimate_gamma" in run.last else []
    config = SavedRun(run.path, [f"eval.episodes={episodes}", *discount]).config
    rule = RuleRun(reference, config)
    if config.dataset.path and not config.value("env.id"):
        return estimate(rule, with_env=False)
    players, horizon = against_opponent(config, rule.modules, rule.lineup), config.value("runner.horizon")
    with contextlib.closing(
        Evaluator(config, rule.env_source(), *players, scored=rule.trained, horizon=horizon)
    ) as test:
        scores = test.evaluate()
    # A rule does not explore, so its training episodes would be like these.
    return scores | {name.replace("eval_", "episode_", 1): value for name, value in scores.items()}
