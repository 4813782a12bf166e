"""Byte operations for Numba kernels. Offsets are in bytes from the start of a contiguous array, and are not checked.

Slices would do the same at several times the cost for short rows, and would take seconds longer to compile.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _procedure(parameters: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """The signature and code of an intrinsic. `emit` gets each (array, offset) pair of arguments as one pointer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, operands = iter(zip(signature.args, arguments, strict=True)), []
        for kind, value in values:
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, value).data
                value = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [next(values)[1]])
            operands.append(value)
        emit(builder, *operands)
        return context.get_dummy_value()

    return types.void(*parameters), generate


@intrinsic
def copy_bytes(_: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    return _procedure(
        (target, types.intp, source, types.intp, types.intp),
        lambda builder, *operands: cgutils.raw_memcpy(builder, *operands, 1),
    )


@intrinsic
def fill_bytes(_: Any, target: Any, at: Any, count: Any, value: Any) -> Any:
    return _procedure((target, types.intp, types.intp, types.uint8), cgutils.memset)


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start loading one cache line, so that many misses overlap. Any offset is safe."""

    def emit(builder: Any, pointer: Any) -> None:
        read_data_into_every_level = [cgutils.int32_t(flag) for flag in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, *read_data_into_every_level])

    return _procedure((array, types.intp), emit)
