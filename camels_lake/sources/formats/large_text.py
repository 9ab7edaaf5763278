"""Parse large text tables of numbers on all cores.

Columns are separated by any whitespace, and comment lines start with `#`. Files may be gzipped.
"""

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
from camels_lake.sources.filesystem import DISK, FileSystem
from camels_lake.sources.formats.small_text import is_number_text
from camels_lake.sources.reader_output import TableFields, concatenate_lazily

# This is large enough for NumPy to ask for huge pages, both for the text and for its numbers.
BLOCK_BYTES = 8 << 20
_MAX_LINE_BYTES = limits.LINE.most + 1
_MAX_BLOCKS_PER_BATCH = 16  # The one thread that reads a file cannot keep more parsers busy.
# A block is parsed twice if the kernel leaves more tokens than this for Python to convert.
_UNCERTAIN_CAPACITY = 1 << 12
_TOKEN = re.compile(rb"[^\x00-\x20]+")
_INTEGER = re.compile(rb"(?P<sign>[-+]?)0*(?P<digits>[0-9]{1,19})")
_GZIP_ERRORS: tuple[Any, ...] = EOFError, igzip.BadGzipFile, isal_zlib.error
_COPY_AGAIN = "If its download was cut short, copy it again."


class TextHead(NamedTuple):
    """The leading comments and blank lines of a file, and the tokens of the line after them."""

    comments: list[str]  # The text after each `#`.
    line_count: int
    next_tokens: list[str]  # Empty if the file has no further line.


class TextBody(NamedTuple):
    """The parsed columns of a file, and the number of comment lines among its rows."""

    columns: TableFields
    comments: int  # How many there are. In a tree file, each starts a tree.


@contextmanager
def _open_text(path: Path, filesystem: FileSystem = DISK) -> Iterator[Any]:
    """Open a plain or gzipped file as bytes, after any byte-order mark.

    Failures to read or decompress it within the block become `SourceError`.
    """
    with filesystem.open(path) as file:
        stream: Any = file
        try:
            if stream.peek(2)[:2] == b"\x1f\x8b":
                stream = igzip.open(file)
            if stream.peek(3).startswith(codecs.BOM_UTF8):
                stream.read(3)
            yield stream
        except _GZIP_ERRORS as error:
            raise UnfinishedError(f"Cannot decompress {path}: {error}. {_COPY_AGAIN}") from error


def read_head(path: Path, filesystem: FileSystem = DISK) -> TextHead:
    """Return a file's leading comments, and the tokens of the first other line that is not blank.

    The result's `line_count` is the number of lines before that one. A comment that is cut short,
    too long or has NUL bytes raises `SourceError`.
    """
    comments: list[str] = []
    with _open_text(path, filesystem) as file:
        for number in itertools.count():
            line = file.readline(_MAX_LINE_BYTES)
            text = line.decode(errors="replace").strip()
            if text.startswith("#"):
                if problem := _describe_damage(line):
                    raise _bad_line_error(path, number + 1, line, problem)
                comments.append(text[1:].strip())
            elif text or not line:
                break
    return TextHead(comments, number, text.split())


def read_body(
    path: Path, skip: int, dtypes: Mapping[str, str], keep: Container[str] | None = None
) -> TextBody:
    """Parse a text table on all cores, and return its columns and its number of comment lines.

    The first `skip` lines are ignored. After them, blank lines and `#` comments are skipped, and
    only the comments are counted. The text is read in blocks, but all kept values are in memory on
    return: a column is an array, or a `LazyField` that joins its blocks' arrays.

    `dtypes` names every column in the file's order, with its type: "int64" or "float64". All
    columns are checked, but if `keep` is given, only those in it are returned. The first bad line
    raises `SourceError` with its line number, or `UnfinishedError` if it is cut short or has NUL
    bytes.
    """
    parser = _BlockParser(dtypes, [name for name in dtypes if keep is None or name in keep])
    tables, line_count, comment_count = [], skip, 0
    with _open_text(path) as file:
        for _ in range(skip):
            file.readline()
        blocks = iter(partial(_read_block, file), None)

        def read_batch() -> list[_TextBlock]:
            """Read and return the next blocks: two per core, at most 16, and none at the end."""
            return list(itertools.islice(blocks, min(2 * cores(), _MAX_BLOCKS_PER_BATCH)))

        batch: Any = read_batch()
        while batch:
            # One thread reads the next batch while the others parse this one.
            tasks: list[Any] = [read_batch, *(partial(parser.parse, block) for block in batch)]
            batch, *outcomes = thread_map(operator.call, tasks)
            for parsed in outcomes:
                if isinstance(parsed, _BadLine):
                    problem = _describe_damage(parsed.text) or parser.describe_bad_row(parsed.text)
                    raise _bad_line_error(path, line_count + parsed.number, parsed.text, problem)
                tables.append(parsed.table)
                line_count += parsed.line_count
                comment_count += parsed.comment_count
    tables = tables or [np.empty((len(parser.kept_names), 0), np.uint64)]
    columns = {
        name: concatenate_lazily([table[index].view(dtypes[name]) for table in tables])
        for index, name in enumerate(parser.kept_names)
    }
    return TextBody(columns, comment_count)


class _TextBlock(NamedTuple):
    """`length` bytes of whole lines, with the final zero byte and the padding that kernels need."""

    text: np.ndarray
    length: int

    def line_at(self, position: int) -> "_BadLine":
        """Return the number and text of the line that contains the byte at `position`."""
        before = self.text[:position].tobytes()
        rest, line_end, _ = self.text[position : self.length].tobytes().partition(b"\n")
        return _BadLine(before.count(b"\n") + 1, before.rpartition(b"\n")[2] + rest + line_end)


