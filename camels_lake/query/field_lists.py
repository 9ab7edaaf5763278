"""The fields that can be read of a selection's particles or halos, with their units."""

from contextlib import suppress
from functools import partial

from camels_lake.box.box import Box
from camels_lake.box.derived_fields import BUILT_IN_FIELDS
from camels_lake.box.tracing import reader_of
from camels_lake.errors import LakeError, MissingDataError, check_choice
from camels_lake.query.fetching.plan import on_preview
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.results.caching.cache import Cache
from camels_lake.schema.fields import SPECIES, SPELLINGS, UNIT_SYSTEMS, Units
from camels_lake.schema.halos import CATALOG_KINDS, halo_quantity
from camels_lake.schema.products import SNAPSHOT


def fields_of(selection: Selection, cache: Cache, species: str, units: Units) -> dict[str, str]:
    """Return the unit of each field of a species or catalog, in a box of the latest output."""
    check_choice("species or kind of catalog", species, [*SPECIES, *CATALOG_KINDS])
    check_choice("units", units, UNIT_SYSTEMS)
    product = SNAPSHOT if species in SPECIES else CATALOG_KINDS[species].product
    selection = selection.with_user_fields().requiring((product,)).confirmed()
    rows, columns = selection.grid.present.nonzero()
    if not len(rows):
        raise MissingDataError(selection.describe_gaps())
    latest = selection.grid.snapshots[columns].argmax()
    distinct, indices = boxes_of(selection, cache)
    box = distinct[indices[rows[latest], columns[latest]]]
    if product == SNAPSHOT:
        return on_preview(box, partial(_particle_fields, species, units))
    catalog = box.catalog_columns(species, units=units)
    return {n: halo_quantity(n).label(units, catalog.frame) for n in catalog.field_names(None)}


def _particle_fields(species: str, units: Units, box: Box) -> dict[str, str]:
    """Return the unit of each stored field, and of each other one whose inputs are there."""
    particles, reader = box.species(species), reader_of(box)
    stored = particles.open_fields(None, units)
    common_names = sorted(reader.code.served_names(stored))
    found = {}
    for name in (*stored, *common_names, *BUILT_IN_FIELDS, *SPELLINGS, *reader.user_fields):
        with suppress(LakeError):
            found[name] = particles.field(name, units).attrs.get("units", "1")
    return found
