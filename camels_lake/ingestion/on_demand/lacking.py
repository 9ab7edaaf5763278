"""Which of some wanted columns a lake cannot read now, although its source has them."""

from camels_lake.box.particles.membership import SUBFIND, membership_is_current, membership_obstacle
from camels_lake.box.reader import BoxReader
from camels_lake.schema.column_choice import ColumnChoice, column_names
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.store.manifest import CELL_OFFSETS, SOURCE_ROW


def lacking_columns(
    reader: BoxReader, product: str, columns: frozenset[str]
) -> frozenset[str] | None:
    """Return the columns to fetch of a product, or None if nothing has to be.

    The empty set asks for the header alone. `reader` must not have a supplier, or it would fetch.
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
    has_inputs = reader.peek_product(SNAPSHOT) and reader.peek_product(SUBFIND)
    return bool(has_inputs) and not membership_obstacle(reader) and membership_is_current(reader)


def real_columns(reader: BoxReader, columns: frozenset[str]) -> frozenset[str]:
    """Return particle columns with the lake's own, such as `source_row`, replaced by the source's.

    Those arrays come with the positions or, for a type that has none, with any field.
    """
    tables = reader.manifest.tables if reader.peek_product(SNAPSHOT) else {}

    def real(column: str) -> str:
        """Return the source's column that brings one column."""
        particle_type, _, field = column.partition("/")
        if field not in (SOURCE_ROW, CELL_OFFSETS):
            return column
        table = tables.get(particle_type)
        if table is None or table.has_positions:
            return f"{particle_type}/Coordinates"
        return f"{particle_type}/{(table.fields or table.source_fields)[0]}"

    return frozenset(map(real, columns))


def _lacking_particle_columns(reader: BoxReader, columns: frozenset[str]) -> frozenset[str] | None:
    """Return `lacking_columns` of a snapshot, among which are those that were freed."""
    stored, columns = reader.peek_product(SNAPSHOT), real_columns(reader, columns)
    if stored is None:
        return columns
    if not columns:
        return None
    manifest = reader.manifest
    tables = {} if stored.dropped else manifest.tables
    readable = column_names({name: table.stored_arrays for name, table in tables.items()})
    choice, code = ColumnChoice(columns).skipping(readable), reader.code
    wanted = {
        name: choice.particle_fields_to_read(name, table.source_fields, code)
        for name, table in manifest.tables.items()
    }
    return column_names(wanted) or None
