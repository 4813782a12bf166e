"""Inductor as torch ships it, in this process. It serves GPUs, and the CPU where the tuned compiler fails."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rltrain.accelerate import programs
from rltrain.accelerate.programs import Call, Program
from rltrain.trees import leaves

_OPTIONS = {
    "fallback_random": True,  # the numbers that eager code draws
    "loop_ordering_after_fusion": False,  # it has failed on the PPO step
    # Kernels chosen by timing would differ from run to run.
    "triton.autotune_pointwise": False,
    "deterministic": True,
}


def compile_function(function: Callable[..., Any], inputs: list[Tensor]) -> Callable[..., Any]:
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    return torch._inductor.compile(make_fx(function, tracing_mode="fake")(*inputs), list(inputs), options=_OPTIONS)


def load(program: Program, arguments: list[Tensor]) -> Call:
    fixed = program.fixed
    with torch.no_grad():
        scratch = [tensor.clone() for tensor in arguments + fixed]
        run = compile_function(programs.load(program.source, len(leaves(program.result))), scratch)
    return lambda inputs: run(*inputs, *fixed)
