"""Where built libraries are kept. Each has a digest beside it, since loading a damaged one would kill the process."""

import atexit
import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

from rltrain.support import files


def directory() -> Path:
    return _writable(os.environ.get("RLTRAIN_CACHE") or platformdirs.user_cache_dir("rltrain"))


def store(library: Path, built: bytes, calls: str) -> None:
    files.replace(library, lambda file: file.write(built))
    files.write_json(library.with_suffix(".json"), {"calls": calls, "sha256": _digest(built, calls)})


def calls_of(library: Path) -> str | None:
    """The Python that goes with a library, if both are there and whole."""
    try:
        entry = json.loads(library.with_suffix(".json").read_bytes())
        return entry["calls"] if entry["sha256"] == _digest(library.read_bytes(), entry["calls"]) else None
    except OSError, ValueError, LookupError, TypeError:
        return None


def _digest(built: bytes, calls: str) -> str:
    return hashlib.sha256(built + str(calls).encode()).hexdigest()


@functools.cache
def _writable(wanted: str) -> Path:
    try:
        os.makedirs(wanted, exist_ok=True)
        tempfile.TemporaryFile(dir=wanted).close()
        return Path(wanted).resolve()
    except OSError as error:
        logging.getLogger("rltrain").warning(
            "Compiled code will not be kept, since %s cannot be written (%s). Set RLTRAIN_CACHE to a folder that can.",
            wanted,
            error.strerror,
        )
    # A folder with a known name in a shared place would let another user plant a library.
    folder = tempfile.mkdtemp(prefix="rltrain-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
