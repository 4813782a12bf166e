"""Parquet logs. A column holds numbers, lists of them, structs of those, or arrays that RLlib packed."""

from collections.abc import Collection, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from rltrain import DatasetConfig
from rltrain.datasets import BLOCK_BYTES, Block, Table
from rltrain_plugins.datasets.rllib_episodes import RllibEpisodeTable
from rltrain_plugins.datasets.rllib_packing import Unpacker, is_packed

_PROBE_ROWS = 64


class ParquetTable(Table):
    suffixes = (".parquet", ".pq")

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        super().__init__(config, path)
        self._arrow, self._parquet = (import_module(name) for name in ("pyarrow", "pyarrow.parquet"))
        schema = self._parquet.read_schema(path)
        self._paths = [path for field in schema for path in self._leaf_paths(field)]
        self.names = ["/".join(path) for path in self._paths]
        self.may_normalize = self.unique_ids = {"eps_id", "new_obs"} <= {path[0] for path in self._paths}
        self.unique_ids &= "module_id" in schema.names  # as its recorder writes them

    @classmethod
    def accepts(cls, path: Path) -> bool:
        return super().accepts(path) and not RllibEpisodeTable.accepts(path)

    def _leaf_paths(self, field: Any) -> list[tuple[str, ...]]:
        if self._arrow.types.is_null(field.type):
            return []
        if not self._arrow.types.is_struct(field.type):
            return [(field.name,)]
        return [(field.name, *path) for child in field.type for path in self._leaf_paths(child)]

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        paths = {name: self._paths[self.names.index(name)] for name in names}
        options = {"columns": list({path[0] for path in paths.values()}), "use_threads": False}
        # Without a buffer size, a whole row group is read at once.
        with self._parquet.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            self.check_unpacked(sum(group.total_byte_size for group in groups))
            # The sizes in the metadata are those after encoding, which can be far smaller.
            probe = next(file.iter_batches(_PROBE_ROWS, **options), None)
            if probe is None:
                return
            unpacker, row_bytes = Unpacker(self), probe.nbytes / len(probe)
            start = 0
            for batch in file.iter_batches(max(1, int(BLOCK_BYTES / max(1, row_bytes))), **options):
                unpacker.size += batch.nbytes
                self.check_unpacked(unpacker.size)
                columns = {}
                for name, (first, *rest) in paths.items():
                    values = batch[first]
                    for key in rest:
                        values = values.flatten()[values.type.get_field_index(key)]
                    columns[name] = self._to_numpy(name, values, start)
                    if name not in labels and columns[name].ndim == 1 and is_packed(columns[name][0]):
                        columns[name] = unpacker.stacked(name, columns[name].tolist(), start)
                yield Block(columns, np.arange(start, start + len(batch)))
                start += len(batch)

    def _to_numpy(self, name: str, values: Any, start: int) -> np.ndarray:
        arrow, shape = self._arrow, [len(values)]

        def refuse(bad: np.ndarray, problem: str) -> None:
            if bad.any():
                raise self.error(f"'{name}' {problem}", start + int(bad.argmax()) * shape[0] // len(bad))

        if isinstance(values, arrow.FixedShapeTensorArray) and not values.null_count:
            return values.to_numpy_ndarray()
        while True:
            if isinstance(values, arrow.ExtensionArray):
                values = values.storage
            if values.null_count:
                refuse(
                    values.is_null().to_numpy(zero_copy_only=False), "has no value. Fill it, or remove that episode."
                )
            if not isinstance(values, arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray):
                break
            lengths = values.value_lengths().to_numpy()
            shape.append(int(np.median(lengths)) if len(lengths) else 0)
            refuse(lengths != shape[-1], f"does not have {shape[-1]} entries, as other rows do.")
            values = values.flatten()
        if arrow.types.is_decimal(values.type):
            values = values.cast(arrow.float64())
        return values.to_numpy(zero_copy_only=False).reshape(shape)
