"""Writes TensorBoard's event files in the run's folder."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from omegaconf import OmegaConf

from rltrain import Run
from rltrain.errors import require
from rltrain_plugins.loggers.remote import LoggedRow, RemoteConfig, RemoteLogger


@dataclass(kw_only=True)
class TensorBoardConfig(RemoteConfig):
    pass


class TensorBoardLogger(RemoteLogger):
    def __init__(self, config: TensorBoardConfig, run: Run) -> None:
        require("tensorboard", extra="tensorboard")
        self._writer_class = require("torch.utils.tensorboard", extra="tensorboard").SummaryWriter
        super().__init__(config, run)

    def connect(self) -> None:
        # The purge hides the rows that a killed run wrote after its last checkpoint.
        self._writer = self._writer_class(self.run.directory / "tensorboard", purge_step=self.first_step + 1)
        as_code = textwrap.indent(OmegaConf.to_yaml(self.settings), "    ")  # TensorBoard reads text as Markdown
        self._writer.add_text("config", as_code, self.first_step)

    def send(self, rows: Sequence[LoggedRow]) -> None:
        for step, metrics in rows:
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def finish(self, *, completed: bool) -> None:
        self._writer.close()
