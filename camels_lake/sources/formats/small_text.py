"""Read text files that are small enough to load at once, such as logs and spectra."""

import gzip
import io
import re
import zlib
from pathlib import Path

import numpy as np

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.sources.filesystem import DISK, FileSystem, too_large_error

_PADDING = " \t,;"  # what a spreadsheet puts after the last cell of a row, or in an empty row
# A program that writes numbers to a fixed length pads them with zeros, which a spreadsheet drops.
_PADDED = re.compile(r"\.\d+0($|[eE])")
# People type "0.80" beside "0.8", but not numbers like these, so one of them shows a fixed length.
_FIXED_LENGTH = re.compile(r"\.\d{3,}0$|\.\d+0[eE]|\.\d{6,}[eE]")
_ROWS_TO_TELL = 8  # how many rows it takes to show a fixed length with shorter numbers
ROWS_TO_COMPARE = 200
# A cell with a comma keeps its quotes, so that "0,3" is refused and not read as two numbers.
_QUOTED = re.compile(r'"([^",;]*)"')


def read_lines(
    path: Path, max_bytes: int = limits.TEXT.most, filesystem: FileSystem = DISK
) -> list[str]:
    """Return the lines of a plain or gzipped UTF-8 file, without their line ends.

    The last item is empty if the text ends with a line end, so callers can detect a cut-off file.
    Raises `SourceError` if the file or its text has more than `max_bytes` or is not UTF-8, and
    `UnfinishedError` if it has NUL bytes in its text or its gzip stream ends early.
    """
    data = filesystem.read_small_file(path, max_bytes)
    try:
        if path.suffix == ".gz":
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_bytes + 1)
            if len(data) > max_bytes:
                raise too_large_error(path, max_bytes)
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except EOFError as error:
        raise UnfinishedError(f"{path} ends early. Download it again.") from error
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, zlib.error) as error:
        raise SourceError(f"Cannot read {path}: {error}.") from error
    if "\0" in text:
        raise UnfinishedError(f"{path} holds zero bytes, as after an unfinished download.")
    return text.split("\n")


def describe_first_line(lines: list[str]) -> str:
    """Return a sentence that quotes how a file begins, for a message about unexpected content."""
    first = next(filter(None, map(str.strip, lines)), "")
    return f"It begins {first[:40]!r}" if first else "It is empty"


def detect_separator(line: str) -> str | None:
    """Return ";" or "," if a line contains one, or else None, which stands for whitespace."""
    return next((mark for mark in ";," if mark in line), None)


def is_number_text(token: str) -> bool:
    """Return whether a token is a number as simulation codes write them, including nan and inf."""
    try:
        float(token)
    except ValueError:
        return False
    return token.isascii() and "_" not in token


def _plain(row: str) -> str:
    """Return a row of numbers without the quotes and the padding that a spreadsheet adds."""
    return (_QUOTED.sub(r"\1", row) if '"' in row else row).rstrip(_PADDING)


def split_tokens(row: str) -> list[str]:
    """Split a row of numbers at the separator that it uses, without quotes or padding."""
    row = _plain(row)
    return [token.strip() for token in row.split(detect_separator(row))]


def ends_in_cut_number(rows: list[list[str]]) -> bool:
    """Return whether the last number of the last row was cut short, judging by the rows above.

    It was if those rows share a fixed number format, which the last row follows until that number.
    Equal lengths alone do not show that, since they also come about by chance.
    """
    *above, last = (list(map(_number_format, row)) for row in rows)
    if not above or last[:-1] != above[-1][:-1] or len({row[-1] for row in above}) > 1:
        return False
    cells = [cell for row in rows[:-1] for cell in row]
    is_padded = len(above) >= _ROWS_TO_TELL and any(map(_PADDED.search, cells))
    is_fixed = is_padded or any(map(_FIXED_LENGTH.search, cells))
    return is_fixed and above[-1][-1] != last[-1] and above[-1][-1].startswith(last[-1])


def _number_format(token: str) -> str:
    """Return the pattern of a number from its decimal point on: ".00e-00" for "-3.25e+07"."""
    _, point, rest = token.partition(".")
    return point + re.sub(r"\d", "0", rest).replace("+", "-")


