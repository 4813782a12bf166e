"""The compiling process. It reads a recorded program from each line, and writes a line for each library that is done.

It imports Inductor once for all of a run's programs, and the C++ compiler works on one while Inductor does the next.
"""

import functools
import gc
import json
import os
import queue
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx
from torch._inductor import ir
from torch._inductor.codegen.common import KernelTemplate
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.proxy_tensor import make_fx

from rltrain.accelerate import cpu_cache, cpu_calls, cpu_elementwise, cpu_products, programs
from rltrain.accelerate.cpu_toolchain import Toolchain

OPTIONS = {
    "cpp.vec_isa_ok": True,  # trust the processor's flags, rather than compile a probe for each instruction set
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.min_chunk_size": 8192,  # waking a thread costs more than a smaller loop does
    "epilogue_fusion": False,  # it gains nothing at these sizes, and equal products then share one kernel
    "pattern_matcher": False,  # it would undo the choices of `cpu_products`
    "fallback_random": True,  # the numbers that eager code draws
    "size_asserts": False,
    "alignment_asserts": False,
    "fx_graph_cache": False,
    "compile_threads": 1,
}


class _Written(BaseException):
    """Carries Inductor's module out before it is built."""


def stop_before_building() -> None:
    def hand_over(graph: Any) -> Any:
        constants = [f"{name} = torch.tensor({x.tolist()}, dtype={x.dtype})\n" for name, x in graph.constants.items()]
        raise _Written(graph.codegen()[0].value, "".join(constants))

    GraphLowering.compile_to_module = hand_over  # type: ignore[method-assign, assignment]
    # Each generated product would parse the same templates again.
    KernelTemplate._template_from_string = staticmethod(functools.cache(KernelTemplate._template_from_string))  # type: ignore[method-assign]


def store_small_results() -> None:
    """Inductor would work out a scalar, such as Adam's bias correction, again in each turn of a loop that reads it."""
    usual = ir.StorageBox.should_realize_on_reuse

    def should_store(box: Any, users: int, **options: Any) -> bool:
        small = (
            isinstance(box.data, ir.Pointwise) and box.get_numel() <= 4096 and box.data.inner_fn_opcount().num_ops > 4
        )
        return (users > 1 and small) or usual(box, users, **options)

    ir.StorageBox.should_realize_on_reuse = should_store  # type: ignore[method-assign, assignment]


def translate(job: dict[str, Any]) -> tuple[str, str]:
    """The program as C++ kernels, and as the Python that calls them."""
    torch.set_num_threads(job["threads"])
    inputs = [torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in job["inputs"]]
    program = programs.load(job["source"], job["results"])
    products = cpu_products.Products(sum(job["source"].count(f"= torch.ops.{op}(") for op in cpu_products.PRODUCTS))

    def rewritten(*tensors: torch.Tensor) -> tuple[()]:
        with products, cpu_elementwise.Elementwise():
            return program(*tensors)

    try:
        with torch.no_grad():
            graph = make_fx(rewritten, tracing_mode="fake")(*inputs)
            cpu_products.fuse_activations(graph)
            torch._inductor.compile(graph, [*inputs], options={"cpp.threads": job["threads"]})
    except _Written as written:
        kernels, calls = cpu_calls.split(written.args[0], job["arguments"])
        return kernels, written.args[1] + calls
    return cpu_calls.HEADER, "def call(arguments): pass"  # Inductor writes nothing for a program with no effect


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    jobs: queue.LifoQueue[str] = queue.LifoQueue()  # the latest is the one that the trainer is waiting for

    def reply(library: str, failure: BaseException | None) -> None:
        replies.write(json.dumps([library, failure and "".join(traceback.format_exception(failure))]) + "\n")

    def listen() -> None:
        for line in sys.stdin:
            jobs.put(line)
        jobs.put("")

    def build(library: str, kernels: str, calls: str) -> None:
        try:
            cpu_cache.store(Path(library), toolchain.build(kernels), calls)
            reply(library, None)
        except Exception as error:
            reply(library, error)

    threading.Thread(target=listen, daemon=True).start()
    torch._inductor.config.load_config(OPTIONS)
    toolchain = Toolchain(Path(sys.argv[1]))
    store_small_results()
    stop_before_building()
    gc.freeze()
    with ThreadPoolExecutor(4) as builders:
        while line := jobs.get():
            library, job = json.loads(line)
            try:
                builders.submit(build, library, *translate(job))
            except Exception as error:
                reply(library, error)
            gc.collect()
