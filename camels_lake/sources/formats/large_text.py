"""Large text tables of numbers, with columns apart by any blanks and comments after `#`."""

import codecs
import itertools
import operator
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import igzip, isal_zlib

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.kernels.intrinsics.characters import PADDING
from camels_lake.kernels.io.text_lines import count_lines, parse_rows
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.sources.formats.small_text import is_number_text
from camels_lake.sources.reader_output import TableFields, concatenate_lazily

BLOCK_BYTES = 8 << 20  # enough for NumPy to ask for huge pages, for the text and for its numbers
_LONGEST_LINE = limits.LINE.most + 1
_MOST_BLOCKS_AT_ONCE = 16  # the one thread that reads a file cannot feed more
_USUAL_DOUBTS = 1 << 12  # a block with more words for Python than this is parsed twice
_WORD = re.compile(rb"[^\x00-\x20]+")
_INTEGER = re.compile(rb"(?P<sign>[-+]?)0*(?P<digits>[0-9]{1,19})")
_GZIP_ERRORS: tuple[Any, ...] = EOFError, igzip.BadGzipFile, isal_zlib.error
_AGAIN = "If its download was cut short, copy it again."


class TextHead(NamedTuple):
    """The top of a file, which ends before the first line that is neither blank nor a comment."""

    comments: list[str]  # without their `#`
    line_count: int
    next_tokens: list[str]  # of that line, if there is one


class TextBody(NamedTuple):
    columns: TableFields
    comments: int


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            stream: Any = igzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            stream.read(3 if stream.peek(3).startswith(codecs.BOM_UTF8) else 0)
            yield stream
    except _GZIP_ERRORS as error:
        raise UnfinishedError(f"Cannot decompress {path}: {error}. {_AGAIN}") from error
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from error


def read_head(path: Path) -> TextHead:
    comments: list[str] = []
    with _opened(path) as file:
        for number in itertools.count():
            line = file.readline(_LONGEST_LINE)
            text = line.decode(errors="replace").strip()
            if text.startswith("#") and (fault := _fault(line)):
                raise _blame(line)(f"{path}, line {number + 1:,}, {fault}")
            if text.startswith("#"):
                comments.append(text[1:].strip())
            elif text or not line:
                break
    return TextHead(comments, number, text.split())


def read_body(
    path: Path, skip: int, dtypes: Mapping[str, str], keep: Container[str] | None = None
) -> TextBody:
    """Parse the lines after the first `skip`, on all cores, while holding little of the text.

    `dtypes` gives each column's type, int64 or float64. All columns are checked, but only those
    named in `keep` are returned, if it is given.
    """
    parser = _Parser(dtypes, [name for name in dtypes if keep is None or name in keep])
    tables, lines, comments = [], skip, 0
    with _opened(path) as file:
        for _ in range(skip):
            file.readline()
        blocks = iter(partial(_read_block, file), None)

        def read_batch() -> list[_Block]:
            return list(itertools.islice(blocks, min(2 * cores(), _MOST_BLOCKS_AT_ONCE)))

        batch: Any = read_batch()
        while batch:
            # One thread reads the next batch while the others parse this one.
            tasks: list[Any] = [read_batch, *(partial(parser.parse, block) for block in batch)]
            batch, *outcomes = thread_map(operator.call, tasks)
            for parsed in outcomes:
                if isinstance(parsed, _BadLine):
                    fault = _fault(parsed.text) or parser.explain(parsed.text)
                    raise _blame(parsed.text)(f"{path}, line {lines + parsed.number:,}, {fault}")
                tables.append(parsed.table)
                lines, comments = lines + parsed.lines, comments + parsed.comments
    tables = tables or [np.empty((len(parser.kept), 0), np.uint64)]
    columns = {
        name: concatenate_lazily([table[index].view(dtypes[name]) for table in tables])
        for index, name in enumerate(parser.kept)
    }
    return TextBody(columns, comments)


class _Block(NamedTuple):
    """Whole lines of a file, with the closing zero byte and the padding that the kernels need."""

    text: np.ndarray
    length: int

    def line_at(self, position: int) -> "_BadLine":
        before = self.text[:position].tobytes()
        rest, line_end, _ = self.text[position : self.length].tobytes().partition(b"\n")
        return _BadLine(before.count(b"\n") + 1, before.rpartition(b"\n")[2] + rest + line_end)


