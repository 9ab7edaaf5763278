"""Polars on one Parquet file a run, with the columns and the condition pushed down to the scan."""

import numpy as np
import polars as pl
from clock import compete


def cut(catalogs: str, columns: dict[str, list[str]], by: str, least: float, rows: int) -> dict:
    """Polars numbers the rows of all files together, which gives both a row's run and its ID."""
    names = [name for parts in columns.values() for name in parts]
    scan = pl.scan_parquet(f"{catalogs}/*.parquet", row_index_name="row")
    table = scan.filter(pl.col(by) > least).select("row", *names).collect(engine="streaming")
    fields = {field: np.squeeze(table[parts].to_numpy()) for field, parts in columns.items()}
    return fields | {"id": table["row"].to_numpy() % rows}


compete(globals())
