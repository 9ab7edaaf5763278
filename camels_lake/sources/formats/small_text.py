"""Read text files that are small enough to load at once, such as logs and spectra."""

import gzip
import io
import zlib
from pathlib import Path

import numpy as np

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.sources.filesystem import DISK, FileSystem, too_large_error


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


def read_numbers(
    path: Path, *, titled: bool = False, filesystem: FileSystem = DISK
) -> tuple[np.ndarray, str]:
    """Read columns of numbers separated by whitespace, "," or ";", ignoring comments after `#`.

    Returns the complete rows as float64 over (row, column), and the text of the last line if it was
    cut short, or else "". With `titled`, lines without a number may precede the first row. A file
    without rows, or with a malformed one, raises `SourceError`.
    """
    lines = read_lines(path, filesystem=filesystem)
    uncommented = (line.partition("#")[0] for line in lines)
    rows = [(number, row) for number, row in enumerate(uncommented, 1) if row.strip()]
    if titled:
        with_numbers = (
            index
            for index, (_, row) in enumerate(rows)
            if any(map(is_number_text, _split_tokens(row)))
        )
        rows = rows[next(with_numbers, len(rows)) :]
    if not rows:
        raise UnfinishedError(
            f"{path} holds no numbers. {describe_first_line(lines)}. Download it again."
        )
    cut_line, separator = "", detect_separator(rows[0][1])
    if rows[-1] == (len(lines), lines[-1]):  # The last row has no line end.
        if len(rows) == 1:
            raise UnfinishedError(f"{path} ends within its first row. Download it again.")
        previous, last = (_split_tokens(row) for _, row in rows[-2:])
        # A number that lost its last digits still parses, so compare its length with the one above.
        if len(last) < len(previous) or len(last[-1]) < len(previous[-1]):
            cut_line = rows.pop()[1]
    try:
        return np.loadtxt([row for _, row in rows], delimiter=separator, ndmin=2), cut_line
    except ValueError as error:
        width = len(_split_tokens(rows[0][1]))
        bad_rows = ((n, row) for n, row in rows if not _is_numeric_row(row, separator, width))
        number, row = next(bad_rows, rows[0])
        expected = "numbers with decimal points" if number == rows[0][0] else f"{width} numbers"
        raise SourceError(
            f"{path}, line {number}: expected {expected}, but found {row.strip()[:100]!r}. "
            "Mend the line, start it with # if it is a remark, or download the file again."
        ) from error


def _split_tokens(row: str) -> list[str]:
    """Split a row at the separator that it uses, and strip each token."""
    return [token.strip() for token in row.split(detect_separator(row))]


def _is_numeric_row(row: str, separator: str | None, width: int) -> bool:
    """Return whether a row splits at `separator` into exactly `width` numbers."""
    tokens = row.split(separator)
    return len(tokens) == width and all(is_number_text(token.strip()) for token in tokens)
