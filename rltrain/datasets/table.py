"""What a `dataset` plugin is: a file seen as named columns, with one row for each step."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rltrain.config.dataset import DatasetConfig
from rltrain.errors import UserError
from rltrain.trees import Tree

if TYPE_CHECKING:  # rltrain.spaces imports torch, which takes longer than reading a million steps
    from rltrain.spaces import Spaces

BLOCK_BYTES = 1 << 22
"""About how much of a file to hold at once."""


class Block(NamedTuple):
    """Consecutive rows. An episode may go on in the next block."""

    columns: dict[str, Tree]
    places: np.ndarray
    """A rising number for each row, from which `Table.describe` says where it is."""


class Table:
    """The `dataset` plugin is a subclass. It only decodes: the core checks the values and finds the episodes."""

    suffixes: tuple[str, ...] = ()
    damage: tuple[type[Exception], ...] = (OSError, EOFError, ValueError)
    """What the decoder raises on a broken file."""
    names: Sequence[str]
    """The file's columns, which `__init__` must set. `a/b` is the entry `b` of a Dict `a`."""
    spaces: "Spaces | None" = None
    """Set by formats that store them."""

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        self.config, self.path = config, path

    @classmethod
    def accepts(cls, path: Path) -> bool:
        """Whether this file or folder is in the format."""
        return path.suffix.lower() in cls.suffixes and path.is_file()

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        """These columns, from the start at each call. Those among `labels` may hold text; the rest are numbers."""
        raise NotImplementedError

    def describe(self, place: int) -> str:
        return f"row {place} (counting from 0)"

    def error(self, problem: str, place: int | None = None) -> UserError:
        where = "" if place is None else f", {self.describe(int(place))}"
        return UserError(f"{self.path}{where}: {problem}")
