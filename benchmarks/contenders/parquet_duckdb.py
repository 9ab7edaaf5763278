"""DuckDB on one Parquet file a run, with the columns and the condition pushed down to the scan."""

from collections.abc import Callable

import duckdb
import numpy as np
from clock import compete, in_order_of_runs

CONNECTION = duckdb.connect()


def cut(catalogs: str, columns: dict[str, list[str]], by: str, least: float, rows: int) -> dict:
    """The threshold has the column's own type, so that DuckDB need not convert the column."""
    names = ", ".join(name for parts in columns.values() for name in parts)
    table = CONNECTION.sql(
        f"select file_index, file_row_number, {names} "
        f"from read_parquet('{catalogs}/*.parquet') where {by} > {least}::float"
    ).fetchnumpy()
    fields = {
        field: np.squeeze(np.stack([table[name] for name in parts], axis=1))
        for field, parts in columns.items()
    }
    return fields | {"id": table["file_row_number"]}


def sql(catalogs: str, query: str, runs: int) -> Callable:
    """The files' footers stay in memory between tries, and rows may come in any order."""
    CONNECTION.sql("set parquet_metadata_cache = true; set preserve_insertion_order = false")
    files = [f"{catalogs}/{run:04d}.parquet" for run in range(runs)]
    table = CONNECTION.sql(query.replace("from halos", f"from read_parquet({files})")).fetchnumpy()
    return lambda: in_order_of_runs(table)


compete(globals())
