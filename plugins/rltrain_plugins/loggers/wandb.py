"""Logs to Weights & Biases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rltrain import Run, UserError, setting
from rltrain.errors import require
from rltrain_plugins.loggers.remote import LoggedRow, RemoteConfig, RemoteLogger


@dataclass(kw_only=True)
class WandbConfig(RemoteConfig):
    project: str = setting("rltrain", "The project")
    entity: str | None = setting(None, "The user or team; by default your account's")
    group: str | None = setting(None, "By default the name of the sweep")
    tags: list[str] = setting([], "Tags of your own")
    mode: str | None = setting(None, "By default WANDB_MODE, or else online", choices=("online", "offline"))


class WandbLogger(RemoteLogger):
    def __init__(self, config: WandbConfig, run: Run) -> None:
        self._wandb = require("wandb", extra="wandb")
        try:
            self._wandb.Settings(project=config.project, run_tags=config.tags)
        except (self._wandb.Error, ValueError) as error:
            hint = "A team goes in logger.wandb.entity."
            raise UserError(f"W&B refuses logger.wandb.project or tags: {error}. {hint}") from None
        super().__init__(config, run)

    def connect(self) -> None:
        wandb = self._wandb
        mode = self.config.mode or wandb.setup().settings.mode
        if mode == "online":
            try:
                # Left to `init`, a missing key would mean a prompt, from this thread, in the midst of training.
                if wandb.login(prompt=False, verify=False):
                    self._open(mode)
                    return
                reason = "not logged in"
            except wandb.Error as error:
                reason = str(error)
                wandb.teardown()  # or the failed attempt keeps the run's id in use
            self.warn(f"writes offline ({reason}). Upload later with: wandb sync {self.run.directory}/wandb/offline-*")
            mode = "offline"
        self._open(mode)

    def _open(self, mode: str) -> None:
        patience = self.config.timeout / 3  # which leaves time to turn to offline files at the end of a short run
        timeouts = {"init_timeout": patience, "finish_timeout": patience}
        # An account may be set to upload the script and a diff of the repository, which can hold anything.
        settings = self._wandb.Settings(console="off", quiet=True, save_code=False, **timeouts)
        self._remote: Any = self._wandb.init(
            id=self.run.provenance["id"],
            resume="allow" if mode == "online" else None,
            name=self.run_name[:128],
            project=self.config.project,
            entity=self.config.entity,
            group=self.config.group or self.sweep,
            tags=self.own_settings["tags"],
            config=self.settings,
            allow_val_change=True,
            dir=self.run.directory,
            mode=mode,
            reinit="create_new",
            settings=settings,
        )
        self._remote.define_metric("*", step_metric="env_steps" if self.run.online else "updates")

    def send(self, rows: Sequence[LoggedRow]) -> None:
        for _, metrics in rows:
            self._remote.log(metrics)

    def finish(self, *, completed: bool) -> None:
        self._remote.finish(exit_code=0 if completed else 1)
