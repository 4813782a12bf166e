"""Numba kernels that are cached where that is possible. Numba itself raises if its cache is read-only or damaged."""

import contextlib
from collections.abc import Callable
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*arguments)


def kernel(signature: Any = None, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """With a `signature`, it is compiled at once, and for nothing else."""

    def decorate(function: Callable[..., Any]) -> Any:
        compiled: Any = njit(**options)(function)
        with contextlib.suppress(RuntimeError):  # no folder can be written
            compiled._cache = _OptionalCache(function)
        if signature and compiled is not function:
            compiled.compile(signature)
            compiled.disable_compile()
        return compiled

    return decorate
