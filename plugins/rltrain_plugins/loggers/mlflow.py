"""Logs to an MLflow tracking server or database."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import filelock
from hydra.utils import to_absolute_path

from rltrain import Run, UserError, setting
from rltrain.errors import require
from rltrain.trees import flattened
from rltrain_plugins.loggers.remote import LoggedRow, RemoteConfig, RemoteLogger

_ID_TAG = "rltrain_id"
_SQLITE = "sqlite:///"


@dataclass(kw_only=True)
class MLflowConfig(RemoteConfig):
    uri: str = setting("", "The server or database; by default MLFLOW_TRACKING_URI, or else sqlite:///mlflow.db")
    experiment: str = setting("rltrain", "The experiment, which is created if need be")
    tags: dict[str, Any] = setting({}, "Tags of your own")


class MLflowLogger(RemoteLogger):
    can_refuse = True

    def __init__(self, config: MLflowConfig, run: Run) -> None:
        self._mlflow = require("mlflow", extra="mlflow")
        self._uri = config.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
        self._database = None
        if not config.experiment.strip():
            raise UserError("logger.mlflow.experiment is empty. Give it a name.")
        if self._uri.startswith(_SQLITE):
            for module in ("sqlalchemy", "alembic"):
                require(module, extra="mlflow")
            self._database = to_absolute_path(self._uri.removeprefix(_SQLITE))
            self._uri = _SQLITE + self._database
        self._started = int(time.time() * 1000)
        super().__init__(config, run)

    def connect(self) -> None:
        # The jobs of a sweep would all create a new database's tables at once.
        with filelock.FileLock(f"{self._database}.lock") if self._database else contextlib.nullcontext():
            self._client = client = self._open_client()
            found = client.get_experiment_by_name(self.config.experiment)
            if found and found.lifecycle_stage != "active":
                raise UserError(
                    f"The MLflow experiment '{found.name}' has been deleted. Restore it, or pass another "
                    "logger.mlflow.experiment."
                )
            experiment = found.experiment_id if found else client.create_experiment(self.config.experiment)
        tags = {_ID_TAG: self.run.provenance["id"]} | ({"sweep": self.sweep} if self.sweep else {})
        # MLflow chooses its own ids, so a resumed run finds itself by a tag.
        earlier = client.search_runs([experiment], f"tags.{_ID_TAG} = '{uuid.UUID(tags[_ID_TAG]).hex}'")
        run = earlier[0] if earlier else client.create_run(experiment, self._started, tags, self.run_name[:250])
        self._id, entities = run.info.run_id, self._mlflow.entities
        settings = {_valid(key): str(value) for key, value in flattened(self.settings).items()}
        # A parameter cannot change, so what a resume changed becomes a tag.
        tags = {f"resumed.{key}": value for key, value in settings.items() if run.data.params.get(key, value) != value}
        client.log_batch(
            self._id,
            params=[entities.Param(key, value) for key, value in settings.items() if key not in run.data.params],
            tags=[
                entities.RunTag(_valid(key), str(value)) for key, value in (tags | self.own_settings["tags"]).items()
            ],
        )
        client.update_run(self._id, status="RUNNING")

    def _open_client(self) -> Any:
        try:
            return self._mlflow.MlflowClient(self._uri)
        except self._mlflow.MlflowException as error:
            if "unsupported URI" not in str(error):
                raise
            raise UserError(
                f"MLflow has no store for '{self._uri.partition(':')[0]}'. Set logger.mlflow.uri to https://HOST, "
                "or to a database such as sqlite:///mlflow.db."
            ) from None

    def send(self, rows: Sequence[LoggedRow]) -> None:
        metric, now = self._mlflow.entities.Metric, int(time.time() * 1000)
        values = [metric(_valid(name), value, now, step) for step, metrics in rows for name, value in metrics.items()]
        self._client.log_batch(self._id, metrics=values)

    def finish(self, *, completed: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if completed else "KILLED")


def _valid(name: str) -> str:
    """MLflow refuses a whole batch for one name with other characters, or that is no plain path."""
    parts = (re.sub(r"[^\w. -]|^\.+", "_", part) for part in name.split("/") if part)
    return "/".join(parts)[:250]
