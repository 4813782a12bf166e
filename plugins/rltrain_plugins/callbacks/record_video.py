"""Films the policy at each evaluation."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rltrain import Callback, Run, UserError, setting


@dataclass(kw_only=True)
class RecordVideoConfig:
    episodes: int = setting(1, "Episodes in each video", at_least=1)
    max_steps: int = setting(1000, "Cut a filmed episode here", at_least=1)
    fps: float | None = setting(None, "Frames a second; by default 30, or 2 where agents take turns", above=0)


class RecordVideo(Callback):
    def on_setup(self, run: Run) -> None:
        self._folder = run.directory / "videos"
        try:
            if not run.evaluates:
                raise UserError("The run has no evaluations to film. Set env.id, and eval.episodes to 1 or more.")
            if self._folder.is_file():
                raise UserError(f"It needs the folder {self._folder}, and that is a file. Move it.")
            with tempfile.TemporaryDirectory() as scratch:  # the first evaluation may be hours away
                run.record_video(Path(scratch, "trial.mp4"), max_steps=1, fps=self.config.fps)
        except UserError as error:
            raise UserError(f"callback=[record_video] cannot work. {error}") from None

    def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        config, path = self.config, self._folder / f"step-{run.steps:010d}.mp4"
        run.record_video(path, episodes=config.episodes, max_steps=config.max_steps, fps=config.fps)
