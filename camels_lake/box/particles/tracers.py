"""Join tracers to their parents: the gas cells, stars and black holes that carry them.

A tracer has no position or mass of its own, only the `ParentID` of its parent. The functions here
import the ID index on demand, since it needs Numba, which is slow to import.
"""

from collections.abc import Sequence

import numpy as np

from camels_lake.box.catalogs.columns import NO_ID
from camels_lake.box.particles.fields import FieldSource, ParticleField
from camels_lake.box.particles.id_lookup import (
    empty_values,
    expanded_ranges,
    open_for_each_type,
    read_located,
)
from camels_lake.box.particles.membership import PARTICLE_IDS, catalog_with_field, rows_with_ids
from camels_lake.errors import SourceError
from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES, Units

TRACERS_PER_JOIN = 1 << 24  # each batch of this many tracers takes one pass over the parents' IDs
PARENT_TYPES = SPECIES["gas"], SPECIES["stars"], SPECIES["bh"]

_PARENT_PREFIX = "Parent"
_PARENT_ID = "ParentID"
# The name of an internal field. Stored results list it among their inputs, so it must not change.
_PARENT_LOCATION = "place of the parent"


def id_field(particles: FieldSource, name: str = PARTICLE_IDS) -> ParticleField:
    """Open a field of IDs for matching tracers to their parents, or raise an error that says so."""
    return particles.field(name, "code", ("Joining tracers",))


def tracer_field(
    tracers: FieldSource, parents: Sequence[FieldSource], name: str, units: Units
) -> ParticleField | None:
    """Return a field that tracers take from their parents, or None if `name` is not such a field.

    The names are those with the prefix `Parent`, and the fields of the parent's halo or subhalo.
    The internal name `_PARENT_LOCATION` gives the result of `_locate_parents` for each tracer.
    """
    if name == _PARENT_LOCATION:
        for parent in parents:
            id_field(parent)  # raises now, not at the read, if the IDs were not ingested
        parent_ids = id_field(tracers, _PARENT_ID)
        return ParticleField.computed(lambda ids: _locate_parents(parents, ids), [parent_ids], {})
    if catalog_with_field(name) or name.startswith(_PARENT_PREFIX):
        locations = tracers.field(_PARENT_LOCATION, "code")  # one join serves all such fields
        return _parent_field(parents, name.removeprefix(_PARENT_PREFIX), units, locations)
    return None


def tracers_of_parents(
    tracers: FieldSource, parents: Sequence[FieldSource], id_groups: list[list[np.ndarray]]
) -> list[np.ndarray]:
    """Return, for each group of parents, the ascending rows of the tracers that they carry.

    A group is one or more arrays of its parents' IDs. Reads `ParentID` of every tracer. Raises a
    SourceError if two particles have the ID of a tracer's parent.
    """
    from camels_lake.kernels.halos.id_index import IdIndex

    if not id_groups or not tracers.stored_rows:
        return [np.empty(0, np.int64) for _ in id_groups]
    index = IdIndex(np.concatenate([ids for group in id_groups for ids in group]))
    matches = rows_with_ids(tracers, _PARENT_ID, index)
    rows, slots = map(np.concatenate, zip(*matches, strict=True))
    _locate_parents(parents, index.ids[np.unique(slots)])  # raises if a parent's ID is duplicated
    order = np.argsort(slots)
    rows, slots = rows[order], slots[order]

    def carried_by(ids: np.ndarray) -> np.ndarray:
        """Return the ascending rows of the tracers whose parents have these IDs."""
        id_slots = index.find(ids)
        first, stop = slots.searchsorted(id_slots), slots.searchsorted(id_slots, "right")
        return np.sort(rows[expanded_ranges(first, stop - first)])

    return [carried_by(np.concatenate(group)) for group in id_groups]


def _locate_parents(parents: Sequence[FieldSource], ids: np.ndarray) -> np.ndarray:
    """Return where the particle with each ID is, over (ID, 2): an index into `parents`, and a row.

    Both are NO_ID if no particle has the ID. Raises a SourceError if two particles have it.
    """
    from camels_lake.kernels.halos.id_index import IdIndex

    locations = np.full((len(ids), 2), NO_ID)
    for start in range(0, len(ids), TRACERS_PER_JOIN):
        index = IdIndex(ids[start : start + TRACERS_PER_JOIN])
        batch = locations[start : start + TRACERS_PER_JOIN]
        for number, parent in enumerate(parents):
            for rows, slots in rows_with_ids(parent, PARTICLE_IDS, index):
                index.claim(slots)
                batch[slots, 0], batch[slots, 1] = number, rows
        # A tracer has no position that could tell which of two particles carries it.
        if index.claims.max() > 1:
            raise SourceError(
                f"{parents[0]._reader.label}: the parent of a tracer is ambiguous, as "
                f"{index.ids[index.claims.argmax()]} is a duplicate among the {PARTICLE_IDS}. "
                "Only the tracers' own fields can be read, for the whole box."
            )
        # Only the first tracer of each parent has been filled in, so the others copy its location.
        batch[:] = batch[index.find(index.ids)]
    return locations


def _parent_field(
    parents: Sequence[FieldSource], name: str, units: Units, locations: ParticleField
) -> ParticleField:
    """Return a field that gives each tracer its parent's field `name`, or its parent's "Type".

    A tracer whose parent is absent, or of a type that has no such field, gets NaN, or NO_ID for
    "Type" and for 64-bit integers.
    """
    if name == "Type":
        numbers = [PARTICLE_TYPES.index(parent.particle_type) for parent in parents]
        types = np.array([*numbers, NO_ID], "i1")  # the location NO_ID, being -1, picks the last
        attrs = {"long_name": "parent's particle type", "units": "1"}
        return ParticleField.computed(lambda located: types[located[:, 0]], [locations], attrs)
    field = open_for_each_type(parents, name, units)

    def read_parents(located: np.ndarray) -> np.ndarray:
        """Read the field at the locations that `_locate_parents` gave.

        A tracer whose parent is absent, or lacks the field, gets NaN or NO_ID.
        """
        values = empty_values(field, len(located), gaps=True)
        read_located([field], located, [values])
        return values

    first = next(iter(field.values()))
    attrs = first.attrs | {"long_name": f"parent's {first.attrs['long_name']}"}
    return ParticleField.computed(read_parents, [locations], attrs)
