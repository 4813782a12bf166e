"""A recorded program, and the plain way to run one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from rltrain.trees import Tree, leaves

NAMES: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": torch.inf, "nan": torch.nan}

Call = Callable[[list[Tensor]], object]
"""Runs a program on the leaves of its arguments, and writes to `Program.result`."""


class CompileError(Exception):
    """There is no compiler, or it failed, or what it built is wrong."""


@dataclass(frozen=True)
class Program:
    source: str
    """Defines `program(*arguments, *captured)`, which returns the leaves of the result."""
    captured: list[Tensor]
    """The memory of every tensor that the function reached without being given it, such as weights."""
    result: Tree
    """Blank tensors in the shape of the function's result."""
    loops: dict[str, list[Tensor]]
    """The source of each program that it passes to `repeat`, with such arguments as that takes."""
    device: torch.device

    @property
    def fixed(self) -> list[Tensor]:
        """What every call is given after its arguments."""
        return self.captured + leaves(self.result)


@functools.lru_cache(maxsize=16)
def load(source: str, results: int) -> Callable[..., tuple[()]]:
    """A function of the arguments, the captured tensors and the result's leaves, to which it writes."""
    names: dict[str, Any] = NAMES | {"repeat": repeat}
    exec(source, names)

    def run(*tensors: Tensor) -> tuple[()]:
        given = len(tensors) - results
        for target, value in zip(tensors[given:], names["program"](*tensors[:given]), strict=True):
            target.copy_(value)
        return ()

    return run


def interpret(program: Program, arguments: list[Tensor]) -> Call:
    """Operation by operation, which is no faster than eager code."""
    run, fixed = load(program.source, len(leaves(program.result))), program.fixed
    return lambda inputs: run(*inputs, *fixed)


def repeat(
    source: str, times: int, read: list[Tensor], written: list[Tensor], call: Call | None = None
) -> list[Tensor]:
    """Copies of `written`, after a program has updated them so many times. Compilers see it as one operator."""
    if isinstance(written[0], FakeTensor):
        return torch.ops.rltrain.repeat(source, times, read, written)
    written = [tensor.clone(memory_format=torch.contiguous_format) for tensor in written]
    call, tensors = call or (lambda tensors: load(source, 0)(*tensors)), [*map(Tensor.contiguous, read), *written]
    for _ in range(times):
        call(tensors)
    return written


_OPERATORS = torch.library.Library("rltrain", "FRAGMENT")
_OPERATORS.define("repeat(str source, int times, Tensor[] read, Tensor[] written) -> Tensor[]")
_OPERATORS.impl("repeat", repeat, "CompositeExplicitAutograd")
_OPERATORS.impl("repeat", lambda source, times, read, written: [t.new_empty(t.shape) for t in written], "Meta")
