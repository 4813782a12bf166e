"""What a `dataset` plugin is: a file seen as named columns, with one row for each step."""

import bz2
import functools
import gzip
import io
import lzma
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

import numpy as np

from rltrain.config.dataset import DatasetConfig
from rltrain.errors import UserError
from rltrain.trees import Tree

if TYPE_CHECKING:  # rltrain.spaces imports torch, which takes longer than reading a million steps
    from rltrain.spaces import Spaces

BLOCK_BYTES = 1 << 22
"""About how much of a file to hold at once."""

_ALWAYS_UNPACKED = 1 << 28
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class Block(NamedTuple):
    """Consecutive rows. An episode may go on in the next block."""

    columns: dict[str, Tree]
    places: np.ndarray
    """A rising number for each row, from which `Table.describe` says where it is."""


class Table:
    """The `dataset` plugin is a subclass. It only decodes: the core checks the values and finds the episodes."""

    suffixes: tuple[str, ...] = ()
    damage: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError)
    """What the decoder raises on a broken file."""
    names: Sequence[str]
    """The file's columns, which `__init__` must set. `a/b` is the entry `b` of a Dict `a`."""
    spaces: Spaces | None = None
    """Set by formats that store them."""
    textual = False
    """Whether the file is read with `open_text`, and so may be compressed."""
    may_normalize = False
    """Whether the writer may have scaled Box actions to [-1, 1], so that the user must name their units."""
    unique_ids = False
    """Whether an episode id means the same in all files, and each episode's rows are in order."""

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        self.config, self.path = config, path

    @classmethod
    def accepts(cls, path: Path) -> bool:
        """Whether this file or folder is in the format."""
        inner = path.with_suffix("") if cls.textual and path.suffix.lower() in _DECOMPRESSORS else path
        return inner.suffix.lower() in cls.suffixes and path.is_file()

    def open_text(self) -> TextIO:
        """In `dataset.encoding`, with its own line ends."""
        decompress = _DECOMPRESSORS.get(self.path.suffix.lower())
        stream = io.BufferedReader(_Metered(decompress, self)) if decompress else self.path.open("rb")
        return io.TextIOWrapper(stream, self.config.encoding, newline="")

    @functools.cached_property
    def most_unpacked(self) -> float:
        """Bytes."""
        return max(_ALWAYS_UNPACKED, (self.config.max_expansion or float("inf")) * self.path.stat().st_size)

    def check_unpacked(self, size: int, *, share: float = 1) -> None:
        """A small file must not be able to fill the memory or the disk. `size` came from that `share` of it."""
        if size > (limit := max(_ALWAYS_UNPACKED, share * self.most_unpacked)):
            raise self.error(
                f"it unpacks to more than {limit / 2**20:,.0f} MiB, over {self.config.max_expansion:g} "
                "times its size. If you trust the file, pass dataset.max_expansion=null."
            )

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        """These columns, from the start at each call. Those among `labels` may hold text; the rest are numbers."""
        raise NotImplementedError

    def describe(self, place: int) -> str:
        return f"row {place} (counting from 0)"

    def error(self, problem: str, place: int | None = None) -> UserError:
        where = "" if place is None else f", {self.describe(int(place))}"
        return UserError(f"{self.path}{where}: {problem}")


class _Metered(io.RawIOBase):
    """A decompressed stream that stops at its table's limit."""

    def __init__(self, decompress: Any, table: Table) -> None:
        self._file, self._file_size = table.path.open("rb"), max(1, table.path.stat().st_size)
        self._stream, self._table, self._size = decompress(self._file), table, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._size += count
        self._table.check_unpacked(self._size, share=self._file.tell() / self._file_size)
        return count

    def close(self) -> None:
        self._stream.close()
        self._file.close()
        super().close()
