"""What DuckDB and Polars tell a catalog about their filters, so that it can read less."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class BoxTest(NamedTuple):
    """A test of whether each box may have rows that pass a filter.

    `may_pass` gets a row for each box, with the named `columns`, and returns a Boolean for each.
    """

    columns: tuple[str, ...]
    may_pass: Callable[[pa.Table], np.ndarray]


@dataclass(frozen=True)
class Pushdown:
    """Some of the things that a query's filter implies about the rows that it keeps.

    They only save reading. The whole filter is still applied to the rows that are read, so any part
    of it may be missing here.

    Attributes
    ----------
    conditions
        Comparisons of one column with numbers, as for `where=`, with its name in backticks. They
        have no `not` and no `!=`, which NaN would pass although NULL does not.
    box_tests
        Tests of the columns that are the same for all the rows of a box.
    """

    conditions: tuple[str, ...] = ()
    box_tests: tuple[BoxTest, ...] = ()

    def __and__(self, other: "Pushdown") -> "Pushdown":
        """Return what two filters imply together."""
        return Pushdown(self.conditions + other.conditions, self.box_tests + other.box_tests)
