"""Vectors of 16 numbers for Numba kernels, where a loop would not be vectorised by itself.

They are LLVM's generic vectors, which it maps to whatever the CPU has: one AVX-512 register, two
of AVX2, or four of NEON. Arithmetic and comparisons use Python's operators, and a scalar operand
is converted to the type of the vector's elements. Products and sums may be fused.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from camels_lake.kernels.intrinsics.memory import intrinsic

LANES = 16

Vector = Any  # for annotations; a vector exists only inside compiled code

_CACHE_LINE = 64
_INT32 = ir.IntType(32)
_ARITHMETIC = {
    (operator.add, operator.iadd): ("fadd", "add"),
    (operator.sub, operator.isub): ("fsub", "sub"),
    (operator.mul, operator.imul): ("fmul", "mul"),
    (operator.truediv,): ("fdiv", None),
    (operator.and_, operator.iand): (None, "and_"),
    (operator.or_, operator.ior): (None, "or_"),
}
_COMPARISONS = {
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ge: ">=",
    operator.gt: ">",
}


def aligned_empty(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Return an uninitialised array that starts on a cache line, where vectors load faster."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


class _VectorType(types.Type):
    """The Numba type of a vector of 16 numbers of the type `element`."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    """The data model that tells Numba to represent a `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, kind: _VectorType) -> None:
        """Represent `kind` as an LLVM vector of 16 of its elements."""
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


_MASK = _VectorType(types.boolean)


def _first_vector(*kinds: Any) -> Any:
    """Return the first of some Numba types that is a vector type, or None."""
    return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector_type: _VectorType) -> Any:
    """Emit a value as a vector: a vector unchanged, or a scalar copied into every lane."""
    if isinstance(kind, _VectorType):
        return value
    empty = context.get_value_type(vector_type)(ir.Undefined)
    scalar = context.cast(builder, value, kind, vector_type.element)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, LANES)(None))


def _overload(function: Any, emit: Callable[..., Any], result: Any = None) -> None:
    """Define `function(a, b)` for a vector and another vector or a scalar, in either order.

    `emit(builder, is_float, a, b)` generates the code. The result has the type `result`, by default
    that of the vector.
    """

    @extending.type_callable(function)
    def infer(_: Any) -> Any:
        """Return the rule that gives the result's type, or None for unsupported operands."""

        def result_type(a: Any, b: Any) -> Any:
            """Return the result's type, or None if there is no vector or two of different types."""
            vector = _first_vector(a, b)
            if vector and _first_vector(b, a) == vector:
                return result or vector
            return None

        return result_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the operation with `emit`, after copying a scalar operand into every lane."""
        vector = _first_vector(*signature.args)
        pairs = zip(arguments, signature.args, strict=True)
        a, b = (_as_vector(context, builder, *pair, vector) for pair in pairs)
        return emit(builder, isinstance(vector.element, types.Float), a, b)

    for other in (_VectorType, types.Number):
        extending.lower_builtin(function, _VectorType, other)(generate)
    extending.lower_builtin(function, types.Number, _VectorType)(generate)


def _arithmetic(for_floats: Any, for_integers: Any) -> Callable[..., Any]:
    """Return an `emit` for `_overload` that uses the named LLVM float or integer instruction."""

    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        """Emit the float or integer instruction on two vectors; float ones may be fused."""
        if is_float:
            return getattr(builder, for_floats)(a, b, flags=["contract"])
        return getattr(builder, for_integers)(a, b)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    """Return an `emit` for `_overload` that compares each lane by an operator such as "<"."""

    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        """Emit the mask of the lanes where `a symbol b` is true, which is never so for NaN."""
        return (builder.fcmp_ordered if is_float else builder.icmp_signed)(symbol, a, b)

    return emit


def _choice(symbol: str) -> Callable[..., Any]:
    """Return an `emit` for `_overload` that picks `a` where `a symbol b` is true, and else `b`."""

    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        """Emit a vector that has `a` in the lanes where `a symbol b` is true, and else `b`."""
        return builder.select(_comparison(symbol)(builder, is_float, a, b), a, b)

    return emit


def minimum(a: Vector, b: Vector) -> Vector:
    """Return the smaller value in each lane, or `b` where either is NaN."""
    raise NotImplementedError("Vectors exist only in compiled code.")


def maximum(a: Vector, b: Vector) -> Vector:
    """Return the larger value in each lane, or `b` where either is NaN."""
    raise NotImplementedError("Vectors exist only in compiled code.")


for _functions, _instructions in _ARITHMETIC.items():
    for _function in _functions:
        _overload(_function, _arithmetic(*_instructions))
for _function, _symbol in _COMPARISONS.items():
    _overload(_function, _comparison(_symbol), _MASK)
_overload(minimum, _choice("<"))
_overload(maximum, _choice(">"))


def _call(builder: Any, name: str, vector: Any, result: Any) -> Any:
    """Emit a call of the LLVM function `name`, such as "sqrt", on a vector of floats."""
    name = f"llvm.{name}.v{LANES}{vector.type.element.intrinsic_name}"
    kind = ir.FunctionType(result, [vector.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [vector])


def _float_function(name: str) -> Any:
    """Return an intrinsic that applies the LLVM function `name` to each lane of a float vector."""

    def function(_: Any, vector: Any) -> Any:
        """Return the intrinsic's signature and code generator."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            """Emit a call of the LLVM function `name` on the vector."""
            return _call(builder, name, arguments[0], arguments[0].type)

        return vector(vector), generate

    function.__name__ = name
    return intrinsic(function)


absolute, rint, sqrt = map(_float_function, ("fabs", "rint", "sqrt"))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of vector number `arguments[1]` in the array `arguments[0]`."""
    array = signature.args[0]
    data = context.make_array(array)(context, builder, arguments[0]).data
    vector = context.get_value_type(_VectorType(array.dtype))
    offset = builder.mul(arguments[1], arguments[1].type(LANES))
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, number: Any) -> Any:
    """Return `array.reshape(-1, 16)[number]` of a contiguous array. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit an unaligned load of vector `number` of the array."""
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return _VectorType(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, number: Any, vector: Any) -> Any:
    """Set `array.reshape(-1, 16)[number]` of a contiguous array. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit an unaligned store into vector `number` of the array."""
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, _VectorType(array.dtype)), generate


@intrinsic
def scratch(_: Any, dtype: Any) -> Any:
    """Return an uninitialised flat array of 16 vectors, which lives on the calling kernel's stack.

    Unlike an array from NumPy it starts on a cache line, and the compiler may keep it in registers.
    """
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the space on the stack, and an array that points to it."""
        element = context.get_value_type(kind.dtype)
        space = cgutils.alloca_once(builder, ir.ArrayType(ir.VectorType(element, LANES), LANES))
        space.align = _CACHE_LINE
        array, size = context.make_array(kind)(context, builder), context.get_abi_sizeof(element)
        shape, strides = ([context.get_constant(types.intp, n)] for n in (LANES * LANES, size))
        data = builder.bitcast(space, element.as_pointer())
        populate_array(array, data, shape, strides, size, None)
        return array._getvalue()

    return kind(dtype), generate


@intrinsic
def sign_bits(_: Any, vector: Any) -> Any:
    """Return an int32 vector that has 1 where a float32 has its sign bit set, and otherwise 0."""
    result = _VectorType(types.int32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a shift of each lane's highest bit to the lowest place."""
        kind = context.get_value_type(result)
        return builder.lshr(builder.bitcast(arguments[0], kind), kind([31] * LANES))

    return result(vector), generate


@intrinsic
def least_positive(_: Any, a: Any, b: Any) -> Any:
    """Return the smaller of two float32 in each lane, taking a negative one as the largest."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the minimum of the numbers' bits, as unsigned integers."""
        first, second = (builder.bitcast(each, ir.VectorType(_INT32, LANES)) for each in arguments)
        least = builder.select(builder.icmp_unsigned("<", first, second), first, second)
        return builder.bitcast(least, arguments[0].type)

    return a(a, b), generate


@intrinsic
def full(_: Any, scalar: Any) -> Any:
    """Return a vector that has this scalar, in its own type, in every lane."""
    vector = _VectorType(types.unliteral(scalar))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a vector with the scalar in every lane."""
        return _as_vector(context, builder, arguments[0], scalar, vector)

    return vector(scalar), generate


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """Return `a` in the lanes where `mask` is true, and else `b`. One may be a scalar."""
    vector = _first_vector(a, b)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the choice of `a` or `b` in each lane, according to the mask."""
        pairs = zip(arguments[1:], (a, b), strict=True)
        choices = (_as_vector(context, builder, *pair, vector) for pair in pairs)
        return builder.select(arguments[0], *choices)

    return vector(mask, a, b), generate


@intrinsic
def to_float32(_: Any, vector: Any) -> Any:
    """Return a vector of float64 or of signed integers converted to float32."""
    result = _VectorType(types.float32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the conversion of each lane to float32."""
        convert = builder.fptrunc if vector.element == types.float64 else builder.sitofp
        return convert(arguments[0], context.get_value_type(result))

    return result(vector), generate


@intrinsic
def lane(_: Any, vector: Any, number: Any) -> Any:
    """Return the element in lane `number` of a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the extraction of one lane's element."""
        return builder.extract_element(*arguments)

    return vector.element(vector, types.intp), generate


def _reduce(builder: Any, emit: Callable[..., Any], is_float: bool, values: Any) -> Any:
    """Emit the combination of all lanes by an `emit` of `_overload`, in four rounds of pairs."""
    for step in (8, 4, 2, 1):
        partners = ir.VectorType(_INT32, LANES)([number ^ step for number in range(LANES)])
        values = emit(builder, is_float, values, builder.shuffle_vector(values, values, partners))
    return builder.extract_element(values, _INT32(0))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Return the largest element of a vector of floats that has no NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the maximum over all lanes."""
        return _reduce(builder, _choice(">"), True, arguments[0])

    return vector.element(vector), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """Return the sum of the elements of a vector, in their own type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the sum over all lanes."""
        add = _arithmetic("fadd", "add")
        return _reduce(builder, add, isinstance(vector.element, types.Float), arguments[0])

    return vector.element(vector), generate


@intrinsic
def bits(_: Any, mask: Any) -> Any:
    """Return an integer whose bit n is set if lane n of the mask is true."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the mask's 16 lanes as the lowest bits of a 64-bit integer."""
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), generate


@intrinsic
def lowest_bit(_: Any, number: Any) -> Any:
    """Return the position of the lowest set bit of an integer that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a count of the integer's trailing zero bits."""
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@intrinsic
def count_bits(_: Any, number: Any) -> Any:
    """Return how many bits of an integer are set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a count of the integer's set bits."""
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


def _overload_unary(function: Any, name: str) -> None:
    """Define a Python function of one argument for float vectors, as the LLVM function `name`."""

    @extending.type_callable(function)
    def infer(_: Any) -> Any:
        """Return the typing rule: the argument's own type for a vector, and otherwise None."""
        return lambda vector: _first_vector(vector)

    @extending.lower_builtin(function, _VectorType)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a call of the LLVM function `name` on the vector."""
        return _call(builder, name, arguments[0], arguments[0].type)


# With these, a helper that is written for scalars, as the GPU needs it, also takes vectors.
_overload_unary(abs, "fabs")
_overload_unary(np.floor, "floor")
_overload_unary(np.sqrt, "sqrt")
_overload(max, _choice(">"))


def _pointer(context: Any, builder: Any, kind: Any, array: Any, start: Any, lanes: int) -> Any:
    """Emit the address of `lanes` consecutive elements of an array, as a pointer to a vector."""
    data = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_value_type(kind.dtype), lanes)
    return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())


def _shuffled(builder: Any, pair: list[Any], sources: range) -> Any:
    """Emit a vector of the elements at the indices `sources` in two concatenated vectors."""
    return builder.shuffle_vector(*pair, ir.VectorType(_INT32, LANES)(list(sources)))


@intrinsic
def load_at(_: Any, array: Any, start: Any) -> Any:
    """Return `array.flat[start:][:16]` of a contiguous array. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit an unaligned load of the 16 elements from `start` on."""
        source = _pointer(context, builder, array, arguments[0], arguments[1], LANES)
        return builder.load(source, align=1)

    return _VectorType(array.dtype)(array, types.intp), generate


@intrinsic
def store_at(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """Set `array.flat[start:][:16]` of a contiguous array. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit an unaligned store into the 16 elements from `start` on."""
        target = _pointer(context, builder, array, arguments[0], arguments[1], LANES)
        builder.store(arguments[2], target, align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, _VectorType(array.dtype)), generate


@intrinsic
def store_pairs(_: Any, array: Any, start: Any, even: Any, odd: Any) -> Any:
    """Set `array.flat[start:][:32]` to two vectors' lanes in turn. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a shuffle that interleaves the vectors, and an unaligned store of it."""
        sources = [number + offset for number in range(LANES) for offset in (0, LANES)]
        pairs = builder.shuffle_vector(*arguments[2:], ir.VectorType(_INT32, 2 * LANES)(sources))
        target = _pointer(context, builder, array, arguments[0], arguments[1], 2 * LANES)
        builder.store(pairs, target, align=1)
        return context.get_dummy_value()

    vector = _VectorType(array.dtype)
    return types.void(array, types.intp, vector, vector), generate


@intrinsic
def load_columns(_: Any, array: Any, starts: Any, offset: Any) -> Any:
    """Return 8 vectors, of which number k holds `array.flat[starts + offset + k]`.

    `starts` is an array of 16 integers. Loading rows and transposing them is several times faster
    than the CPU's own gather instructions. Bounds are not checked.
    """
    result = types.UniTuple(_VectorType(array.dtype), 8)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit loads of 16 rows of 8 elements, and their transposition into 8 vectors."""
        data = context.make_array(starts)(context, builder, arguments[1]).data
        rows = []
        for number in range(LANES):
            start = builder.load(builder.gep(data, [_INT32(number)]))
            start = builder.add(
                context.cast(builder, start, starts.dtype, types.intp), arguments[2]
            )
            row = _pointer(context, builder, array, arguments[0], start, 8)
            rows.append(builder.load(row, align=1))
        vectors = [_shuffled(builder, rows[n : n + 2], range(LANES)) for n in range(0, LANES, 2)]
        for _ in range(3):  # each round moves one bit of the column's number to the vector's
            vectors = [
                _shuffled(builder, vectors[n : n + 2], range(parity, 2 * LANES, 2))
                for parity in (0, 1)
                for n in range(0, 8, 2)
            ]
        return context.make_tuple(builder, result, vectors)

    return result(array, starts, types.intp), generate


@intrinsic
def shift_up(_: Any, vector: Any) -> Any:
    """Return a vector with each element moved to the next lane. The first lane keeps its value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a shuffle that moves each element up one lane and repeats the first."""
        sources = ir.VectorType(_INT32, LANES)([0, *range(LANES - 1)])
        return builder.shuffle_vector(arguments[0], arguments[0], sources)

    return vector(vector), generate


@intrinsic
def signs(_: Any, vector: Any) -> Any:
    """Return a vector that has -1 in the lanes where a float is negative, and 1 in the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a vector of -1.0 in the negative lanes and 1.0 in the others."""
        kind = arguments[0].type
        negative = builder.fcmp_ordered("<", arguments[0], kind(None))
        return builder.select(negative, kind([-1.0] * LANES), kind([1.0] * LANES))

    return vector(vector), generate


@intrinsic
def to_float64(_: Any, vector: Any) -> Any:
    """Return a vector of floats converted to float64."""
    result = _VectorType(types.float64)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the conversion of each lane to float64, unless it has that type already."""
        if vector == result:
            return arguments[0]
        return builder.fpext(arguments[0], context.get_value_type(result))

    return result(vector), generate


@intrinsic
def to_int32(_: Any, vector: Any) -> Any:
    """Return a vector of floats converted to int32, rounding towards zero."""
    result = _VectorType(types.int32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the conversion of each lane to int32, rounding towards zero."""
        return builder.fptosi(arguments[0], context.get_value_type(result))

    return result(vector), generate
