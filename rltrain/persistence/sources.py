"""A run's copies of the user's source files: those that its config names, and those that they import."""

import ast
import hashlib
import logging
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from rltrain.config import references
from rltrain.config.typed import LOCAL_CODE
from rltrain.persistence.layout import SOURCES_FOLDER
from rltrain.persistence.named_code import IN_MODULE, plugin_packages
from rltrain.support import files, secrets


class Source(TypedDict):
    root: str
    """The folder from which it is imported."""
    copy: str | None
    """Relative to the run's folder. A file that seems to hold a secret has none."""
    sha256: str | None


Sources = dict[str, Source]
"""By the original's path."""


def digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def needed_by(values: Any) -> dict[Path, Path]:
    """Each local file, with its root."""
    found: dict[Path, Path] = {}
    waiting = [named for path, text in references.strings(values) for named in _named(path, text)]
    while waiting:
        file, root = waiting.pop(0)
        if file not in found and file.is_file():
            found[file] = root
            for module in _imports(file, root):
                waiting += [(path, base) for base in (root, Path.cwd()) for path in _files_of(module, base)]
    return found


def copy(directory: Path, needed: Mapping[Path, Path], earlier: Sources) -> Sources:
    """Copies are never changed, since older policies need them. If a file has changed, all go to new folders."""
    now = {str(file): digest(file) for file in needed}
    if now == {file: source["sha256"] for file, source in earlier.items()} and not altered(directory, earlier):
        return earlier
    taken = [int(path.name) for path in (directory / SOURCES_FOLDER).glob("*") if path.name.isdecimal()]
    folders = {root: number for number, root in enumerate(dict.fromkeys(needed.values()), max(taken, default=-1) + 1)}
    sources: Sources = {}
    for file, root in needed.items():
        target = Path(SOURCES_FOLDER, str(folders[root]), file.relative_to(root))
        if has_secret := _has_secret(file):
            logging.getLogger("rltrain").info("%s seems to hold a secret, so the run keeps no copy of it.", file)
        else:
            (directory / target).parent.mkdir(parents=True, exist_ok=True)
            files.replace(directory / target, lambda out, file=file: out.write(file.read_bytes()))  # type: ignore[misc]
        sources[str(file)] = Source(
            root=str(root), copy=None if has_secret else target.as_posix(), sha256=now[str(file)]
        )
    return sources


def altered(directory: Path, sources: Sources) -> list[Path]:
    """What has been changed or added among the copies. A module beside a copy can be imported too."""
    wanted = {directory / source["copy"]: source["sha256"] for source in sources.values() if source["copy"]}
    folders = {directory.joinpath(*path.relative_to(directory).parts[:2]) for path in wanted}
    for cache in [cache for folder in folders for cache in folder.rglob("__pycache__")]:
        shutil.rmtree(cache, ignore_errors=True)
    present = {path for folder in folders for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
    return sorted(path for path in present if path not in wanted or digest(path) != wanted[path])


def _named(path: references.KeyPath, text: str) -> Iterator[tuple[Path, Path]]:
    if match := LOCAL_CODE.fullmatch(text):
        if Path(match[1]).is_absolute():  # a relative one is in some kwargs, and no code of the run's
            yield Path(match[1]), Path(match[1]).parent
        return
    module = text.partition(":")[0] if path[:1] == ("plugins",) else (match := IN_MODULE.fullmatch(text)) and match[1]
    package = sys.modules.get(str(module).partition(".")[0])
    if (
        module
        and (file := getattr(package, "__file__", None))
        and not {"site-packages", "dist-packages"} & set(Path(file).parts)
    ):
        root = Path(file).resolve().parents[hasattr(package, "__path__")]
        yield from ((file, root) for file in _files_of(module, root))


def _files_of(module: str, root: Path) -> Iterator[Path]:
    parts = module.split(".")
    if (root / parts[0]).is_dir() and parts[0] in ("rltrain", *plugin_packages()):
        return
    for count in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:count])
        yield from (path for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if path.is_file())


def _nodes(file: Path) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(file.read_bytes()))
    except SyntaxError:  # it is never imported, or the run would have failed
        return ()


def _imports(file: Path, root: Path) -> Iterator[str]:
    """What runs only as a script is left out."""
    package, skipped = file.relative_to(root).parent.parts, set[ast.AST]()
    for node in _nodes(file):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            skipped |= {inner for statement in node.body for inner in ast.walk(statement)}
        elif isinstance(node, ast.Import) and node not in skipped:
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node not in skipped:
            base = [*(package[: len(package) + 1 - node.level] if node.level else ()), *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)


def _has_secret(file: Path) -> bool:
    for node in _nodes(file):
        pairs: list[tuple[Any, Any]] = [("", node)]
        if isinstance(node, ast.Assign | ast.AnnAssign):
            pairs = [(ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target), node.value)]
        elif isinstance(node, ast.keyword):
            pairs = [(node.arg, node.value)]
        elif isinstance(node, ast.Dict):
            pairs = [(getattr(key, "value", ""), value) for key, value in zip(node.keys, node.values, strict=True)]
        for name, value in pairs:
            if (
                isinstance(value, ast.Constant)
                and isinstance(value.value, str)
                and secrets.secret_spans(str(name), value.value)
            ):
                return True
    return False
