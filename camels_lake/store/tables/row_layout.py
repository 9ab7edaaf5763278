"""TODO."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    pass


class ChunkRows(NamedTuple):
    """All the rows of some chunks."""

    numbers: np.ndarray  # ascending
    edges: np.ndarray  # where each chunk's rows start among those of all, and then their number


# A range, row numbers in any order, or whole chunks.
RowSelection = slice | np.ndarray | ChunkRows


def count_rows(rows: RowSelection, total: int) -> int:
    """Return how many of a `total` number of rows are chosen."""
    if isinstance(rows, ChunkRows):
        return int(rows.edges[-1])
    return len(range(total)[rows]) if isinstance(rows, slice) else len(rows)


def count_rows_per_table(rows: slice | np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return how many rows, which come sheet by sheet, lie between each of the sheets' `starts`."""
    if isinstance(rows, slice):
        return np.diff(starts.clip(*rows.indices(starts[-1])[:2]))
    # The search needs no order within a sheet, since it compares only with the sheets' starts.
    return np.diff(rows.searchsorted(starts))


class RowLayout:
    """How the rows and the chunks of some sheets are numbered together.

    Attributes
    ----------
    starts, first_chunks
        Each sheet's first row and first chunk, followed by the number of all.
    chunk_starts
        Each chunk's first row, followed by the number of all.
    """

    def __init__(self, lengths: list[int], heights: list[int]) -> None:
        starts = [0, *itertools.accumulate(lengths)]
        self.rows, self.starts = starts[-1], np.array(starts)
        firsts = list(map(np.arange, starts[:-1], starts[1:], heights))
        self.chunk_starts = np.concatenate([*firsts, starts[-1:]])
        self.first_chunks = self.chunk_starts.searchsorted(self.starts)

    def rows_of_chunks(self, numbers: np.ndarray) -> ChunkRows:
        """Return the rows of the chunks with these ascending numbers."""
        edges = np.zeros(len(numbers) + 1, np.int64)
        np.cumsum(self.chunk_starts[numbers + 1] - self.chunk_starts[numbers], out=edges[1:])
        return ChunkRows(numbers, edges)

    def row_numbers(self, rows: RowSelection, at: np.ndarray | None = None) -> np.ndarray:
        """Return the number of each row, or of those `at` some ascending positions among them."""
        if isinstance(rows, ChunkRows):
            shifts = self.chunk_starts[rows.numbers] - rows.edges[:-1]
            if at is None:
                return np.arange(rows.edges[-1]) + shifts.repeat(np.diff(rows.edges))
            return at + shifts.repeat(np.diff(at.searchsorted(rows.edges)))
        numbers = np.arange(*rows.indices(self.rows)) if isinstance(rows, slice) else rows
        return numbers.astype(np.int64) if at is None else numbers[at]

    def rows_per_table(self, rows: RowSelection) -> np.ndarray:
        """Return how many of the rows each sheet has. They must be in the order of the sheets."""
        if isinstance(rows, ChunkRows):
            return np.diff(rows.edges[rows.numbers.searchsorted(self.first_chunks)])
        return count_rows_per_table(rows, self.starts)

    def expand_to_rows(self, values: np.ndarray, rows: RowSelection) -> np.ndarray:
        """Return the value of each row's sheet, given a value for each sheet."""
        if isinstance(rows, np.ndarray):
            return values[self.starts[1:-1].searchsorted(rows, "right")]
        return values.repeat(self.rows_per_table(rows))

    def expand_to_chunks(self, values: np.ndarray) -> np.ndarray:
        """Return the value of each chunk's sheet, given a value for each sheet."""
        return values.repeat(np.diff(self.first_chunks))
