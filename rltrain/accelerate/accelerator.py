"""Runs a tensor function compiled on CPU, as a CUDA graph on GPU, or eagerly where neither is possible."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rltrain.accelerate import cpu_library, cuda_graph
from rltrain.accelerate.recording import CompileError, Untraceable, record
from rltrain.errors import UserError
from rltrain.trees import Tree, leaves, tree_map

log = logging.getLogger("rltrain")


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
        self.fallbacks: set[str] = set()

    def __call__(self, function: Callable[..., Tree]) -> "Compiled":
        return Compiled(function, self)

    def fall_back(self, error: Exception) -> None:
        if self.strict:
            raise UserError(f"compile=true, but {error}\nPass compile=auto to run this part eagerly.") from error
        if str(error) not in self.fallbacks:
            self.fallbacks.add(str(error))
            log.warning("Running eagerly, which is slower, because %s", error)


class Compiled:
    """A function of trees of tensors, compiled for each set of shapes that it meets.

    It may read and update tensors that it was not given, such as weights, as long as they are only ever changed in
    place. Python values are fixed at the first call. On CUDA, the next call overwrites the result.
    """

    def __init__(self, function: Callable[..., Tree], accelerator: Accelerator) -> None:
        self._function = function
        self._accelerator = accelerator
        self._variants: dict[Any, Callable[[Tree, list[Tensor]], Tree]] = {}

    def __call__(self, *arguments: Tree) -> Tree:
        inputs = [tensor.contiguous() for tensor in leaves(arguments)]
        # Compiled code checks nothing, so whatever decides how it reads its inputs is part of the key.
        names = [tuple(argument) for argument in arguments if isinstance(argument, dict)]
        key = (self._accelerator.compile, *names, *[(tensor.shape, tensor.dtype) for tensor in inputs])
        variant = self._variants.get(key) or self._variants.setdefault(key, self._build(arguments))
        return variant(arguments, inputs)

    def bind(self, *arguments: Tree) -> Callable[[], Tree]:
        """A call with these same contiguous tensors every time, which spares the check of their shapes."""
        return functools.partial(self._build(arguments), arguments, leaves(arguments))

    def _build(self, arguments: Tree) -> Callable[[Tree, list[Tensor]], Tree]:
        accelerator = self._accelerator
        if accelerator.compile or accelerator.cuda_graphs:
            try:
                return self._compile(arguments)
            except (Untraceable, CompileError) as error:
                accelerator.fall_back(error)
        if accelerator.device.type == "cpu":
            return lambda arguments, _: self._function(*arguments)
        return lambda arguments, _: self._function(*self._on_device(arguments))

    def _compile(self, arguments: Tree) -> Callable[[Tree, list[Tensor]], Tree]:
        arguments = self._on_device(arguments)
        program = record(self._function, arguments)
        if self._accelerator.device.type == "cpu":
            run = cpu_library.load(program, leaves(arguments))
        else:
            try:
                run = cuda_graph.capture(program, leaves(arguments), compile=self._accelerator.compile)
            except CompileError as error:
                self._accelerator.fall_back(error)
                run = cuda_graph.capture(program, leaves(arguments), compile=False)
        return lambda _, inputs: tree_map(run(inputs).__getitem__, program.result)

    def _on_device(self, arguments: Tree) -> Tree:
        return tree_map(lambda tensor: tensor.to(self._accelerator.device).contiguous(), arguments)
