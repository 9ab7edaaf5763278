"""A query in SQL over the tables of some selections, as a lazy DuckDB relation."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import get_args

import duckdb
import pyarrow as pa

from camels_lake.errors import UsageError, check_choice, short_repr, unknown_name
from camels_lake.query.provenance.recording import query_provenance
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sql.catalog_table import CatalogTable
from camels_lake.query.sql.columns import component_labels
from camels_lake.query.sql.databases import planner_connection, query_connection, relation_over
from camels_lake.query.sql.duckdb_dataset import CatalogDataset
from camels_lake.query.sql.duckdb_plan import pushdown_of, scan_filters
from camels_lake.query.sql.names import plain_name
from camels_lake.query.sql.runs import RUNS, run_parameters, runs_table
from camels_lake.results.provenance.record import Provenance
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import UNIT_SYSTEMS, Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.photometry import band_units
from camels_lake.schema.products import SNAPSHOT
from camels_lake.schema.zooms import CONTAMINATION, IS_TARGET

_TABLES = RUNS, *CATALOG_KINDS
_LINKED_KINDS = {"halos": "subhalos", "subhalos": "halos"}
_UNKNOWN_TABLE = re.compile(r'Table with name "?(.+?)"? does not exist')
# What DuckDB says in place of that for the inner name of `WITH halos AS (FROM halos ...)`.
_REDEFINED_TABLE = re.compile(r'Circular reference to CTE "(\w+)"')
_UNKNOWN_COLUMN = re.compile(r'(?:Referenced column|does not have a column named) "?(\w+)')
_COMPONENT = re.compile(r"\b(?:Group|Subhalo)\w+\[", re.IGNORECASE)


class SqlQuery:
    """A query, and the tables that it names.

    Attributes
    ----------
    listed
        The selected boxes.
    catalogs
        The catalogs that the query names, by kind. No other has been opened.
    """

    def __init__(
        self,
        listed: SelectionList,
        query: str,
        tables: Mapping[str, object] | None,
        units: Units,
        missing: Missing,
    ) -> None:
        """Open the tables that the query names, and plan it. Reads no rows.

        `tables` are the user's own. Raises `UsageError` unless the text is one SELECT statement.
        """
        check_choice("units", units, UNIT_SYSTEMS)
        check_choice("missing", missing, get_args(Missing))
        if not isinstance(tables, Mapping | None):
            raise UsageError(
                f"tables= is a dictionary of tables by name, not {short_repr(tables)}."
            )
        self.listed, self._units, self._missing = listed, units, missing
        self._query, self._user_tables = query, dict(tables or {})
        self.catalogs: dict[str, CatalogTable] = {}
        self._runs: pa.Table | None = None
        self._extra_fields: dict[str, list[str]] = {}
        self._filters: dict[str, list[str]] = {}
        with planner_connection() as planner:
            self._text, can_plan = _as_subquery(planner, query)
            self._open_named_tables(planner)
            if can_plan:
                with suppress(duckdb.Error):  # which `relation` raises again
                    explain = f"EXPLAIN (FORMAT JSON) {self._text}"
                    [(_, plan)] = relation_over(planner, explain, self._user_tables).fetchall()
                    self._filters = scan_filters(plan)

    def _open_named_tables(self, planner: duckdb.DuckDBPyConnection) -> None:
        """Give the planner an empty copy of each table, and each extra column, that it misses.

        So DuckDB itself decides which words of the query are tables, and which are columns.
        """
        while True:
            try:
                relation_over(planner, self._text, self._user_tables)
                return
            except duckdb.Error as error:
                message = str(error)
            table = _UNKNOWN_TABLE.search(message) or _REDEFINED_TABLE.search(message)
            column = _UNKNOWN_COLUMN.search(message)
            opened = self._open_table(table[1].lower()) if table else {}
            opened |= self._add_column(column[1]) if column else {}
            if not opened:
                return
            for name, schema in opened.items():
                create = f"CREATE OR REPLACE TEMPORARY TABLE {name} AS FROM _empty"
                relation_over(planner, create, {"_empty": schema.empty_table()})

    def _open_table(self, name: str) -> dict[str, pa.Schema]:
        """Open the lake's table of this name if there is one, and return its schema by its name."""
        if name == RUNS and self._runs is None:
            self._runs = runs_table(self.listed.parts)
            return {name: self._runs.schema}
        if name in CATALOG_KINDS and name not in self.catalogs:
            return {name: self._open_catalog(name)}
        return {}

    def _open_catalog(self, kind: str) -> pa.Schema:
        """Open a catalog with the extra fields that it has so far, and return its schema."""
        extra_fields = self._extra_fields.setdefault(kind, [])
        table = CatalogTable(self.listed, kind, self._units, self._missing, extra_fields)
        self.catalogs[kind] = table
        return table.schema

    def _add_column(self, name: str) -> dict[str, pa.Schema]:
        """Add a column to each open catalog that can have it, and return their new schemas."""
        schemas = {}
        for kind, extra_fields in self._extra_fields.items():
            field = _extra_field(self.listed.parts, kind, name)
            if field and field not in extra_fields:
                extra_fields.append(field)
                schemas[kind] = self._open_catalog(kind)
        return schemas

    @property
    def provenance(self) -> Provenance:
        """The record of the query, and of the catalogs that it names."""
        products = {CATALOG_KINDS[kind].product for kind in self.catalogs}
        needs = sorted({product for table in self.catalogs.values() for product in table.products})
        # The twin that supplies a box depends on the product that is needed.
        parts = self.listed.parts
        selections = [part.requiring((product,)) for part in parts for product in sorted(products)]
        options = {"query": self._query, "units": self._units, "missing": self._missing}
        # A run's parameters may come from the headers of these.
        read = needs if self._runs is None else (*needs, SNAPSHOT, "subfind")
        return query_provenance(selections or parts, "sql", options, read)

    def relation(self) -> duckdb.DuckDBPyRelation:
        """Return the query's relation. Raises `UsageError` if DuckDB finds a mistake in it."""
        sources: dict[str, object] = {
            kind: CatalogDataset(table, pushdown_of(self._filters.get(kind, []), table))
            for kind, table in self.catalogs.items()
        }
        if self._runs is not None:
            sources[RUNS] = self._without_dropped_runs(self._runs)
        # The catalogs lack rows that this query does not need, so no other may see their names.
        definitions = ", ".join(f"{name} AS NOT MATERIALIZED (FROM _{name})" for name in sources)
        text = f"WITH {definitions} {self._text}" if sources else self._text
        tables = self._user_tables | {f"_{name}": source for name, source in sources.items()}
        try:
            return relation_over(query_connection(), text, tables)
        except duckdb.Error as error:
            raise self._mistake(str(error)) from None

    def _without_dropped_runs(self, runs: pa.Table) -> pa.Table:
        """Return `runs` less those that `missing="drop"` took from any of the query's catalogs.

        A left join would show them as runs without halos.
        """
        if self._missing != "drop" or not self.catalogs:
            return runs
        kept = set.intersection(*(table.run_keys() for table in self.catalogs.values()))
        return runs.filter([run.key in kept for part in self.listed.parts for run in part.runs])

    def _mistake(self, message: str) -> UsageError:
        """Return the error for DuckDB's message about a query, with advice on the lake's names."""
        if table := _UNKNOWN_TABLE.search(message):
            if table[1].lower() in _TABLES:
                return UsageError(f"Name the table {table[1]} without a schema or database.")
            return UsageError(unknown_name("table", table[1], [*_TABLES, *self._user_tables]))
        if _COMPONENT.search(self._text):
            message += "\nEach component is a column, such as GroupPos_x or SubhaloMassType_stars."
        return UsageError(message)


