"""Record what a tensor function does, backward passes and in-place updates included, as a flat program.

A record is taken of a real call, so the function runs exactly as often as it would eagerly.
`make_fx` would do, but it imports Dynamo and SymPy, which cost every run 0.6 s and 80 MB even with a warm cache.
"""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

from rltrain.accelerate.programs import Program
from rltrain.support.seeding import set_torch_state, torch_state
from rltrain.trees import Tree, leaves, tree_map

_LEAVES_TORCH = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__dlpack__, Tensor.__format__}
_NOT_USER_CODE = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_CPU = torch.device("cpu")


class Untraceable(Exception):
    """The function does something that a fixed program cannot repeat."""


@dataclass(frozen=True)
class Recording:
    """One eager call."""

    result: Tree
    program: Program
    refusal: str | None
    """Why the program cannot be trusted to repeat the call, if it cannot."""
    reached: list[Tensor]
    """The captured memory that outlives the call."""
    memory: list[Tensor]
    """The arguments and all captured memory."""
    before: list[Tensor]
    generators: list[Tensor] | None
    """As they were before the call, if it drew from them."""

    def undo(self) -> None:
        for memory, snapshot in zip(self.memory, self.before, strict=True):
            memory.copy_(snapshot)
        if self.generators:
            set_torch_state(self.generators, self.program.device)


def observe(
    function: Callable[..., Tree],
    arguments: Tree,
    device: torch.device = _CPU,
    around: AbstractContextManager[Any] | None = None,
    *,
    unroll: bool = False,
) -> Recording:
    """Call `function(*arguments)`, inside `around`, and write down what it does.

    With `unroll`, loops over time run as they do eagerly, and so round as they do there.
    """
    arguments = tree_map(Tensor.detach, arguments)  # two arguments that are one tensor today are still two inputs
    recorder = Recorder(leaves(arguments), device)
    recorder.unrolls = unroll
    before = [argument.clone() for argument in leaves(arguments)]
    # On a GPU, backward passes would otherwise run on a thread of their own.
    with torch.autograd.set_multithreading_enabled(False), _StayInTorch(recorder), recorder:
        with around or contextlib.nullcontext():
            result = function(*arguments)
        outputs = recorder.named(leaves(result))
    if not all(isinstance(leaf, Tensor) for leaf in leaves(result)):
        recorder.refusal = recorder.refusal or "a function that should give tensors gives something else."
    for tensor, line in recorder.varying:
        if tensor.device.type != device.type:
            recorder.refusal = recorder.refusal or f"a tensor that may change is not on {device}: `{line}`."
    source = "\n    ".join([f"def program({', '.join(recorder.inputs)}):", *recorder.lines, f"return {outputs}"])
    blank = () if recorder.refusal else tree_map(lambda leaf: leaf.new_zeros(leaf.shape), result)
    return Recording(
        result,
        Program(source, recorder.captured, blank, recorder.loops, device),
        recorder.refusal,
        recorder.reached,
        leaves(arguments) + recorder.captured,
        before + recorder.snapshots,
        recorder.generators,
    )


def record(function: Callable[..., Tree], arguments: Tree, device: torch.device = _CPU) -> Program:
    """Run `function(*arguments)`, leave every tensor as it was, and return the program that repeats the call."""
    recording = observe(function, arguments, device)
    recording.undo()
    if recording.refusal:
        raise Untraceable(recording.refusal)
    return recording.program


def active() -> Recorder | None:
    """The one that is taking a record now."""
    return mode if isinstance(mode := _get_current_dispatch_mode(), Recorder) else None


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


