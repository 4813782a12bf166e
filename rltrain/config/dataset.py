"""The `dataset` settings."""

import glob
import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.utils import to_absolute_path

from rltrain.errors import UserError
from rltrain.support.fields import setting


@dataclass(kw_only=True)
class DatasetConfig:
    """The `dataset.*` settings: where logged steps are, and how to read them."""

    path: str | None = setting(None, "Logged steps to learn from: a file, a folder, a glob or a Minari id")
    share: float | None = setting(
        0.5, "Of each batch of an online run; with null, the steps just go into replay first", above=0, below=1
    )
    format: str | None = setting(None, "The reader, such as csv; by default each file's name decides")
    columns: dict[str, Any] = setting({}, "Column names where they are unusual, as in dataset.columns.obs=[x,speed]")
    time_limit: int | None = setting(None, "Finds time limits that the data leaves open; else the env's", at_least=1)
    actions: str = setting("auto", "Their kind, where no env says", choices=("auto", "discrete", "continuous"))
    action_bounds: list[float] | None = setting(None, "[low,high] where no env says; by default the data's extremes")
    action_units: str | None = setting(
        None,
        "Of Box actions: the env's, or [-1, 1] for its bounds; RLlib's logs need it",
        choices=("env", "normalized"),
    )
    ends: str | None = setting(None, "Whether any termination ends an episode, or only done", choices=("any", "done"))
    by_env: bool = setting(True, "Whether a column such as env_id keeps the rows of several envs apart")
    reset_rows: bool | None = setting(None, "Whether the row after an end is an env's reset, and so is left out")
    max_expansion: float | None = setting(500, "Beyond 256 MiB, a file may unpack to this times its size", at_least=1)
    check_bounds: bool = setting(True, "If false, actions outside the space are clipped and such observations kept")
    decimal: str | None = setting(None, "The decimal mark of a CSV file", choices=("point", "comma"))
    encoding: str = setting("utf-8-sig", "Of text files")

    def __post_init__(self) -> None:
        self.path = self.path and _anchored(self.path)
        if self.action_bounds is not None and not (len(self.action_bounds) == 2 and operator.lt(*self.action_bounds)):
            raise UserError(f"dataset.action_bounds={self.action_bounds} must be [low,high], as in [-2,2].")


def minari_root() -> Path:
    return Path(to_absolute_path(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")))


def _anchored(path: str) -> str:
    """The same files from any working directory. A local file or folder comes before a Minari id."""
    path = os.path.expanduser(path)
    local = to_absolute_path(path)
    if os.path.exists(local):
        return local
    if os.path.isdir(minari_root() / path / "data"):
        return str(minari_root() / path)
    if glob.escape(path) != path:
        return os.path.join(glob.escape(to_absolute_path(".")), path)  # a bracket in the folder's name is no pattern
    return local
