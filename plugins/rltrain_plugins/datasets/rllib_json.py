"""JSON Lines: a step on each line, or as RLlib writes them a batch, with a list or a packed array for each column."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain import DatasetConfig
from rltrain.datasets import BLOCK_BYTES, Block, Table, find_columns
from rltrain.trees import Tree
from rltrain_plugins.datasets.rllib_packing import Unpacker, is_packed

_LINE = 1 << 32  # a place is a line's number times this, plus the row in its batch


class RllibTable(Table):
    suffixes = (".json", ".jsonl", ".ndjson")
    textual = True
    damage = (*Table.damage, RecursionError)

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        super().__init__(config, path)
        first = next(self._records(), None)
        if first is None:
            raise self.error("the file is empty. Remove it, or export it again.")
        record = self._first = first[1]
        self._paths = _paths(record)
        if record.get("agent_id", "") is None:  # as RLlib writes for a single agent
            del self._paths["agent_id"]
        names = list(self._paths)
        roles = ("rewards",) if find_columns("rewards", names, config.columns) else ("actions", "done", "terminated")
        telling = [record.get(name) for role in roles for name in find_columns(role, names, config.columns)]
        self._stepwise = any(isinstance(value, int | float | str) and not is_packed(value) for value in telling)
        # Batches are in the order of time, and their next observations show any gap, so `t` would add nothing.
        self.names = names if self._stepwise else [name for name in record if name not in ("type", "t")]
        self.may_normalize = record.get("type") == "SampleBatch" or "eps_id" in record
        self.unique_ids = self._stepwise and {"eps_id", "module_id"} <= record.keys()  # as its recorder writes them

    @classmethod
    def accepts(cls, path: Path) -> bool:
        return super().accepts(path) and not path.name.endswith("metadata.json")

    def describe(self, place: int) -> str:
        if self._stepwise:
            line, entry = divmod(place, _LINE)
            return f"line {line}" + (f", entry {entry} (counting from 0)" if entry else "")
        return "line {}, row {} of its batch (counting from 0)".format(*divmod(place, _LINE))

    def _records(self, skipped: int = 0) -> Iterator[tuple[int, dict[str, Any], int]]:
        """Each with its place and its size in the file."""
        with self.open_text() as file:
            for number, line in itertools.islice(enumerate(file, 1), skipped, None):
                if line.isspace():
                    continue
                if line.rstrip() in ("[", "{"):  # one document, written with an indent
                    line += file.read()
                try:
                    batch = json.loads(line)
                except json.JSONDecodeError as error:
                    number += line.count("\n", 0, min(error.pos, len(line.rstrip())))
                    problem = f"is cut off or is not JSON ({error.msg}). Each line must hold one whole step or batch."
                    raise self.error(f"line {number} {problem}") from None
                if isinstance(batch, dict) and batch.get("type") == "MultiAgentBatch":
                    policies = batch.get("policy_batches", {})
                    if len(policies) != 1:
                        raise self.error(f"line {number} has the policies {list(policies)}. Export the data of one.")
                    batch = {"type": "SampleBatch", **next(iter(policies.values()))}
                records = batch if isinstance(batch, list) else [batch]
                for entry, record in enumerate(records):
                    if not isinstance(record, dict):
                        raise self.error(f"line {number} is neither a step nor a batch, which are JSON objects.")
                    if entry and not self._stepwise:
                        raise self.error(f"line {number} lists several batches. Give each its own line.")
                    yield number * _LINE + entry, record, len(line) // len(records)

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        return (self._step_blocks if self._stepwise else self._batch_blocks)(names, labels)

    def _step_blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        """Arrow reads three times as fast, up to the first block with a line that needs a closer look."""
        from rltrain_plugins.datasets.plain_json import plain_batches  # here, since every dataset imports every reader

        done = 0
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            for arrays in plain_batches(self.open_text(), self._first, [self._paths[name] for name in names]):
                columns: dict[str, Tree] = dict(zip(names, arrays, strict=True))
                if any(columns[name].dtype.kind == "U" for name in names if name not in labels):
                    raise ValueError("a column is packed, or holds text")
                yield Block(columns, (done + 1 + np.arange(len(arrays[0]))) * _LINE)
                done += len(arrays[0])
            return
        records, unpacker = self._records(done), Unpacker(self)
        for first in records:
            places, steps, _ = zip(first, *itertools.islice(records, BLOCK_BYTES // 16 // first[2]), strict=True)
            columns = {}
            for name in names:
                values: Sequence[Any] = steps
                for key in self._paths[name]:
                    values = [value.get(key) if isinstance(value, dict) else None for value in values]
                if name not in labels and is_packed(values[0]):
                    columns[name] = unpacker.stacked(name, values, places[0])
                else:
                    columns[name] = self._step_column(name, values, places, text=name in labels)
            yield Block(columns, np.array(places))

    def _step_column(self, name: str, values: Sequence[Any], places: Sequence[int], *, text: bool) -> Tree:
        """A list of parts with unlike shapes, such as `[[0.5, 1], 3]`, is a tuple."""
        first = values[0]
        is_tuple = isinstance(first, list) and _regular(first, text) is None and any(type(v) is list for v in first)
        if is_tuple and all(isinstance(value, list) and len(value) == len(first) for value in values):
            return tuple(self._step_column(name, part, places, text=text) for part in zip(*values, strict=True))
        return self._array(name, values, places, text=text)

    def _batch_blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        unpacker = Unpacker(self)
        for place, batch, _ in self._records():
            columns = {name: self._column(batch, name, place, unpacker, text=name in labels) for name in names}
            for name in labels if "agent_index" in batch else ():
                agents = self._column(batch, "agent_index", place, unpacker).tolist()  # a game's agents share its id
                columns[name] = np.array([f"{a} {b}" for a, b in zip(columns[name].tolist(), agents, strict=False)])
            ((count, _),) = Counter(map(len, columns.values())).most_common(1)
            yield Block(columns, place + np.arange(max(count, 1) if any(map(len, columns.values())) else 0))

    def _column(
        self, batch: dict[str, Any], name: str, place: int, unpacker: Unpacker, *, text: bool = False
    ) -> np.ndarray:
        values = batch.get(name)
        if isinstance(values, str):
            return np.atleast_1d(unpacker.stacked(name, [values], place)[0])
        if not isinstance(values, list):
            raise self.error(f"on line {place // _LINE}, the column '{name}' is missing or is not a list.")
        return self._array(name, values, range(place, place + len(values)), text=text)

    def _array(self, name: str, values: Sequence[Any], places: Sequence[int], *, text: bool) -> np.ndarray:
        array = _regular(values, text)
        if array is None:
            rows = [None if (row := _regular(value, text)) is None else row.shape for value in values]
            usual = Counter(shape for shape in rows if shape is not None).most_common(1)
            odd = next((i for i, shape in enumerate(rows) if not usual or shape != usual[0][0]), 0)
            problem = f"'{name}' holds {json.dumps(values[odd]):.80}, and not numbers in the shape of the other rows."
            raise self.error(problem, places[odd])
        return array


def _regular(values: Any, text: bool) -> np.ndarray | None:
    """The values as an array, unless they are ragged or hold nulls, objects or unwanted text."""
    try:
        array = np.array(values)
    except ValueError:
        return None
    return None if array.dtype.hasobject or (array.dtype.kind == "U" and not text) else array


def _paths(record: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """The keys that lead to each column. The entries of a nested object are columns too."""
    paths: dict[str, tuple[str, ...]] = {}
    for key, value in record.items():
        inner = _paths(value).values() if isinstance(value, dict) else [()]
        paths |= {"/".join((key, *path)): (key, *path) for path in inner}
    return paths
