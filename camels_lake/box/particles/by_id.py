"""Read the particles that have some given IDs into a Dataset, in the order of those IDs."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.box.catalogs.columns import NO_ID
from camels_lake.box.field_names import Fields
from camels_lake.box.particles.apertures import CutoutOptions, given_options, make_apertures
from camels_lake.box.particles.fields import ParticleField, check_read_fits, read_rows
from camels_lake.box.particles.id_lookup import (
    FieldByType,
    empty_values,
    expanded_ranges,
    open_for_each_type,
    read_located,
)
from camels_lake.box.particles.membership import PARTICLE_IDS, rows_with_ids
from camels_lake.box.particles.species import Particles
from camels_lake.box.particles.tracers import PARENT_TYPES
from camels_lake.box.reader import BoxReader
from camels_lake.errors import (
    MissingDataError,
    SourceError,
    UsageError,
    check_choice,
    counted,
    listing,
    short_repr,
)
from camels_lake.runtime.memory import memory
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import PARTICLE_TYPES, SPECIES, Units

if TYPE_CHECKING:
    from camels_lake.box.particles.cutouts import CutoutRequest

Duplicates = Literal["raise", "nan", "all"]

BARYONS = "baryons"
PARTICLE_ID = "particle_id"
_TRACER_IDS = "TracerID"
_BYTES_PER_ID = 128  # of the index, the matches and the locations together
_COORDINATE_NAMES = {
    PARTICLE_ID: "ID that was asked for",
    "particle_type": f"particle type, or {NO_ID} for a gap",
    "copies": "number of particles that have the ID",
}


@dataclass(frozen=True)
class IdRequest:
    """The species, units and treatment of gaps that were asked for. It can be pickled."""

    species: str
    units: Units
    missing: Missing
    duplicates: Duplicates
    centering: "CutoutRequest | None" = None  # with the one centre that positions are measured from

    def __post_init__(self) -> None:
        """Raise a UsageError for an unknown species or choice."""
        if self.species not in PARTICLE_TYPES:
            check_choice("species", self.species, [*SPECIES, BARYONS])
        check_choice("missing", self.missing, get_args(Missing))
        check_choice("value of duplicates", self.duplicates, get_args(Duplicates))

    def types(self, reader: BoxReader) -> list[Particles]:
        """Open the particle types in which to look."""
        names = PARENT_TYPES if self.species == BARYONS else [self.species]
        return [Particles(reader, name) for name in names]

    def open_field(self, types: list[Particles], name: str) -> FieldByType:
        """Open a field for each of the `types` that has it, recentred if that was asked for."""
        field = open_for_each_type(types, name, self.units)
        if centering := self.centering:
            return {number: centering.field(types[number], name) for number in field}
        return field

    def allocate(self, field: FieldByType, rows: int) -> np.ndarray:
        """Return the array for `rows` values of a field. Its dtype does not depend on the IDs."""
        may_lack = self.species == BARYONS and len(field) < len(PARENT_TYPES)
        return empty_values(field, rows, gaps=may_lack or "nan" in (self.missing, self.duplicates))

    def read(self, fields: Sequence[FieldByType], locations: np.ndarray) -> list[np.ndarray]:
        """Read fields at some locations."""
        arrays = [self.allocate(field, len(locations)) for field in fields]
        read_located(fields, locations, arrays)
        return arrays


def id_request(
    reader: BoxReader,
    species: str,
    ids: ArrayLike | None,
    units: Units,
    missing: Missing,
    duplicates: Duplicates,
    cutout: CutoutOptions,
    recenter: bool,
) -> IdRequest | None:
    """Return what a call of `particles` asks for by ID, or None if it has no `ids`.

    Raises a UsageError for options that do not go together.
    """
    if ids is None:
        for name, value in {"missing": missing, "duplicates": duplicates}.items():
            if value != "raise":
                raise UsageError(f"{name}= has no effect without ids=. Leave it out.")
        return None
    options = given_options(cutout)
    if not options and recenter is False:
        return IdRequest(species, units, missing, duplicates)
    if not recenter or len(options) != 1 or options.keys() & {"radius", "width"}:
        raise UsageError(
            "Choose particles by ids= or by a cutout, but not by both. With ids=, one of center=, "
            "halo= and subhalo= can only give the centre for recenter=True."
        )
    from camels_lake.box.particles.cutouts import CutoutRequest  # Numba is slow to import

    centers = make_apertures(reader, cutout | {"radius": 0}, units)
    if len(centers) != 1:
        raise UsageError(f"recenter=True takes one halo or centre, not {len(centers):,}.")
    return IdRequest(species, units, missing, duplicates, CutoutRequest(centers, units, recenter))


def checked_ids(ids: Any) -> np.ndarray:
    """Return one ID or a list as a new uint64 array. A signed ID stands for the same bits.

    Raises a UsageError for anything but whole numbers, since a float may have been rounded.
    """
    limits.PARTICLE_IDS.check_length("ids=", ids)
    if isinstance(ids, Iterable) and not hasattr(ids, "dtype"):
        # NumPy would turn a list with IDs on both sides of 2^63 into floats.
        items = limits.PARTICLE_IDS.listed("ids=", ids)
        are_whole = all(
            issubclass(kind, numbers.Integral) and kind is not bool
            for kind in set(map(type, items))
        )
        if are_whole and all(-(2**63) <= item < 2**64 for item in map(int, items)):
            return np.array([int(item) % 2**64 for item in items], np.uint64)
    elif (array := np.atleast_1d(ids)).ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
        is_signed_32_bit = array.dtype.kind == "i" and array.itemsize == 4
        return (array.astype(np.uint32) if is_signed_32_bit else array).astype(np.uint64)
    raise UsageError(
        f"ids= takes a list of whole numbers of at most 64 bits, not {short_repr(ids)}. Floats "
        "round IDs above 2^53, so keep IDs as integers, and choose among them with isel, not where."
    )


class ParticlesById:
    """The particles of a box that have some IDs.

    Making it reads all the IDs of the species, to find the `locations` of the result's rows. Its
    `fields` are read later.
    """

    def __init__(self, reader: BoxReader, request: IdRequest, fields: Fields, ids: Any) -> None:
        """Open the fields, and find the particles.

        Unless the request says otherwise, an ID that no particle has raises a MissingDataError, and
        one that several have raises a SourceError.
        """
        self.request, self._types, ids = request, request.types(reader), checked_ids(ids)
        self._label = f"{request.species} of {reader.label}"
        if fields is None:
            names = [name for each in self._types for name in each._field_names()]
        else:
            names = self._types[0]._field_names(fields)
        self.fields = {
            name: request.open_field(self._types, name)
            for name in dict.fromkeys([*names, "source_row"])
        }
        memory.check(
            len(ids) * _BYTES_PER_ID, f"Finding {len(ids):,} {self._label}", "Ask for fewer IDs."
        )
        matches, first, copies = self._search(ids)
        self._check_found(ids, copies)
        if request.duplicates == "all":
            rows_per_id = np.maximum(copies, 1)
        else:
            rows_per_id = np.ones(len(ids), np.int64)
        is_gap = (copies == 0) | (copies > rows_per_id)
        if request.missing == "drop":
            rows_per_id[copies == 0] = 0
        # The last of the matches is the location of a gap.
        self.locations = matches[expanded_ranges(np.where(is_gap, -1, first), rows_per_id)]
        self._ids, self._copies = ids.repeat(rows_per_id), copies.repeat(rows_per_id)

    def _search(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the locations of all matches, and for each ID its first match and their number.

        The matches of an ID are adjacent. They end with one more location, which is NO_ID.
        """
        from camels_lake.kernels.halos.id_index import IdIndex  # Numba is slow to import

        index = IdIndex(ids)
        locations, slots = [np.empty((0, 2), np.int64)], [np.empty(0, np.int32)]
        for number, particles in enumerate(self._types):
            name = _TRACER_IDS if particles.are_tracers else PARTICLE_IDS
            particles.field(name, "code", ("Choosing particles by ID",))
            if not len(ids):  # as for a template, which must read no particles
                continue
            matches = rows_with_ids(particles, name, index)
            rows, found = map(np.concatenate, zip(*matches, strict=True))
            if mask := particles.species_mask:
                [is_of_species] = read_rows([mask], rows)
                rows, found = rows[is_of_species], found[is_of_species]
            locations.append(np.column_stack([np.full(len(rows), number), rows]))
            slots.append(found)
        all_slots = np.concatenate(slots)
        counts = np.bincount(all_slots, minlength=len(ids))
        order = np.append(all_slots.argsort(kind="stable"), len(all_slots))
        own_slots = index.find(ids)  # An ID that is asked for twice has the slot of its first time.
        in_order = np.concatenate([*locations, [[NO_ID, NO_ID]]])[order]
        return in_order, (np.cumsum(counts) - counts)[own_slots], counts[own_slots]

    def _check_found(self, ids: np.ndarray, copies: np.ndarray) -> None:
        """Raise for the IDs that no particle has, or several have, if the request says so."""
        if self.request.missing == "raise" and len(absent := ids[copies == 0]):
            may_convert = SPECIES.get(self.request.species) in PARENT_TYPES
            hint = f'Gas turns into stars and winds: the species "{BARYONS}" has them all. '
            raise MissingDataError(
                f"The {self._label} lack {counted(len(absent), 'ID')} of the {len(ids):,}: "
                f"{listing(absent, 4)}. {hint if may_convert else ''}"
                'Pass missing="nan" or missing="drop" to go on without them.'
            )
        if self.request.duplicates == "raise" and len(repeated := ids[copies > 1]):
            raise SourceError(
                f"Several {self._label} share each of these IDs: {listing(repeated, 4)}. Pass "
                'duplicates="all" for a row for each of them, or duplicates="nan" for gaps.'
            )

    @property
    def examples(self) -> dict[str, ParticleField]:
        """Each field of the first type that has it, which gives its shape and attributes."""
        return {name: next(iter(field.values())) for name, field in self.fields.items()}

    def as_dataset(self, arrays: Sequence[Any]) -> xr.Dataset:
        """Return the values of the fields, NumPy or Dask arrays, as a labelled Dataset."""
        by_name = dict(zip(self.fields, arrays, strict=True))
        dataset = self._types[0].as_dataset(self.examples, by_name)
        # The extra last item is the one that NO_ID, which is -1, indexes.
        types = [*(PARTICLE_TYPES.index(each.particle_type) for each in self._types), NO_ID]
        labels = self._ids, np.array(types, np.int8)[self.locations[:, 0]], self._copies
        coords = {
            name: ("particle", values, {"long_name": long_name})
            for (name, long_name), values in zip(_COORDINATE_NAMES.items(), labels, strict=True)
        }
        return dataset.assign_coords(coords).assign_attrs(species=self.request.species)

    def read_dataset(self) -> xr.Dataset:
        """Read the fields into a Dataset, or raise a ResourceError if they would not fit."""
        # Values are held twice: in stored order, and in that of the IDs.
        rows = 2 * len(self.locations)
        check_read_fits(self.examples.values(), rows, f"Reading the {self._label}")
        return self.as_dataset(self.request.read(list(self.fields.values()), self.locations))
