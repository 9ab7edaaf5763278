"""The table `runs`, which has a row of labels and parameters for each selected run."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from camels_lake.query.coordinates import box_coordinates
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sql.names import column_names

RUNS = "runs"
_ORDER = "run_order"


def arrow_values(values: np.ndarray) -> pa.Array:
    """Return values as an Arrow array, with NULL for NaN.

    DuckDB and Polars both rank NaN above every number, so it would pass a cut such as `> 1e13`.
    """
    has_nan = values.dtype.kind == "f" and len(values) and np.isnan(values.min())
    return pa.array(values, mask=np.isnan(values) if has_nan else None)


def run_labels(selection: Selection) -> dict[str, np.ndarray]:
    """Return the suite, volume, name and set of each of a selection's runs."""
    runs = selection.runs
    labels = {
        "suite": [selection.suite] * len(runs),
        "volume": [selection.volume] * len(runs),
        "run": [run.name for run in runs],
        "set": [run.set for run in runs],
    }
    return {name: np.array(values) for name, values in labels.items()}


def run_parameters(selection: Selection) -> dict[str, np.ndarray]:
    """Return all else that results carry along `run`: the seed and the parameters."""
    return {
        name: coordinate.values
        for name, coordinate in box_coordinates(selection).items()
        if coordinate.dims == ("run",) and name not in ("run", "set")
    }


def runs_table(selections: Sequence[Selection]) -> pa.Table:
    """Return the runs of some selections. A parameter that a run or its suite lacks is NULL.

    `run_order` numbers the rows, since sorting the names would put SB35_10 before SB35_2.
    """
    parts, first = [], 0
    for selection in selections:
        order = {_ORDER: first + np.arange(len(selection.runs))}
        columns = run_labels(selection) | order | run_parameters(selection)
        parts.append(pa.table({name: arrow_values(values) for name, values in columns.items()}))
        first += len(selection.runs)
    table = pa.concat_tables(parts, promote_options="permissive")
    return table.rename_columns(list(column_names(table.column_names).values()))
