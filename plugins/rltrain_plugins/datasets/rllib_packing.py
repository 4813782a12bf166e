"""RLlib packs an array as base64 of LZ4 of a pickle. Its literals give the array, so the pickle is never run."""

import binascii
import io
import pickletools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rltrain.datasets import Table
from rltrain.errors import require

_MOST_LZ4_EXPANSION = 256


def is_packed(cell: object) -> bool:
    return isinstance(cell, str) and cell.startswith("BCJNG")  # the start of an LZ4 frame, in base64


class Unpacker:
    """For one pass over one file, whose unpacked bytes it counts."""

    def __init__(self, table: Table) -> None:
        self._table, self.size = table, 0

    def stacked(self, name: str, cells: Sequence[str | bytes], place: int) -> np.ndarray:
        """The cells' arrays, which must have one shape, along a new first axis."""
        try:
            pickles = list(self._inflated(cells))
            first, start, stop = _parsed(pickles[0])
            # Pickles of one shape and dtype differ only in their data, and parsing each would take ten times as long.
            head, tail, size = pickles[0][:start], pickles[0][stop:], len(pickles[0])
            if first.flags.c_contiguous and all(
                len(other) == size and other.startswith(head) and other.endswith(tail) for other in pickles
            ):
                data = b"".join([other[start:stop] for other in pickles])
                arrays = np.frombuffer(data, first.dtype).reshape(len(cells), *first.shape)
            else:
                arrays = np.stack([_parsed(other)[0] for other in pickles])
            return arrays.astype(arrays.dtype.newbyteorder("="))
        except ValueError, TypeError, RuntimeError:
            self._table.check_unpacked(self.size)
            raise self._table.error(
                f"'{name}' holds neither numbers nor compressed arrays of numbers in one shape, and unpickling "
                "anything else could run code. If RLlib wrote it, export it again with output_compress_columns=[].",
                place,
            ) from None

    def _inflated(self, cells: Sequence[str | bytes]) -> Iterator[bytes]:
        frame = require("lz4.frame", extra="datasets")
        context, limit = frame.create_decompression_context(), self._table.most_unpacked
        for packed in map(binascii.a2b_base64, cells):
            most = int(min(_MOST_LZ4_EXPANSION * len(packed), limit - self.size + 1))
            pickled, _, whole = frame.decompress_chunk(context, packed, most)
            self.size += len(pickled)
            if self.size > limit or not whole:
                self._table.check_unpacked(self.size)
                raise ValueError
            yield pickled


def _parsed(pickled: bytes) -> tuple[np.ndarray, int, int]:
    """The array, and where its data starts and stops."""
    literals, ends = zip(*_literals(pickled), strict=True)
    match literals:
        case [_, "_frombuffer", data, "numpy", "dtype", code, _, _, 3, endian, -1, -1, 0, *shape, order]:
            stop = ends[2]
        case [_, "_reconstruct", _, "ndarray", 0, _, 1, *rest, "dtype", code, _, _, 3, endian, -1, -1, 0, f, data]:
            shape, order, stop = [size for size in rest if size != "numpy"], "F" if f else "C", ends[-1]
        case _:
            raise ValueError
    if not re.fullmatch(r"[biuf][1248]", code):
        raise ValueError
    return np.frombuffer(data, endian + code).reshape(shape, order=order), stop - len(data), stop


def _literals(pickled: bytes) -> Iterator[tuple[Any, int]]:
    """The names, numbers, booleans and bytes that a pickle mentions, in order, each with the offset of its end."""
    stream = io.BytesIO(pickled)
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name in ("NEWTRUE", "NEWFALSE"):
            yield opcode.name == "NEWTRUE", stream.tell()
        elif opcode.name == "GLOBAL":
            yield from ((word, stream.tell()) for word in str(argument).split())
        elif argument is not None and not opcode.name.endswith(("PROTO", "FRAME", "PUT", "GET")):
            yield argument, stream.tell()
