"""Converting one token of text to a 64-bit integer or to the nearest float64.

Both parsers return the value's raw bits, and a flag that says whether they are certain of it. They
are never certain of a token that is not a number, nor of a few rare numbers, such as subnormal ones
and those that lie almost halfway between two floats. The caller has Python convert those tokens.
"""

from fractions import Fraction

import numpy as np

from camels_lake.kernels.intrinsics.characters import (
    WINDOW,
    digits_before,
    eight_characters,
    leading_zeros,
    mask_between,
    trailing_zeros,
)
from camels_lake.runtime.compiling import inline

_BLANK, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b" +-.09e"
_LOWER_CASE = 0x20  # the bit that makes a letter lower case
_NAN, _INF = (np.uint64(int.from_bytes(name, "little")) for name in (b"nan", b"inf"))
_NAN_BITS, _INF_BITS = np.uint64(0x7FF8 << 48), np.uint64(0x7FF << 52)
_MAX_DIGITS = 19  # the most that always fit in 64 unsigned bits
_SIMD_DIGITS = 16
_LONGEST_MANTISSA = WINDOW - 8  # leaves room in the window for an exponent
_EXACT_POWERS = np.array([float(10**n) for n in range(23)])  # each is exact in a float64
_MIN_POWER, _MAX_POWER = -326, 308  # the powers of ten that a normal float64 can need


def _binary_powers() -> tuple[np.ndarray, np.ndarray]:
    """Return the mantissa m and exponent e of each power of ten, written as m * 2**e.

    The mantissa is rounded down, with 2**63 <= m < 2**64.
    """
    mantissas, exponents = [], []
    for power in range(_MIN_POWER, _MAX_POWER + 1):
        bits = (10 ** abs(power)).bit_length()
        exponents.append(bits - 64 if power >= 0 else -bits - 63)
        mantissas.append(int(Fraction(10) ** power / Fraction(2) ** exponents[-1]))
    return np.array(mantissas, np.uint64), np.array(exponents)


_POWER_MANTISSAS, _POWER_EXPONENTS = _binary_powers()


@inline
def character_at(text: np.ndarray, position: int) -> int:
    """Return the byte at a position. The unsigned index avoids Numba's test for a negative one."""
    return text[np.uint64(position)]


@inline
def _skip_sign(text: np.ndarray, start: int) -> tuple[int, bool]:
    """Return the position after an optional + or - at `start`, and whether there was a minus."""
    first = character_at(text, start)
    return start + ((first == _MINUS) | (first == _PLUS)), first == _MINUS


@inline
def parse_integer(text: np.ndarray, start: int) -> tuple[np.uint64, bool]:
    """Parse the token at `start` as an int64. Return its raw bits, and whether they are valid.

    The bits are a uint64. If the flag is False, Python must convert or reject the token.
    """
    start, is_negative = _skip_sign(text, start)
    count = trailing_zeros(~mask_between(text, start, _ZERO, _NINE))
    if not 0 < count <= _MAX_DIGITS or character_at(text, start + count) > _BLANK:
        return np.uint64(0), False
    if count <= _SIMD_DIGITS:
        value = digits_before(text, start + count, count, count)
    else:
        value, _ = _leading_digits(text, start, count)
    return np.uint64(0) - value if is_negative else value, value < np.uint64(2**63)


