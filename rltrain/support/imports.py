"""Finds the user's code from a name such as `package.module:Name` or `maze.py:Maze`."""

import hashlib
import importlib
import importlib.util
import operator
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rltrain.errors import UserError, unknown


def import_module(name: str) -> ModuleType:
    """A module by its dotted name, or by its path if the name ends in `.py`."""
    if name.endswith(".py"):
        return _import_file(Path(name).resolve())
    package = name.partition(".")[0]
    if package not in sys.modules and not (package and importlib.util.find_spec(package)):
        _search_also(os.getcwd())  # only then: libraries try optional imports, and this may be a stranger's folder
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise UserError(f"There is no module '{name}'. Install it, or name a file: {name}.py") from None


def import_object(reference: str) -> Any:
    """What `package.module:Name` or `file.py:Name` names."""
    module_name, _, name = reference.rpartition(":")
    module = import_module(module_name)
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise unknown(f"name in {module_name}:", name, (item for item in dir(module) if item[0] != "_")) from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise unknown(f"file in {path.parent}:", path.name, (other.name for other in path.parent.glob("*.py")))
    # Named by content, so that a file edited between two runs in one process is read again.
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        _search_also(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_also(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
