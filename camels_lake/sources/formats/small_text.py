"""Small text files, and those among them that hold numbers in columns."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, byte_size


def read_lines(path: Path, largest: int = limits.TEXT.most) -> list[str]:
    """Of a plain or gzipped file. The last is empty, unless the text lacks its last line end."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        # Before reading, since a snapshot that was named by mistake would fill the memory.
        if (size := path.stat().st_size) > largest:
            raise SourceError(
                f"{path} has {byte_size(size)}, but the limit for such a text is "
                f"{byte_size(largest)}. Is it the file that you meant?"
            )
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except EOFError as error:
        raise UnfinishedError(f"{path} ends early. Download it again.") from error
    except UnicodeDecodeError as error:
        raise SourceError(f"{path} is not UTF-8 text. Save it as that.") from error
    except (OSError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise SourceError(f"Cannot read {path}: {cause}.") from error
    if "\0" in text:
        raise UnfinishedError(f"{path} holds zero bytes, as after an unfinished download.")
    return text.split("\n")


def describe_first_line(lines: list[str]) -> str:
    """For a message about a file that holds something else, such as a server's error page."""
    first = next(filter(None, map(str.strip, lines)), "")
    return f"It begins {first[:40]!r}" if first else "It is empty"


def detect_separator(line: str) -> str | None:
    """None stands for blanks."""
    return next((mark for mark in ";," if mark in line), None)


def is_number_text(word: str) -> bool:
    """Written as the simulation codes write one, which includes nan and inf."""
    try:
        float(word)
    except ValueError:
        return False
    return word.isascii() and "_" not in word


def read_numbers(path: Path, *, titled: bool = False) -> tuple[np.ndarray, str]:
    """The whole lines as float64 over (row, column), and the last line if it was cut short.

    With `titled`, lines without a number may come before the first row.
    """
    lines = read_lines(path)
    rows = [(n, row) for n, line in enumerate(lines, 1) if (row := line.partition("#")[0]).strip()]
    if titled:
        filled = (at for at, (_, row) in enumerate(rows) if any(map(is_number_text, _words(row))))
        rows = rows[next(filled, len(rows)) :]
    if not rows:
        raise UnfinishedError(
            f"{path} holds no numbers. {describe_first_line(lines)}. Download it again."
        )
    cut, separator = "", detect_separator(rows[0][1])
    if rows[-1] == (len(lines), lines[-1]):  # it has no line end
        if len(rows) == 1:
            raise UnfinishedError(f"{path} ends within its first row. Download it again.")
        before, last = (_words(row) for _, row in rows[-2:])
        # A number that lost its last digits still reads, so its length has to tell.
        if len(last) < len(before) or len(last[-1]) < len(before[-1]):
            cut = rows.pop()[1]
    try:
        return np.loadtxt([row for _, row in rows], delimiter=separator, ndmin=2), cut
    except ValueError as error:
        width = len(_words(rows[0][1]))
        number, row = next((r for r in rows if not _reads(r[1], separator, width)), rows[0])
        wanted = "numbers with decimal points" if number == rows[0][0] else f"{width} numbers"
        raise SourceError(
            f"{path}, line {number}: expected {wanted}, but found {row.strip()[:100]!r}. "
            "Mend the line, start it with # if it is a remark, or download the file again."
        ) from error


def _words(row: str) -> list[str]:
    return [word.strip() for word in row.split(detect_separator(row))]


def _reads(row: str, separator: str | None, width: int) -> bool:
    words = row.split(separator)
    return len(words) == width and all(is_number_text(word.strip()) for word in words)
