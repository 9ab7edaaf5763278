"""Joining what a lake stores of an output with a source that has only some of its files.

Spectra, Rockstar's catalogs, and CMD's maps and grids have a file for each species, table or field,
which users download and delete one by one. A *part* is what one such file becomes.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from camels_lake.schema.header import TableHeader
from camels_lake.schema.products import CMD_PRODUCTS, PRODUCTS
from camels_lake.sources.reader_output import LazyField, TableOutline, TableSet
from camels_lake.store.manifest import TableManifest
from camels_lake.store.storage import Storage
from camels_lake.store.tables.packed_tables import PackedTable
from camels_lake.store.tables.table_reader import PackedTableReader

PRODUCTS_IN_PARTS = "pk", "rockstar", *CMD_PRODUCTS

_Columns = Mapping[str, Iterable[str]]  # the names of the fields of each table


def _part_of(product: str, table: str, field: str) -> str:
    """Return the name of the part to which a table's field belongs."""
    if product in CMD_PRODUCTS:
        return f"{field} ({table})"
    return "binary" if table == "particles" else table  # Rockstar's binary files have both.


def _parts(product: str, columns: _Columns) -> set[str]:
    """Return the names of the parts that some tables' fields make up."""
    return {_part_of(product, table, field) for table in columns for field in columns[table]}


def _select(product: str, columns: _Columns, parts: set[str]) -> dict[str, list[str]]:
    """Return the fields of each table that belong to the given parts, without empty tables."""
    selected = {
        table: [field for field in fields if _part_of(product, table, field) in parts]
        for table, fields in columns.items()
    }
    return {table: fields for table, fields in selected.items() if fields}


def _stored_columns(stored: TableManifest) -> _Columns:
    """Return the names of the fields of each stored table."""
    return {name: table.fields for name, table in stored.tables.items()}


def missing_parts(product: str, stored: TableManifest, source: TableSet) -> set[str]:
    """Return the stored parts that a source lacks. `product` is one of `PRODUCTS_IN_PARTS`."""
    return _parts(product, _stored_columns(stored)) - _parts(product, source.source_fields)


def headers_agree(product: str, one: TableHeader, other: TableHeader) -> bool:
    """Return whether two headers can be of one output: its time, box, cosmology and resolution."""
    first, second = ({"a": h.a, "size": h.size} | h.cosmology for h in (one, other))
    stated = (name for name, value in first.items() if value and second.get(name))
    tolerance = PRODUCTS[product].tolerance
    same_values = all(math.isclose(first[name], second[name], rel_tol=tolerance) for name in stated)
    return same_values and (product == "cmd_grids" or one.totals == other.totals)


def stored_field(storage: Storage, table: PackedTable, name: str) -> LazyField:
    """Return a field of a stored table, which is read from the lake on demand."""
    field, read = table.fields[name], PackedTableReader(storage, table).read
    return LazyField((table.rows, *field.row_shape), np.dtype(field.dtype), partial(read, name))


def with_missing_parts(
    product: str, stored: TableManifest, source: TableSet, storage: Storage
) -> TableSet:
    """Return a copy of `source` that has its `missing_parts` too, read from the lake on demand."""
    missing = _select(product, _stored_columns(stored), missing_parts(product, stored, source))
    tables, chunk_rows = dict(source.tables), dict(source.chunk_rows)
    outlines = dict(source.outlines)
    for name, field_names in missing.items():
        table = stored.tables[name]
        kept = {field: stored_field(storage, table, field) for field in field_names}
        tables[name] = kept | tables.get(name, {})
        chunk_rows.setdefault(name, table.chunk_rows)
        if name in outlines:
            outlines[name] = TableOutline(table.rows, [*kept, *outlines[name].fields])
    old, new = stored.header, source.header
    totals = tuple(sorted(map(int, tables))) if product == "cmd_grids" else old.totals
    header = msgspec.structs.replace(
        old, size=old.size or new.size, cosmology=new.cosmology | old.cosmology, totals=totals
    )
    attributes = stored.attributes | source.attributes
    return replace(
        source,
        header=header,
        tables=tables,
        attributes=attributes,
        chunk_rows=chunk_rows,
        outlines=outlines,
    )


def shared_parts(
    product: str, stored: TableManifest, source: TableSet
) -> tuple[TableManifest, TableSet]:
    """Return copies of a manifest and a source with only the parts that both have, to compare.

    A header depends on which parts there are, so one that agrees with the lake's is replaced by it.
    """
    if product not in PRODUCTS_IN_PARTS or not headers_agree(product, stored.header, source.header):
        return stored, source
    columns = _stored_columns(stored)
    shared = _parts(product, columns) & _parts(product, source.tables)
    stored_tables = {}
    for name, fields in _select(product, columns, shared).items():
        table = stored.tables[name]
        stored_tables[name] = PackedTable.from_fields(
            table.rows, table.chunk_rows, table.dtype_groups, {f: table.fields[f] for f in fields}
        )
    tables = {
        name: {field: source.tables[name][field] for field in fields}
        for name, fields in _select(product, source.tables, shared).items()
    }
    attributes = stored.attributes | {n: a for n, a in source.attributes.items() if n in tables}
    return (
        msgspec.structs.replace(stored, tables=stored_tables),
        replace(source, header=stored.header, tables=tables, attributes=attributes, outlines={}),
    )
