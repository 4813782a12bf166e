"""The compiling process: reads a recorded program from stdin, and writes a shared library to the path given."""

import functools
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx
from torch import Tensor
from torch._inductor import ir, lowering, mkldnn_ir
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from rltrain.accelerate import recording

OPTIONS = {
    "cpp.vec_isa_ok": True,  # trust the processor's flags, rather than compile a probe for each instruction set
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    "cpp.min_chunk_size": 8192,  # waking a thread costs more than a smaller loop does
    "pattern_matcher": False,  # it would undo the choices of `matmul`
}


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    """Thin products become loops, which join the operations around them. Large ones go to oneDNN."""
    (rows, inner), columns = left.shape, right.shape[1]
    if left.dtype not in (torch.float32, torch.bfloat16):
        return NotImplemented
    if 0 < inner <= 4:
        right = torch.ops.prims.inductor_force_stride_order(right, (columns, 1))
        product = functools.reduce(torch.add, (left[:, i, None] * right[i] for i in range(inner)))
    elif columns <= 2 and left.is_contiguous() and right.t().is_contiguous():
        product = torch.stack([(left.float() * column).sum(1) for column in right.unbind(1)], dim=1).to(left.dtype)
    elif min(rows, columns) <= 4 and inner <= 256 and left.t().is_contiguous() and right.is_contiguous():
        few, many = (left.t(), right) if rows <= columns else (right, left.t())  # the gradient of a thin layer
        product = torch.stack([(column[:, None] * many).sum(0) for column in few.unbind(1)], dim=int(rows > columns))
    elif not suits_onednn(rows, inner, columns, left.dtype):
        if bias is None:
            return NotImplemented
        product = left @ right
    elif left.is_contiguous() or rows <= columns:
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")
    else:  # oneDNN needs a copy of a transposed left side, so the smaller side goes there
        product = torch.ops.mkldnn._linear_pointwise(right.t(), left, None, "none", [], "").t().contiguous()
    return product if bias is None else product + bias


def add_matmul(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    return NotImplemented if scales or bias.shape != right.shape[1:] else matmul(left, right, bias)


def suits_onednn(rows: int, inner: int, columns: int, dtype: torch.dtype) -> bool:
    """On AMD processors it is twice as fast as MKL, and more on narrow results, but a call costs 9 microseconds."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return rows * inner * columns >= (2**18 if 2 < min(rows, columns) <= 16 else 2**21)


def fuse_activations(graph: torch.fx.GraphModule) -> None:
    """oneDNN applies a ReLU as it writes its result, which saves a pass over it."""
    for relu in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
        product = relu.args[0]
        if str(product.target) == "mkldnn._linear_pointwise.default" and len(product.users) == 1:
            product.update_arg(3, "relu")
            relu.replace_all_uses_with(product)
            graph.graph.erase_node(relu)
    graph.recompile()


def lower_onednn(x: Any, weight: Any, bias: Any, activation: str, scalars: Any, algorithm: Any) -> Any:
    """Inductor's own lowering insists on constant weights, and copies transposed ones."""
    kernel: Any = mkldnn_ir.LinearUnary
    traced: Any = V.graph.current_node.args[1]
    order = [1, 0] if traced.meta["val"].is_contiguous() else [0, 1]
    weight = kernel.require_stride_order(kernel.realize_input(weight), order)
    x, bias = (part and kernel.require_contiguous(kernel.realize_input(part)) for part in (x, bias))
    layout = ir.FixedLayout(x.get_device(), x.get_dtype(), [x.get_size()[0], weight.get_size()[0]])
    tensors, constants = [x, weight], [activation, scalars or [-1], algorithm]
    node = kernel(layout, tensors, [None, *constants]) if bias is None else kernel(layout, [*tensors, bias], constants)
    return ir.TensorBox.create(mkldnn_ir._create_output_node(node))


def store_small_results() -> None:
    """Inductor would work out a scalar, such as Adam's bias correction, again in each turn of a loop that reads it."""
    usual = ir.StorageBox.should_realize_on_reuse

    def should_store(box: Any, users: int, **options: Any) -> bool:
        small = (
            isinstance(box.data, ir.Pointwise) and box.get_numel() <= 4096 and box.data.inner_fn_opcount().num_ops > 4
        )
        return (users > 1 and small) or usual(box, users, **options)

    ir.StorageBox.should_realize_on_reuse = should_store  # type: ignore[method-assign, assignment]


def main() -> None:
    job, library = json.load(sys.stdin), Path(sys.argv[1])
    torch.set_num_threads(job["threads"])
    store_small_results()
    if torch.backends.mkldnn.is_available():
        lowering.register_lowering(torch.ops.mkldnn._linear_pointwise.default)(lower_onednn)
    inputs = tuple(torch.zeros(shape, dtype=getattr(torch, dtype)) for shape, dtype in job["inputs"])
    rewrites: dict[Any, Any] = {torch.ops.aten.mm.default: matmul, torch.ops.aten.addmm.default: add_matmul}
    with torch.no_grad():
        graph = make_fx(recording.load(job["source"]), rewrites, tracing_mode="fake")(*inputs)
        fuse_activations(graph)
        built = torch._inductor.aot_compile(graph, inputs, options=OPTIONS | {"cpp.threads": job["threads"]})
    Path(shutil.copy(str(built), library.with_suffix(".partial"))).replace(library)


if __name__ == "__main__":
    main()
