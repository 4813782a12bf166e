"""Evaluate a run's policy: its mean return with a 95% confidence interval, and a video if asked."""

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
    parser.add_argument("run", type=Path, metavar="RUN", help="the run's folder, or its best.zip or a checkpoint")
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

    from rltrain.persistence.saved_run import SavedRun
    from rltrain.sampling.evaluation import Evaluator
    from rltrain.serving.video import film
    from rltrain.training.roster import against_opponent

    run = SavedRun(options.run, [f"eval.episodes={options.episodes}", *options.overrides])
    if not run.config.eval.episodes:
        raise UserError("No episodes would be played. Pass --episodes 1 or more.")
    _refuse_idle(options.overrides)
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


def _refuse_idle(overrides: list[str]) -> None:
    """The policy comes from its file, so a change to it would be ignored without a word."""
    from rltrain.config.compose import parse

    for key in (parse(override).key_or_group for override in overrides):
        if key.partition(".")[0] not in ("env", "eval", "seed", "plugins") and not key.startswith(
            ("metrics.info", "runner.horizon")
        ):
            raise UserError(f"{key} has no effect on an evaluation. It takes env.*, eval.*, metrics.info and seed.")


def _interval(table: "Outcomes", scored: list[str]) -> dict[str, float]:
    """Whole games are resampled, since the returns of one game's agents are not independent."""
    import numpy as np

    from rltrain.report.intervals import bootstrap_interval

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
