"""Learning from DuckDB's plan of a query which filters it puts on each catalog.

DuckDB hands a Python table no lower limit on a floating-point column, since NaN passes that in its
SQL. But a mass cut is just that. So the query is also planned on empty native tables with the same
columns, where DuckDB moves all such filters into the scans, and its EXPLAIN lists them.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from camels_lake.errors import UsageError
from camels_lake.query.sql.catalog_table import CatalogTable
from camels_lake.query.sql.databases import planner_connection, relation_over
from camels_lake.query.sql.pushdown import BoxTest, Pushdown
from camels_lake.where import parse

_STRING = r"'(?:[^']|'')*'"
_COMPARISON = re.compile(r'\("?(\w+)"? (<=|>=|<|>|=) (-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)\)')
_CONNECTIVES = re.compile(r"(?:[()]| AND | OR )*")
# What may stand between the columns and strings of a test of boxes. A plan does not show the types
# of its numbers, so arithmetic might mean something else when it is read again.
_PLAIN_TEST = re.compile(
    r'(?:[(),"<>=!~ ]|-?\d[\d.]*+|AND|OR|NOT|IN|IS|NULL|prefix|suffix|contains|starts_with)*'
)


def scan_filters(plan: str) -> dict[str, list[str]]:
    """Return the filters, as SQL, that all the scans of each table share in a plan's JSON."""
    shared: dict[str, list[str]] = {}
    for scan in _scans(json.loads(plan)):
        table, filters = scan["Table"].rpartition(".")[2], scan.get("Filters", [])
        filters = [filters] if isinstance(filters, str) else filters
        shared[table] = [text for text in shared.get(table, filters) if text in filters]
    return shared


def _scans(nodes: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the description of each scan of a native table, in or below some nodes of a plan."""
    for node in nodes:
        if "Table" in node["extra_info"]:
            yield node["extra_info"]
        yield from _scans(node["children"])


def pushdown_of(filters: list[str], table: CatalogTable) -> Pushdown:
    """Return what a scan's filters say about boxes and chunks. Any other filter is ignored."""
    pushdown = Pushdown()
    for text in filters:
        # An optional filter holds like any other, but DuckDB tests it again after the scan.
        text = text.removeprefix("optional: ")
        unquoted = re.sub(_STRING, "", text)
        words = set(re.findall(r"\w+", unquoted))
        names = tuple(name for name in table.schema.names if name in words)
        rest = re.sub(
            r"\w+", lambda word: "" if word[0] in table.box_columns else word[0], unquoted
        )
        if condition := _as_condition(text, names):
            pushdown &= Pushdown((condition,))
        elif names and table.box_columns.issuperset(names) and _PLAIN_TEST.fullmatch(rest):
            pushdown &= Pushdown(box_tests=(BoxTest(names, partial(_test_boxes, text)),))
    return pushdown


def _as_condition(text: str, columns: tuple[str, ...]) -> str | None:
    """Return a filter in the syntax of `where=`, if it only compares one column with numbers."""
    if len(columns) != 1 or not _CONNECTIVES.fullmatch(_COMPARISON.sub("", text)):
        return None
    text = text.replace(" AND ", " and ").replace(" OR ", " or ")
    condition = _COMPARISON.sub(r"(`\1` \2 \3)", text).replace(" = ", " == ")
    with suppress(UsageError):  # which means that it is too long or too deeply nested
        if parse(condition).names == columns:
            return condition
    return None


def _test_boxes(text: str, boxes: pa.Table) -> np.ndarray:
    """Return whether each box passes a filter, or True for all if that is not valid SQL."""
    query = f"SELECT ({text}) IS TRUE AS passes FROM boxes"
    with planner_connection() as planner, suppress(duckdb.Error):
        relation = relation_over(planner, query, {"boxes": boxes})
        return np.asarray(relation.fetchnumpy()["passes"])
    return np.ones(len(boxes), bool)
