"""The conformance check for runners that step envs."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from rltrain.episodes.columnar import Episodes
from rltrain.testing import probe
from rltrain.testing.trial import expect, same, trial
from rltrain.training.callbacks import Callback, EpisodeResult
from rltrain.training.run import Run


def check_runner(name: str, overrides: Sequence[str] = ()) -> None:
    """It hands over each env step once and in order, counts right, leaves its arrays alone, and resumes exactly."""
    with trial([f"runner={name}", *overrides], watch=_SamplingWatch(), records=False):
        pass


class _SamplingWatch(Callback):
    def __init__(self) -> None:
        super().__init__()
        self._handed: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._reached: dict[Any, int] = {}
        self._returns: list[float] = []
        self._reported: list[float] = []
        self._steps = 0

    def on_start(self, run: Run) -> None:
        (learner,) = run.learners.values()
        self._lookback, process = learner.module.lookback, learner.process

        def check_and_process(episodes: Episodes) -> None:
            self._check(episodes)
            process(episodes)

        learner.process = check_and_process  # type: ignore[method-assign]

    def _check(self, episodes: Episodes) -> None:
        columns = {name: episodes.columns[name] for name in ("obs", "actions", "rewards")}
        self._handed.append((columns, copy.deepcopy(columns)))
        self._steps += episodes.steps
        for i, episode in enumerate(episodes.ids.tolist()):
            rows = np.arange(episodes.offsets[i], episodes.offsets[i + 1])
            tags, times = probe.tag_and_time(columns["obs"][rows])
            tag, start, lookback = tags[0], episodes.t_started[i], episodes.lookback[i]
            expect(
                (tags == tag).all() and same(times, np.arange(len(rows)) + start - lookback),
                f"A chunk must hold one episode's observations in order, with its final one. Times: {times}.",
            )
            expect(start == self._reached.get(episode, 0), f"Steps of episode {episode} are missing or repeated.")
            expect(lookback >= min(start, self._lookback), "A chunk lacks the lookback that the policy's views need.")
            expect(same(columns["rewards"][rows[:-1]], probe.reward(tag, times[:-1])), "Rewards are not the env's.")
            self._reached[episode], ends = times[-1], times[-1] == probe.length(tag)
            flags = (ends and probe.terminates(tag), ends and not probe.terminates(tag))
            expect(
                (episodes.terminated[i], episodes.truncated[i]) == flags, "terminated or truncated is not the env's."
            )
            self._returns += [probe.reward(tag, np.arange(times[-1])).sum()] if ends else []

    def on_episode_end(self, run: Run, episode: EpisodeResult) -> None:
        self._reported.append(episode.episode_return)

    def on_iteration_end(self, run: Run) -> None:
        expect(run.env_steps == self._steps, f"{self._steps} steps were handed over, and {run.env_steps} counted.")
        expect(same(sorted(self._reported), sorted(self._returns)), "`finished` does not list the episodes that ended.")
        expect(all(same(*pair) for pair in self._handed[-3:]), "Arrays were changed after they were handed over.")
