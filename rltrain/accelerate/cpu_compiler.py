"""The compiling process: reads a recorded program from stdin, and writes a shared library to the path given."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx
from torch import Tensor
from torch._inductor import ir, lowering, mkldnn_ir
from torch.fx.experimental.proxy_tensor import make_fx

from rltrain.accelerate import recording

OPTIONS = {
    "cpp.vec_isa_ok": True,  # trust the processor's flags, rather than compile a probe for each instruction set
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.min_chunk_size": 16384,  # waking a thread costs more than a smaller loop does
}
ONEDNN_MIN_WORK = 2**19


def matmul(left: Tensor, right: Tensor) -> Any:
    """Large products go to oneDNN, which is twice as fast as MKL on AMD processors but costs more to call."""
    (rows, inner), columns = left.shape, right.shape[1]
    large = rows * inner * columns >= ONEDNN_MIN_WORK and min(rows, inner, columns) > 8
    if large and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
    return NotImplemented


def add_matmul(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias is free when it joins the activation's loop."""
    product = matmul(left, right)
    return beta * bias + alpha * (left @ right if product is NotImplemented else product)


def allow_trained_weights() -> None:
    """Inductor's own lowerings of oneDNN's product insist on constant weights."""
    operator = torch.ops.mkldnn._linear_pointwise
    for overload, node in ((operator.default, mkldnn_ir.LinearUnary), (operator.binary, mkldnn_ir.LinearBinary)):
        lowering.register_lowering(overload)(lambda *args, node=node: ir.TensorBox.create(node.create(*args)))


def main() -> None:
    job, library = json.load(sys.stdin), Path(sys.argv[1])
    torch.set_num_threads(job["threads"])
    if torch.backends.mkldnn.is_available():
        allow_trained_weights()
    inputs = tuple(torch.zeros(shape, dtype=getattr(torch, dtype)) for shape, dtype in job["inputs"])
    rewrites: dict[Any, Any] = {torch.ops.aten.mm.default: matmul, torch.ops.aten.addmm.default: add_matmul}
    with torch.no_grad():
        graph = make_fx(recording.load(job["source"]), rewrites, tracing_mode="fake")(*inputs)
        built = torch._inductor.aot_compile(graph, inputs, options=OPTIONS | {"cpp.threads": job["threads"]})
    Path(shutil.copy(str(built), library.with_suffix(".partial"))).replace(library)


if __name__ == "__main__":
    main()
