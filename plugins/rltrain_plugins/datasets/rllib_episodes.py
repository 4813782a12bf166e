"""RLlib's recorded episodes: Parquet whose one column holds the state of an episode, or of a part, as MessagePack."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import msgpack  # type: ignore[import-untyped]
import numpy as np

from rltrain.datasets import Table
from rltrain.trees import Tree, tree_map
from rltrain_plugins.datasets.episodic import EpisodicTable, at_end

_WANTED = ("id_", "agent_id", "observations", "actions", "rewards", "is_terminated", "is_truncated")


class RllibEpisodeTable(EpisodicTable):
    suffixes = (".parquet", ".pq")
    names = ("eps_id", "obs", "new_obs", "actions", "rewards", "terminateds", "truncateds")
    damage = (*Table.damage, KeyError, TypeError, IndexError, msgpack.UnpackException)
    may_normalize = unique_ids = True

    @classmethod
    def accepts(cls, path: Path) -> bool:
        if super().accepts(path):
            with contextlib.suppress(OSError, ValueError):  # the reader of columns reports a damaged file
                return import_module("pyarrow.parquet").read_schema(path).names == ["item"]
        return False

    def episodes(self) -> Iterator[dict[str, Tree]]:
        size = 0
        with import_module("pyarrow.parquet").ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self.check_unpacked(sum(group.total_byte_size for group in groups))
            for batch in file.iter_batches(16, use_threads=False):
                self.check_unpacked(size := size + batch.nbytes)
                yield from filter(None, map(self._columns, batch["item"].to_pylist()))

    def _columns(self, packed: bytes) -> dict[str, Tree]:
        unpacker = msgpack.Unpacker(strict_map_key=False, max_buffer_size=len(packed))
        unpacker.feed(packed)
        state = {}
        for _ in range(unpacker.read_map_header()):
            key = unpacker.unpack()
            state[key] = unpacker.unpack() if key in _WANTED else unpacker.skip()
        if state["observations"] is None or not state["rewards"]["data"]:
            return {}
        obs, actions, rewards = (self._buffer(state[key]) for key in ("observations", "actions", "rewards"))
        steps = len(rewards)
        return {
            "eps_id": np.full(steps, hash((state["id_"], state.get("agent_id")))),  # text would outweigh the steps
            "obs": tree_map(lambda leaf: leaf[:-1], obs),
            "new_obs": tree_map(lambda leaf: leaf[1:], obs),
            "actions": actions,
            "rewards": rewards,
            "terminateds": at_end(steps, self._stacked([state["is_terminated"]]).item()),
            "truncateds": at_end(steps, self._stacked([state["is_truncated"]]).item()),
        }

    def _buffer(self, buffer: dict[str, Any]) -> Tree:
        """The first rows repeat the end of the episode's earlier part."""
        if buffer["finalized"]:
            return tree_map(lambda leaf: leaf[0, buffer["lookback"] :], self._stacked([buffer["data"]]))
        return self._stacked(buffer["data"][buffer["lookback"] :])

    def _stacked(self, items: list[Any]) -> Tree:
        first = items[0]
        if isinstance(first, list) and any(isinstance(part, dict | list) for part in first):
            return tuple(self._stacked(list(parts)) for parts in zip(*items, strict=True))
        if isinstance(first, dict) and b"nd" not in first:
            return {key: self._stacked([item[key] for item in items]) for key in first}
        forms = {(str(item[b"type"]), *item.get(b"shape", ())) if type(item) is dict else None for item in items}
        if len(forms) > 1:  # such as a reward that is now a Python number and now NumPy's
            return np.concatenate([self._stacked([item]) for item in items])
        if not isinstance(first, dict):
            return np.array(items)
        if first.get(b"kind"):
            raise self.error("an episode holds pickled objects, which could run code. Record arrays of numbers.")
        data = b"".join([item[b"data"] for item in items])
        return np.frombuffer(data, first[b"type"]).reshape(len(items), *first.get(b"shape", ()))
