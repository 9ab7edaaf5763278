"""Fingerprints of a box's stored columns and formulas, which change when their values would.

Kept results are found by these for ever. So a rule that format 1 lacked adds to a fingerprint only
where it changes the values, and all other fingerprints stay as they were.
"""

from functools import cache

import msgspec
import numpy as np

from camels_lake.box.physics import HYDROGEN_TABLES
from camels_lake.schema.codes import Code, element_columns, is_signed_32_bit_id
from camels_lake.schema.fields import SPELLINGS, quantity_of
from camels_lake.schema.halos import MOST_BOUND_ID, SUBHALO_COUNT, halo_quantity
from camels_lake.schema.header import Header
from camels_lake.store.manifest import ParticleTable, SnapshotManifest, TableContents
from camels_lake.store.records import fingerprint
from camels_lake.store.tables.packed_tables import PackedField

_PHYSICS_VERSION = 1  # raise it when a built-in formula changes
# Redshift space and stellar ages combine these fields with the history of the expansion.
_READ_WITH_EXPANSION = "Velocities", *(item.field for item in SPELLINGS["FormationScaleFactor"])


class _SpelledColumn(msgspec.Struct):
    """A `FieldSpelling` in the form that is fingerprinted, with a column number for its element."""

    field: str
    column: int | None
    floor: float


def formula_fingerprint(field: str) -> str:
    """Return the fingerprint of everything that defines a built-in derived field."""
    spellings = [
        _SpelledColumn(
            item.field,
            element_columns(item.field).index(item.element) if item.element else None,
            item.floor,
        )
        for item in SPELLINGS.get(field, ())
    ]
    return fingerprint((_PHYSICS_VERSION, quantity_of(field), spellings or None, HYDROGEN_TABLES))


def header_fingerprint(manifest: SnapshotManifest) -> str:
    """Return the fingerprint of a snapshot's header and attributes."""
    # Format 1 had OmegaLambda only as an attribute. `_reading_rules` adds it where it counts.
    flat = {key: value for key, value in manifest.header.cosmology.items() if key != "OmegaLambda"}
    header = msgspec.structs.replace(manifest.header, cosmology=flat)
    return fingerprint([header, manifest.attributes])


def particle_fingerprint(
    manifest: SnapshotManifest, code: Code, name: str, *, corrected: bool = True
) -> str:
    """Return the fingerprint of a type's list of fields, or of a column like "PartType0/Masses".

    It is "not ingested" for a column that only the source has, and "absent" for one that it lacks
    too. It is "zero" if the simulation `code` has a rule for that lack. Without `corrected`, an
    abundance has the fingerprint of its stored values, as in format 1.
    """
    particle_type, _, field = name.partition("/")
    table = manifest.tables.get(particle_type)
    if not field:
        return fingerprint(table.fields if table else sorted(manifest.fields))
    if table and field in table.arrays:
        rules = _reading_rules(manifest.header, code, table, field, corrected)
        return fingerprint([table.arrays[field].fingerprint, rules])
    if table and field in table.source_fields:
        return "not ingested"
    return "zero" if table and field in code.zero_inputs else "absent"


def _reading_rules(
    header: Header, code: Code, table: ParticleTable, field: str, corrected: bool
) -> list[object]:
    """Return everything that decides how a column's stored values are read."""
    attributes = table.attributes.get(field)
    rules: list[object] = [attributes, code.quantity(field, attributes or {}, header.frame)]
    if corrected and (correction := code.formula(field, table.source_fields)):
        rules.append(correction)
    if is_signed_32_bit_id(field, table.arrays[field].dtype):
        rules.append("unsigned")
    if field in _READ_WITH_EXPANSION and "OmegaLambda" in header.cosmology:
        rules.append("curved")
    return rules


def table_fingerprint(manifest: TableContents, name: str) -> str:
    """Return the fingerprint of part of a product other than the snapshot.

    `name` is "" for its header, "Group/" for the source's list of a table's fields, or
    "Group/GroupPos". A field that only the source has gives "not ingested", and one that it lacks
    too gives "absent".
    """
    table, _, field = name.partition("/")
    if not table:
        return fingerprint([manifest.header, [*manifest.outputs.items()], [*manifest.tables]])
    stored = manifest.tables.get(table)
    if not field:
        return fingerprint(list(stored.source_fields) if stored else [])
    if stored and stored.is_left_out(field):
        return "not ingested"
    fields = stored.fields if stored else {}
    # Format 1's results took an FoF-only catalog for one without galaxies, and misread signed IDs.
    if field not in fields:
        return "not searched" if table == "Subhalo" and is_fof_only(manifest) else "absent"
    is_signed = field == MOST_BOUND_ID and _may_have_negative_ids(fields[field])
    suffix = "unsigned" if is_signed else ""
    return fields[field].fingerprint + _quantity_fingerprint(field) + suffix


@cache
def _quantity_fingerprint(field: str) -> str:
    """Return a short fingerprint of how a catalog's field converts between unit systems.

    If a field's unit is corrected, this outdates the results that were computed with the old one.
    """
    return fingerprint(halo_quantity(field))[:8]


def is_fof_only(catalog: TableContents) -> bool:
    """Return whether a Subfind product has groups, but comes from a run of FoF without Subfind."""
    groups, subhalos = catalog.tables["Group"], catalog.tables["Subhalo"]
    return not subhalos.rows and groups.rows > 0 and SUBHALO_COUNT not in groups.source_fields


def _may_have_negative_ids(field: PackedField) -> bool:
    """Return whether a field of IDs is int32, and its bounds do not rule out negative values."""
    if np.dtype(field.dtype) != np.int32:
        return False
    return not field.bounds or bool(np.frombuffer(field.bounds, np.int32).min() < 0)
