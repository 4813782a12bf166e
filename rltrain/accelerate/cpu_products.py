"""Chooses how the CPU compiler carries out each matrix product, by its shape and layout alone.

Left to itself, Inductor hands them all to MKL, which on AMD processors runs at half the rate of the hardware.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, ir, lowering, mkldnn_ir
from torch._inductor.virtualized import V
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rltrain.accelerate.cpu_elementwise import dense

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


_MOST_GENERATED = 48  # each generated product takes half a second to compile, and a memory model has hundreds
_LARGEST_GENERATED = 2**26  # multiplications; above that oneDNN wins, unless each thread has a product of its own
_LEAST_SHARED = 2**19  # multiplications; fewer take less time than waking a thread
_COPY_COST = 25  # of moving one number to another layout, in multiplications
_VECTOR = 16


class Products(TorchFunctionMode):
    """While it is on, products turn into loops, generated kernels or calls of oneDNN. `count` is the program's."""

    def __init__(self, count: int) -> None:
        super().__init__()
        cpu = torch.cpu.get_capabilities()
        # Inductor sizes its blocks by the caches, which not every virtual machine reveals.
        self._generates = count <= _MOST_GENERATED and all(map(cpu.get, ("avx2", "l1d_cache_size", "l2_cache_size")))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.sum.dim_IntList and args[1] == [0] and args[0].ndim == 2 and (rows := _block(len(args[0]))):
            return func(args[0].unflatten(0, (-1, rows)).sum(1), *args[1:], **(kwargs or {}))  # a bias's gradient
        if func is aten.scatter_add.default and _picks_one_of_few(*args):
            zeros, _, index, values = args  # the gradient of a chosen action's entry, which would be a call of its own
            return zeros + torch.where(index == torch.arange(zeros.shape[-1]), values, 0)
        if func not in PRODUCTS or kwargs or args[0].dtype not in (torch.float32, torch.bfloat16):
            return func(*args, **(kwargs or {}))
        *bias, left, right = args
        if not (left.numel() and right.numel()) or (func is aten.addmm.default and bias[0].shape != right.shape[1:]):
            return func(*args)
        generates = self._generates and left.dtype == torch.float32
        return _product(left, right, *bias, generates=generates).contiguous()  # as the recorded views of it assume


def _picks_one_of_few(target: Tensor, axis: int, index: Tensor, values: Tensor) -> bool:
    one_in_each_row = index.shape == values.shape == (*target.shape[:-1], 1)
    return one_in_each_row and axis in (-1, target.ndim - 1) and target.shape[-1] <= 32 and target.is_floating_point()


