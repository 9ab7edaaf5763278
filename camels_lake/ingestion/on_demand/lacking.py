"""Which of some wanted columns a lake cannot read now, although its source has them."""

import re

from camels_lake.box.particles.membership import SUBFIND, membership_is_current, membership_obstacle
from camels_lake.box.reader import BoxReader
from camels_lake.schema.column_choice import ColumnChoice, column_names
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.store.freed_columns import unreadable_columns
from camels_lake.store.manifest import CELL_OFFSETS, SOURCE_ROW


def lacking_columns(
    reader: BoxReader, product: str, columns: frozenset[str]
) -> frozenset[str] | None:
    """Return the columns to fetch of a product, or None if nothing has to be.

    The empty set asks for the header alone. Nothing is fetched here.
    """
    stored = reader.peek_product(product)
    if product == MEMBERS:
        return None if stored and not stored.dropped and _has_members(reader) else frozenset()
    if product == SNAPSHOT:
        return _lacking_particle_columns(reader, columns)
    if stored is None or stored.dropped:
        return columns
    if stored.complete:
        return None
    tables = reader.table_manifest(product).tables
    left_out = {
        name: list(filter(table.is_left_out, table.source_fields)) for name, table in tables.items()
    }
    choice = ColumnChoice(columns)
    wanted = (name for name in column_names(left_out) if choice.reads(*name.split("/", 1)))
    return frozenset(wanted) or None


def _has_members(reader: BoxReader) -> bool:
    """Return whether the stored halo membership is that of the stored snapshot and catalog."""
    reader = reader.with_supplier(None).without_recording()
    has_inputs = reader.peek_product(SNAPSHOT) and reader.peek_product(SUBFIND)
    return bool(has_inputs) and not membership_obstacle(reader) and membership_is_current(reader)


def _lacking_particle_columns(reader: BoxReader, columns: frozenset[str]) -> frozenset[str] | None:
    """Return `lacking_columns` of a snapshot, among which are those that were freed."""
    if stored := reader.peek_product(SNAPSHOT):
        return (columns and unreadable_columns(stored, reader.manifest, columns)) or None
    # The lake's own arrays, such as `source_row`, come with the positions.
    return frozenset(re.sub(f"/({SOURCE_ROW}|{CELL_OFFSETS})$", "/Coordinates", c) for c in columns)
