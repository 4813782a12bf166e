"""Keeps the policy as it was at regular steps."""

from dataclasses import dataclass

from rltrain import Callback, Run, UserError, setting


@dataclass(kw_only=True)
class KeepPolicyConfig:
    every_steps: int = setting(10_000, "Steps between the policies that are kept", at_least=1)


class KeepPolicy(Callback):
    def on_setup(self, run: Run) -> None:
        self._folder = run.directory / "policies"
        if self._folder.is_file():
            raise UserError(f"callback=[keep_policy] needs the folder {self._folder}, and that is a file. Move it.")

    def on_start(self, run: Run) -> None:
        self._periods = run.steps // self.config.every_steps

    def on_iteration_end(self, run: Run) -> None:
        if (periods := run.steps // self.config.every_steps) > self._periods:
            self._periods = periods
            run.save_policy(self._folder / f"step-{run.steps:010d}.zip")
