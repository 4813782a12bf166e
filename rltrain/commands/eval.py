"""Evaluate a run's policy or a rule: its mean return in an env, or with dataset.path its value from logged steps."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

from rltrain.commands.options import add_trust
from rltrain.errors import UserError
from rltrain.persistence.trust import trusting

if TYPE_CHECKING:
    from rltrain.sampling.evaluation import Outcomes


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rltrain eval", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, best.zip or checkpoint, or file.py:rule")
    parser.add_argument("overrides", nargs="*", help="such as seed=1, eval.explore=true or env.kwargs.g=12")
    parser.add_argument("--episodes", type=int, default=100, help="how many to play (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")
    parser.add_argument("--video", type=Path, nargs="?", const=True, metavar="FILE", help="default: RUN/video.mp4")
    parser.add_argument("--video-episodes", type=int, default=1, metavar="N", help="default: %(default)s")
    parser.add_argument("--fps", type=float, help="of the video (default: 30, or 2 where agents take turns)")
    add_trust(parser)
    options = parser.parse_intermixed_args(arguments)
    with trusting(options.trust):
        _evaluate(options)


def _evaluate(options: argparse.Namespace) -> None:
    if isinstance(options.video, Path) and (options.video.suffix != ".mp4" or not options.video.parent.is_dir()):
        raise UserError(f"--video {options.video} must be a .mp4 file in a folder that exists. Overrides go before it.")
    if options.video_episodes < 1 or not (options.fps is None or options.fps > 0):
        raise UserError("--video-episodes and --fps must be above 0.")

    import torch

    from rltrain.estimation.players import estimate
    from rltrain.persistence.rule_run import open_player
    from rltrain.sampling.evaluation import Evaluator
    from rltrain.serving.video import film
    from rltrain.training.roster import against_opponent

    run = open_player(options.run, [f"eval.episodes={options.episodes}", *options.overrides])
    keys = _checked_keys(options.overrides)
    if "dataset.path" in keys or (run.config.dataset.path and run.config.value("env.id") is None):
        if options.video or run.config.eval.explore:
            raise UserError("An estimate is of the greedy policy, and has no video. To play, pass env.id alone.")
        torch.set_num_threads(1)  # its networks are small
        metrics = estimate(run, with_env="env.id" in keys)
        print(json.dumps(metrics) if options.json else _summary_of_estimate(metrics))
        return
    if not run.config.eval.episodes:
        raise UserError("No episodes would be played. Pass --episodes 1 or more.")
    source = run.env_source()
    video = run.directory / "video.mp4" if options.video is True else options.video
    config, players = run.config, against_opponent(run.config, run.modules, run.lineup)
    horizon = config.eval.horizon or config.value("runner.horizon")
    if video:
        episodes, fps = options.video_episodes, options.fps
        film(video, config, source, *players, scored=run.trained, horizon=horizon, episodes=episodes, fps=fps)
    with contextlib.closing(Evaluator(config, source, *players, scored=run.trained, horizon=horizon)) as evaluator:
        table = evaluator.episodes()
        metrics = {"episodes": run.config.eval.episodes} | evaluator.evaluate(table) | _interval(table, run.trained)
    print(json.dumps(metrics) if options.json else _summary(metrics) + (f"\nVideo saved in {video}" if video else ""))


def _checked_keys(overrides: list[str]) -> list[str]:
    """The policy comes from its file, so a change to it would be ignored without a word."""
    from rltrain.config.compose import parse

    for key in (keys := [parse(override).key_or_group for override in overrides]):
        if key.partition(".")[0] not in ("env", "eval", "dataset", "seed", "plugins") and not key.startswith(
            ("metrics.info", "runner.horizon")
        ):
            raise UserError(
                f"{key} has no effect on an evaluation. It takes env.*, eval.*, dataset.*, metrics.info and seed."
            )
    return keys


def _interval(table: Outcomes, scored: list[str]) -> dict[str, float]:
    """Whole games are resampled, since the returns of one game's agents are not independent."""
    import numpy as np

    from rltrain.support.intervals import bootstrap_interval

    rows = np.isin(table["policy"], scored)
    _, games = np.unique(table["id"][rows], return_inverse=True)
    if games.max() == 0:
        return {}
    totals_and_agents = np.stack([np.bincount(games, table["return"][rows]), np.bincount(games)])
    low, high = bootstrap_interval(totals_and_agents, lambda drawn: drawn[0].sum(-1) / drawn[1].sum(-1))
    return {"eval_return_low": float(low), "eval_return_high": float(high)}


def _summary(metrics: dict[str, float]) -> str:
    rest = dict(metrics)
    headline = f"Mean return {rest.pop('eval_return_mean'):.6g} over {rest.pop('episodes')} episodes"
    if "eval_return_low" in rest:
        headline += (
            f" (95% confidence interval {rest.pop('eval_return_low'):.6g} to {rest.pop('eval_return_high'):.6g})"
        )
    width = max(map(len, rest))
    return "\n".join([headline, *(f"  {name:<{width}}  {value:.6g}" for name, value in rest.items())])


def _summary_of_estimate(metrics: dict[str, float]) -> str:
    lines = [
        "Estimated value {estimated_value:.6g} (95% interval {estimated_value_low:.6g} to {estimated_value_high:.6g})",
        *["By importance sampling {importance_value:.6g}"] * ("importance_value" in metrics),
        "Logged value {logged_value:.6g}",
        "These are returns from the episodes' starts, discounted by {estimate_gamma}. The data has a like step for "
        "{estimate_coverage:.0%} of the policy's actions.",
    ]
    return "\n".join(lines).format(**metrics)
