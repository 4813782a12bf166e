"""Byte operations for Numba kernels. Offsets are in bytes from the start of a contiguous array, and are not checked.

Slices would do the same at several times the cost for short rows, and would take seconds longer to compile.
Numba's cache watches only a kernel's own file: after editing this one, delete `__pycache__` beside it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

_LONGEST_MOVE = 64
_CACHE_LINE = 64

# Kernels call an intrinsic without its first parameter, which Numba's own annotations do not allow for.
intrinsic: Callable[[Any], Any] = numba_intrinsic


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
    def emit(builder: Any, target: Any, source: Any, count: Any, size: int = 4) -> None:
        # Calling memcpy costs more than a short copy does. Two overlapping moves cover `size` to `2 * size` bytes.
        if size > _LONGEST_MOVE:
            cgutils.raw_memcpy(builder, target, source, count, 1)
            return
        move = count.type(size)
        excess = builder.sub(count, move)
        with builder.if_else(builder.icmp_unsigned("<=", excess, move)) as (fits, other):
            with fits:
                for skip in (count.type(0), excess):
                    cgutils.raw_memcpy(builder, builder.gep(target, [skip]), builder.gep(source, [skip]), move, 1)
            with other:
                emit(builder, target, source, count, 2 * size)

    return _procedure((target, types.intp, source, types.intp, types.intp), emit)


@intrinsic
def fill_bytes(_: Any, target: Any, at: Any, count: Any, value: Any) -> Any:
    return _procedure((target, types.intp, types.intp, types.uint8), cgutils.memset)


@intrinsic
def prefetch(_: Any, array: Any, at: Any, count: Any) -> Any:
    """Start loading `count` bytes, so that many cache misses overlap. Any offset is safe.

    Only the first three cache lines are asked for: after those the processor sees a stream and follows it by itself.
    """

    def emit(builder: Any, pointer: Any, count: Any) -> None:
        read_data_into_every_level = [cgutils.int32_t(flag) for flag in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        last = builder.sub(count, count.type(1))
        for line in range(3):
            skip = count.type(line * _CACHE_LINE)
            skip = builder.select(builder.icmp_signed("<", skip, last), skip, last)
            builder.call(function, [builder.gep(pointer, [skip]), *read_data_into_every_level])

    return _procedure((array, types.intp, types.intp), emit)
