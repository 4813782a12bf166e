"""From `dataset.path` to the files that it names, each with its reader."""

import contextlib
import glob
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rltrain.config.dataset import DatasetConfig, minari_root
from rltrain.config.registry import Registry
from rltrain.datasets.table import Table
from rltrain.errors import UserError
from rltrain.support.imports import import_object


def open_tables(config: DatasetConfig, plugins: Sequence[str]) -> list[Table]:
    if not config.path:
        raise UserError("There is no data to learn from. Pass dataset.path=FILE, a folder, a glob or a Minari id.")
    registry = Registry(plugins)
    options = [registry.get("dataset", config.format)] if config.format else registry.options("dataset")
    readers = {o.name: import_object(o.factory) if isinstance(o.factory, str) else o.factory for o in options}
    tables: list[Table] = []
    unread: list[Path] = []

    def visit(path: Path, *, named: bool) -> None:
        accepting = [name for name, reader in readers.items() if reader.accepts(path)]
        if len(accepting) > 1:
            raise UserError(f"Several readers take {path}. Pass dataset.format={' or '.join(accepting)}.")
        if accepting or (named and config.format and path.is_file()):
            reader = readers[config.format or accepting[0]]
            with naming_damage(path, reader.damage):
                tables.append(reader(config, path))
        elif path.is_dir():
            # Hidden files, and the markers and lock files that Spark and Excel leave, hold no steps.
            for child in sorted(path.glob("[!._~]*"), key=_natural):
                visit(child, named=False)
        else:
            unread.append(path)

    for path in _matches(config.path):
        visit(path, named=True)
    if not tables:
        raise UserError(
            f"No reader takes {config.path}. The formats are {', '.join(readers)}: save the data as one of them, "
            "or name its format, as in dataset.format=csv."
        )
    if unread:
        logging.getLogger("rltrain").warning("Files left out, as no reader takes them: %s", abridged(unread))
    return tables


@contextlib.contextmanager
def naming_damage(path: Path, damage: tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(
            f"{path} is not text in the encoding expected ({error}). Save it as UTF-8, or name its encoding, "
            "as in dataset.encoding=cp1252 or dataset.encoding=utf-16."
        ) from None
    except damage as error:
        raise UserError(f"{path} is cut off, damaged or unreadable ({error}). Copy or export it again.") from None


def abridged(items: Sequence[object], most: int = 30) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def _matches(path: str) -> list[Path]:
    paths = [Path(path)] if Path(path).exists() else sorted(map(Path, glob.glob(path, recursive=True)), key=_natural)
    if not paths:
        hint = f" Nor is there a Minari dataset of that id in {minari_root()}: `minari download ID` fetches one."
        raise UserError(f"dataset.path: there is nothing at {path}.{hint if re.search(r'-v[0-9]+$', path) else ''}")
    found = set(paths)
    return [path for path in paths if found.isdisjoint(path.parents)]  # `**` names a folder and also its files


def _natural(path: Path) -> list[str | int]:
    """part-2 comes before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", str(path)))]
