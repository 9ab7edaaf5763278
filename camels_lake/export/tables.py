"""Converting a table, which is any Dataset over `row`, to pandas, Parquet and CSV.

Only Parquet needs PyArrow, which is optional.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.errors import UsageError, check_flags, refusing_unknown_options, require_extra
from camels_lake.export.files import atomic_output, output_with_sidecar
from camels_lake.query.table_boxes import RECORD
from camels_lake.results.provenance.record import ATTRIBUTE, without_provenance
from camels_lake.results.provenance_attributes import provenance_of, provenance_text, record_attrs
from camels_lake.schema.products import ROW
from camels_lake.schema.saved_names import original_name
from camels_lake.store.manifest import BLOCK_ROWS

if TYPE_CHECKING:
    import pyarrow as pa

_MIN_BLOCK_ROWS = 1 << 16  # so that a table of many small boxes is written in few steps
_CSV_CELLS_AT_ONCE = 1 << 18  # each cell is a Python string until its line is joined
_COLUMN_ATTRS = ("units", "long_name")


def to_pandas(table: xr.Dataset | xr.DataArray) -> pd.DataFrame:
    """Convert a table to a pandas DataFrame with the same rows.

    A lazy table is read and computed now, all at once.

    Parameters
    ----------
    table
        Any result over `row`, such as that of `Lake.catalog`.

    Returns
    -------
    pandas.DataFrame
        The coordinates and then the variables, with a column for each component, as in
        `GroupPos[x]`. Types and units are unchanged, so 64-bit IDs are exact. Its `attrs` are the
        table's, plus `units` and `long_name` as dictionaries by column.

    See Also
    --------
    to_parquet : Write the same columns to a file, without holding them all in memory.

    Examples
    --------
    >>> halos = cl.open_lake("demo/lake").sel(set="CV", z=0).catalog("halos", "GroupPos")
    >>> frame = cl.to_pandas(halos)
    >>> frame.columns[-3:].tolist()
    ['GroupPos[x]', 'GroupPos[y]', 'GroupPos[z]']
    >>> frame.attrs["units"]["GroupPos[x]"]
    'cMpc/h'
    """
    table = _as_table(table)
    columns = _flat_columns(table.compute())
    frame = pd.DataFrame({name: column.values for name, column in columns.items()})
    frame.attrs = _frame_attrs(table, columns)
    return frame


@refusing_unknown_options
def to_parquet(
    table: xr.Dataset | xr.DataArray, path: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Write a table to one Parquet file, with the columns of `cl.to_pandas`.

    A lazy table is read and written a block of rows at a time, so it need not fit in memory. The
    file appears whole or not at all. Each column's metadata has its `units` and `long_name`, and
    `pandas.read_parquet` restores `attrs`. The file's metadata has the table's `provenance`. This
    needs the extra `parquet`.

    Parameters
    ----------
    table
        Any result over `row`, such as that of `Lake.catalog`.
    path
        The file to write, on this machine. Its folder is created if necessary.
    overwrite
        Whether to replace a file that is already at `path`.

    Raises
    ------
    ImportError
        If PyArrow is not installed. This is found before any data is read.

    Examples
    --------
    >>> import pandas as pd
    >>> halos = cl.open_lake("demo/lake").sel(set="CV", z=0).catalog("halos", "GroupMass")
    >>> cl.to_parquet(halos, "halos.parquet")
    >>> pd.read_parquet("halos.parquet").attrs["units"]["GroupMass"]
    'Msun/h'
    """
    require_parquet()
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    target, table = _local_path(path, overwrite), _as_table(table)
    schema = _arrow_schema(table)
    with atomic_output(target, overwrite) as draft, ParquetWriter(str(draft), schema) as file:
        for columns in _computed_blocks(table):
            file.write_table(pa.table(columns, schema=schema))


def require_parquet() -> None:
    """Raise a MissingExtraError, which says what to install, unless Parquet can be written."""
    require_extra("parquet", "Writing Parquet", "pyarrow")


