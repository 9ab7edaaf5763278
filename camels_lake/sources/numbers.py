"""Small text files of numbers in columns."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError


def read_numbers(path: Path) -> tuple[np.ndarray, str]:
    """The whole lines as float64 over (row, column), and the last line if it was cut short."""
    lines = _text(path).split("\n")
    numbered = [(n, line) for n, line in enumerate(lines, 1) if line.partition("#")[0].strip()]
    cut = ""
    if len(numbered) > 1 and numbered[-1][0] == len(lines):  # it has no line end
        before, last = (line.split() for _, line in numbered[-2:])
        # A number that lost its last digits still reads, so its length has to tell.
        if len(last) < len(before) or len(last[-1]) < len(before[-1]):
            cut = numbered.pop()[1]
    if not numbered:
        raise UnfinishedError(f"{path} holds no numbers. Download it again.")
    try:
        return np.loadtxt([line for _, line in numbered], ndmin=2), cut
    except ValueError as error:
        width = len(numbered[0][1].partition("#")[0].split())
        number, line = next((item for item in numbered if not _reads(item[1], width)), numbered[0])
        raise SourceError(
            f"{path}, line {number}: expected {width} numbers, but found {line.strip()[:100]!r}. "
            "Mend the line, or download the file again."
        ) from error


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = (gzip.decompress(data) if path.suffix == ".gz" else data).decode("utf-8-sig")
    except EOFError as error:
        raise UnfinishedError(f"{path} ends early. Download it again.") from error
    except (OSError, zlib.error, UnicodeDecodeError) as error:
        raise SourceError(f"Cannot read {path} as UTF-8 text: {error}.") from error
    if "\0" in text:
        raise UnfinishedError(f"{path} holds zero bytes, as after an unfinished download.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _reads(line: str, width: int) -> bool:
    try:
        return np.loadtxt([line]).size == width
    except ValueError:
        return False
