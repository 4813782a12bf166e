"""Runs a tensor function compiled on CPU, as a CUDA graph on GPU, or eagerly where neither is possible."""

import functools
import logging
import operator
from collections.abc import Callable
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
        self.fallbacks: set[str] = set()

    def __call__(self, function: Callable[..., Tree]) -> "Compiled":
        return Compiled(function, self)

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

    def __init__(self, function: Callable[..., Tree], accelerator: Accelerator) -> None:
        self._function = function
        self._accelerator = accelerator
        self._variants: dict[Any, _Variant] = {}

    def __call__(self, *arguments: Tree) -> Tree:
        inputs = list(map(Tensor.contiguous, leaves(arguments)))
        # Compiled code checks nothing, so whatever decides how it reads its inputs is part of the key.
        names = [tuple(argument) for argument in arguments if isinstance(argument, dict)]
        key = (self._accelerator.compile, *names, *map(_LAYOUT, inputs))
        variant = self._variants.get(key)
        if variant is None:
            variant = self._variants[key] = _Variant(self._function, arguments, self._accelerator)
        return tree_map(torch.clone, variant.call(arguments, inputs))

    def bind(self, *arguments: Tree) -> Callable[[], Tree]:
        """A call with these same contiguous tensors every time, which spares all checks. It may reuse its result."""
        return functools.partial(
            _Variant(self._function, arguments, self._accelerator).call, arguments, leaves(arguments)
        )


class _Variant:
    """The function at one set of shapes."""

    def __init__(self, function: Callable[..., Tree], arguments: Tree, accelerator: Accelerator) -> None:
        self._function, self._accelerator = function, accelerator
        self._on_cpu = accelerator.device.type == "cpu"
        self._program: Program | None = None
        self._gap, self._next_check = 1, accelerator.epoch + 1
        if accelerator.compile or accelerator.cuda_graphs:
            try:
                arguments = self._on_device(arguments)
                program = record(function, arguments)
                self._run, self._program = self._build(program, leaves(arguments)), program
            except (Untraceable, CompileError) as error:
                accelerator.fall_back(error)

    def call(self, arguments: Tree, inputs: list[Tensor]) -> Tree:
        if self._program is not None and self._accelerator.epoch >= self._next_check:
            self._check(self._program, arguments)
        if self._program is None:
            return self._function(*(arguments if self._on_cpu else self._on_device(arguments)))
        self._run(inputs)
        return self._program.result

    def _check(self, program: Program, arguments: Tree) -> None:
        """State that changes between iterations, and not in place, would silently stay as it was when recorded."""
        self._gap *= 16
        self._next_check = self._accelerator.epoch + self._gap
        try:
            check_unchanged(program, self._function, self._on_device(arguments))
        except Untraceable as error:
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