def _as_subquery(planner: duckdb.DuckDBPyConnection, query: str) -> tuple[str, bool]:
    """Return a query in a form to which tables can be prefixed, and whether it can be planned.

    A PIVOT cannot, since its columns depend on the data. Raises `UsageError` unless the text is
    one statement that only reads.
    """
    if not isinstance(query, str):
        raise UsageError(f"A query is text such as 'select * from runs', not {short_repr(query)}.")
    query = query.removeprefix("\ufeff")
    try:
        kinds = [statement.type for statement in planner.extract_statements(query)]
    except (duckdb.Error, UnicodeError) as error:
        raise UsageError(str(error)) from None
    if kinds not in ([duckdb.StatementType.SELECT], [duckdb.StatementType.MULTI]):
        found = ", ".join(kind.name for kind in kinds) or "no statement"
        raise UsageError(
            f"A query is one SELECT statement, but this has {found}. To save a result, use the "
            "relation's write_parquet, or the command's -o."
        )
    text = bytearray(query.encode())
    for position, _ in duckdb.tokenize(query):
        if text[position] == ord(";"):
            text[position] = ord(" ")
    return f"FROM (\n{text.decode()}\n)", kinds == [duckdb.StatementType.SELECT]


def _extra_field(selections: Sequence[Selection], kind: str, name: str) -> str | None:
    """Return the field that a column's name stands for, if `catalog` has it without storing it."""
    fields = ["a", "h", *(field for selection in selections for field in run_parameters(selection))]
    if kind != "halos":
        fields.append("is_central")
    if kind in _LINKED_KINDS:
        if band_units(name):
            return name
        fields += [IS_TARGET, CONTAMINATION]
        for field, spec in CATALOG_KINDS[_LINKED_KINDS[kind]].fields.items():
            labels = component_labels(field, None) if spec.width > 1 else []
            fields += [f"{field}[{label}]" for label in labels] or [field]
    return next((field for field in fields if plain_name(field).lower() == name.lower()), None)
