"""Replays a recorded program as one CUDA graph."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rltrain.accelerate import recording
from rltrain.trees import leaves

_ALIGNMENT = 16  # bytes; Triton's kernels assume it of their inputs
_STAGING_BUFFERS = 4


def capture(program: recording.Program, arguments: list[Tensor], *, compile: bool) -> Callable[[list[Tensor]], object]:
    """A call that runs the program on such arguments, and writes to `program.result`."""
    device = (arguments + program.fixed)[0].device
    stage = _Stage(arguments, device)
    inputs = stage.on_device + program.fixed
    run = recording.load(program.source, len(leaves(program.result)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.no_grad():
        # Libraries pick kernels and workspaces on the first calls, which must not move the real weights.
        scratch = [tensor.clone() for tensor in arguments + program.fixed]
        if compile:
            run = _compile(run, scratch)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                run(*scratch)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            run(*inputs)

    # The graph holds bare pointers, so what they point to must live as long as it does.
    def replay(arguments: list[Tensor], _alive: object = (run, inputs)) -> None:
        stage.upload(arguments)
        graph.replay()

    return replay


def _compile(function: Callable[..., Any], inputs: list[Tensor]) -> Callable[..., Any]:
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    options = {
        "loop_ordering_after_fusion": False,  # torch 2.11 fails on the PPO step with it
        "triton.autotune_pointwise": False,  # kernels chosen by timing would differ from run to run
    }
    try:
        return torch._inductor.compile(make_fx(function, tracing_mode="fake")(*inputs), list(inputs), options=options)
    except Exception as error:
        raise recording.CompileError(f"torch's compiler failed: {str(error).splitlines()[0]}") from error


class _Stage:
    """Moves all of a call's arguments to the GPU in one copy that the host does not wait for."""

    def __init__(self, arguments: list[Tensor], device: torch.device) -> None:
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in arguments]
        starts = [0, *itertools.accumulate(sizes)]

        def split(memory: Tensor) -> list[Tensor]:
            pairs = zip(arguments, starts, strict=False)
            return [memory[start : start + like.nbytes].view(like.dtype).view(like.shape) for like, start in pairs]

        self._memory = torch.zeros(starts[-1], dtype=torch.uint8, device=device)
        self.on_device = split(self._memory)
        pinned = [torch.zeros(starts[-1], dtype=torch.uint8, pin_memory=True) for _ in range(_STAGING_BUFFERS)]
        self._hosts = itertools.cycle([(memory, split(memory), torch.cuda.Event()) for memory in pinned])

    def upload(self, arguments: list[Tensor]) -> None:
        if arguments:
            memory, parts, copied = next(self._hosts)
            copied.synchronize()  # waits only when the host is several calls ahead
            torch._foreach_copy_(parts, arguments)
            self._memory.copy_(memory, non_blocking=True)
            copied.record()
