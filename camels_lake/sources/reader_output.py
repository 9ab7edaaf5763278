"""What the reader of any product but a snapshot hands to ingestion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from camels_lake.errors import UnfinishedError
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.schema.trees import NO_NODE


@dataclass(frozen=True)
class LazyField:
    """A field that is loaded when its turn comes, so that a wide table is never held whole."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.load()


TableFields = dict[str, np.ndarray | LazyField]  # numbers, all with the same length of first axis


def concatenate_lazily(parts: Sequence[np.ndarray | LazyField]) -> np.ndarray | LazyField:
    """One field from its pieces, joined when its turn comes."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    whole = LazyField(shape, parts[0].dtype, lambda: np.concatenate(list(map(np.asarray, parts))))
    return whole if len(parts) > 1 else parts[0]


@dataclass
class TableSet:
    header: TableHeader
    tables: dict[str, TableFields]  # one without fields has no rows
    attributes: dict[str, Attributes] = field(default_factory=dict)  # by group or dataset
    scale_factors: list[float] = field(
        default_factory=list
    )  # of the outputs that a tree has rows at
    notes: list[str] = field(default_factory=list)  # for the report
    chunk_rows: dict[str, int] = field(default_factory=dict)  # where not a table's usual


@dataclass
class SourceForest:
    """Arrays have one entry for each node. Links are row numbers, or NONE."""

    path: Path  # for messages
    header: TableHeader
    attributes: dict[str, Attributes]
    fields: TableFields
    output_labels: np.ndarray  # of the outputs: whole numbers, or scale factors
    ids: np.ndarray  # in the catalog of that output
    descendant: np.ndarray
    progenitor: np.ndarray  # the main one
    is_extended: bool = False
    phantoms: np.ndarray | None = None  # whether each was interpolated, where a finder does that


def links_to_rows(path: Path, name: str, ids: np.ndarray, *links: np.ndarray) -> list[np.ndarray]:
    """The row of the ID that each link holds. NONE if it is no link, or leads out of the file."""
    if not len(ids):
        return [np.empty(0, np.int64) for _ in links]
    order = np.argsort(ids, kind="stable")
    ranked = ids[order]
    if len(repeated := ranked[1:][ranked[1:] == ranked[:-1]]):
        raise UnfinishedError(
            f"{path}: several rows have {name} {repeated[0]}, as after an unfinished download "
            "or among pieces that overlap. Copy the trees again."
        )
    rows = (order[ranked.searchsorted(link).clip(max=len(ids) - 1)] for link in links)
    return [np.where(ids[row] == link, row, NO_NODE) for row, link in zip(rows, links, strict=True)]
