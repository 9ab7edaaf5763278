"""Parses lines of numbers that are separated by blanks, into columns.

A text must end in a zero byte, and have `characters.PADDING` bytes of any value on either side.
"""

from typing import Any

import numpy as np

from camels_lake.kernels.intrinsics.characters import (
    WINDOW,
    count_ones,
    mask_between,
    trailing_zeros,
)
from camels_lake.kernels.io.text_numbers import character_at, parse_float, parse_integer
from camels_lake.runtime.compiling import inline, kernel

_BLANK, _NEWLINE, _HASH = b" \n#"
# Rows are parsed this many at a time, column by column. Their text stays in the CPU's cache, and
# the words of a column look alike, so the CPU predicts the parser's branches.
_TILE_ROWS = 64
_USUAL_TOKENS = 10  # in a window


@kernel
def count_lines(text: np.ndarray, length: int) -> int:
    """Count the line ends in `text[:length]`."""
    lines = 0
    for window in range(0, length, WINDOW):
        past_end = np.uint64(max(0, window + WINDOW - length))
        lines += count_ones(mask_between(text, window, _NEWLINE, _NEWLINE) << past_end)
    return lines


@inline
def _find_tokens(
    text: np.ndarray, start: int, starts: np.ndarray, first: int, most: int
) -> tuple[int, int]:
    """Note where the words of a line start, from `starts[first]` on.

    Returns their number, and the position of the line end or zero byte that follows them. After
    `most` words, up to a window's worth more may be written.
    """
    words, window, follows_word, one = 0, start, np.uint64(0), np.uint64(1)
    while True:
        ends = mask_between(text, window, _NEWLINE, _NEWLINE) | mask_between(text, window, 0, 0)
        in_word = mask_between(text, window, _BLANK + 1, 255) & (ends - one) & ~ends
        begins = in_word & ~(in_word << one | follows_word)
        slot, found = first + min(words, most), count_ones(begins)
        # A loop of fixed length is faster, although it also writes positions that mean nothing.
        for word in range(_USUAL_TOKENS):
            starts[np.uint64(slot + word)] = window + trailing_zeros(begins)
            begins &= begins - one
        slot += _USUAL_TOKENS
        while begins:
            starts[np.uint64(slot)] = window + trailing_zeros(begins)
            begins, slot = begins & begins - one, slot + 1
        words += found
        if ends:
            return words, window + trailing_zeros(ends)
        window, follows_word = window + WINDOW, in_word >> np.uint64(WINDOW - 1)


@kernel
def parse_rows(
    text: np.ndarray,
    is_integer: np.ndarray,
    targets: np.ndarray,
    table: np.ndarray,
    uncertain: np.ndarray,
) -> tuple[int, int, int, int]:
    """Parse up to the first line that has a zero byte, or the wrong number of words for a row.

    The bits of column c go to `table[targets[c]]`, unless that target is negative. Blank lines
    and comments are skipped. For each word that `decimals` leaves to Python, its position, column
    and row go to the next row of `uncertain`, while there is room.

    Returns the position of that first line, and the numbers of rows, comments and uncertain words.
    """
    columns = len(is_integer)
    starts = np.empty(_TILE_ROWS * columns + WINDOW, np.uint32)
    position = rows = comments = doubts = 0
    has_stopped = False
    while not has_stopped:
        height = 0
        while height < _TILE_ROWS:
            words, end = _find_tokens(text, position, starts, height * columns, columns)
            is_comment = words > 0 and character_at(text, starts[height * columns]) == _HASH
            is_row = words > 0 and not is_comment
            has_stopped = character_at(text, end) != _NEWLINE or (is_row and words != columns)
            if has_stopped:
                break
            position, height, comments = end + 1, height + is_row, comments + is_comment
        for column in range(columns):
            target, wants_integer = targets[column], is_integer[column]
            for row in range(height):
                start: Any = np.int64(starts[np.uint64(row * columns + column)])
                if wants_integer:
                    bits, is_certain = parse_integer(text, start)
                else:
                    bits, is_certain = parse_float(text, start)
                if target >= 0:
                    table[target, np.uint64(rows + row)] = bits
                if not is_certain:
                    if doubts < len(uncertain):
                        uncertain[doubts, 0], uncertain[doubts, 1] = start, column
                        uncertain[doubts, 2] = rows + row
                    doubts += 1
        rows += height
    return position, rows, comments, doubts
