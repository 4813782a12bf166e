"""Replays a recorded program as one CUDA graph."""

import contextlib
import functools
import gc
import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from rltrain.accelerate import programs
from rltrain.accelerate.inductor import compile_function as _compile
from rltrain.accelerate.programs import Call, Program
from rltrain.trees import leaves

_ALIGNMENT = 16  # bytes; Triton's kernels assume it of their inputs
_STAGING_BUFFERS = 4

# Graphs of one stream share a cuBLAS workspace, and destroying any of them frees it (pytorch#193402). So they are all
# kept until none is in use.
_graphs: list[torch.cuda.CUDAGraph] = []
_in_use: weakref.WeakSet[Call] = weakref.WeakSet()


def capture(program: Program, arguments: list[Tensor], *, compile: bool) -> Call:
    device = program.device
    if not _in_use:
        _graphs.clear()
    stage = _Stage(arguments, device)
    inputs = stage.on_device + program.fixed
    run = programs.load(program.source, len(leaves(program.result)))
    with torch.cuda.device(device), torch.no_grad():
        # Libraries pick kernels and workspaces on the first calls, which must not move the real weights.
        scratch = [tensor.to(device, copy=True) for tensor in arguments] + [tensor.clone() for tensor in program.fixed]
        if compile:
            run = _compile(run, scratch)
        stream = _stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # a capture that fails does not leave its stream
            for _ in range(2):
                run(*scratch)
            try:
                with _capturing(stream) as graph:
                    run(*inputs)
            except Exception:
                # Until a capture has ended well, the generator refuses to draw outside one (pytorch#171263).
                with contextlib.suppress(RuntimeError), _capturing(stream):
                    scratch[0].zero_()
                raise
        torch.cuda.current_stream().wait_stream(stream)

    # The graph holds bare pointers, so what they point to must live as long as it does.
    def replay(arguments: list[Tensor], _alive: object = (run, inputs)) -> None:
        stage.upload(arguments)
        graph.replay()

    _in_use.add(replay)
    return replay


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out 32 streams in turn, and each gets a workspace."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _capturing(stream: torch.cuda.Stream) -> Iterator[torch.cuda.CUDAGraph]:
    """Collecting anybody's graph during a capture breaks it (pytorch#161037)."""
    _graphs.append(graph := torch.cuda.CUDAGraph())
    collects = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, stream=stream):
            yield graph
    finally:
        if collects:
            gc.enable()


class _Stage:
    """Moves all of a call's arguments that are on the host to the GPU, in one copy that the host does not wait for."""

    def __init__(self, arguments: list[Tensor], device: torch.device) -> None:
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in arguments]
        starts = [0, *itertools.accumulate(sizes)]

        def split(memory: Tensor) -> list[Tensor]:
            pairs = zip(arguments, starts, strict=False)
            return [memory[start : start + like.nbytes].view(like.dtype).view(like.shape) for like, start in pairs]

        self._device = device
        self._memory = torch.zeros(starts[-1], dtype=torch.uint8, device=device)
        self.on_device = split(self._memory)
        pinned = [torch.zeros(starts[-1], dtype=torch.uint8, pin_memory=True) for _ in range(_STAGING_BUFFERS)]
        self._hosts = itertools.cycle([(memory, split(memory), torch.cuda.Event()) for memory in pinned])

    def upload(self, arguments: list[Tensor]) -> None:
        there = [tensor.is_cuda for tensor in arguments]
        if not all(there):
            memory, parts, copied = next(self._hosts)
            copied.synchronize()  # waits only when the host is several calls ahead
            _copy_some(parts, arguments, [not is_there for is_there in there])
            self._memory.copy_(memory, non_blocking=True)
            copied.record(torch.cuda.current_stream(self._device))
        if any(there):
            _copy_some(self.on_device, arguments, there)


def _copy_some(targets: list[Tensor], sources: list[Tensor], which: list[bool]) -> None:
    torch._foreach_copy_(list(itertools.compress(targets, which)), list(itertools.compress(sources, which)))
