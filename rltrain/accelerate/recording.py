"""Record what a tensor function does, backward passes and in-place updates included, as a flat program.

`make_fx` would do, but it imports Dynamo and SymPy, which cost every run 0.6 s and 80 MB even with a warm cache.
"""

import hashlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rltrain.trees import Tree, leaves, tree_map

_LEAVES_TORCH = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__dlpack__}
_NOT_USER_CODE = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class Untraceable(Exception):
    """The function does something that a fixed program cannot repeat."""


class CompileError(Exception):
    """There is no compiler, or it failed."""


@dataclass(frozen=True)
class Program:
    source: str
    """Defines `program(*arguments, *captured)`, which returns the leaves of the result."""
    captured: list[Tensor]
    """The memory of every tensor that the function reached without being given it, such as weights."""
    result: Tree
    """Blank tensors in the shape of the function's result."""
    addresses: list[int]
    """Of the captured memory that outlives a call."""

    @property
    def fixed(self) -> list[Tensor]:
        """What every call is given after its arguments."""
        return self.captured + leaves(self.result)


def record(function: Callable[..., Tree], arguments: Tree) -> Program:
    """Run `function(*arguments)`, leave every tensor as it was, and return the program that repeats the call."""
    program = _record_once(function, arguments)
    check_unchanged(program, function, arguments)
    return program


def check_unchanged(program: Program, function: Callable[..., Tree], arguments: Tree) -> None:
    again = _record_once(function, arguments)
    if again.source != program.source or again.addresses != program.addresses:
        raise Untraceable(
            "a loss, model or connector reads a value that changes from call to call, and not in place. "
            "Keep that value in a buffer (register_buffer), and update it with copy_."
        )


def load(source: str, results: int) -> Callable[..., tuple[()]]:
    """A function of the arguments, the captured tensors and the result's leaves, to which it writes."""
    names: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": torch.inf, "nan": torch.nan}
    exec(source, names)

    def run(*tensors: Tensor) -> tuple[()]:
        given = len(tensors) - results
        for target, value in zip(tensors[given:], names["program"](*tensors[:given]), strict=True):
            target.copy_(value)
        return ()

    return run


def _record_once(function: Callable[..., Tree], arguments: Tree) -> Program:
    # Copies, so that two arguments that are one tensor today are still two inputs.
    arguments = tree_map(torch.clone, arguments)
    recorder = _Recorder(leaves(arguments))
    try:
        gpus = {tensor.device for tensor in leaves(arguments) if tensor.is_cuda}
        with torch.random.fork_rng(devices=gpus), _StayInTorch(), recorder:
            result = function(*arguments)
            outputs = recorder.named(leaves(result))
    finally:
        recorder.restore()
    lines = [f"def program({', '.join(recorder.inputs)}):", *recorder.lines, f"return {outputs}"]
    blank = tree_map(lambda leaf: leaf.new_zeros(leaf.shape), result)
    addresses = [memory.data_ptr() for memory in recorder.captured if memory.data_ptr() not in recorder.literals]
    return Program("\n    ".join(lines), recorder.captured, blank, addresses)


def _refuse(reason: str) -> Untraceable:
    frame = next(f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(_NOT_USER_CODE))
    return Untraceable(f"{frame.filename}:{frame.lineno} {reason}: `{frame.line}`")


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


class _StayInTorch(TorchFunctionMode):
    """Values that leave torch would come back as constants."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAVES_TORCH:
            raise _refuse("takes a tensor's values out of torch")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.captured: list[Tensor] = []
        self.literals: set[int] = set()
        self._names: dict[Tensor, _Name] = {}
        self._memory_names: dict[int, str] = {}
        self._snapshots: list[Tensor] = []
        self.inputs: list[str] = [self._define(argument) for argument in arguments]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        _check_traceable(func, [*args, *kwargs.values()])
        if func is torch.ops.aten.lift_fresh.default:
            # A tensor made from Python data. Its digest shows whether that data changes between calls.
            self.lines.append(f"# {hashlib.sha256(repr(args[0].tolist()).encode()).hexdigest()}")
            self.literals.add(args[0].untyped_storage().data_ptr())
            func = torch.ops.aten.clone.default
        call = f"torch.ops.{func}(*{self.named(args)}, **{self.named(kwargs)})"
        result = func(*args, **kwargs)
        if isinstance(result, list | tuple):
            call = f"[{', '.join('_' if item is None else self._define(item) for item in result)}] = {call}"
        elif isinstance(result, Tensor):
            call = f"{self._define(result)} = {call}"
        self.lines.append(call)
        return result

    def named(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: self._names.get(tensor) or self._capture(tensor), values)

    def restore(self) -> None:
        for memory, snapshot in zip(self.captured, self._snapshots, strict=True):
            memory.copy_(snapshot)

    def _define(self, tensor: Tensor) -> _Name:
        return self._names.setdefault(tensor, _Name(f"t{len(self._names)}"))

    def _capture(self, tensor: Tensor) -> _Name:
        """Tensors that share memory become views of one input, so that the compiler sees writes through either."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memory_names:
            self._memory_names[storage._cdata] = f"m{len(self.captured)}"
            self.inputs.append(self._memory_names[storage._cdata])
            self.captured.append(torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage))
            self._snapshots.append(self.captured[-1].clone())
        start, shape = tensor.storage_offset(), tuple(tensor.shape)
        if tensor.is_contiguous():
            view = f"[{start}:{start + tensor.numel()}].view({shape})"
        else:
            view = f".as_strided({shape}, {tensor.stride()}, {start})"
        self.lines.append(f"{self._define(tensor)} = {self._memory_names[storage._cdata]}{view}")
        return self._names[tensor]


def _check_traceable(func: Any, arguments: list[Any]) -> None:
    if func is torch.ops.aten.index.Tensor:
        shape_varies = any(index is not None and index.dtype == torch.bool for index in arguments[1])
    else:
        shape_varies = torch.Tag.dynamic_output_shape in func.tags
    if shape_varies:
        raise _refuse("makes a tensor whose shape depends on the data")
    if torch.Tag.data_dependent_output in func.tags:
        raise _refuse("reads a tensor's value in Python")
    if any(isinstance(argument, torch.Generator) for argument in arguments):
        raise _refuse("draws from a generator; pass the noise in as a tensor")