def _product(left: Tensor, right: Tensor, *bias: Tensor, generates: bool) -> Tensor:
    (rows, inner), columns, batched = left.shape[-2:], right.shape[-1], left.ndim == 3
    if generates and _by_rows(left.mT) and (block := _block(inner, max(256, rows * columns // 64))):  # a gradient
        lefts, rights = (side.reshape(-1, block, side.shape[-1]) for side in (left.mT, right))
        return sum(bias, _product(lefts.mT, rights, generates=True).view(*left.shape[:-2], -1, rows, columns).sum(-3))
    if (product := _as_loops(left, right)) is not None:
        return sum(bias, product)
    if generates and (batched or rows * inner * columns <= _LARGEST_GENERATED):
        return sum(bias, _generated(left, right))
    if not _suits_onednn(rows, inner, columns, left.dtype) or (batched and left.dtype == torch.bfloat16):
        return sum(bias, left @ right)
    if batched:
        return sum(
            bias, torch.stack(list(map(_by_onednn, left, right, strict=True))) if len(left) <= 4 else left @ right
        )
    return _by_onednn(left, right, *bias)


def _block(rows: int, most: int = 256) -> int | None:
    """A sum over many rows goes block by block, so that each thread reads the rows that it wrote."""
    sizes = range(most, most // 4, -1) if rows >= 4 * most else ()
    return next((size for size in sizes if rows % size == 0), None)


def _by_rows(matrix: Tensor) -> bool:
    return matrix.stride(-1) == 1 or matrix.shape[-1] == 1


def _as_loops(left: Tensor, right: Tensor) -> Tensor | None:
    """A thin product, as elementwise operations and sums that join those around them."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if inner <= 4:
        right = dense(right)
        return functools.reduce(torch.add, (left[..., i, None] * right[..., None, i, :] for i in range(inner)))
    if columns <= 4 and _by_rows(left):
        return _dots(left, dense(right.mT), -1)
    if rows <= (8 if inner >= 512 else 4) and _by_rows(right.mT):  # a generated kernel would pad them to 16
        return _dots(right.mT, dense(left), -2)
    if min(rows, columns) <= 4 and inner <= 256 and _by_rows(left.mT) and _by_rows(right):  # a thin layer's gradient
        return _dots(right.mT, left, -2) if rows <= columns else _dots(left, right.mT, -1)
    return None


def _dots(many: Tensor, few: Tensor, axis: int) -> Tensor:
    """The dot products of each row of `few` with all rows of `many`, stacked along `axis`."""
    return torch.stack([(many.float() * row.unsqueeze(-2)).sum(-1) for row in few.unbind(-2)], axis).to(many.dtype)


def _generated(left: Tensor, right: Tensor) -> Tensor:
    """By Inductor's own kernel, which has no cost for each call. It may be cheaper to work out the transpose."""
    if left.ndim == 2:
        return _generated(left[None], right[None])[0]

    def padding(right: Tensor) -> int:
        return -right.shape[2] % _VECTOR

    def cost(left: Tensor, right: Tensor) -> int:
        (_, rows, inner), columns = left.shape, right.shape[2] + padding(right)
        copied = rows * (not _by_rows(left)) + columns * (not _by_rows(right) or padding(right) > 0)
        return inner * (rows * columns + _COPY_COST * copied)

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        padded = functional.pad(right, (0, padding(right))) if padding(right) else right
        return generated_bmm(left, padded)[..., : right.shape[2]]

    turning_back = _COPY_COST * max(left.shape[1] * right.shape[2], 4096)  # its tiles gain nothing on small results
    if cost(right.mT, left.mT) + turning_back < cost(left, right):
        return multiply(right.mT, left.mT).mT
    return multiply(left, right)


@torch.library.custom_op("rltrain::generated_bmm", mutates_args=())
def generated_bmm(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left, right)


generated_bmm.register_fake(torch.bmm)


@lowering.register_lowering(torch.ops.rltrain.generated_bmm.default)
def _lower_generated(left: Any, right: Any) -> Any:
    left, right = (ir.ExternKernel.require_contiguous(side) for side in (left, right))
    small = left.get_numel() * right.get_size()[2] < _LEAST_SHARED
    threads = {"cpp.threads": 1 if small else config.cpp.threads}
    # With one backend there is nothing to time, so the result is the same at every compile.
    with config.patch(threads | {"max_autotune_gemm": True, "max_autotune_gemm_backends": "CPP"}):
        return lowering.lowerings[aten.bmm.default](left, right)


def _suits_onednn(rows: int, inner: int, columns: int, dtype: torch.dtype) -> bool:
    """A call costs 9 microseconds. It gains most on narrow results."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return rows * inner * columns >= (2**18 if 2 < min(rows, columns) <= 16 else 2**21)


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.is_contiguous() or len(left) <= right.shape[1]:
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")
    # oneDNN needs a copy of a transposed left side, so the smaller side goes there.
    product = torch.ops.mkldnn._linear_pointwise(right.t(), left, None, "none", [], "").t().contiguous()
    return product if bias is None else product + bias


def fuse_activations(graph: torch.fx.GraphModule) -> None:
    """oneDNN applies a ReLU as it writes its result, which saves a pass over it."""
    for relu in graph.graph.find_nodes(op="call_function", target=aten.relu.default):
        product = relu.args[0]
        if str(product.target) == "mkldnn._linear_pointwise.default" and len(product.users) == 1:
            product.update_arg(3, "relu")
            relu.replace_all_uses_with(product)
            graph.graph.erase_node(relu)
    graph.recompile()


def _lower_onednn(x: Any, weight: Any, bias: Any, activation: str, scalars: Any, algorithm: Any) -> Any:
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


if torch.backends.mkldnn.is_available():
    lowering.register_lowering(torch.ops.mkldnn._linear_pointwise.default)(_lower_onednn)
