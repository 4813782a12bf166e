"""The compiling process: reads a recorded program from stdin, and writes a shared library to the path given."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx
from torch._inductor import cpp_builder, ir
from torch._inductor.codegen import cpp_wrapper_cpu_array_ref as stack_wrapper
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from rltrain.accelerate import cpu_products, recording

OPTIONS = {
    "cpp.vec_isa_ok": True,  # trust the processor's flags, rather than compile a probe for each instruction set
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.min_chunk_size": 8192,  # waking a thread costs more than a smaller loop does
    "aot_inductor.allow_stack_allocation": True,
    "aot_inductor.compile_wrapper_opt_level": "Og",  # it only calls the kernels, and compiles a second sooner
    "epilogue_fusion": False,  # it gains nothing at these sizes, and equal products then share one kernel
    "pattern_matcher": False,  # it would undo the choices of `cpu_products`
}


def store_small_results() -> None:
    """Inductor would work out a scalar, such as Adam's bias correction, again in each turn of a loop that reads it."""
    usual = ir.StorageBox.should_realize_on_reuse

    def should_store(box: Any, users: int, **options: Any) -> bool:
        small = (
            isinstance(box.data, ir.Pointwise) and box.get_numel() <= 4096 and box.data.inner_fn_opcount().num_ops > 4
        )
        return (users > 1 and small) or usual(box, users, **options)

    ir.StorageBox.should_realize_on_reuse = should_store  # type: ignore[method-assign, assignment]


def keep_small_buffers_on_the_stack() -> None:
    """Allocating them takes a fifth of a small update. Inductor moves all buffers there or, above 100 kB, none."""
    wrapper = stack_wrapper.CppWrapperCpuArrayRef
    usual = wrapper.can_stack_allocate_buffer

    def can_be_on_stack(self: Any, buffer: Any) -> bool:
        # Libraries take only real tensors, and an unrolled sequence has too many buffers.
        operations = V.graph.operations
        plain = len(operations) <= 500 and not any(isinstance(item, ir.ExternKernel) for item in operations)
        return plain and usual(self, buffer) and buffer.get_numel() <= 1024

    stack_wrapper.MAX_STACK_ALLOCATION_SIZE = sys.maxsize
    wrapper.can_stack_allocate_buffer = can_be_on_stack  # type: ignore[method-assign]


def keep_sums_in_registers() -> None:
    """GCC clears a generated product's sums with memset, and then stores them at every step, at half the speed."""
    if cpp_builder.is_gcc():
        flags = [*cpp_builder._get_ffast_math_flags(), "fno-tree-loop-distribute-patterns"]
        cpp_builder._get_ffast_math_flags = lambda: flags


def main() -> None:
    job, library = json.load(sys.stdin), Path(sys.argv[1])
    torch.set_num_threads(job["threads"])
    inputs = tuple(torch.zeros(shape, dtype=getattr(torch, dtype)) for shape, dtype in job["inputs"])
    program = recording.load(job["source"], job["results"])
    products = cpu_products.Products(sum(job["source"].count(f"{op}(") for op in cpu_products.PRODUCTS))

    def rewritten(*tensors: torch.Tensor) -> tuple[()]:
        with products:
            return program(*tensors)

    options = OPTIONS | {"cpp.threads": job["threads"]}
    with torch.no_grad(), torch._inductor.config.patch(options):
        store_small_results()
        keep_small_buffers_on_the_stack()
        keep_sums_in_registers()
        graph = make_fx(rewritten, tracing_mode="fake")(*inputs)
        cpu_products.fuse_activations(graph)
        built = torch._inductor.aot_compile(graph, inputs, options=options)
    Path(shutil.copy(str(built), library.with_suffix(f".{os.getpid()}.partial"))).replace(library)


if __name__ == "__main__":
    main()
