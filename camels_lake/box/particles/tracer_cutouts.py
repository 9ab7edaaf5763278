"""Tracers have no place of their own: they are joined by ID to the particles that carry them."""

from collections.abc import Iterator

import numpy as np

from camels_lake.box.catalogs.columns import NO_ID, with_gaps
from camels_lake.box.derived_fields import source_fields_for
from camels_lake.box.particles.aperture_scan import ApertureScan
from camels_lake.box.particles.apertures import Apertures
from camels_lake.box.particles.fields import ParticleField, read_rows
from camels_lake.box.particles.membership import PARTICLE_IDS, catalog_of, halo_field
from camels_lake.box.particles.species import Particles
from camels_lake.box.particles.tracers import TRACERS_PER_JOIN
from camels_lake.errors import LakeError, SourceError
from camels_lake.kernels.halos.id_index import ABSENT, IdIndex
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES, Units

_PARENT = "Parent"
_PARENT_ID = "ParentID"
_PLACES = "place of the parent"
_CARRIERS = SPECIES["gas"], SPECIES["stars"], SPECIES["bh"]


def parents_of(particles: Particles) -> list[Particles]:
    """The particle types that may carry these, if they are tracers."""
    if not particles.are_tracers:
        return []
    stored = particles._reader
    kinds = [kind for kind in _CARRIERS if kind in stored.manifest.tables]
    return [Particles(stored, kind) for kind in kinds or _CARRIERS[:1]]


def matches(particles: Particles, name: str, index: IdIndex) -> Iterator[tuple[np.ndarray, ...]]:
    """Block by block: the rows whose field `name` is in the index, and its places there."""
    ids = particles.field(name, "code")

    def find(block: tuple[int, int, int]) -> tuple[np.ndarray, ...]:
        places = index.find(ids.read(*block[:2]))
        rows = np.flatnonzero(places != ABSENT)
        return rows + block[0], places[rows]

    return thread_map(find, particles.block_ranges())


def _locate(parents: list[Particles], wanted: np.ndarray) -> np.ndarray:
    """For each ID: which of `parents` has it, and in which row. NONE where none does."""
    found = np.full((len(wanted), 2), NO_ID)
    for start in range(0, len(wanted), TRACERS_PER_JOIN):
        index = IdIndex(wanted[start : start + TRACERS_PER_JOIN])
        own = found[start : start + TRACERS_PER_JOIN]
        for number, parent in enumerate(parents):
            for rows, places in matches(parent, PARTICLE_IDS, index):
                if (twice := index.claim(places)) is not None:
                    raise SourceError(
                        f"{parent._reader.label}: the parent of a tracer is ambiguous, as "
                        f"{twice} is a duplicate among the {PARTICLE_IDS}."
                    )
                own[places, 0], own[places, 1] = number, rows
        own[:] = own[index.find(index.ids)]  # tracers of one parent share its first place
    return found


def _parent_places(tracers: Particles, parents: list[Particles]) -> ParticleField:
    for parent in parents:
        parent.field(PARTICLE_IDS, "code", ("Joining tracers",))
    wanted = tracers.field(_PARENT_ID, "code", ("Joining tracers",))
    return ParticleField.computed(lambda ids: _locate(parents, ids), [wanted], {})


def joined_field(particles: Particles, name: str, units: Units) -> ParticleField | None:
    """A field of each particle's halo or subhalo, or of a tracer's parent, if `name` is one."""
    parents = parents_of(particles)
    if parents and name == _PLACES:
        return _parent_places(particles, parents)
    if parents and (catalog_of(name) or name.startswith(_PARENT)):
        places = particles.field(_PLACES, "code")  # one join serves all such fields
        return _parent_field(parents, name.removeprefix(_PARENT), units, places)
    return (
        halo_field(particles._reader, particles.particle_type, name, units)
        if catalog_of(name)
        else None
    )


def _parent_field(
    parents: list[Particles], name: str, units: Units, places: ParticleField
) -> ParticleField:
    """With gaps for parents of a type that has no such field."""
    if name == "Type":
        types = np.array(
            [*(PARTICLE_TYPES.index(parent.particle_type) for parent in parents), NO_ID], "i1"
        )
        attrs = {"long_name": "parent's particle type", "units": "1"}
        return ParticleField.computed(lambda found: types[found[:, 0]], [places], attrs)
    fields = _of_each(parents, name, units)
    first = next(iter(fields.values()))
    dtype = np.result_type(*(field.dtype for field in fields.values()))

    def values(found: np.ndarray) -> np.ndarray:
        present = np.isin(found[:, 0], list(fields))
        owners, rows = found[present].T
        joined = np.empty((len(rows), *first.row_shape), dtype)
        for number, field in fields.items():
            distinct, back = np.unique(rows[owners == number], return_inverse=True)
            joined[owners == number] = read_rows([field], distinct)[0][back]
        return with_gaps(joined, present)

    attrs = first.attrs | {"long_name": f"parent's {first.attrs['long_name']}"}
    return ParticleField.computed(values, [places], attrs)


def _of_each(parents: list[Particles], name: str, units: Units) -> dict[int, ParticleField]:
    fields, errors = {}, []
    for number, parent in enumerate(parents):
        try:
            fields[number] = parent.field(name, units)
        except LakeError as error:
            table = parent.table
            left_out = set(table.source_fields) - set(table.columns) if table else set()
            # Only what the source lacks is a gap. What was left out at ingestion can be added.
            if left_out & source_fields_for([name.partition("[")[0]]):
                raise
            errors.append(error)
    if not fields:
        raise errors[0]
    return fields


def tracers_in(tracers: Particles, apertures: Apertures) -> list[np.ndarray]:
    """For each aperture, the rows of the tracers whose parents are in it. Reads every ParentID."""
    carriers = [[np.empty(0, np.uint64)] for _ in range(len(apertures))]
    for parent in parents_of(tracers):
        ids = parent.field(PARTICLE_IDS, "code", ("Joining tracers",))
        visits = ApertureScan(parent, apertures, [ids], offsets=False)
        for number, found in visits.map(lambda piece: piece.values[0].astype(np.uint64)):
            carriers[number].append(found)
    if not carriers or not tracers.stored_rows:
        return [np.empty(0, np.int64) for _ in carriers]
    index = IdIndex(np.concatenate([part for parts in carriers for part in parts]))
    rows, places = map(np.concatenate, zip(*matches(tracers, _PARENT_ID, index), strict=True))
    _locate(parents_of(tracers), index.ids[np.unique(places)])  # refuses duplicate IDs
    order = np.argsort(places)
    rows, places = rows[order], places[order]

    def carried(parts: list[np.ndarray]) -> np.ndarray:
        own = index.find(np.concatenate(parts))
        first, stop = places.searchsorted(own), places.searchsorted(own, "right")
        counts = stop - first
        return np.sort(rows[(stop - np.cumsum(counts)).repeat(counts) + np.arange(counts.sum())])

    return [carried(parts) for parts in carriers]
