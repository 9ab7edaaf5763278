"""Read the particles of halos, spheres or cuboids into Datasets."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr

from camels_lake.box.field_names import Fields
from camels_lake.box.particles.aperture_scan import ApertureScan, offsets_from_center
from camels_lake.box.particles.apertures import Apertures, CutoutOptions, make_apertures
from camels_lake.box.particles.fields import (
    ParticleField,
    check_read_fits,
    evaluate_fields,
    read_rows,
)
from camels_lake.box.particles.species import Particles
from camels_lake.box.particles.tracers import id_field, tracers_of_parents
from camels_lake.errors import UsageError, check_flags
from camels_lake.runtime.memory import memory
from camels_lake.schema.fields import Units
from camels_lake.store.manifest import BLOCK_ROWS

PARTICLE_POSITIONS = "Coordinates", "CenterOfMass", "ParentCoordinates"
# The memory that unfinished cutouts may take. Beyond it, they are divided among several passes.
_MAX_PENDING_BYTES = 1 << 30


@dataclass(frozen=True)
class CutoutRequest:
    """The apertures, units and recentring that were asked for. It is small and can be pickled.

    Parameters
    ----------
    apertures
        The regions of the cutouts, from `Box.apertures`.
    units
        The unit system of their fields.
    recenter
        Whether positions are measured from the centre of their aperture.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> sphere = box.apertures(center=(1, 2, 3), radius=1)
    >>> len(cl.box.CutoutRequest(sphere, "comoving", recenter=True).apertures)
    1
    """

    apertures: Apertures
    units: Units
    recenter: bool

    def __post_init__(self) -> None:
        """Raise a UsageError unless `recenter` is a boolean."""
        check_flags(vars(self), "recenter")

    def _is_recentred(self, name: str) -> bool:
        """Return whether a field is a position that is to be measured from the centre."""
        return self.recenter and name.partition("[")[0] in PARTICLE_POSITIONS

    def source_field(self, particles: Particles, name: str) -> ParticleField:
        """Return the field to read for `name`: if recentred, the whole vector in code units.

        :meta private:
        """
        if self._is_recentred(name):
            return particles.field(name.partition("[")[0], "code")
        return particles.field(name, self.units)

    def field(self, particles: Particles, name: str, number: int = 0) -> ParticleField:
        """Open a field, recentred on one aperture if that was asked for. Reads no particles.

        Parameters
        ----------
        particles
            A species of a box, from `Box.species`.
        name
            The name of the field.
        number
            The index of the aperture.

        Returns
        -------
        ParticleField
            The field in the request's units. A recentred position is the periodic offset.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> sphere = box.apertures(center=(1, 2, 3), radius=1)
        >>> request = cl.box.CutoutRequest(sphere, "comoving", recenter=True)
        >>> request.field(box.species("gas"), "Coordinates").attrs["units"]
        'cMpc/h'
        """
        field = particles.field(name, self.units)
        if not self._is_recentred(name):
            return field
        axis = int(name.partition("[")[2].rstrip("]")) if "[" in name else slice(None)
        attrs = field.attrs | {"long_name": f"{field.attrs['long_name']}, from the centre"}
        return ParticleField.computed(
            lambda positions: offsets_from_center(positions, self.apertures, number)[:, axis],
            [self.source_field(particles, name)],
            attrs,
        )


class Cutout:
    """The particles of one species in one halo, sphere or cuboid.

    Making a cutout finds its stored `rows`, by reading positions or membership. Its `fields` are
    read later.
    """

    def __init__(
        self,
        particles: Particles,
        fields: Fields,
        region: CutoutOptions,
        units: Units,
        recenter: bool,
    ) -> None:
        """Open the fields, and scan the box for the ascending stored `rows` of the cutout.

        Tracers are found through their parents. Raises a UsageError unless `region` describes
        exactly one cutout.
        """
        apertures = make_apertures(particles._reader, region, units)
        if len(apertures) != 1:
            raise UsageError(
                f"A single cutout takes one halo or centre, not {len(apertures):,}. "
                "To read many, use `Box.cutouts`."
            )
        self.particles, self.request = particles, CutoutRequest(apertures, units, recenter)
        names = particles.open_fields(fields, units)
        self.fields = {name: self.request.field(particles, name) for name in names}
        if particles.are_tracers:
            [self.rows] = _tracer_rows(particles, apertures)
        else:
            scan = ApertureScan(particles, apertures, offsets=False)
            parts = (rows for _, rows in scan.map(lambda piece: piece.rows.astype(np.uint32)))
            self.rows = np.concatenate([np.empty(0, np.uint32), *parts])

    def row_blocks(self) -> list[np.ndarray]:
        """Return the cutout's row numbers, split into one or more blocks of about a million."""
        return np.split(self.rows, range(BLOCK_ROWS, len(self.rows), BLOCK_ROWS))

    def as_dataset(self, arrays: list) -> xr.Dataset:
        """Return the values of the cutout's fields, NumPy or Dask arrays, as a labelled Dataset."""
        return _cutout_dataset(self.particles, self.fields, arrays, self.request.apertures, 0)

    def read_dataset(self, rows: np.ndarray) -> xr.Dataset:
        """Read the cutout's fields at some of its stored rows into a Dataset."""
        return self.as_dataset(read_rows(list(self.fields.values()), rows))