def read_numbers(
    path: Path, *, titled: bool = False, is_log: bool = False, filesystem: FileSystem = DISK
) -> tuple[np.ndarray, str]:
    """Read columns of numbers separated by whitespace, "," or ";", ignoring comments after `#`.

    Returns the complete rows as float64 over (row, column), and the text of the last line if it was
    cut short, or else "". Quotes, empty cells at the end of a row, and a first row or column that
    only counts the others are left out. With `titled`, lines without a number may precede the first
    row. `is_log` says that a program writes the file and may stop anywhere, so that a last number
    without a line end counts as cut if it is shorter than the one above. A file without rows, or
    with a malformed one, raises `SourceError`.
    """
    lines = read_lines(path, filesystem=filesystem)
    cleaned = (_plain(line.partition("#")[0]) for line in lines)
    rows = [(number, row) for number, row in enumerate(cleaned, 1) if row.strip()]
    first = (index for index, (_, row) in enumerate(rows) if not _is_heading(row, titled))
    rows = rows[next(first, len(rows)) :]
    if not rows:
        raise UnfinishedError(
            f"{path} holds no numbers. {describe_first_line(lines)}. Download it again."
        )
    cut_line, separator = "", detect_separator(rows[0][1])
    if rows[-1][0] == len(lines) and "#" not in lines[-1]:  # The last row has no line end.
        if is_log and len(rows) == 1:
            raise UnfinishedError(f"{path} ends within its first row. Download it again.")
        last_rows = [split_tokens(row) for _, row in rows[-ROWS_TO_COMPARE:]]
        if len(rows) > 1 and _is_cut(last_rows, lines[-1], is_log):
            rows, cut_line = rows[:-1], lines[-1]
    try:
        values = np.loadtxt([row for _, row in rows], delimiter=separator, ndmin=2)
    except ValueError as error:
        width = len(split_tokens(rows[0][1]))
        bad_rows = ((n, row) for n, row in rows if not _is_numeric_row(row, separator, width))
        number, row = next(bad_rows, rows[0])
        expected = "numbers with decimal points" if number == rows[0][0] else f"{width} numbers"
        raise SourceError(
            f"{path}, line {number}: expected {expected}, but found {row.strip()[:100]!r}. "
            "Mend the line, start it with # if it is a remark, or download the file again."
        ) from error
    return _without_row_numbers(values, split_tokens(rows[0][1])[0]), cut_line


def _without_row_numbers(values: np.ndarray, first_cell: str) -> np.ndarray:
    """Return values over (row, column) without the first column, if that only counts the rows."""
    starts_a_count = first_cell == "0" or (first_cell == "1" and len(values) > 1)
    is_count = starts_a_count and np.array_equal(
        values[:, 0], values[0, 0] + np.arange(len(values))
    )
    return values[:, 1:] if is_count and values.shape[1] > 1 else values


def _is_heading(row: str, titled: bool) -> bool:
    """Return whether a row numbers the columns, as pandas does, or is a title that is allowed."""
    tokens = [token for token in split_tokens(row) if token]
    counts_columns = len(tokens) > 1 and tokens == [str(n) for n in range(len(tokens))]
    return counts_columns or (titled and not any(map(is_number_text, tokens)))


def _is_cut(rows: list[list[str]], last_line: str, is_log: bool) -> bool:
    """Return whether the last of two or more rows, whose line has no end, is incomplete."""
    previous, last = rows[-2:]
    if len(last) < len(previous):
        return True
    if last_line[-1] in f'{_PADDING}"':  # Something follows the last number.
        return False
    # A number that lost its last digits still parses, so it is compared with those above.
    return len(last[-1]) < len(previous[-1]) if is_log else ends_in_cut_number(rows)


def _is_numeric_row(row: str, separator: str | None, width: int) -> bool:
    """Return whether a row splits at `separator` into exactly `width` numbers."""
    tokens = row.split(separator)
    return len(tokens) == width and all(is_number_text(token.strip()) for token in tokens)
