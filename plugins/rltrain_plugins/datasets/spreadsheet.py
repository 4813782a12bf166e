"""CSV logs, also as spreadsheets save them."""

import codecs
import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain import DatasetConfig, UserError
from rltrain.datasets import BLOCK_BYTES, Block, Table, find_columns
from rltrain.trees import Tree
from rltrain_plugins.datasets import printed

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50
_SAMPLE_ROWS = 20
_CELL_BYTES = 64  # as a Python string
_MARKS = {"point": ".", "comma": ","}
_WORDS = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero", "vero"), "1")
_WORDS |= dict.fromkeys(("false", "no", "falsch", "faux", "falso"), "0")


def _grouped(separator: str, decimal: str) -> re.Pattern[str]:
    return re.compile(rf"[-+]?[1-9][0-9]{{0,2}}([{separator}][0-9]{{3}})+([{decimal}][0-9]*)?")


_THOUSANDS = {",": _grouped(",", "."), ".": _grouped(".", ",")}


def _whole_if_possible(values: np.ndarray) -> np.ndarray:
    whole = values[0] == np.rint(values[0]) and (values == np.rint(values)).all() and np.abs(values).max() < 2**53
    return values.astype(np.int64) if whole else values


class CsvTable(Table):
    suffixes = (".csv", ".tsv")
    textual = True
    damage = (*Table.damage, csv.Error)

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        super().__init__(config, path)
        try:
            codecs.lookup(config.encoding)
        except LookupError:
            raise UserError(f"Unknown dataset.encoding '{config.encoding}'. Try utf-8, cp1252 or utf-16.") from None
        with self.open_text() as file:
            lines = list(itertools.islice(file, _TITLE_ROWS))
        if not lines:
            raise self.error("the file is empty. Remove it, or export it again.")
        candidates = [
            (number, delimiter, [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))])
            for number, line in enumerate(lines, 1)
            for delimiter in _DELIMITERS
            if delimiter in line or delimiter == ","
        ]
        self._header_row, self._delimiter, self._header = max(candidates, key=lambda option: self._fitness(option[2]))
        self.names = [name for name in self._header if name]
        self._decimal = _MARKS.get(config.decimal or "")

    def _fitness(self, cells: list[str]) -> tuple[int, int]:
        """The header is the first row that names the most roles, or failing that the widest."""
        names = [cell for cell in cells if re.search(r"[^\W\d]", cell)]
        roles = ("obs", "actions", "rewards") if names else ()
        return sum(bool(find_columns(role, names, self.config.columns)) for role in roles), sum(map(bool, cells))

    def describe(self, place: int) -> str:
        return f"row {place}"

    def _rows(self, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
        width = max(i for i, name in enumerate(self._header, 1) if name)
        with self.open_text() as file:
            rows = csv.reader(itertools.islice(file, self._header_row, None), delimiter=self._delimiter, strict=True)
            number = self._header_row
            try:
                for number, cells in itertools.islice(enumerate(rows, self._header_row + 1), skipped, None):
                    if not any(map(str.strip, cells)):
                        continue
                    if len(cells) > len(self._header) and self._delimiter == ",":
                        cells = printed.rejoined(cells)
                    if len(cells) < width:
                        raise self.error(f"it has {len(cells)} of the {width} cells. Is the file cut off?", number)
                    if any(map(str.strip, cells[len(self._header) :])):
                        raise self.error(f"it has {len(cells)} cells, but the header names {width}.", number)
                    yield number, cells
            except csv.Error as error:
                raise self.error(f"its quoting is broken ({error}). Is the file cut off?", number + 1) from None

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        """Arrow reads ten times as fast, up to the first block with a cell that needs a closer look."""
        done = 0
        with contextlib.suppress(ValueError):
            for columns, count in self._plain_blocks(names, labels):
                yield Block(columns, self._header_row + 1 + np.arange(done, done + count))
                done += count
            return
        rows = self._rows(done)
        while part := list(itertools.islice(rows, max(100, BLOCK_BYTES // (_CELL_BYTES * len(self._header))))):
            cells, places = self._cells(part, names, labels)
            yield Block({name: self._parse(name, cells[name], places, labels) for name in names}, np.array(places))

    def _plain_blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[tuple[dict[str, Any], int]]:
        from rltrain_plugins.datasets.plain_csv import plain_batches  # here, since every dataset imports every reader

        cells, _ = self._cells(list(itertools.islice(self._rows(), _SAMPLE_ROWS)), names, labels)
        worded = [name for name in names if name in labels or printed.bare(cells[name][0]).casefold() in _WORDS]
        number = float if self._decimal else int

        def array(name: str, column: Any) -> np.ndarray:
            if name not in worded:
                return _whole_if_possible(column.to_numpy())
            words = column.dictionary.to_pylist()
            return self._parse(name, words, range(len(words)), labels)[column.indices.to_numpy()]

        for columns in plain_batches(
            self.open_text(),
            {self._header.index(name): str if name in worded else number for name in names},
            width=len(self._header),
            skipped=self._header_row,
            delimiter=self._delimiter,
            decimal=self._decimal or ".",
        ):
            yield dict(zip(names, map(array, names, columns, strict=True), strict=True)), len(columns[0])

    def _cells(
        self, rows: Sequence[tuple[int, list[str]]], names: Sequence[str], labels: Collection[str]
    ) -> tuple[dict[str, Sequence[str]], Sequence[int]]:
        """The rows by column, and their numbers. They settle the decimal mark if they can."""
        places, lines = zip(*rows, strict=True)
        by_position = list(zip(*lines, strict=False))
        cells: dict[str, Sequence[str]] = {name: by_position[self._header.index(name)] for name in names}
        self._decimal = self._decimal or self._find_decimal({n: cells[n] for n in names if n not in labels}, places)
        return cells, places

    def _parse(self, name: str, cells: Sequence[str], places: Sequence[int], labels: Collection[str]) -> Tree:
        if name in labels:
            return self._labels(name, cells, places)
        if re.search(r"\w\(|e_", " ".join(cells)):
            cells = [printed.bare(cell) for cell in cells]
        if cells[0].lstrip().startswith("{"):
            return self._dicts(name, [printed.mapping(cell.strip()) for cell in cells], places)
        return self._numbers(name, cells, places)

    def _dicts(self, name: str, rows: Sequence[Any], places: Sequence[int]) -> Tree:
        for row, place in zip(rows, places, strict=True):
            if not isinstance(row, dict) or not row or row.keys() != rows[0].keys():
                raise self.error(f"'{name}' is not a dict of numbers with the keys of the other rows.", place)
        columns = {key: [repr(row[key]) for row in rows] for key in rows[0]}
        return {key: self._parse(f"{name}/{key}", cells, places, ()) for key, cells in columns.items()}

    def _find_decimal(self, columns: dict[str, Sequence[str]], places: Sequence[int]) -> str | None:
        """The first number that can be read in only one way settles the mark for the file."""
        doubtful = None
        for name, cells in columns.items():
            for place, cell in zip(places, map(str.strip, cells), strict=True):
                if (text := printed.bare(cell)) != cell or printed.is_sequence(text) or text.startswith("{"):
                    return "."
                marks = re.findall("[.,]", cell)
                if not marks:
                    continue
                if marks == ["."] and self._delimiter == ",":
                    return "."
                if not _THOUSANDS[marks[-1]].fullmatch(cell):
                    return marks[-1]
                problem = f"'{name}' holds {cell}, where '{marks[-1]}' may mark decimals or thousands."
                doubtful = doubtful or self.error(f"{problem} Pass dataset.decimal=point or comma.", place)
        if doubtful:
            raise doubtful
        return None

    def _labels(self, name: str, cells: Sequence[str], places: Sequence[int]) -> np.ndarray:
        labels = [cell.strip() for cell in cells]
        if "" in labels:
            raise self.error(f"'{name}' is empty. Give each row its id.", places[labels.index("")])
        return np.array(labels)

    def _numbers(self, name: str, cells: Sequence[str], places: Sequence[int]) -> np.ndarray:
        if printed.is_sequence(cells[0].lstrip()):
            return self._vectors(name, cells, places)
        try:
            if self._decimal == "," and "." in "".join(cells):
                raise ValueError
            values = np.array([cell.replace(",", ".") for cell in cells] if self._decimal == "," else cells, float)
        except ValueError:
            values = np.array([self._number(name, cell, place) for cell, place in zip(cells, places, strict=True)])
        return _whole_if_possible(values)

    def _number(self, name: str, cell: str, place: int) -> float:
        decimal = self._decimal or "."
        separator = "." if decimal == "," else ","
        text = cell.strip().casefold().replace("\N{MINUS SIGN}", "-")
        # Where the mark was only inferred, a lone separator might be a decimal mark too.
        if _THOUSANDS[separator].fullmatch(text) and (self.config.decimal or decimal in text):
            text = text.replace(separator, "")
        if separator in text and re.fullmatch(r"[-+0-9.,e]+", text):
            problem = f"but the file's decimal mark is '{decimal}'. Correct it, or pass dataset.decimal=point or comma."
            raise self.error(f"'{name}' holds {cell!r}, {problem}", place)
        try:
            return float(_WORDS.get(text, text).replace(decimal, "."))
        except ValueError:
            problem = f"holds {cell!r:.80}, which is not a number" if text else "is empty"
            raise self.error(f"'{name}' {problem}. Correct it, or remove that episode.", place) from None

    def _vectors(self, name: str, cells: Sequence[str], places: Sequence[int]) -> np.ndarray:
        """Cells such as `[0.5, 1]`, `(0.5, 1)` or `[0.5 1]`, as Python prints lists, tuples and arrays."""
        if re.fullmatch(r"\([-0-9.]+,[0-9]+\)", cells[0].strip()) and not self.config.decimal:
            problem = "which may be a pair or one negative number. For a pair, pass dataset.decimal=point."
            raise self.error(f"'{name}' holds {cells[0]!r}, {problem}", places[0])
        rows = [printed.entries(cell.strip()) for cell in cells]
        for cell, row, place in zip(cells, rows, places, strict=True):
            if "..." in row:
                raise self.error(f"'{name}' was printed with '...' for some entries. Log array.tolist().", place)
            if len(row) != len(rows[0]) or not row:
                raise self.error(f"'{name}' holds {cell!r}, and not a list of {len(rows[0]) or 'some'} numbers.", place)
        if self._decimal == ",":
            raise self.error(f"'{name}' holds lists, which cannot have decimal commas. Give each entry a column.")
        return np.stack([self._numbers(name, entries, places) for entries in zip(*rows, strict=True)], axis=1)
