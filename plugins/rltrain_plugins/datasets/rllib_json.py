"""RLlib's JSON output: a batch on each line, with a list or a packed array for each column."""

import base64
import json
import pickletools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain import DatasetConfig
from rltrain.datasets import Block, Table
from rltrain.errors import require

_LINE = 1 << 32  # a place is a line's number times this, plus the row in its batch


class RllibTable(Table):
    suffixes = (".json", ".jsonl")

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        super().__init__(config, path)
        first = next(self._batches(), None)
        if first is None:
            raise self.error("the file is empty. Remove it, or export it again.")
        # Batches are in the order of time, and their next observations show any gap, so `t` would add nothing.
        self.names = [name for name in first[1] if name not in ("type", "t")]

    @classmethod
    def accepts(cls, path: Path) -> bool:
        return super().accepts(path) and not path.name.endswith("metadata.json")

    def describe(self, place: int) -> str:
        return "line {}, row {} of its batch (counting from 0)".format(*divmod(place, _LINE))

    def _batches(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with self.path.open(encoding=self.config.encoding) as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    batch = json.loads(line)
                except json.JSONDecodeError as error:
                    problem = f"is cut off or is not JSON ({error.msg}). Each line must hold one whole batch."
                    raise self.error(f"line {number} {problem}") from None
                if isinstance(batch, dict) and batch.get("type") == "MultiAgentBatch":
                    policies = batch.get("policy_batches", {})
                    if len(policies) != 1:
                        raise self.error(f"line {number} has the policies {list(policies)}. Export the data of one.")
                    (batch,) = policies.values()
                if not isinstance(batch, dict):
                    raise self.error(f"line {number} is not a batch, which is an object with a list for each column.")
                yield number, batch

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        for number, batch in self._batches():
            columns = {name: self._column(batch, name, number, text=name in labels) for name in names}
            for name in labels if "agent_index" in batch else ():
                agents = self._column(batch, "agent_index", number).tolist()  # the agents of a game share its id
                columns[name] = np.array([f"{a} {b}" for a, b in zip(columns[name].tolist(), agents, strict=False)])
            ((count, _),) = Counter(map(len, columns.values())).most_common(1)
            yield Block(columns, number * _LINE + np.arange(max(count, 1) if any(map(len, columns.values())) else 0))

    def _column(self, batch: dict[str, Any], name: str, line: int, *, text: bool = False) -> np.ndarray:
        values = batch.get(name)
        if isinstance(values, str):
            array = _unpack(values)
            if array is None:
                raise self.error(
                    f"on line {line}, '{name}' is not a compressed array of plain numbers, and unpickling anything "
                    "else could run code. Export the data again with output_compress_columns=[]."
                )
            return array
        if not isinstance(values, list):
            raise self.error(f"on line {line}, the column '{name}' is missing or is not a list.")
        array = _regular(values, text)
        if array is None:
            rows = [None if (row := _regular(value, text)) is None else row.shape for value in values]
            usual = Counter(shape for shape in rows if shape is not None).most_common(1)
            odd = next((i for i, shape in enumerate(rows) if not usual or shape != usual[0][0]), 0)
            problem = f"'{name}' holds {json.dumps(values[odd]):.80}, and not numbers in the shape of the other rows."
            raise self.error(problem, line * _LINE + odd)
        return array


def _regular(values: Any, text: bool) -> np.ndarray | None:
    """The values as an array, unless they are ragged or hold nulls, objects or unwanted text."""
    try:
        array = np.array(values)
    except ValueError:
        return None
    return None if array.dtype.hasobject or (array.dtype.kind == "U" and not text) else array


def _unpack(text: str) -> np.ndarray | None:
    """RLlib packs an array as base64 of LZ4 of a pickle. Its literals give the array, so the pickle is never run."""
    frame = require("lz4.frame", extra="datasets")
    try:
        match list(_literals(frame.decompress(base64.b64decode(text)))):
            case [_, "_frombuffer", data, "numpy", "dtype", code, _, _, 3, endian, -1, -1, 0, *shape, order]:
                pass
            case [_, "_reconstruct", _, "ndarray", 0, _, 1, *rest, "dtype", code, _, _, 3, endian, -1, -1, 0, f, data]:
                shape, order = [size for size in rest if size != "numpy"], "F" if f else "C"
            case _:
                return None
        if not (re.fullmatch(r"[biuf][1248]", code) and shape):
            return None
        return np.frombuffer(data, endian + code).reshape(shape, order=order).astype(code)
    except (ValueError, TypeError, RuntimeError):
        return None


def _literals(pickled: bytes) -> Iterator[Any]:
    """The names, numbers, booleans and bytes that a pickle mentions, in order."""
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in ("NEWTRUE", "NEWFALSE"):
            yield opcode.name == "NEWTRUE"
        elif opcode.name == "GLOBAL":
            yield from str(argument).split()
        elif argument is not None and not opcode.name.endswith(("PROTO", "FRAME", "PUT", "GET")):
            yield argument