def _cutout_dataset(
    particles: Particles,
    fields: dict[str, ParticleField],
    arrays: list,
    apertures: Apertures,
    number: int,
) -> xr.Dataset:
    """Return the values of fields as a Dataset, whose attributes describe aperture `number`."""
    dataset = particles.as_dataset(fields, dict(zip(fields, arrays, strict=True)))
    dataset.attrs |= apertures.attrs(number)
    return dataset


def read_cutouts(
    particles: Particles, fields: Fields, region: CutoutOptions, units: Units, recenter: bool
) -> Iterator[tuple[int, xr.Dataset]]:
    """Return an iterator over each aperture's index and Dataset, in the order they are finished."""
    apertures = make_apertures(particles._reader, region, units)
    request = CutoutRequest(apertures, units, recenter)
    names = list(particles.open_fields(fields, units))
    sources = [request.source_field(particles, name) for name in names]

    def finish(number: int, arrays: list[np.ndarray]) -> tuple[int, xr.Dataset]:
        """Return `number` and the Dataset of that aperture's arrays, recentred if asked for."""
        aperture_fields = {name: request.field(particles, name, number) for name in names}
        arrays = evaluate_fields(
            list(aperture_fields.values()), dict(zip(sources, arrays, strict=True))
        )
        return number, _cutout_dataset(particles, aperture_fields, arrays, apertures, number)

    if particles.are_tracers:
        cutout_arrays = _read_tracer_cutouts(_tracer_rows(particles, apertures), sources)
    else:
        cutout_arrays = _read_in_passes(
            particles, ApertureScan(particles, apertures, offsets=False), sources
        )
    return (finish(*item) for item in cutout_arrays)


def _tracer_rows(tracers: Particles, apertures: Apertures) -> list[np.ndarray]:
    """Return, for each aperture, the stored rows of the tracers whose parents are in it."""
    parents = tracers.parent_types()
    id_parts = [[np.empty(0, np.uint64)] for _ in range(len(apertures))]
    for parent in parents:
        scan = ApertureScan(parent, apertures, [id_field(parent)], offsets=False)
        for number, ids in scan.map(lambda piece: piece.values[0].astype(np.uint64)):
            id_parts[number].append(ids)
    return tracers_of_parents(tracers, parents, id_parts)


def _read_tracer_cutouts(
    rows: list[np.ndarray], fields: list[ParticleField]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield each aperture's index and the values of the fields, given the rows of its tracers.

    All are read at once, so this raises a ResourceError unless they fit in memory together.
    """
    all_rows = np.unique(np.concatenate([np.empty(0, np.int64), *rows]))
    check_read_fits(fields, len(all_rows), "Reading the tracers of these cutouts")
    arrays = read_rows(fields, all_rows)
    for number, aperture_rows in enumerate(rows):
        indices = all_rows.searchsorted(aperture_rows)
        yield number, [array[indices] for array in arrays]


def _read_in_passes(
    particles: Particles, full_scan: ApertureScan, fields: list[ParticleField]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield each aperture's index and field values, using more passes if memory is short.

    Apertures come in the order in which they are finished. Raises a ResourceError if the largest
    one may not fit in memory.
    """
    most_rows = full_scan.most_rows()
    if _passes_needed(full_scan, most_rows, fields) > 2:
        # In crowded cells the limits are far too high, and one pass to count saves many to read.
        most_rows[:] = 0
        for number, count in full_scan.map(lambda piece: len(piece.rows)):
            most_rows[number] += count
    check_read_fits(
        fields, int(most_rows.max(initial=0)), f"The largest cutout of {particles.label}"
    )
    passes = _passes_needed(full_scan, most_rows, fields)
    by_x = np.argsort(full_scan.apertures.centers[:, 0], kind="stable")
    for turn in range(passes):
        numbers = by_x[turn::passes]  # interleaved, so that each pass has few apertures at any x
        scan = ApertureScan(particles, full_scan.apertures[numbers], fields, offsets=False)
        for index, arrays in _join_pieces(scan, read_rows(fields, np.empty(0, np.int64))):
            yield int(numbers[index]), arrays


def _passes_needed(scan: ApertureScan, rows: np.ndarray, fields: list[ParticleField]) -> int:
    """Return in how many passes the unfinished cutouts fit in memory, given the `rows` of each."""
    pending_bytes = scan.per_slab(rows).max() * sum(field.row_bytes for field in fields)
    allowed_bytes = min(_MAX_PENDING_BYTES, memory.budget // 4)
    return min(1 + int(pending_bytes // allowed_bytes), len(scan.apertures))


def _join_pieces(
    scan: ApertureScan, empty: list[np.ndarray]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield each aperture's index and its joined pieces, as soon as the scan has passed it.

    `empty` has the fields' values for no particles, which an aperture without pieces gets.
    """
    last_layer = np.full(len(scan.apertures), -1)
    for step, layer in enumerate(scan.layers):
        last_layer[scan.reaching(layer)] = step
    pieces: dict[int, list[list[np.ndarray]]] = defaultdict(list)

    def ending_at(step: int) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Yield (index, joined field values) for each aperture whose last layer is number `step`.

        Their pieces are removed from `pieces`. A `step` of -1 gives the apertures in no layer.
        """
        for number in np.flatnonzero(last_layer == step).tolist():
            parts = zip(empty, *pieces.pop(number, []), strict=True)
            yield number, [np.concatenate(field_parts) for field_parts in parts]

    yield from ending_at(-1)
    for step, layer_pieces in enumerate(scan.map_layers(lambda piece: piece.values)):
        while layer_pieces:
            number, values = layer_pieces.pop()
            pieces[number].append(values)
        yield from ending_at(step)
