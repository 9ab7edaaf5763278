"""The in-memory DuckDB databases of this process: one runs queries, and one only plans them."""

import os
import secrets
import tempfile
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import duckdb

from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import cores

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}
# The planner's tables are empty, so it must not draw conclusions from their contents. These steps
# of DuckDB's optimiser only simplify filters and move them towards the tables.
_PLANNER_STEPS = (
    "cte_filter_pusher",
    "cte_inlining",
    "expression_rewriter",
    "filter_pullup",
    "filter_pushdown",
)


class _Databases:
    """The two databases, and each thread's connection to the one that runs queries."""

    def __init__(self) -> None:
        # DuckDB makes this folder only if a join or a sort outgrows the memory.
        spill = Path(tempfile.gettempdir(), f"camels-lake-sql-{secrets.token_hex(8)}")
        resources = {"memory_limit": f"{memory.budget}B", "temp_directory": str(spill)}
        self.main = duckdb.connect(config=_SETTINGS | resources | {"threads": cores()})
        self.planner = duckdb.connect(config=_SETTINGS | {"threads": 1})
        steps = self.planner.sql("SELECT name FROM duckdb_optimizers()").fetchall()
        unwanted = ",".join(name for (name,) in steps if name not in _PLANNER_STEPS)
        self.planner.sql(f"SET disabled_optimizers = '{unwanted}'")
        self.this_thread = threading.local()


@cache
def _databases(process: int) -> _Databases:
    """Return the databases for a process ID: a forked child needs its own."""
    return _Databases()


def query_connection() -> duckdb.DuckDBPyConnection:
    """Return the calling thread's connection. Only relations of one connection can be joined."""
    databases = _databases(os.getpid())
    if not hasattr(databases.this_thread, "connection"):
        databases.this_thread.connection = databases.main.cursor()
    return databases.this_thread.connection


def planner_connection() -> duckdb.DuckDBPyConnection:
    """Return a new connection to the planner, whose temporary tables are its own."""
    return _databases(os.getpid()).planner.cursor()


def relation_over(
    connection: duckdb.DuckDBPyConnection, query: str, tables: Mapping[str, object]
) -> duckdb.DuckDBPyRelation:
    """Return the relation of a query that may name the Python objects in `tables`.

    DuckDB looks for unknown tables among its caller's variables, so the call is made where those
    are exactly `tables`. Unlike a registered table, each is then freed with the relation.
    """
    return eval("_sql(_query)", {**tables, "_sql": connection.sql, "_query": query})