class _BadLine(NamedTuple):
    number: int  # within its block, from 1
    text: bytes


class _Parsed(NamedTuple):
    table: np.ndarray  # the bits of each value, over (kept column, row)
    lines: int
    comments: int


def _read_block(file: Any) -> _Block | None:
    text = np.empty(BLOCK_BYTES + _LONGEST_LINE + 1 + 2 * PADDING, np.uint8)[PADDING:]
    length = file.readinto(text.data[:BLOCK_BYTES])
    ending = file.readline(_LONGEST_LINE)
    text.data[length : length + len(ending) + 1] = ending + b"\0"
    return _Block(text, length + len(ending)) if length else None


def _python_value(word: bytes, dtype: str) -> int | float | None:
    """Convert a word that the kernels are not certain of. None means that it is not a number."""
    if not _WORD.fullmatch(word):
        return None
    if dtype == "float64":
        return float(word) if is_number_text(word.decode(errors="replace")) else None
    if match := _INTEGER.fullmatch(word):
        value = int(match["sign"] + match["digits"])
        return value if -(2**63) <= value < 2**63 else None
    return None


class _Parser:
    """Parses the blocks of one file. Threads may share one."""

    def __init__(self, dtypes: Mapping[str, str], kept: list[str]) -> None:
        self.kept, self._names, self._dtypes = kept, list(dtypes), list(dtypes.values())
        self._is_integer = np.array([dtype == "int64" for dtype in self._dtypes])
        indices = {name: index for index, name in enumerate(kept)}
        self._targets = np.array([indices.get(name, -1) for name in dtypes])

    def parse(self, block: _Block) -> _Parsed | _BadLine:
        lines = count_lines(*block)
        # A row has at least two characters for each column, and a file may be mostly blank lines.
        most_rows = min(lines, block.length // (2 * len(self._names)))
        table = np.empty((len(self.kept), most_rows), np.uint64)
        parse_into = partial(parse_rows, block.text, self._is_integer, self._targets, table)
        uncertain = np.empty((_USUAL_DOUBTS, 3), np.int64)
        stop, rows, comments, doubts = parse_into(uncertain)
        if doubts > len(uncertain):
            parse_into(uncertain := np.empty((doubts, 3), np.int64))
        for position, column, row in sorted(uncertain[:doubts].tolist()):
            word = _WORD.match(block.text.data, position)
            assert word is not None
            if (value := _python_value(word[0], self._dtypes[column])) is None:
                return block.line_at(position)
            if self._targets[column] >= 0:
                table[self._targets[column]].view(self._dtypes[column])[row] = value
        if block.text[stop : block.length].tobytes().strip():
            return block.line_at(stop)
        return _Parsed(table[:, :rows], lines, comments)

    def explain(self, line: bytes) -> str:
        """Say why a whole line of text is not a row."""
        words = _WORD.findall(line)
        if len(words) != len(self._names):
            words = line.split()  # a word that a control character splits in two is shown whole
        if len(words) != len(self._names):
            return (
                f"has {len(words):,} values, but the header names {len(self._names)} columns. "
                f"It begins {b' '.join(words)[:40].decode(errors='replace')!r}."
            )
        word, name, dtype = next(
            (word, name, dtype)
            for word, name, dtype in zip(words, self._names, self._dtypes, strict=True)
            if _python_value(word, dtype) is None
        )
        wanted = "a 64-bit integer" if dtype == "int64" else "a number"
        return f"has {word[:40].decode(errors='replace')!r} for {name}, not {wanted}."


def _blame(text: bytes) -> type[SourceError]:
    cut = 0 < len(text.rpartition(b"\n")[2]) < _LONGEST_LINE
    return UnfinishedError if cut or b"\0" in text else SourceError


def _fault(line: bytes) -> str:
    """What is wrong with a line, whatever it says."""
    if b"\0" in line:
        return f"has zero bytes in place of text. {_AGAIN}"
    if line.endswith(b"\n"):
        return ""
    if len(line) >= _LONGEST_LINE:
        return f"runs on for more than {_LONGEST_LINE:,} characters."
    return f"has no line end, so its last number may be incomplete. {_AGAIN}"
