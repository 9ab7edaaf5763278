"""Printing and saving the result of a query in SQL. This module needs the extra `sql`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from camels_lake.errors import LakeError, counted
from camels_lake.export.files import output_with_sidecar
from camels_lake.export.text_tables import aligned_table
from camels_lake.query.sql.duckdb_query import SqlQuery
from camels_lake.results.provenance.record import ATTRIBUTE

# DuckDB gives only the text of an error that was raised while it read a Python table.
_OWN_ERROR = re.compile(r"(?:failed: |^camels_lake[\w.]*\.)\w+Error: (.*)", re.MULTILINE)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Turn DuckDB's errors inside the block into a LakeError, without any traceback in its text."""
    try:
        yield
    except duckdb.Error as error:
        if str(error).rstrip().endswith("\nKeyboardInterrupt"):
            raise KeyboardInterrupt from None
        own = _OWN_ERROR.findall(str(error))
        raise LakeError(own[-1] if own else str(error)) from error


def as_text(query: SqlQuery, most_rows: int) -> str:
    """Run a query, and return its first rows as a table of text. A list of columns is not cut."""
    relation = query.relation()
    is_description = relation.columns[:2] == ["column_name", "column_type"]
    with _plain_errors():
        rows = (relation if is_description else relation.limit(most_rows + 1)).fetchall()
    shown = rows if is_description else rows[:most_rows]
    table = aligned_table([relation.columns, *shown])
    if len(shown) < len(rows):
        return f"{table}\nThese are the first {most_rows} rows; -o saves them all."
    return f"{table}\n{counted(len(rows), 'row')}."


def save_result(query: SqlQuery, path: Path, overwrite: bool) -> int:
    """Run a query, write its rows as they come, and return their number.

    The file is Parquet if `path` ends in .parquet, and otherwise CSV. It appears whole or not at
    all, and an existing one raises a UsageError unless `overwrite`.
    """
    relation = query.relation()
    options, provenance = "FORMAT csv, HEADER", query.provenance.text
    if path.suffix == ".parquet":
        options = f"FORMAT parquet, KV_METADATA {{{ATTRIBUTE}: {_quoted(_as_ascii(provenance))}}}"
        provenance = ""  # so it needs no file of its own
    with output_with_sidecar(path, overwrite, provenance) as draft, _plain_errors():
        copy = f"COPY _result TO {_quoted(str(draft))} ({options})"
        written = relation.query("_result", copy)
        assert written is not None
        [(count,)] = written.fetchall()
    return int(count)


def _as_ascii(provenance: str) -> str:
    """Return JSON with escapes for all but ASCII, to which DuckDB would add its own."""
    return json.dumps(json.loads(provenance))


def _quoted(text: str) -> str:
    """Return text as a string in SQL."""
    return "'" + text.replace("'", "''") + "'"
