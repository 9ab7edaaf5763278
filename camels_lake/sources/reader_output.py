"""The types that readers hand to ingestion, for every product except snapshots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from camels_lake.errors import UnfinishedError
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.schema.trees import NO_NODE


@dataclass(frozen=True)
class LazyField:
    """A field that `np.asarray` loads on demand, so that a wide table is never all in memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Load and return the values, anew on every call. Both arguments are ignored."""
        return self.load()


# The columns of one table by name. All are numeric, and have the same number of rows.
TableFields = dict[str, np.ndarray | LazyField]


def concatenate_lazily(parts: Sequence[np.ndarray | LazyField]) -> np.ndarray | LazyField:
    """Return a field that joins the rows of `parts` when it is loaded, or the only part."""
    if len(parts) == 1:
        return parts[0]
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return LazyField(shape, parts[0].dtype, lambda: np.concatenate(list(map(np.asarray, parts))))


class TableOutline(NamedTuple):
    """The length of a source's table, and the names of all its fields."""

    rows: int
    fields: list[str]


@dataclass
class TableSet:
    """The tables that a reader found in one file set, with their metadata.

    Attributes
    ----------
    header
        The scale factor, box size and cosmology, as far as the files state them.
    tables
        The fields of each table. A table without fields has no rows, unless it is in `outlines`.
    attributes
        The source's attributes, by the name of their group or dataset.
    scale_factors
        For merger trees, the scale factor of each output that has nodes.
    notes
        Remarks for the ingestion report.
    chunk_rows
        The rows per stored chunk, for tables that need another number than the default.
    outlines
        What the source has of each table, if only some of its fields may have been read.
    """

    header: TableHeader
    tables: dict[str, TableFields]
    attributes: dict[str, Attributes] = field(default_factory=dict)
    scale_factors: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    chunk_rows: dict[str, int] = field(default_factory=dict)
    outlines: dict[str, TableOutline] = field(default_factory=dict)

    @property
    def source_fields(self) -> dict[str, list[str]]:
        """The names of all the source's fields by table, whether or not they were read."""
        return {
            name: self.outlines[name].fields if name in self.outlines else list(fields)
            for name, fields in self.tables.items()
        }


@dataclass
class SourceForest:
    """The merger trees of one run, in a form that is the same for every tree code.

    Each array has one entry per node. A link is a row number, or `NO_NODE`.

    Attributes
    ----------
    path
        The first source file, for error messages.
    header, attributes
        As in `TableSet`.
    fields
        All columns of the source, in its row order.
    output_labels
        Each node's output, as a snapshot number or as a scale factor.
    ids
        Each node's ID in the halo catalog of that output.
    descendant, progenitor
        The links to each node's descendant and to its main progenitor.
    is_extended
        Whether these are SubLink's extended trees, which include the catalogs' fields.
    phantoms
        Whether each node was interpolated, for codes that interpolate missing halos.
    """

    path: Path
    header: TableHeader
    attributes: dict[str, Attributes]
    fields: TableFields
    output_labels: np.ndarray
    ids: np.ndarray
    descendant: np.ndarray
    progenitor: np.ndarray
    is_extended: bool = False
    phantoms: np.ndarray | None = None


def links_to_rows(
    path: Path, id_name: str, ids: np.ndarray, *links: np.ndarray
) -> list[np.ndarray]:
    """Convert each array of `links` from IDs to the row numbers of those IDs in `ids`.

    An absent link, or one that leads out of the file, becomes `NO_NODE`. Repeated IDs raise
    `UnfinishedError`, whose message names `path` and the column `id_name`.
    """
    if not len(ids):
        return [np.empty(0, np.int64) for _ in links]
    order = np.argsort(ids, kind="stable")
    sorted_ids = ids[order]
    repeated = sorted_ids[1:][sorted_ids[1:] == sorted_ids[:-1]]
    if len(repeated):
        raise UnfinishedError(
            f"{path}: several rows have {id_name} {repeated[0]}, as after an unfinished download "
            "or among pieces that overlap. Copy the trees again."
        )
    rows = (order[sorted_ids.searchsorted(link).clip(max=len(ids) - 1)] for link in links)
    return [np.where(ids[row] == link, row, NO_NODE) for row, link in zip(rows, links, strict=True)]
