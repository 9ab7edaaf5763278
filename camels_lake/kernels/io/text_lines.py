"""Parsing lines of blank-separated numbers into columns.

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
# the tokens of a column look alike, so the CPU predicts the parser's branches.
_TILE_ROWS = 64
_USUAL_TOKENS = 10  # the tokens that one window of characters usually has, at most


@kernel
def count_lines(text: np.ndarray, length: int) -> int:
    """Return the number of newline characters in `text[:length]`."""
    lines = 0
    for window in range(0, length, WINDOW):
        past_end = np.uint64(max(0, window + WINDOW - length))
        lines += count_ones(mask_between(text, window, _NEWLINE, _NEWLINE) << past_end)
    return lines


@inline
def _find_tokens(
    text: np.ndarray, start: int, starts: np.ndarray, first: int, max_tokens: int
) -> tuple[int, int]:
    """Write the start of each token of the line at `start` into `starts`, from index `first` on.

    Returns the number of tokens, and the position of the newline or zero byte that ends the line.
    `starts` needs space for `max_tokens` entries and for `WINDOW` more, which may be overwritten.
    """
    tokens, window, follows_token, one = 0, start, np.uint64(0), np.uint64(1)
    while True:
        ends = mask_between(text, window, _NEWLINE, _NEWLINE) | mask_between(text, window, 0, 0)
        in_token = mask_between(text, window, _BLANK + 1, 255) & (ends - one) & ~ends
        begins = in_token & ~(in_token << one | follows_token)
        slot, in_window = first + min(tokens, max_tokens), count_ones(begins)
        # A loop of fixed length is faster, although it also writes positions that mean nothing.
        for token in range(_USUAL_TOKENS):
            starts[np.uint64(slot + token)] = window + trailing_zeros(begins)
            begins &= begins - one
        slot += _USUAL_TOKENS
        while begins:
            starts[np.uint64(slot)] = window + trailing_zeros(begins)
            begins, slot = begins & begins - one, slot + 1
        tokens += in_window
        if ends:
            return tokens, window + trailing_zeros(ends)
        window, follows_token = window + WINDOW, in_token >> np.uint64(WINDOW - 1)


@kernel
def parse_rows(
    text: np.ndarray,
    is_integer: np.ndarray,
    targets: np.ndarray,
    table: np.ndarray,
    uncertain: np.ndarray,
) -> tuple[int, int, int, int]:
    """Parse lines of numbers into the output `table`, which is over (kept column, row) in uint64.

    Parsing stops at the first line that has a zero byte or the wrong number of tokens, so a last
    line without a newline is not parsed. Blank lines and comments (lines that start with #) are
    skipped. The raw bits of column c, an int64 if `is_integer[c]` and otherwise a float64, go to
    `table[targets[c]]`, unless that target is negative. `table` must have room for every row.

    A token is uncertain if it is no number, or a rare one that Python must convert. Its entry in
    `table` means nothing, and it gets a row (position in `text`, column, row) in the output
    `uncertain`, until that is full.

    Returns the position of the line that stopped the parsing, and the numbers of rows, comments and
    uncertain tokens. The last number may exceed `len(uncertain)`.
    """
    columns = len(is_integer)
    starts = np.empty(_TILE_ROWS * columns + WINDOW, np.uint32)
    position = rows = comments = uncertain_count = 0
    has_stopped = False
    while not has_stopped:
        height = 0
        while height < _TILE_ROWS:
            tokens, end = _find_tokens(text, position, starts, height * columns, columns)
            is_comment = tokens > 0 and character_at(text, starts[height * columns]) == _HASH
            is_row = tokens > 0 and not is_comment
            has_stopped = character_at(text, end) != _NEWLINE or (is_row and tokens != columns)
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
                    if uncertain_count < len(uncertain):
                        uncertain[uncertain_count, 0], uncertain[uncertain_count, 1] = start, column
                        uncertain[uncertain_count, 2] = rows + row
                    uncertain_count += 1
        rows += height
    return position, rows, comments, uncertain_count
