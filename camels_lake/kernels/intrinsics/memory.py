"""Prefetching, and short SIMD additions into arrays, for which Numba has no functions."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # callers do not pass the typing context that comes first


def _address(context: Any, builder: Any, kind: Any, element: Any, pointer: Any) -> Any:
    """Emit the address of an array element, given as (array, index), cast to the type `pointer`."""
    array, index = element
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointer)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading element `index` of a contiguous array into the cache. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a call of `llvm.prefetch` that fetches the element for writing."""
        address = _address(context, builder, array, arguments, cgutils.voidptr_t)
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_writing, keep_close, is_data = int32(1), int32(3), int32(1)
        builder.call(function, [address, for_writing, keep_close, is_data])
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


@intrinsic
def add_scaled(_: Any, out: Any, at: Any, values: Any, start: Any, factor: Any, width: Any) -> Any:
    """Do `out[at:][:n] += factor * values[start:][:n]` in SIMD, on flattened float64 arrays.

    n is the length of the tuple `width`, which makes it a constant at compile time.
    """
    vector = ir.VectorType(ir.DoubleType(), len(width))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the vector operations that add the scaled `values` into `out`."""
        target = _address(context, builder, out, arguments[:2], vector.as_pointer())
        source = _address(context, builder, values, arguments[2:4], vector.as_pointer())
        factors = vector(ir.Undefined)
        for lane in range(len(width)):
            factors = builder.insert_element(factors, arguments[4], ir.IntType(32)(lane))
        scaled = builder.fmul(builder.load(source, align=8), factors)
        builder.store(builder.fadd(builder.load(target, align=8), scaled), target, align=8)
        return context.get_dummy_value()

    return types.void(out, types.intp, values, types.intp, types.float64, width), generate


@intrinsic
def add_pair(_: Any, out: Any, at: Any, first: Any, second: Any) -> Any:
    """Add `first` and `second` to `out[at]` and `out[at + 1]`, of float64, in one SIMD step."""
    vector = ir.VectorType(ir.DoubleType(), 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit one vector addition of the two numbers into `out`."""
        target = _address(context, builder, out, arguments[:2], vector.as_pointer())
        pair = vector(ir.Undefined)
        for lane, value in enumerate(arguments[2:]):
            pair = builder.insert_element(pair, value, ir.IntType(32)(lane))
        builder.store(builder.fadd(builder.load(target, align=8), pair), target, align=8)
        return context.get_dummy_value()

    return types.void(out, types.intp, types.float64, types.float64), generate