class _StayInTorch(TorchFunctionMode):
    """Values that leave torch would come back as constants."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAVES_TORCH:
            self._recorder.refuse("takes a tensor's values out of torch")
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self._recorder.refuse("replaces a tensor's memory; write to it with copy_")
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.lines: list[str] = []
        self.captured: list[Tensor] = []
        self.snapshots: list[Tensor] = []
        self.reached: list[Tensor] = []
        self.varying: list[tuple[Tensor, str]] = []
        """What a CUDA graph would freeze if it were on the host."""
        self.loops: dict[str, list[Tensor]] = {}
        self.generators: list[Tensor] | None = None
        self.refusal: str | None = None
        self.unrolls = False
        self._names: dict[Tensor, _Name] = {}
        self._memories: dict[int, tuple[str, torch.dtype]] = {}
        self.inputs: list[str] = [self._define(argument) for argument in arguments]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.refusal and (reason := _why_not(func, [*args, *kwargs.values()])):
            self.refuse(reason)
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if draws and self.generators is None:
            self.generators = torch_state(self.device)
        if func is torch.ops.aten.lift_fresh.default:  # a tensor made from Python data, which each call makes anew
            self.write(f"{self._capture(args[0].clone(), literal=True)}.clone()", args[0])
            return func(*args, **kwargs)
        call = f"torch.ops.{func}(*{self.named(args)}, **{self.named(kwargs)})"
        result = func(*args, **kwargs)
        self.write(call, result)
        if draws:
            self.varying += [(leaf, str(func)) for leaf in tree_leaves(result)[:1]]
        return result

    def write(self, call: str, result: Any) -> None:
        if isinstance(result, list | tuple):
            call = f"[{', '.join(self._define(item) if isinstance(item, Tensor) else '_' for item in result)}] = {call}"
        elif isinstance(result, Tensor):
            call = f"{self._define(result)} = {call}"
        self.lines.append(call)

    def named(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: self._names.get(tensor) or self._capture(tensor), values)

    def refuse(self, reason: str) -> None:
        """The call goes on, and its result counts as an eager one."""
        if not self.refusal:
            frame = next(f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(_NOT_USER_CODE))
            self.refusal = f"{frame.filename}:{frame.lineno} {reason}: `{frame.line}`"

    def paused(self) -> AbstractContextManager[Any]:
        if active() is not self:
            raise Untraceable
        return _pop_mode_temporarily()

    def _define(self, tensor: Tensor) -> _Name:
        return self._names.setdefault(tensor, _Name(f"t{len(self._names)}"))

    def _capture(self, tensor: Tensor, *, literal: bool = False) -> _Name:
        """Tensors that share memory become views of one input, so that the compiler sees writes through either."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_conj():
            self.refuse("reads a tensor that is no plain array")
            return _Name("None")
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memories:
            self._memories[storage._cdata] = f"m{len(self.captured)}", tensor.dtype
            self.inputs.append(f"m{len(self.captured)}")
            self.captured.append(memory := tensor.new_empty(0).set_(storage))
            self.snapshots.append(memory.clone())
            if not literal:
                self.reached.append(memory)
                self.varying.append((memory, f"{tensor.dtype} {list(tensor.shape)}"))
        name, dtype = self._memories[storage._cdata]
        if dtype != tensor.dtype:
            self.refuse("reads one tensor's memory as two types")
        start, shape = tensor.storage_offset(), tuple(tensor.shape)
        if tensor.is_contiguous():
            view = f"[{start}:{start + tensor.numel()}].view({shape})"
        else:
            view = f".as_strided({shape}, {tensor.stride()}, {start})"
        self.lines.append(f"{self._define(tensor)} = {name}{view}")
        return self._names[tensor]


def _why_not(func: Any, arguments: list[Any]) -> str | None:
    if func.namespace not in ("aten", "prims") and str(func) != "rltrain.mean_over_learners.default":
        return f"calls {func}, which is no operator of torch's own"
    if func is torch.ops.aten.index.Tensor:
        shape_varies = any(index is not None and index.dtype == torch.bool for index in arguments[1])
    else:
        shape_varies = torch.Tag.dynamic_output_shape in func.tags
    if shape_varies:
        return "makes a tensor whose shape depends on the data"
    if torch.Tag.data_dependent_output in func.tags:
        return "reads a tensor's value in Python"
    if any(isinstance(argument, torch.Generator) for argument in arguments):
        return "draws from a generator; pass the noise in as a tensor"
    return None
