"""A dataset as a stream of whole episodes."""

import functools
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rltrain.config.dataset import DatasetConfig
from rltrain.datasets.assembly import Assembler, Steps, select
from rltrain.datasets.checks import Checker, shapes
from rltrain.datasets.columns import find_columns
from rltrain.datasets.files import abridged, naming_damage, open_tables
from rltrain.datasets.layout import Layout
from rltrain.datasets.resets import ResetRows
from rltrain.datasets.summary import Summary, observation_space
from rltrain.datasets.table import BLOCK_BYTES, Block, Table
from rltrain.datasets.units import in_env_units
from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError
from rltrain.support.fields import check_ranges
from rltrain.trees import Tree, leaves, tree_map

if TYPE_CHECKING:
    from rltrain.spaces import Spaces

log = logging.getLogger("rltrain")

_MOST_BLOCKS = 2000  # of small blocks, the Python objects outweigh the values


def read_dataset(
    path: str | os.PathLike[str], *, spaces: Spaces | None = None, plugins: Sequence[str] = (), **settings: Any
) -> Episodes:
    """Logged episodes, with actions in the env's units. The settings are the `dataset.*` keys, such as `time_limit`."""
    config = DatasetConfig(path=os.fspath(path), **settings)
    check_ranges(config, "dataset.")
    columns: dict[str, Tree] = {}
    outlines = []
    for piece in Dataset(config, spaces=spaces, plugins=plugins).survey(Summary()):
        columns = tree_map(_extended, columns, piece.columns) if columns else tree_map(np.copy, piece.columns)
        outlines.append(replace(piece, columns={}))
    return replace(Episodes.concatenate(outlines), columns=columns)


