"""A record run with no compiler: eager code's own kernels, without the Python and the autograd between them.

Every tensor of one pass is kept, and each later pass writes to the same memory. So views are made once, and nothing is
allocated. The results are eager code's, bit for bit.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rltrain.accelerate import programs
from rltrain.accelerate.programs import Call, CompileError, Program

WORTH_A_RECORD = 30
"""Eager calls that take about as long as recording one."""
_MOST_BYTES = 32 << 20  # beyond that the kernels take the time, and memory that is used again stays in the cache
_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
_METHODS = {"copy_", "add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_", "zero_", "fill_"}
type Kernel = Callable[[], object]


def load(program: Program, arguments: list[Tensor]) -> Call:
    kept = [argument.detach().clone() for argument in arguments]
    with torch.no_grad(), _Steps() as taken:
        programs.interpret(program, [])(kept)
    steps = taken.steps

    def run(inputs: list[Tensor]) -> None:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for own, given in zip(kept, inputs, strict=True):
                own.copy_(given)
            for step in steps:
                step()

    return run


class _Steps(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Kernel] = []
        self._bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            raise CompileError("it changes a tensor's shape in place.")
        result = func(*args, **kwargs)
        given = {_memory(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and _memory(leaf) not in given]
        self._bytes += sum(leaf.nbytes for leaf in made)
        if self._bytes > _MOST_BYTES:
            raise CompileError("its tensors are too large to keep.")
        if made:
            self.steps.append(_writing(func, args, kwargs, result))
        elif (name := func.overloadpacket.__name__) in _METHODS:
            self.steps.append(functools.partial(getattr(Tensor, name), *args, **kwargs))
        elif func._schema.is_mutable:
            self.steps.append(functools.partial(func._op, *args, **kwargs))
        return result


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _writing(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Kernel:
    """A call that leaves the operator's result in `result`. Python's bindings take half the time of `torch.ops`."""
    if func in _COPIES:
        return functools.partial(result.copy_, args[0])
    if func is torch.ops.aten.relu.default:  # which is this, but takes no `out`
        func, args = torch.ops.aten.clamp_min.default, (*args, 0)
    trial = tree_map_only(Tensor, torch.empty_like, result)  # a call that is refused may have resized it
    if isinstance(result, Tensor) and (backward := getattr(func.overloadpacket, "grad_input", None)):
        writing = functools.partial(backward._op, *args, **kwargs)
        if _is_accepted(writing, grad_input=trial):
            return functools.partial(writing, grad_input=result)
    name = func.overloadpacket.__name__
    binding = getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)
    can_repeat = torch.Tag.nondeterministic_seeded not in func.tags and not func._schema.is_mutable
    call = functools.partial(func._op, *args, **kwargs)
    if binding and can_repeat:
        # A binding's defaults need not be the operator's: that of `mse_loss` reduces nothing.
        defaults = {a.name: a.default_value for a in func._schema.arguments[len(args) :] if a.default_value is not None}
        bound = functools.partial(binding, *args, **(defaults | kwargs))
        if _is_accepted(bound, out=trial):
            return functools.partial(bound, out=result)
        if _is_accepted(bound):
            call = bound
    if isinstance(result, Tensor):
        return lambda: result.copy_(call())
    return lambda: [kept.copy_(new) for kept, new in zip(result, call(), strict=True) if kept is not None]


def _is_accepted(step: Callable[..., object], **outputs: Any) -> bool:
    try:
        with warnings.catch_warnings(action="error"):  # it would warn at every call
            step(**outputs)
    except TypeError, RuntimeError, Warning:
        return False
    return True
