"""Rewrites elementwise operations into forms that fill the processor's vectors."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten
_SOFTMAXES = (aten._log_softmax.default, aten._log_softmax_backward_data.default)

_FEW = 8  # columns
_HIDDEN = 32  # a narrower tanh may be squashing actions, whose gradient must vanish at the bounds
_TANH_ABOVE = (1.43330205e-08, 2.12993821e-05, 0.00353707843, 0.134158594, 1.0)
_TANH_BELOW = (8.17188682e-07, 0.000335377217, 0.0260344906, 0.467491856, 1.0)


class Elementwise(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if not (isinstance(first, Tensor) and first.ndim and first.is_contiguous()):  # recorded views assume a layout
            return func(*args, **kwargs)
        narrow = first.ndim == 2 and first.shape[1] < _FEW <= len(first)
        if func is aten.tanh.default and first.dtype == torch.float32 and first.shape[-1] >= _HIDDEN:
            return dense(rational_tanh(first))
        if func in _SOFTMAXES and narrow:  # vectors are then better filled along the rows
            *tensors, axis, last = args
            return dense(func(*(dense(part.mT) for part in tensors), 1 - axis % 2, last)).mT.contiguous()
        if func is aten.log.default and narrow:
            return dense(func(first.flatten())).view(first.shape)
        if func is aten._to_copy.default and first.ndim == 1 and first.dtype == torch.float64:
            return dense(func(*args, **kwargs))  # statistics, which each row of a batch would convert again
        return func(*args, **kwargs)


def dense(matrix: Tensor) -> Tensor:
    """Inductor would drop a plain `contiguous`, and read with a stride in the innermost loop."""
    return torch.ops.prims.inductor_force_stride_order(matrix, matrix.contiguous().stride())


def rational_tanh(values: Tensor) -> Tensor:
    """A minimax fit of tanh(x) / x by polynomials in x squared: within 1e-6, never past 1, and quicker than `exp`."""
    values = values.clamp(-7.6, 7.6)
    square = values * values
    above, below = (_polynomial(terms, square) for terms in (_TANH_ABOVE, _TANH_BELOW))
    return values * above / below


def _polynomial(terms: tuple[float, ...], x: Tensor) -> Tensor:
    return functools.reduce(lambda total, term: total * x + term, terms[2:], terms[0] * x + terms[1])
