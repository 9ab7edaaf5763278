"""Putting merger trees of any kind into the layout that `schema/trees.py` describes."""

from collections.abc import Callable

import numpy as np

from camels_lake.errors import SourceError
from camels_lake.schema.trees import BRANCHES, EXTENDED, INDEX, NO_NODE, NODES, OUTPUTS, STEPS
from camels_lake.sources.files import FileSet
from camels_lake.sources.reader_output import LazyField, SourceForest, TableFields, TableSet

# A branch is a few dozen rows, so short chunks waste less of each read. The rows of STEPS are small
# and compress well, so its chunks are longer.
_CHUNK_ROWS = {NODES: 1 << 10, STEPS: 1 << 15}


def read_forest(read: Callable[[FileSet], SourceForest], files: FileSet) -> TableSet:
    """Read a run's merger trees with `read`, check their links, and return the tables to store.

    The nodes are reordered branch by branch, and the tables that index them are built, as
    `schema/trees.py` describes. Links that do not form trees raise `SourceError`.
    """
    # This kernel is imported only when there are trees to convert.
    from camels_lake.kernels.halos.branches import order_by_branch

    forest = read(files)
    labels, outputs = np.unique(forest.output_labels, return_inverse=True)
    outputs = outputs.astype(np.min_scalar_type(len(labels)))
    by_id = np.argsort(forest.ids, kind="stable")
    index = by_id[np.argsort(outputs[by_id], kind="stable")]
    _check_links(forest, index)
    # Roots go latest first, then in the catalog's order, which keeps the largest trees together.
    roots = index[forest.descendant[index] == NO_NODE]
    roots = roots[np.argsort(-outputs[roots].astype(int), kind="stable")]
    order, heads, descendant_rows = order_by_branch(roots, forest.descendant, forest.progenitor)
    rows = np.empty_like(order)
    rows[order] = np.arange(len(order))
    ends = np.append(heads, len(order))
    stops, counts = ends[1:].repeat(np.diff(ends)), np.bincount(outputs)
    ids = forest.ids[index]
    tables: dict[str, TableFields] = {
        NODES: {name: _reordered(values, order) for name, values in forest.fields.items()},
        STEPS: {"output": outputs[order], "source_row": order},
        INDEX: {"id": ids, "row": rows[index], "stop": stops[rows[index]]},
        BRANCHES: {"head": heads, "descendant": descendant_rows},
        OUTPUTS: {"label": labels, "nodes": counts, "highest_id": ids[counts.cumsum() - 1]},
    }
    if forest.phantoms is not None:
        tables[STEPS]["phantom"] = forest.phantoms[order]
    if forest.is_extended:
        tables[EXTENDED] = {}
    scale_factors = labels.tolist() if labels.dtype.kind == "f" else []
    return TableSet(forest.header, tables, forest.attributes, scale_factors, chunk_rows=_CHUNK_ROWS)


def _reordered(values: np.ndarray | LazyField, order: np.ndarray) -> LazyField:
    """Return a field with its rows in the given order, computed only when it is written."""
    return LazyField(values.shape, values.dtype, lambda: np.asarray(values).take(order, axis=0))


def _check_links(forest: SourceForest, index: np.ndarray) -> None:
    """Raise `SourceError` unless the nodes have valid IDs and their links form trees.

    `index` sorts the nodes by output and then by ID. Links that pass cannot loop, since each leads
    to a later output.
    """
    labels, descendant, progenitor = forest.output_labels, forest.descendant, forest.progenitor
    repeated = np.zeros(len(index), bool)
    repeated[index[1:]] = (np.diff(forest.ids[index]) == 0) & (np.diff(labels[index]) == 0)
    faults = {
        "has a negative ID or no valid output": (forest.ids < 0) | ~(labels >= 0),
        "is the same object at the same output as another": repeated,
        "has a descendant that is not at a later output": (descendant != NO_NODE)
        & (labels[descendant] <= labels),
        "has a main progenitor whose descendant is another": (progenitor != NO_NODE)
        & (descendant[progenitor] != np.arange(len(index))),
    }
    for fault, rows in faults.items():
        if rows.any():
            raise SourceError(
                f"{forest.path} is damaged: row {rows.argmax():,} {fault}. Copy the trees again."
            )