class _BadLine(NamedTuple):
    """A line that could not be parsed."""

    number: int  # Counted from 1 within its block.
    text: bytes


class _ParsedBlock(NamedTuple):
    """The values of one block of text, with its numbers of lines and of comment lines."""

    table: np.ndarray  # The bits of each value as uint64, over (kept column, row).
    line_count: int
    comment_count: int


def _read_block(file: Any) -> _TextBlock | None:
    """Read about `BLOCK_BYTES` of text, up to a line end. Return None at the end of the file."""
    text = np.empty(BLOCK_BYTES + _MAX_LINE_BYTES + 1 + 2 * PADDING, np.uint8)[PADDING:]
    length = file.readinto(text.data[:BLOCK_BYTES])
    ending = file.readline(_MAX_LINE_BYTES)
    text.data[length : length + len(ending) + 1] = ending + b"\0"
    return _TextBlock(text, length + len(ending)) if length else None


def _python_value(token: bytes, dtype: str) -> int | float | None:
    """Convert a token to an int or a float in Python, as `dtype` ("int64" or "float64") says.

    Returns None if the token is not a valid number of that type.
    """
    if not _TOKEN.fullmatch(token):
        return None
    if dtype == "float64":
        return float(token) if is_number_text(token.decode(errors="replace")) else None
    if match := _INTEGER.fullmatch(token):
        value = int(match["sign"] + match["digits"])
        return value if -(2**63) <= value < 2**63 else None
    return None


class _BlockParser:
    """Parses the blocks of one file into the columns `kept_names`. Threads may share a parser."""

    def __init__(self, dtypes: Mapping[str, str], kept_names: list[str]) -> None:
        """Work out which columns are integers, and which row of the output each kept one fills.

        `dtypes` has every column of the file, in order, with "int64" or "float64".
        """
        self.kept_names, self._names, self._dtypes = kept_names, list(dtypes), list(dtypes.values())
        self._is_integer = np.array([dtype == "int64" for dtype in self._dtypes])
        indices = {name: index for index, name in enumerate(kept_names)}
        # The row of the output table that each column goes to, or -1 if it is not kept.
        self._targets = np.array([indices.get(name, -1) for name in dtypes])

    def parse(self, block: _TextBlock) -> _ParsedBlock | _BadLine:
        """Parse a block of text into a `_ParsedBlock`, or return (not raise) its first `_BadLine`.

        The result has the kept columns' values as raw uint64 bits over (kept column, row), and the
        block's numbers of lines and of comment lines. Blank lines and comments give no row. A
        compiled kernel converts the tokens, and Python converts the rare ones that the kernel
        cannot convert exactly. A line is bad if it has no line end, the wrong number of tokens, or
        a token that is not a number of its column's type, even in a column that is not kept.
        """
        line_count = count_lines(*block)
        # A row has at least two characters for each column, and a file may be mostly blank lines.
        max_rows = min(line_count, block.length // (2 * len(self._names)))
        table = np.empty((len(self.kept_names), max_rows), np.uint64)
        parse_into = partial(parse_rows, block.text, self._is_integer, self._targets, table)
        uncertain = np.empty((_UNCERTAIN_CAPACITY, 3), np.int64)
        stop, row_count, comment_count, uncertain_count = parse_into(uncertain)
        if uncertain_count > len(uncertain):
            uncertain = np.empty((uncertain_count, 3), np.int64)
            parse_into(uncertain)
        for position, column, row in sorted(uncertain[:uncertain_count].tolist()):
            token = _TOKEN.match(block.text.data, position)
            assert token is not None
            if (value := _python_value(token[0], self._dtypes[column])) is None:
                return block.line_at(position)
            if self._targets[column] >= 0:
                table[self._targets[column]].view(self._dtypes[column])[row] = value
        if block.text[stop : block.length].tobytes().strip():
            return block.line_at(stop)
        return _ParsedBlock(table[:, :row_count], line_count, comment_count)

    def describe_bad_row(self, line: bytes) -> str:
        """Return the end of a sentence that says why a complete line is not a valid row."""
        tokens = _TOKEN.findall(line)
        if len(tokens) != len(self._names):
            # Show a token in one piece even if it contains a control character.
            tokens = line.split()
        if len(tokens) != len(self._names):
            return (
                f"has {len(tokens):,} values, but the header names {len(self._names)} columns. "
                f"It begins {b' '.join(tokens)[:40].decode(errors='replace')!r}."
            )
        token, name, dtype = next(
            (token, name, dtype)
            for token, name, dtype in zip(tokens, self._names, self._dtypes, strict=True)
            if _python_value(token, dtype) is None
        )
        expected = "a 64-bit integer" if dtype == "int64" else "a number"
        return f"has {token[:40].decode(errors='replace')!r} for {name}, not {expected}."


def _bad_line_error(path: Path, number: int, line: bytes, problem: str) -> SourceError:
    """Return the error for a bad line: `UnfinishedError` if it is cut short or has NUL bytes."""
    is_cut_short = 0 < len(line.rpartition(b"\n")[2]) < _MAX_LINE_BYTES
    error_class = UnfinishedError if is_cut_short or b"\0" in line else SourceError
    return error_class(f"{path}, line {number:,}, {problem}")


def _describe_damage(line: bytes) -> str:
    """Return a phrase about a line's NUL bytes, excess length or missing end, or "" if none."""
    if b"\0" in line:
        return f"has zero bytes in place of text. {_COPY_AGAIN}"
    if line.endswith(b"\n"):
        return ""
    if len(line) >= _MAX_LINE_BYTES:
        return f"runs on for more than {_MAX_LINE_BYTES:,} characters."
    return f"has no line end, so its last number may be incomplete. {_COPY_AGAIN}"
