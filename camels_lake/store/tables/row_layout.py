"""The numbering of rows and chunks when several packed tables are read end to end as one."""

import itertools
from typing import NamedTuple

import numpy as np


class ChunkRows(NamedTuple):
    """A selection of all the rows of some chunks."""

    numbers: np.ndarray  # of the chunks, ascending
    edges: np.ndarray  # where each chunk starts among the selected rows, then their total


# A range, row numbers in any order, or whole chunks.
RowSelection = slice | np.ndarray | ChunkRows


def count_rows(rows: RowSelection, total: int) -> int:
    """Return how many rows a selection takes from a table of `total` rows."""
    if isinstance(rows, ChunkRows):
        return int(rows.edges[-1])
    return len(range(total)[rows]) if isinstance(rows, slice) else len(rows)


def count_rows_per_table(rows: slice | np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return how many selected rows are in each table. The rows must come table by table.

    `starts` is each table's first row, followed by the total number of rows.
    """
    if isinstance(rows, slice):
        return np.diff(starts.clip(*rows.indices(starts[-1])[:2]))
    # Rows need not be sorted within a table, since they are compared only with the tables' starts.
    return np.diff(rows.searchsorted(starts))


class RowLayout:
    """The row and chunk numbers of tables placed end to end.

    Parameters
    ----------
    lengths, heights
        The number of rows in each table, and in each of that table's chunks.

    Attributes
    ----------
    rows
        The total number of rows.
    starts, first_chunks
        Each table's first row and first chunk, followed by the total number of each.
    chunk_starts
        Each chunk's first row, followed by the total number of rows.
    """

    def __init__(self, lengths: list[int], heights: list[int]) -> None:
        """Compute the first row of each table and of each chunk, and each table's first chunk."""
        starts = [0, *itertools.accumulate(lengths)]
        self.rows, self.starts = starts[-1], np.array(starts)
        firsts = list(map(np.arange, starts[:-1], starts[1:], heights))
        self.chunk_starts = np.concatenate([*firsts, starts[-1:]])
        self.first_chunks = self.chunk_starts.searchsorted(self.starts)

    def rows_of_chunks(self, numbers: np.ndarray) -> ChunkRows:
        """Return the selection of all rows in the chunks with these ascending numbers."""
        edges = np.zeros(len(numbers) + 1, np.int64)
        np.cumsum(self.chunk_starts[numbers + 1] - self.chunk_starts[numbers], out=edges[1:])
        return ChunkRows(numbers, edges)

    def row_numbers(self, rows: RowSelection, at: np.ndarray | None = None) -> np.ndarray:
        """Return the numbers of the selected rows, or of those at the ascending positions `at`."""
        if isinstance(rows, ChunkRows):
            shifts = self.chunk_starts[rows.numbers] - rows.edges[:-1]
            if at is None:
                return np.arange(rows.edges[-1]) + shifts.repeat(np.diff(rows.edges))
            return at + shifts.repeat(np.diff(at.searchsorted(rows.edges)))
        numbers = np.arange(*rows.indices(self.rows)) if isinstance(rows, slice) else rows
        return numbers.astype(np.int64) if at is None else numbers[at]

    def rows_per_table(self, rows: RowSelection) -> np.ndarray:
        """Return how many selected rows are in each table. The rows must come table by table."""
        if isinstance(rows, ChunkRows):
            return np.diff(rows.edges[rows.numbers.searchsorted(self.first_chunks)])
        return count_rows_per_table(rows, self.starts)

    def expand_to_rows(self, values: np.ndarray, rows: RowSelection) -> np.ndarray:
        """Return, for each selected row, the entry of `values` that belongs to its table."""
        if isinstance(rows, np.ndarray):
            return values[self.starts[1:-1].searchsorted(rows, "right")]
        return values.repeat(self.rows_per_table(rows))

    def expand_to_chunks(self, values: np.ndarray) -> np.ndarray:
        """Return, for each chunk, the entry of `values` that belongs to its table."""
        return values.repeat(np.diff(self.first_chunks))