def to_csv(table: xr.Dataset, path: Path, *, overwrite: bool = False) -> None:
    """Write the columns of `to_pandas` to a CSV file, a block of rows at a time, without units.

    Each number has enough digits to be read back exactly in its own type. Text is quoted. The file
    appears whole or not at all, and an existing one raises a UsageError unless `overwrite`. The
    table's provenance goes in a JSON file beside it, since readers of CSV allow no comments.
    """
    target, table = _local_path(path, overwrite), _as_table(table)
    names = _flat_columns(table.isel({ROW: slice(0)}))
    step = max(1, _CSV_CELLS_AT_ONCE // max(1, len(names)))
    with (
        output_with_sidecar(target, overwrite, provenance_text(table)) as draft,
        draft.open("w", encoding="utf-8", newline="") as file,
    ):
        file.write(",".join(_quoted(names)) + "\n")
        for columns in _computed_blocks(table):
            for start in range(0, len(columns[0]), step):
                cells = [_csv_cells(column[start : start + step]) for column in columns]
                file.write("\n".join(map(",".join, zip(*cells, strict=True))) + "\n")


def _csv_cells(values: np.ndarray) -> list[str]:
    """Return the CSV text of each value of a column: text quoted, Booleans as true or false."""
    if values.dtype.kind in "OUT":
        return _quoted(values.tolist())
    if values.dtype.kind == "b":
        return np.where(values, "true", "false").tolist()
    return values.astype(str).tolist()


def _quoted(texts: Iterable[object]) -> list[str]:
    """Return each text in double quotes, with any quotes inside it doubled."""
    return ['"' + str(text).replace('"', '""') + '"' for text in texts]


def _local_path(path: object, overwrite: bool) -> Path:
    """Return `path` as a Path, with any leading ~ expanded. The file system is not checked.

    Raises a UsageError if it is a URL or no path, or if `overwrite` is not a Boolean.
    """
    check_flags({"overwrite": overwrite}, "overwrite")
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise UsageError("A table is saved to a path on this machine.")
    # Path.expanduser would raise an error for a folder like ~camels/, which names no user.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _as_table(table: Any) -> xr.Dataset:
    """Return a DataArray or Dataset over `row` as a Dataset; an unnamed array becomes `value`.

    Raises a UsageError for anything else, or if a variable is neither a scalar nor along `row`.
    """
    if isinstance(table, xr.DataArray):
        table = table.to_dataset(name="value" if table.name is None else table.name)
    if not isinstance(table, xr.Dataset) or ROW not in table.dims:
        actual = f"one over {tuple(table.dims)}" if isinstance(table, xr.Dataset) else type(table)
        raise UsageError(f"A table is a Dataset over `row`, such as catalog gives, not {actual}.")
    for name, variable in table.data_vars.items():
        if variable.ndim and ROW not in variable.dims:
            raise UsageError(f"{name} does not lie along `row`. Leave it out with drop_vars.")
    return table


def _flat_columns(table: xr.Dataset) -> dict[str, xr.Variable]:
    """Return a table's coordinates and variables as one-dimensional columns, by name.

    Each component gets a column such as `GroupPos[x]`, and a scalar is repeated in every row.
    Coordinates that only name components are left out. Two columns of the same name raise a
    UsageError.
    """
    columns = {}
    for name in (*table.coords, *table.data_vars):
        variable = table.variables[name]
        if not variable.ndim:
            variable = variable.set_dims({ROW: table.sizes[ROW]})
        if ROW not in variable.dims:
            continue  # this coordinate only names components
        component_dims = [dim for dim in variable.dims if dim != ROW]
        for position in np.ndindex(*(table.sizes[dim] for dim in component_dims)):
            index = dict(zip(component_dims, position, strict=True))
            components = (f"[{table[dim].values[n]}]" for dim, n in index.items())
            title = original_name(name, variable) + "".join(components)
            if title in columns:
                raise UsageError(f"The table has {title} twice. Leave one out.")
            columns[title] = variable.isel(index)
    return columns


def _frame_attrs(table: xr.Dataset, columns: dict[str, xr.Variable]) -> dict[Any, Any]:
    """Return a DataFrame's `attrs`: the table's, plus `units` and `long_name` by column.

    The values are plain Python objects, since pandas compares them and saves them as JSON.
    """
    attrs = {key: np.asarray(value).tolist() for key, value in table.attrs.items()}
    attrs = without_provenance(attrs) | record_attrs(provenance_of(table))
    if "run" in columns and RECORD in columns["run"].attrs:  # for `cl.ensemble.per_run`
        attrs[RECORD] = columns["run"].attrs[RECORD]
    for key in _COLUMN_ATTRS:
        attrs[key] = {name: col.attrs[key] for name, col in columns.items() if key in col.attrs}
    return attrs


def _arrow_schema(table: xr.Dataset) -> "pa.Schema":
    """Return the Arrow schema of a table's flat columns, with their units and long names."""
    import pyarrow as pa

    columns = _flat_columns(table.isel({ROW: slice(0)}))
    fields = [
        pa.field(
            name,
            pa.string() if column.dtype.kind in "OUT" else pa.from_numpy_dtype(column.dtype),
            metadata={key: str(column.attrs[key]) for key in _COLUMN_ATTRS if key in column.attrs},
        )
        for name, column in columns.items()
    ]
    attrs = _frame_attrs(table, columns)
    provenance = {ATTRIBUTE: attrs[ATTRIBUTE]} if ATTRIBUTE in attrs else {}
    return pa.schema(fields, {"PANDAS_ATTRS": json.dumps(attrs, default=str)} | provenance)


def _computed_blocks(table: xr.Dataset) -> Iterator[list[np.ndarray]]:
    """Compute a table a block of rows at a time, and yield each block's flat columns.

    A block is made of whole chunks of a lazy table, so that none is computed twice.
    """
    rows = table.sizes[ROW]
    chunkings = (v.chunksizes[ROW] for v in table.variables.values() if ROW in v.chunksizes)
    chunk_rows = max(chunkings, key=len, default=[BLOCK_ROWS] * -(-rows // BLOCK_ROWS))
    start = 0
    for stop in itertools.accumulate(chunk_rows):
        is_last = start < rows <= stop
        if stop - start >= _MIN_BLOCK_ROWS or is_last:
            block = table.isel({ROW: slice(start, stop)}).compute()
            yield [column.values for column in _flat_columns(block).values()]
            start = stop
