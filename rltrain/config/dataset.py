"""The `dataset` settings."""

from dataclasses import dataclass

from rltrain.config.fields import setting


@dataclass(kw_only=True)
class DatasetConfig:
    path: str | None = setting(None, "Logged steps to learn from: a file, a folder, a glob or a Minari id")
