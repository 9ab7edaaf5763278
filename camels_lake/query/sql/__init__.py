"""Catalogs and runs as tables for DuckDB and Polars. These modules need the extra `sql`."""

from camels_lake.errors import require_extra


def require_sql() -> None:
    """Raise a MissingExtraError, which says what to install, unless the extra `sql` is there."""
    require_extra("sql", "Querying with SQL or Polars", "duckdb", "polars", "pyarrow")
