"""The rows of a CSV file as Arrow reads them: fast, and with no leniency."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow  # type: ignore[import-untyped]
from pyarrow import csv

from rltrain.datasets import BLOCK_BYTES

_TYPES = {float: pyarrow.float64(), int: pyarrow.int64(), str: pyarrow.dictionary(pyarrow.int32(), pyarrow.string())}


def plain_batches(
    path: Path, kinds: Mapping[int, type], *, width: int, skipped: int, delimiter: str, decimal: str, encoding: str
) -> Iterator[list[Any]]:
    """The columns at the positions in `kinds`. A blank or ragged row, or a cell of another kind, is a `ValueError`."""
    reading = csv.ReadOptions(
        skip_rows=skipped,
        column_names=list(map(str, range(width))),
        encoding=encoding.replace("utf-8-sig", "utf8"),  # Arrow has Python decode all but its own name for UTF-8
        block_size=BLOCK_BYTES // 4,
    )
    parsing = csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False)
    types = {str(position): _TYPES[kind] for position, kind in kinds.items()}
    converting = csv.ConvertOptions(
        column_types=types, include_columns=list(types), null_values=[], decimal_point=decimal
    )
    with csv.open_csv(path, reading, parsing, converting) as batches, ThreadPoolExecutor(1) as parser:
        upcoming = parser.submit(next, batches, None)
        while (batch := upcoming.result()) is not None:
            upcoming = parser.submit(next, batches, None)  # parsed while this one is checked
            if len(batch):
                yield batch.columns
