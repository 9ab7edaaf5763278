"""SIMD loads and comparisons of many characters at once, for which Numba has no functions.

They are written in portable LLVM, which picks the SIMD instructions of the CPU at hand. None checks
its bounds, so a text must have `PADDING` readable bytes on either side.
"""

from typing import Any

from llvmlite import ir
from numba import types

from camels_lake.kernels.intrinsics.memory import intrinsic

WINDOW = 64  # the characters that one comparison covers
PADDING = 2 * WINDOW

_BYTE, _INT64 = ir.IntType(8), ir.IntType(64)


def _load(context: Any, builder: Any, text_type: Any, arguments: Any, loaded_type: Any) -> Any:
    """Emit an unaligned load of a `loaded_type`, from the text and position in `arguments[:2]`."""
    text, position = arguments[:2]
    start = context.make_array(text_type)(context, builder, text).data
    pointer = builder.bitcast(builder.gep(start, [position]), loaded_type.as_pointer())
    return builder.load(pointer, align=1)


def _broadcast_byte(builder: Any, byte: Any, lanes: int) -> Any:
    """Emit a vector that has the same byte in each of its `lanes`."""
    index = ir.IntType(32)
    first = builder.insert_element(ir.VectorType(_BYTE, lanes)(ir.Undefined), byte, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, lanes)(None))


@intrinsic
def eight_characters(_: Any, text: Any, position: Any) -> Any:
    """Return `text[position:][:8]` as one integer, with the first character in its lowest byte."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit a load of eight characters as one 64-bit integer."""
        return _load(context, builder, text, arguments, _INT64)

    return types.uint64(text, types.intp), generate


@intrinsic
def mask_between(_: Any, text: Any, position: Any, lowest: Any, highest: Any) -> Any:
    """Return a 64-bit mask whose bit n says whether `lowest <= text[position + n] <= highest`."""
    vector = ir.VectorType(_BYTE, WINDOW)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the range test of 64 characters, with one bit of the result for each."""
        low, high = arguments[2:]
        characters = _load(context, builder, text, arguments, vector)
        above_low = builder.sub(characters, _broadcast_byte(builder, low, WINDOW))
        span = _broadcast_byte(builder, builder.sub(high, low), WINDOW)
        return builder.bitcast(builder.icmp_unsigned("<=", above_low, span), _INT64)

    return types.uint64(text, types.intp, types.uint8, types.uint8), generate


@intrinsic
def digits_before(_: Any, text: Any, end: Any, count: Any, decimals: Any) -> Any:
    """Return the integer value of the `count` digits, at most 16, that end just before `end`.

    If `count` exceeds `decimals`, a point stands before the last `decimals` digits and is skipped.
    """
    vector = ir.VectorType(_BYTE, 16)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit code that loads the digits, skips the point and combines them into an integer."""

        def ending_at(back: int) -> Any:
            """Emit a load of the 16 characters that end `back` characters before `end`."""
            start = builder.sub(arguments[1], _INT64(16 + back))
            return _load(context, builder, text, (arguments[0], start), vector)

        def last_lanes(number: Any) -> Any:
            """Emit a mask of the last `number` of 16 lanes."""
            limit = _broadcast_byte(builder, builder.trunc(number, _BYTE), 16)
            return builder.icmp_signed("<", vector(list(range(15, -1, -1))), limit)

        characters = builder.select(last_lanes(arguments[3]), ending_at(0), ending_at(1))
        values = builder.and_(characters, vector([0x0F] * 16))
        values = builder.select(last_lanes(arguments[2]), values, vector(None))
        # Neighbouring digits are combined into pairs, the pairs into fours, and those into eights.
        for digits in (1, 2):
            lanes = 8 // digits
            wider = ir.VectorType(ir.IntType(16 * digits), lanes)
            factor = wider([(10**digits << 8 * digits) + 1] * lanes)
            products = builder.mul(builder.bitcast(values, wider), factor)
            values = builder.lshr(products, wider([8 * digits] * lanes))
        halves = ir.VectorType(_INT64, 2)
        values = builder.bitcast(values, halves)
        leading = builder.mul(builder.and_(values, halves([2**32 - 1] * 2)), halves([10**4] * 2))
        values = builder.add(leading, builder.lshr(values, halves([32] * 2)))
        upper, lower = (builder.extract_element(values, _INT64(half)) for half in (0, 1))
        return builder.add(builder.mul(upper, _INT64(10**8)), lower)

    return types.uint64(text, types.intp, types.intp, types.intp), generate


def _bit_counter(count: Any) -> Any:
    """Return an intrinsic from uint64 to int64, whose instruction `count(builder, bits)` emits."""

    def typed(_: Any, bits: Any) -> Any:
        """Return the intrinsic's signature and code generator."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            """Emit the instruction `count` on the integer argument."""
            return count(builder, arguments[0])

        return types.int64(types.uint64), generate

    return intrinsic(typed)


# The counts of leading and trailing zeros are 64 for the number zero.
leading_zeros = _bit_counter(lambda builder, bits: builder.ctlz(bits, ir.IntType(1)(0)))
trailing_zeros = _bit_counter(lambda builder, bits: builder.cttz(bits, ir.IntType(1)(0)))
count_ones = _bit_counter(lambda builder, bits: builder.ctpop(bits))
