"""The rows of a CSV file as Arrow reads them: fast, and with no leniency."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TextIO

import pyarrow  # type: ignore[import-untyped]
from pyarrow import csv

from rltrain.datasets import BLOCK_BYTES

_TYPES = {float: pyarrow.float64(), int: pyarrow.int64(), str: pyarrow.dictionary(pyarrow.int32(), pyarrow.string())}


def plain_batches(
    file: TextIO, kinds: Mapping[int, type], *, width: int, skipped: int, delimiter: str, decimal: str
) -> Iterator[list[Any]]:
    """The columns at the positions in `kinds`. A blank or ragged row, or a cell of another kind, is a `ValueError`.

    It closes the file.
    """
    reading = csv.ReadOptions(column_names=list(map(str, range(width))), block_size=BLOCK_BYTES // 8)
    parsing = csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False)
    types = {str(position): _TYPES[kind] for position, kind in kinds.items()}
    converting = csv.ConvertOptions(
        column_types=types, include_columns=list(types), null_values=[], decimal_point=decimal
    )

    def parse_next() -> list[Any]:
        # Arrow's own stream parses on one thread. Its parallel reader would hold the whole file, so it gets pieces.
        lines = (file.read(BLOCK_BYTES) + file.readline()).encode()
        table = lines and csv.read_csv(pyarrow.py_buffer(lines), reading, parsing, converting)
        return [column.combine_chunks() for column in table.columns] if table else []

    with file, ThreadPoolExecutor(1) as parser:
        for _ in range(skipped):
            file.readline()
        upcoming = parser.submit(parse_next)
        while columns := upcoming.result():
            upcoming = parser.submit(parse_next)  # parsed while this piece is checked
            yield columns
