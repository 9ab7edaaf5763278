"""What the reader of any product but a snapshot hands to ingestion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from camels_lake.schema.header import Attributes, TableHeader


@dataclass(frozen=True)
class Deferred:
    """A field that is loaded when its turn comes, so that a wide table is never held whole."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.load()


Fields = dict[str, np.ndarray | Deferred]  # numbers, all with the same length of first axis


def end_to_end(parts: Sequence[np.ndarray | Deferred]) -> np.ndarray | Deferred:
    """One field from its pieces, joined when its turn comes."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    whole = Deferred(shape, parts[0].dtype, lambda: np.concatenate(list(map(np.asarray, parts))))
    return whole if len(parts) > 1 else parts[0]


@dataclass
class Tabular:
    header: TableHeader
    tables: dict[str, Fields]  # one without fields has no rows
    attributes: dict[str, Attributes] = field(default_factory=dict)  # by group or dataset
    scales: list[float] = field(default_factory=list)  # of the outputs that a tree has rows at
    notes: list[str] = field(default_factory=list)  # for the report
    chunk_rows: dict[str, int] = field(default_factory=dict)  # where not a table's usual
