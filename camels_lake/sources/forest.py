"""What the reader of any kind of merger tree hands to ingestion."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from camels_lake.errors import UnfinishedError
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.schema.trees import NONE
from camels_lake.sources.tabular import Fields


@dataclass
class SourceForest:
    """Arrays have one entry for each node. Links are row numbers, or NONE."""

    path: Path  # for messages
    header: TableHeader
    attributes: dict[str, Attributes]
    fields: Fields
    labels: np.ndarray  # of the outputs: whole numbers, or scale factors
    ids: np.ndarray  # in the catalog of that output
    descendant: np.ndarray
    progenitor: np.ndarray  # the main one
    is_extended: bool = False
    phantoms: np.ndarray | None = None  # whether each was interpolated, where a finder does that


def follow(path: Path, name: str, ids: np.ndarray, *links: np.ndarray) -> list[np.ndarray]:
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
    return [np.where(ids[row] == link, row, NONE) for row, link in zip(rows, links, strict=True)]
