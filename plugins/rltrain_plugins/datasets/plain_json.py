"""Lines of JSON that all look like the first, as Arrow reads them: fast, and with no leniency."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

import numpy as np
import pyarrow  # type: ignore[import-untyped]
from pyarrow import compute, json

from rltrain.datasets import BLOCK_BYTES


def plain_batches(file: TextIO, first: dict[str, Any], paths: Sequence[tuple[str, ...]]) -> Iterator[list[np.ndarray]]:
    """The values at these paths of keys. A blank line, a null, or another type or shape is a `ValueError`.

    It closes the file.
    """
    with file:
        schema = pyarrow.infer_type([{key: first[key] for key, *_ in paths}])
        parsing = json.ParseOptions(pyarrow.schema(schema), unexpected_field_behavior="ignore")
        while lines := file.readlines(BLOCK_BYTES):
            table = json.read_json(pyarrow.py_buffer("".join(lines).encode()), parse_options=parsing)
            if len(table) != len(lines):
                raise ValueError("a line is blank, or holds several steps")
            yield [_array(table[key].combine_chunks(), inner) for key, *inner in paths]


def _array(column: Any, keys: Iterable[str]) -> np.ndarray:
    column, shape = functools.reduce(compute.struct_field, ([key] for key in keys), column), [len(column)]
    while pyarrow.types.is_list(column.type) and not column.null_count:
        (length,) = column.value_lengths().unique().to_pylist()
        column, shape = column.flatten(), [*shape, length]
    if column.null_count or pyarrow.types.is_nested(column.type):
        raise ValueError("a value is missing, or is no number")
    values = column.to_numpy(zero_copy_only=False)
    return (values.astype(str) if values.dtype.hasobject else values).reshape(shape)
