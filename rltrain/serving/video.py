"""Films evaluation episodes."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config.schema import Config
from rltrain.errors import UserError, require
from rltrain.policy.module import PolicyModule
from rltrain.protocols import Arrivals, BatchedEnv, EnvRequest, EnvSource, Lineup
from rltrain.sampling.evaluation import Evaluator
from rltrain.support import files
from rltrain.trees import Tree

_MARK = "Filmed by rltrain"
_FPS, _TURNS_PER_SECOND = 30, 2


def film(
    path: Path,
    config: Config,
    source: EnvSource,
    policies: Mapping[str, PolicyModule],
    lineup: Lineup,
    *,
    scored: list[str],
    horizon: int | None,
    episodes: int,
    fps: float | None,
) -> None:
    """Apart from any evaluation, whose envs then need not draw. The file appears when it is whole."""
    sides = len(lineup.seatings)  # each needs an env of its own
    settings = dataclasses.replace(config.eval, num_envs=1, episodes=episodes * sides, horizon=horizon)
    config = dataclasses.replace(config, eval=settings)
    require("imageio_ffmpeg", extra="video")
    files.check_replaceable(path, _MARK.encode())
    partial = path.with_name(f".partial-{path.name}")
    try:
        with contextlib.ExitStack() as stack:
            camera: Any = _FilmedSource(source, partial, episodes, fps, stack)
            evaluator = Evaluator(config, camera, policies, lineup, scored=scored, horizon=horizon)
            stack.callback(evaluator.close)
            evaluator.episodes()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclasses.dataclass
class _FilmedSource:
    source: EnvSource
    path: Path
    episodes: int
    fps: float | None
    stack: contextlib.ExitStack

    def __getattr__(self, name: str) -> Any:
        return getattr(self.source, name)

    def make(self, request: EnvRequest) -> _FilmedEnv:
        envs = self.source.make(dataclasses.replace(request, kwargs={**request.kwargs, "render_mode": "rgb_array"}))
        fps = self.fps or (_TURNS_PER_SECOND if envs.turn_based else _FPS)
        writer = require("imageio.v2", extra="video").get_writer(
            self.path, fps=fps, macro_block_size=1, output_params=["-metadata", f"comment={_MARK}"]
        )
        return _FilmedEnv(envs, request, self.stack.enter_context(writer), self.episodes, self.source.name)


class _FilmedEnv:
    """A frame is what the policy acts on. Envs reset themselves, so an episode's final state is never seen."""

    def __init__(self, envs: BatchedEnv, request: EnvRequest, writer: Any, episodes: int, name: str) -> None:
        self._envs, self._writer, self._episodes, self._name = envs, writer, episodes, name
        self._is_filmed = [np.array([env == 0 for env, _ in seats]) for seats in request.groups]
        self._begun: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def reset(self, seed: int) -> Sequence[Arrivals]:
        return self._film(self._envs.reset(seed))

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        return self._film(self._envs.step(actions))

    def _film(self, groups: Sequence[Arrivals]) -> Sequence[Arrivals]:
        for arrivals in groups:
            for row in np.flatnonzero(arrivals.first & self._is_filmed[arrivals.group][arrivals.slots]):
                self._begun.add(len(self._begun) if arrivals.games is None else int(arrivals.games[row, 0]))
        if len(self._begun) <= self._episodes:
            frame = None
            with contextlib.suppress(NotImplementedError):
                frame = self._envs.call("render")[0]
            if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
                raise UserError(
                    f"{self._name} draws no picture. With render_mode='rgb_array', render() must return one."
                )
            # Players want even sides.
            padding = [(0, size % 2) for size in frame.shape[:2]] + [(0, 0)] * (frame.ndim - 2)
            self._writer.append_data(np.pad(frame, padding, mode="edge"))
        return groups