def _extended(column: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Grown in place, since joining all pieces at the end would hold the data twice."""
    column = column.astype(np.result_type(column, more), copy=False)
    column.resize((len(column) + len(more), *column.shape[1:]), refcheck=False)
    column[-len(more) :] = more
    return column


class Dataset:
    """Each pass reads the files again, and holds only a few blocks and the episodes that are still open."""

    def __init__(
        self,
        config: DatasetConfig,
        *,
        spaces: Spaces | None = None,
        time_limit: int | None = None,
        plugins: Sequence[str] = (),
    ) -> None:
        self._config, self._time_limit = config, config.time_limit or time_limit
        self._tables = open_tables(config, plugins)
        first = Layout(self._tables[0], spaces)
        self._layouts = [first, *(Layout(table, spaces, first) for table in self._tables[1:])]
        self.spaces = spaces or self._stored_spaces()
        """Those given, or else those stored with the data. Rows are checked against them."""

    def _stored_spaces(self) -> Spaces | None:
        """The stored observation space does not describe a selection of columns."""
        table, layout = self._tables[0], self._layouts[0]
        chosen = self._config.columns.get("obs", "")
        if not table.spaces or (
            isinstance(chosen, str) and layout.roles["obs"] == find_columns("obs", table.names, {})
        ):
            return table.spaces
        for block in _blocks(table, layout.names, layout.labels):
            return replace(table.spaces, observation=observation_space(layout.gather(block)["obs"]))
        return None

    def survey(self, summary: Summary) -> Iterator[Episodes]:
        """A pass that fills `summary`, and at its end says what was read and what was assumed."""
        assembler = Assembler(self._tables, self._time_limit)
        for piece in self._pieces(assembler):
            summary.add(piece)
            yield piece
        if not summary.steps:
            raise UserError(" ".join([f"{self._config.path} holds no steps.", *assembler.assumptions()]))
        log.info("Read %s from %s", summary, self._config.path)
        pairs = zip(self._tables, self._layouts, strict=True)
        if unused := {name: None for table, layout in pairs for name in table.names if name not in layout.names}:
            log.info("Columns not used: %s", abridged(list(unused)))
        for assumption in assembler.assumptions():
            log.warning("%s", assumption)

    def __iter__(self) -> Iterator[Episodes]:
        """The same pieces as in `survey`. Their episodes are numbered from 0."""
        return self._pieces(Assembler(self._tables, self._time_limit))

    def _pieces(self, assembler: Assembler) -> Iterator[Episodes]:
        return filter(len, map(assembler.assemble, self._whole_episodes(assembler)))

    def _whole_episodes(self, assembler: Assembler) -> Iterator[Steps]:
        numbers = _EpisodeNumbers()
        last_places = functools.lru_cache(1)(lambda file: self._last_places(file, numbers))
        pending: list[Steps] = []
        fresh_bytes = held_bytes = 0
        for incoming in self._rows(numbers):
            if pending and pending[0].keys() != incoming.keys():
                yield _drained(pending)
                fresh_bytes = held_bytes = 0
            # Waiting for as much again as was held back keeps the copying linear, however long an episode is.
            elif fresh_bytes >= max(BLOCK_BYTES, held_bytes):
                rows = _drained(pending)
                if "episode" in rows and self._tables[incoming["file"].item(0)].unique_ids:
                    held = assembler.unflagged(rows)
                elif "episode" in rows:
                    ids, inverse = np.unique(rows["episode"], return_inverse=True)
                    last = last_places(incoming["file"].item(0))
                    held = (np.array([last.get(id_, -1) for id_ in ids.tolist()]) >= incoming["place"][0])[inverse]
                else:
                    held = assembler.unfinished(rows)
                pending.append(select(rows, np.flatnonzero(held)))
                fresh_bytes, held_bytes = 0, _bytes(pending[0])
                if not held.all():
                    yield select(rows, np.flatnonzero(~held))
            pending.append(incoming)
            fresh_bytes += max(_bytes(incoming), BLOCK_BYTES // _MOST_BLOCKS)
        if pending:
            yield _drained(pending)

    def _rows(self, numbers: _EpisodeNumbers) -> Iterator[Steps]:
        expected, envs = None, _EpisodeNumbers()
        for file, (table, layout) in enumerate(zip(self._tables, self._layouts, strict=True)):
            resets = ResetRows(table, asking="env" in layout.roles and not table.may_normalize)
            for block in _blocks(table, layout.names, layout.labels):
                checker = Checker(table, layout, block)
                rows = checker.rows()
                rows["actions"] = in_env_units(table, rows["actions"], self.spaces)
                if self.spaces:
                    from rltrain.datasets.fitting import fit_to_spaces  # it imports torch

                    rows = fit_to_spaces(checker, rows, self.spaces)
                found = {role: shapes(rows[role]) for role in ("obs", "actions")}
                if found != (expected := expected or found):
                    raise table.error(f"the shapes are {found}, but in earlier rows {expected}.", block.places[0])
                if layout.labels:
                    key = "episode" if "episode" in layout.roles else "env"
                    rows[key] = numbers(checker.labels("env") + checker.labels("episode"))
                rows |= {"file": np.full(len(block.places), file, np.int32), "place": block.places}
                if resets.wanted:
                    rows = resets.without(rows, envs(checker.labels("env") or [rows["file"]]))
                if len(rows["file"]):
                    yield rows
            resets.check()

    def _last_places(self, file: int, numbers: _EpisodeNumbers) -> dict[int, int]:
        """Where each episode's last row in a file is. Rows may come in any order, so only reading ahead can tell."""
        labels = self._layouts[file].labels
        last: dict[int, int] = {}
        for block in _blocks(self._tables[file], labels, labels):
            ids = numbers([block.columns[name].ravel() for name in labels])
            last.update(zip(ids.tolist(), block.places.tolist(), strict=False))
        return last


class _EpisodeNumbers:
    """Numbers for the ids of episodes or envs, of any type and in one or more columns, in order of appearance."""

    def __init__(self) -> None:
        self._known: dict[Any, int] = {}

    def __call__(self, columns: list[np.ndarray]) -> np.ndarray:
        firsts = np.flatnonzero(np.append(True, np.any([ids[1:] != ids[:-1] for ids in columns], axis=0)))
        codes = np.zeros(len(firsts), np.int64)
        for ids in (column[firsts] for column in columns):  # interleaved envs change the id in every row
            ranks = np.unique_inverse(ids.astype(str) if ids.dtype.hasobject else ids).inverse_indices
            _, seen_at, codes = np.unique(codes * len(firsts) + ranks, return_index=True, return_inverse=True)
        order, numbers = np.argsort(seen_at), np.empty(len(seen_at), np.int64)
        keys = zip(*(column[firsts[seen_at[order]]].tolist() for column in columns), strict=True)
        numbers[order] = [self._known.setdefault(key, len(self._known)) for key in keys]
        return np.repeat(numbers[codes], np.diff(firsts, append=len(columns[0])))


def _blocks(table: Table, names: Sequence[str], labels: Sequence[str]) -> Iterator[Block]:
    with naming_damage(table.path, table.damage):
        yield from (block for block in table.blocks(names, labels) if len(block.places))


def _bytes(rows: Steps) -> int:
    return sum(leaf.nbytes for leaf in leaves(rows))


def _drained(parts: list[Steps]) -> Steps:
    """The parts end to end. The list is emptied, which frees them."""
    rows = tree_map(lambda *arrays: np.concatenate(arrays), *parts)
    parts.clear()
    return rows
