"""Runs a tensor function compiled on CPU, as a CUDA graph on GPU, or eagerly where neither is possible."""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rltrain.accelerate import cpu_library, cuda_graph
from rltrain.accelerate.recording import CompileError, Program, Untraceable, check_unchanged, record
from rltrain.errors import UserError
from rltrain.trees import Tree, leaves, tree_map

log = logging.getLogger("rltrain")
_LAYOUT = operator.attrgetter("shape", "dtype")


class Accelerator:
    """The device and compile mode of a run.

    With `strict`, a function that cannot be compiled is an error. Otherwise it runs eagerly, and the cause is named
    once. CUDA graphs cost nothing to make, so `cuda_graphs` can be on while `compile` is off.
    """

    def __init__(
        self, device: str = "cpu", *, compile: bool = True, cuda_graphs: bool = True, strict: bool = False
    ) -> None:
        self.device = torch.device(device)
        self.compile = compile
        self.cuda_graphs = cuda_graphs and self.device.type == "cuda"
        self.strict = strict
        self.epoch = 0
        """Raise it after other code has run. At the first rise, and ever more rarely, programs are checked again."""
        self.starting = False
        """While this is set, functions that can wait run eagerly, so that all compile side by side."""
        self.fallbacks: set[str] = set()

    def __call__(self, function: Callable[..., Tree], *, can_wait: bool = True) -> "Compiled":
        return Compiled(function, self, can_wait)

    def tensors(self, values: Tree) -> Tree:
        """Arrays or tensors, as tensors on the device."""
        return tree_map(lambda leaf: torch.as_tensor(leaf, device=self.device), values)

    def on_arrays(self, function: Callable[[Tree], Tree], arrays: Tree) -> Tree:
        """The result of a tensor function, as arrays."""
        return tree_map(lambda leaf: leaf.numpy(force=True), function(self.tensors(arrays)))

    def fall_back(self, error: Exception) -> None:
        if self.strict:
            raise UserError(f"compile=true, but {error}\nPass compile=auto to run this part eagerly.") from error
        if str(error) not in self.fallbacks:
            self.fallbacks.add(str(error))
            log.warning("Running eagerly, which is slower, because %s", error)


class Compiled:
    """A function of trees of tensors, compiled for each set of shapes that it meets.

    It may read and update tensors that it was not given, such as weights, as long as they only ever change in place.
    Python values are fixed at the first call.
    """

    def __init__(self, function: Callable[..., Tree], accelerator: Accelerator, can_wait: bool) -> None:
        self._accelerator = accelerator
        self._new_variant = functools.partial(_Variant, function, accelerator, can_wait)
        self._variants: dict[Any, _Variant] = {}

    def __call__(self, *arguments: Tree) -> Tree:
        inputs = list(map(Tensor.contiguous, leaves(arguments)))
        # Compiled code checks nothing, so whatever decides how it reads its inputs is part of the key.
        names = [tuple(argument) for argument in arguments if isinstance(argument, dict)]
        key = (self._accelerator.compile, *names, *map(_LAYOUT, inputs))
        variant = self._variants.get(key)
        if variant is None:
            variant = self._variants[key] = self._new_variant(arguments)
        return tree_map(torch.clone, variant.call(arguments, inputs))

    def bind(self, *arguments: Tree) -> Callable[[], Tree]:
        """A call with these same contiguous tensors every time, which spares all checks. It may reuse its result."""
        return functools.partial(self._new_variant(arguments).call, arguments, leaves(arguments))


class _Variant:
    """The function at one set of shapes."""

    def __init__(self, function: Callable[..., Tree], accelerator: Accelerator, can_wait: bool, arguments: Tree):
        self._function, self._accelerator = function, accelerator
        self._on_cpu = accelerator.device.type == "cpu"
        self._waits = can_wait and self._on_cpu
        self._program: Program | None = None
        self._run: Callable[[list[Tensor]], object] | None = None
        self._gap, self._next_check = 1, accelerator.epoch + 1
        if accelerator.compile or accelerator.cuda_graphs:
            with self._falling_back():
                self._program = record(function, self._on_device(arguments))
                if self._waits and accelerator.starting:
                    cpu_library.prepare(self._program, leaves(arguments))

    def call(self, arguments: Tree, inputs: list[Tensor]) -> Tree:
        if self._program is not None and (self._run is None or self._accelerator.epoch >= self._next_check):
            with self._falling_back():
                self._make_ready(self._program, arguments)
        if self._program is None or self._run is None:
            return self._function(*(arguments if self._on_cpu else self._on_device(arguments)))
        self._run(inputs)
        return self._program.result

    def _make_ready(self, program: Program, arguments: Tree) -> None:
        if self._waits and self._accelerator.starting:
            return
        arguments = self._on_device(arguments)
        if self._accelerator.epoch >= self._next_check:
            # State that changes between iterations, and not in place, would silently stay as it was when recorded.
            self._gap *= 16
            self._next_check = self._accelerator.epoch + self._gap
            check_unchanged(program, self._function, arguments)
        self._run = self._run or self._build(program, leaves(arguments))

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            yield
        except (Untraceable, CompileError) as error:
            self._program = None
            self._accelerator.fall_back(error)

    def _build(self, program: Program, inputs: list[Tensor]) -> Callable[[list[Tensor]], object]:
        if self._on_cpu:
            return cpu_library.load(program, inputs)
        try:
            return cuda_graph.capture(program, inputs, compile=self._accelerator.compile)
        except CompileError as error:
            self._accelerator.fall_back(error)
            return cuda_graph.capture(program, inputs, compile=False)

    def _on_device(self, arguments: Tree) -> Tree:
        return tree_map(lambda tensor: tensor.to(self._accelerator.device).contiguous(), arguments)
