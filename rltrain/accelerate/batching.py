"""Runs a function that is written for one row on a batch of them."""

import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rltrain.accelerate.recording import observe
from rltrain.accelerate.watching import Watch
from rltrain.errors import UserError
from rltrain.trees import Tree, leaves

_NOT_USER_CODE = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_REMEDIES = {
    "data-dependent control flow": "Choose with torch.where, and write &, | and ~ for and, or and not.",
    "random operation": "Take chance from `noise`.",
    "dynamic shape": "Keep shapes fixed: mask with torch.where.",
    "inplace|in-place": "Build the result with torch.stack or torch.where, and not by writing into a new tensor.",
    r"\.item\(\)|data pointer|vmap": "Keep values in tensors: torch's functions for math's or NumPy's, and "
    "torch.stack for torch.tensor([...]).",
}


class Batched:
    """`torch.vmap` of a function of trees of tensors. What cannot be batched is named by its line."""

    def __init__(self, function: Callable[..., Tree]) -> None:
        self._function = function

    def __call__(self, *arguments: Tree) -> Tree:
        try:
            return torch.vmap(self._one)(*arguments)
        except RuntimeError as error:
            remedy = next((text for words, text in _REMEDIES.items() if re.search(words, str(error))), None)
            own = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_USER_CODE)]
            if not (remedy and own):
                raise
            raise UserError(
                f"{own[-1].filename}:{own[-1].lineno} cannot be batched: `{own[-1].line}`\n{remedy}"
            ) from None

    def _one(self, *arguments: Tree) -> Tree:
        with _IndexByTensors():
            return self._function(*arguments)

    def why_impure(self, *arguments: Tree) -> str | None:
        """The function runs once for all rows, so they would share whatever it keeps or draws in Python."""
        watch = Watch(self)
        recording = observe(self, arguments, leaves(arguments)[0].device, watch)
        for guard in (guard for guard in watch.guards.broken() if not guard.blank):
            return guard.site.says("changes {}")
        pairs = list(zip(recording.memory, recording.before, strict=True))[len(leaves(arguments)) :]
        changed = [now for now, before in pairs if not torch.allclose(now, before, 0, 0, equal_nan=True)]
        return watch.says_of(changed[0], "changes {}") if changed else watch.refusal([])


class _IndexByTensors(TorchFunctionMode):
    """torch reads an index with no axes as a Python number, which `table[action]` cannot be for a batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_one_index, indices)):
                return _indexed(args[0], indices, *args[2:])
        return func(*args, **(kwargs or {}))


def _is_one_index(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype != torch.bool


def _indexed(table: Tensor, indices: tuple[Any, ...], *value: Any) -> Tensor | None:
    """Plain indices make a view first, in which each tensor's axis is still whole."""
    table = table[tuple(slice(None) if isinstance(index, Tensor) else index for index in indices)]
    rest = [index for index in indices if not isinstance(index, int)]
    if any(index is ... for index in rest):
        at = next(i for i, index in enumerate(rest) if index is ...)
        rest[at : at + 1] = [None] * (table.ndim - len(rest) + 1)
    chosen = [index.long() if isinstance(index, Tensor) else None for index in rest]
    if not value:
        return torch.ops.aten.index(table, chosen)
    torch.ops.aten.index_put_(table, chosen, torch.as_tensor(value[0], device=table.device).to(table.dtype))
    return None
