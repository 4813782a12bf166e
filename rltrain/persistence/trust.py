"""Consent to run what a stored file names. A file that this user wrote here has it already, by its signature."""

import contextlib
import functools
import hashlib
import hmac
import json
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from rltrain.errors import UserError

_given = ContextVar("trust", default=False)


@contextlib.contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """Within the block, whatever is opened may run the code that it names."""
    token = _given.set(trust or _given.get())
    try:
        yield
    finally:
        _given.reset(token)


def is_given() -> bool:
    return _given.get()


def sign(content: Any) -> str:
    key = _key(platformdirs.user_data_dir("rltrain"))
    return hmac.new(key, json.dumps(content, default=str).encode(), hashlib.sha256).hexdigest()


def is_own(content: Any, signature: object) -> bool:
    return isinstance(signature, str) and hmac.compare_digest(signature.encode(), sign(content).encode())


def require(path: Path, actions: Sequence[str]) -> None:
    if actions and not is_given():
        listed = "".join(f"\n  {action if action.isprintable() else repr(action)}" for action in dict.fromkeys(actions))
        raise UserError(
            f"{path} was not made by you on this machine, or has changed since. Opening it would use:{listed}\n"
            "If you trust that, pass --trust, or trust=True in Python."
        )


@functools.cache
def _key(folder: str) -> bytes:
    """Where it cannot be kept, only this process knows its own files."""
    path, fresh = Path(folder, "signing-key"), os.urandom(32)
    with contextlib.suppress(OSError):
        if len(key := path.read_bytes()) == len(fresh):
            return key
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # the jobs of a first sweep must agree on one
            if path.exists() and len(key := path.read_bytes()) == len(fresh):
                return key
            with open(path, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(fresh)
    return fresh
