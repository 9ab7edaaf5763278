"""Handing a table, which is any Dataset over `row`, to pandas, Parquet and CSV."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.errors import UsageError, check_flags
from camels_lake.export.files import atomic_output
from camels_lake.schema.products import ROW
from camels_lake.store.manifest import BLOCK_ROWS

if TYPE_CHECKING:
    import pyarrow as pa

_FEWEST_ROWS = 1 << 16  # of a block, so that a table of many small boxes takes few steps
_DESCRIPTIONS = ("units", "long_name")


def to_pandas(table: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    """Compute a table, such as `Lake.catalog` gives, into a DataFrame with the same rows.

    Coordinates come first, and each component has its own column, as in `GroupPos[x]`. Types are
    kept, so 64-bit IDs are exact. `attrs` has the table's, and `units` and `long_name` by column.
    """
    table = _checked(table)
    columns = _columns(table.compute())
    frame = pd.DataFrame({name: column.values for name, column in columns.items()})
    frame.attrs = _attrs(table, columns)
    return frame


def to_parquet(
    table: xr.Dataset | xr.DataArray, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Write the columns of `to_pandas` to one Parquet file, holding a block of rows at a time.

    Each field's metadata has its `units` and `long_name`, and `pandas.read_parquet` restores
    `attrs`. The file appears whole or not at all, and replaces another only with `overwrite`.
    """
    from pyarrow.parquet import ParquetWriter

    _write(ParquetWriter, table, path, overwrite)


def to_csv(table: xr.Dataset, path: Path, *, overwrite: bool = False) -> None:
    """The same as `to_parquet`, in a format that has no room for units."""
    from pyarrow.csv import CSVWriter

    _write(CSVWriter, table, path, overwrite)


def _write(writer: Any, table: Any, path: str | os.PathLike[str], overwrite: bool) -> None:
    import pyarrow as pa

    check_flags({"overwrite": overwrite}, "overwrite")
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise UsageError("A table is saved to a path on this machine.")
    table = _checked(table)
    schema = _schema(table)
    target = Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises for a ~camels/
    with atomic_output(target, overwrite) as draft, writer(str(draft), schema) as file:
        for rows in _blocks(table):
            columns = _columns(table.isel({ROW: rows}).compute()).values()
            file.write_table(pa.table([column.values for column in columns], schema=schema))


def _checked(table: Any) -> xr.Dataset:
    if isinstance(table, xr.DataArray):
        table = table.to_dataset(name="value" if table.name is None else table.name)
    if not isinstance(table, xr.Dataset) or ROW not in table.dims:
        found = f"one over {tuple(table.dims)}" if isinstance(table, xr.Dataset) else type(table)
        raise UsageError(f"A table is a Dataset over `row`, such as catalog gives, not {found}.")
    for name, variable in table.data_vars.items():
        if variable.ndim and ROW not in variable.dims:
            raise UsageError(f"{name} does not lie along `row`. Leave it out with drop_vars.")
    return table


def _columns(table: xr.Dataset) -> dict[str, xr.Variable]:
    columns = {}
    for name in (*table.coords, *table.data_vars):
        variable = table.variables[name]
        if not variable.ndim:
            variable = variable.set_dims({ROW: table.sizes[ROW]})
        if ROW not in variable.dims:
            continue  # it names components
        others = [dim for dim in variable.dims if dim != ROW]
        for place in np.ndindex(*(table.sizes[dim] for dim in others)):
            index = dict(zip(others, place, strict=True))
            title = str(name) + "".join(f"[{table[dim].values[n]}]" for dim, n in index.items())
            if title in columns:
                raise UsageError(f"The table has {title} twice. Leave one out.")
            columns[title] = variable.isel(index)
    return columns


def _attrs(table: xr.Dataset, columns: dict[str, xr.Variable]) -> dict[Any, Any]:
    """In plain Python, since pandas compares them and saves them as JSON."""
    plain = {word: np.asarray(value).tolist() for word, value in table.attrs.items()}
    return plain | {
        word: {name: column.attrs[word] for name, column in columns.items() if word in column.attrs}
        for word in _DESCRIPTIONS
    }


def _schema(table: xr.Dataset) -> "pa.Schema":
    import pyarrow as pa

    columns = _columns(table.isel({ROW: slice(0)}))
    fields = [
        pa.field(
            name,
            pa.string() if column.dtype.kind in "OUT" else pa.from_numpy_dtype(column.dtype),
            metadata={w: str(column.attrs[w]) for w in _DESCRIPTIONS if w in column.attrs},
        )
        for name, column in columns.items()
    ]
    return pa.schema(fields, {"PANDAS_ATTRS": json.dumps(_attrs(table, columns), default=str)})


def _blocks(table: xr.Dataset) -> Iterator[slice]:
    """Whole chunks of a lazy table, so that none is computed twice."""
    rows = table.sizes[ROW]
    chunked = (v.chunksizes[ROW] for v in table.variables.values() if ROW in v.chunksizes)
    heights = max(chunked, key=len, default=[BLOCK_ROWS] * -(-rows // BLOCK_ROWS))
    start = 0
    for stop in itertools.accumulate(heights):
        if stop - start >= _FEWEST_ROWS or start < rows <= stop:
            yield slice(start, stop)
            start = stop
