"""`run.json`: what a run was made with. Local source files are copied beside it."""

import json
import platform
import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rltrain.config.typed import LOCAL_CODE
from rltrain.persistence.layout import RUN_FILE
from rltrain.support import files


def record(directory: Path, config: dict[str, Any], overrides: Sequence[str], sweep: str | None) -> dict[str, Any]:
    values = {
        "format_version": 1,
        "id": uuid.uuid4().hex,
        "overrides": list(overrides),
        "sweep": sweep,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": _installed(),
        "git": _git_state(),
        "sources": _copy_sources(directory, config),
    }
    files.write_json(directory / RUN_FILE, values)
    return values


def read(directory: Path) -> dict[str, Any]:
    return json.loads((directory / RUN_FILE).read_text())


def with_copied_sources(value: Any, directory: Path) -> Any:
    """The config, with the run's own copy in place of each local file that is gone."""
    text = json.dumps(value)
    for original, copy in read(directory)["sources"].items():
        # A resumed run's config may name the copy already, in the place where the run was then.
        named = re.findall(
            f'"({re.escape(json.dumps(original)[1:-1])}|[^"]*/{re.escape(json.dumps(copy)[1:-1])})', text
        )
        for path in (path for path in set(named) if not Path(json.loads(f'"{path}"')).exists()):
            text = text.replace(f'"{path}', json.dumps(str(directory / copy))[:-1])
    return json.loads(text)


def _installed() -> dict[str, str]:
    """From the folders' names: parsing every package's metadata would take a tenth of a second."""
    folders = (folder for root in sys.path for folder in Path(root).glob("*-*.dist-info"))
    return dict(sorted(folder.stem.rpartition("-")[::2] for folder in folders))


def _git_state() -> dict[str, Any] | None:
    """The names of changed files, and not their contents: runs get shared, and a diff can hold anything."""

    def git(*arguments: str) -> list[str]:
        return subprocess.run(["git", *arguments], capture_output=True, text=True, check=True).stdout.splitlines()

    try:
        return {"commit": git("rev-parse", "HEAD")[0], "changed": git("diff", "--name-only", "HEAD")}
    except (OSError, subprocess.CalledProcessError):
        return None


def _copy_sources(directory: Path, config: dict[str, Any]) -> dict[str, str]:
    """The local files that the config names, and the modules that were imported from beside them or from here."""
    named = [Path(match[1]) for text in _strings(config) if (match := LOCAL_CODE.fullmatch(text))]
    copies = {}
    for number, root in enumerate(dict.fromkeys([*(path.parent for path in named), Path.cwd()])):
        beside = {path.stem for path in root.glob("*.py")} | {path.parent.name for path in root.glob("*/__init__.py")}
        modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in beside - {"rltrain"}]
        for path in [*named, *(Path(getattr(module, "__file__", None) or "") for module in modules)]:
            if path.is_relative_to(root) and path.is_file() and str(path) not in copies:
                copy = Path("sources", str(number), path.relative_to(root))
                (directory / copy).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, directory / copy)
                copies[str(path)] = copy.as_posix()
    return copies


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _strings(item)]
    return [value] if isinstance(value, str) else []