@inline
def parse_float(text: np.ndarray, start: int) -> tuple[np.uint64, bool]:
    """Parse the token at `start` as a float64. Return its raw bits, and whether they are valid.

    The bits are a uint64. If the flag is False, Python must convert or reject the token: it is no
    number, or a rare one such as a subnormal.
    """
    start, is_negative = _skip_sign(text, start)
    sign = np.uint64(is_negative) << np.uint64(63)
    non_digits = ~mask_between(text, start, _ZERO, _NINE)
    integer_digits = trailing_zeros(non_digits)
    has_point = character_at(text, start + integer_digits) == _POINT
    length = trailing_zeros(non_digits & (non_digits - np.uint64(has_point)))
    decimals = length - integer_digits - has_point
    if integer_digits + decimals == 0 or length > _LONGEST_MANTISSA:
        bits, is_certain = _nan_or_infinity(text, start)
        return sign | bits, is_certain

    power, end = -decimals, start + length
    if character_at(text, end) | _LOWER_CASE == _E:
        end, exponent_is_negative = _skip_sign(text, end + 1)
        count = trailing_zeros(non_digits >> np.uint64(end - start))
        if not 0 < count <= 4:
            return sign, False
        exponent = np.int64(digits_before(text, end + count, count, count))
        power, end = power + (-exponent if exponent_is_negative else exponent), end + count
    if character_at(text, end) > _BLANK:
        return sign, False

    if integer_digits + decimals <= _SIMD_DIGITS:
        after_point = decimals if has_point else integer_digits
        mantissa = digits_before(text, start + length, integer_digits + decimals, after_point)
        dropped = 0
    else:
        mantissa, dropped = _leading_digits(text, start, length)
    if mantissa <= np.uint64(2**53) and abs(power) < len(_EXACT_POWERS):
        # Both operands are exact, so the one operation rounds correctly.
        exact, scale = np.float64(np.int64(mantissa)), _EXACT_POWERS[np.uint64(abs(power))]
        value = exact / scale if power < 0 else exact * scale
        return sign | np.float64(value).view(np.uint64), True
    bits, is_certain = _nearest_float(mantissa, power + dropped, dropped > 0)
    return sign | bits, is_certain


@inline
def _nan_or_infinity(text: np.ndarray, start: int) -> tuple[np.uint64, bool]:
    """Return the bits of the token "nan" or "inf" in any case, and whether it is one of the two."""
    letters = (eight_characters(text, start) & np.uint64(0xFFFFFF)) | np.uint64(0x202020)
    is_known = (letters == _NAN) | (letters == _INF)
    is_whole_token = character_at(text, start + 3) <= _BLANK
    return _NAN_BITS if letters == _NAN else _INF_BITS, is_known & is_whole_token


@inline
def _leading_digits(text: np.ndarray, start: int, length: int) -> tuple[np.uint64, int]:
    """Return the value of the first 19 significant digits, and how many digits follow them.

    The digits are the `length` characters from `start` on, in which a decimal point is skipped.
    """
    value, dropped = np.uint64(0), 0
    for position in range(start, start + length):
        if character_at(text, position) == _POINT:
            continue
        if value < np.uint64(10**18):
            value = value * np.uint64(10) + np.uint64(character_at(text, position) - _ZERO)
        else:
            dropped += 1
    return value, dropped


@inline
def _upper_product(a: np.uint64, b: np.uint64) -> np.uint64:
    """Return the upper 64 bits of the 128-bit product of `a` and `b`."""
    half, lower = np.uint64(32), np.uint64(2**32 - 1)
    middle = (a >> half) * (b & lower) + ((a & lower) * (b & lower) >> half)
    carry = (a & lower) * (b >> half) + (middle & lower)
    return (a >> half) * (b >> half) + (middle >> half) + (carry >> half)


@inline
def _nearest_float(mantissa: np.uint64, power: int, is_truncated: bool) -> tuple[np.uint64, bool]:
    """Return the bits of the float64 nearest `mantissa * 10**power`, and whether they are certain.

    This is the first step of the Eisel-Lemire algorithm. `is_truncated` says that digits were cut
    off the end of the mantissa.

    The product is found to 63 or 64 bits, of which a float keeps 53. It falls short by less than
    two in its last place: one from rounding the power down, and one from dropping the product's
    lower half. Digits that were cut off a mantissa of at least 10**18 add less than 16. The result
    is certain unless that shortfall could reach the point halfway between two floats.
    """
    if mantissa == np.uint64(0) or not _MIN_POWER <= power <= _MAX_POWER:
        return np.uint64(0), mantissa == np.uint64(0)
    shift, entry = leading_zeros(mantissa), np.uint64(power - _MIN_POWER)
    product = _upper_product(mantissa << np.uint64(shift), _POWER_MANTISSAS[entry])
    spare_bits = 11 - leading_zeros(product)
    kept = product >> np.uint64(spare_bits)
    past_halfway = np.int64(product - (kept << np.uint64(spare_bits))) - (1 << spare_bits - 1)
    shortfall = 18 if is_truncated else 2
    biased_exponent = _POWER_EXPONENTS[entry] + 64 - shift + spare_bits + 52 + 1023
    # The leading bit of `kept` adds one to the exponent, and so does a carry from rounding up.
    bits = (np.uint64(biased_exponent - 1) << np.uint64(52)) + kept + np.uint64(past_halfway > 0)
    return bits, 0 < biased_exponent < 2047 and not -shortfall < past_halfway <= 0
