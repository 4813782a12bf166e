"""Makes a loss on one learner's rows part of the loss on the whole batch, with no change to its code.

A mean over the rows is kept as this learner's *part*: a number whose mean over the learners is the true one. Sums and
multiples of parts are parts, so a loss made of means needs only its gradient averaged. Any other use of a part, as in
standardising advantages, first exchanges it. Each exchange is one operator, between the kernels of a compiled step.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rltrain.accelerate.peers import Peers

_ADDING = {"add", "sub", "neg", "detach", "clone", "float", "__rsub__", "__radd__", "__add__", "__sub__", "__neg__"}
_SCALING = {"mul", "__mul__", "__rmul__"}
_DIVIDING = {"div", "true_divide", "__truediv__"}


class Exchange:
    """Carries out the exchanges. While one is `current`, fused steps take their batch for a share of the whole."""

    current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._tape: list[tuple[Tensor, Tensor]] = []
        self._taping = self._all_taping = False
        self._replies: Iterator[tuple[Tensor, Tensor]] | None = None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        token = Exchange.current.set(self)
        try:
            with torch.autograd.set_multithreading_enabled(False):  # a GPU's backward thread would not see `current`
                yield
        finally:
            Exchange.current.reset(token)
            self._tape = []

    @contextlib.contextmanager
    def taping(self) -> Iterator[None]:
        """Around a call that is recorded."""
        self._tape, self._taping = [], True
        try:
            yield
        finally:
            self._taping = False

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Around repeats of that call, which the others do not make. They seem to give what they gave then."""
        self._replies = itertools.cycle(self._tape)
        try:
            yield
        finally:
            self._replies = None

    def all_repeat(self, built: bool) -> bool:
        """Whether every learner has recorded that call, and can make it again with what it has built."""
        if not self._tape:
            return built
        return self._all_taping and all(self.peers.counts(int(built)))

    def mean(self, own: Tensor) -> Tensor:
        if self._replies is not None:
            given, reply = next(self._replies)
            return reply + (own - given) / self.peers.size
        means = self.peers.mean(torch.nn.functional.pad(own, (0, 1), value=float(not self._taping)))
        if self._taping:
            self._all_taping = not means[-1]
            self._tape.append((own.clone(), means[:-1].clone()))
        return means[:-1]


def _mean_over_learners(own: Tensor, after: Tensor) -> Tensor:
    """`after` is the result of the exchange before, so that no compiler reorders or drops one."""
    exchange = Exchange.current.get()
    assert exchange is not None
    return exchange.mean(own)


_OPERATORS = torch.library.Library("rltrain", "FRAGMENT")
_OPERATORS.define("mean_over_learners(Tensor own, Tensor after) -> Tensor")
_OPERATORS.impl("mean_over_learners", _mean_over_learners, "CompositeExplicitAutograd")
_OPERATORS.impl("mean_over_learners", lambda own, after: own.new_empty(own.shape), "Meta")


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, pooling: Pooling) -> Tensor:
        context.pooling = pooling
        return pooling.means([own])[0].clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.pooling.means(gradients)[0], None


class Pooling(TorchFunctionMode):
    """For one step, whose losses run inside it. The means that it knows are `mean`, `var`, `std` and `sum / count`.

    All are of whole tensors. It need not know which tensors have rows: weights' means are equal in all learners.
    """

    def __init__(self, learners: int) -> None:
        super().__init__()
        self._learners = learners
        self._last: Tensor | None = None
        # Tensors go by their id, and are kept so that it stays theirs.
        self._parts: dict[int, Tensor] = {}
        self._sums: dict[int, tuple[Tensor, Tensor, int]] = {}
        self._pooled: dict[object, Tensor] = {}

    def means(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Over the learners, in one exchange."""
        tensors = [tensor.detach() for tensor in tensors]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        self._last = torch.ops.rltrain.mean_over_learners(flat, flat if self._last is None else self._last)
        parts = self._last.split([tensor.numel() for tensor in tensors])
        kinds = [tensor.dtype if tensor.is_floating_point() else flat.dtype for tensor in tensors]
        return [part.view(t.shape).to(kind) for part, t, kind in zip(parts, tensors, kinds, strict=True)]

    def outcome(self, value: Tensor) -> Tensor:
        """A part that has been exchanged may have been changed in place since."""
        return self._pooled.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._stays_a_part(name, args, kwargs):
            return self._part(func(*args))
        if name != "__get__":  # such as its shape
            args, kwargs = self._whole(args), {key: self._whole(value) for key, value in kwargs.items()}
        if name in _DIVIDING and not kwargs and id(args[0]) in self._sums and _is_scalar_tensor(args[1]):
            return self._part(args[0] / self._count(args[1]))
        if len(args) == 1 and isinstance(values := args[0], Tensor) and values.ndim:
            if name == "mean" and not kwargs:
                return self._part(func(values))
            if name == "sum" and not kwargs:
                total = func(values)
                self._sums[id(total)] = total, values, values._version
                return total
            if name in ("var", "std") and kwargs.keys() <= {"unbiased", "correction"}:
                variance = self._variance(values, *kwargs.values())
                return variance.sqrt() if name == "std" else variance
        return func(*args, **kwargs)

    def _stays_a_part(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        parts = [id(arg) in self._parts for arg in args]
        if kwargs or not any(parts):
            return False
        if any(id(arg) in self._pooled or (isinstance(arg, Tensor) and arg.ndim) for arg in args):
            return False
        return name in _ADDING or (name in _SCALING and sum(parts) == 1) or (name in _DIVIDING and not parts[1])

    def _part(self, value: Tensor) -> Tensor:
        self._parts[id(value)] = value
        return value

    def _whole(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._whole, value))
        if id(value) not in self._parts:
            return value
        if id(value) not in self._pooled:
            with torch.enable_grad():  # a later use may need the gradient
                self._pooled[id(value)] = _Pooled.apply(value, self)
        return self._pooled[id(value)]

    def _count(self, count: Tensor) -> Tensor:
        """The sums of one mask are exchanged once in a step."""
        if id(count) not in self._sums or count._version or count.requires_grad:
            return _Pooled.apply(count, self)
        _, mask, version = self._sums[id(count)]
        if (id(mask), version) not in self._pooled:
            self._pooled[id(mask), version] = self.means([count])[0]
        return self._pooled[id(mask), version]

    def _variance(self, values: Tensor, correction: float = 1) -> Tensor:
        squares = (values - _Pooled.apply(values.mean(), self)).square().sum()
        return _Pooled.apply(squares, self) / (values.numel() - correction / self._learners)


def _is_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim
