"""The particles of a halo, a sphere or a box, as Datasets."""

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
from camels_lake.box.particles.tracer_cutouts import tracers_in
from camels_lake.errors import UsageError, check_flags
from camels_lake.runtime.memory import memory
from camels_lake.schema.fields import Units
from camels_lake.store.manifest import BLOCK_ROWS

_POSITIONS = "Coordinates", "CenterOfMass", "ParentCoordinates"
_MOST_BYTES_HELD = 1 << 30  # by unfinished cutouts; beyond it, they take turns in several passes


@dataclass(frozen=True)
class CutoutRequest:
    """How the fields of cutouts are read. Small and picklable."""

    apertures: Apertures
    units: Units
    recenter: bool

    def __post_init__(self) -> None:
        check_flags(vars(self), "recenter")

    def _moves(self, name: str) -> bool:
        return self.recenter and name.partition("[")[0] in _POSITIONS

    def source(self, particles: Particles, name: str) -> ParticleField:
        """What to read for a field. Positions are recentred from their stored values."""
        if self._moves(name):
            return particles.field(name.partition("[")[0], "code")
        return particles.field(name, self.units)

    def field(self, particles: Particles, name: str, number: int = 0) -> ParticleField:
        """The field itself, for one of the apertures."""
        field = particles.field(name, self.units)
        if not self._moves(name):
            return field
        axis = int(name.partition("[")[2].rstrip("]")) if "[" in name else slice(None)
        attrs = field.attrs | {"long_name": f"{field.attrs['long_name']}, from the centre"}
        return ParticleField.computed(
            lambda positions: offsets_from_center(positions, self.apertures, number)[:, axis],
            [self.source(particles, name)],
            attrs,
        )


class Cutout:
    """One cutout. Making it finds its rows, from positions or owners; its fields come later."""

    def __init__(
        self,
        particles: Particles,
        fields: Fields,
        place: CutoutOptions,
        units: Units,
        recenter: bool,
    ) -> None:
        apertures = make_apertures(particles._reader, place, units)
        if len(apertures) != 1:
            raise UsageError(
                f"This takes one halo or centre, not {len(apertures):,}. `Box.cutouts` takes many."
            )
        self.particles, self.request = particles, CutoutRequest(apertures, units, recenter)
        names = particles.open_fields(fields, units)
        self.fields = {name: self.request.field(particles, name) for name in names}
        if particles.are_tracers:
            [self.rows] = tracers_in(particles, apertures)
        else:
            visits = ApertureScan(particles, apertures, offsets=False)
            parts = (rows for _, rows in visits.map(lambda piece: piece.rows.astype(np.uint32)))
            self.rows = np.concatenate([np.empty(0, np.uint32), *parts])

    def row_blocks(self) -> list[np.ndarray]:
        return np.split(self.rows, range(BLOCK_ROWS, len(self.rows), BLOCK_ROWS))

    def as_dataset(self, arrays: list) -> xr.Dataset:
        return _dataset(self.particles, self.fields, arrays, self.request.apertures, 0)

    def read_dataset(self, rows: np.ndarray) -> xr.Dataset:
        return self.as_dataset(read_rows(list(self.fields.values()), rows))


def _dataset(
    particles: Particles,
    fields: dict[str, ParticleField],
    arrays: list,
    apertures: Apertures,
    number: int,
) -> xr.Dataset:
    dataset = particles.as_dataset(fields, dict(zip(fields, arrays, strict=True)))
    dataset.attrs |= apertures.attrs(number)
    return dataset


def read_cutouts(
    particles: Particles, fields: Fields, place: CutoutOptions, units: Units, recenter: bool
) -> Iterator[tuple[int, xr.Dataset]]:
    """Each aperture's number and particles, as soon as the pass has left it behind."""
    apertures = make_apertures(particles._reader, place, units)
    reading, names = (
        CutoutRequest(apertures, units, recenter),
        list(particles.open_fields(fields, units)),
    )
    sources = [reading.source(particles, name) for name in names]

    def finished(number: int, arrays: list[np.ndarray]) -> tuple[int, xr.Dataset]:
        own = {name: reading.field(particles, name, number) for name in names}
        arrays = evaluate_fields(list(own.values()), dict(zip(sources, arrays, strict=True)))
        return number, _dataset(particles, own, arrays, apertures, number)

    if particles.are_tracers:
        found = _of_tracers(tracers_in(particles, apertures), sources)
    else:
        found = _in_passes(particles, ApertureScan(particles, apertures, offsets=False), sources)
    return (finished(*item) for item in found)


def _of_tracers(
    rows: list[np.ndarray], fields: list[ParticleField]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    every = np.unique(np.concatenate([np.empty(0, np.int64), *rows]))
    check_read_fits(fields, len(every), "Reading the tracers of these cutouts")
    arrays = read_rows(fields, every)
    for number, own in enumerate(rows):
        places = every.searchsorted(own)
        yield number, [array[places] for array in arrays]


def _in_passes(
    particles: Particles, whole: ApertureScan, fields: list[ParticleField]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    most_rows = whole.most_rows()
    check_read_fits(
        fields, int(most_rows.max(initial=0)), f"The largest cutout of {particles.label}"
    )
    held = whole.per_slab(most_rows).max() * sum(field.row_bytes for field in fields)
    passes = min(1 + int(held // min(_MOST_BYTES_HELD, memory.budget // 4)), len(whole.apertures))
    by_x = np.argsort(whole.apertures.centers[:, 0], kind="stable")
    for numbers in (by_x[turn::passes] for turn in range(passes)):
        visits = ApertureScan(particles, whole.apertures[numbers], fields, offsets=False)
        for place, arrays in _gathered(visits, read_rows(fields, np.empty(0, np.int64))):
            yield int(numbers[place]), arrays


def _gathered(
    visits: ApertureScan, empty: list[np.ndarray]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    last = np.full(len(visits.apertures), -1)
    for step, layer in enumerate(visits.layers):
        last[visits.reaching(layer)] = step
    pieces: dict[int, list[list[np.ndarray]]] = defaultdict(list)

    def ending_at(step: int) -> Iterator[tuple[int, list[np.ndarray]]]:
        for number in np.flatnonzero(last == step).tolist():
            parts = zip(empty, *pieces.pop(number, []), strict=True)
            yield number, [np.concatenate(of_field) for of_field in parts]

    yield from ending_at(-1)
    for step, found in enumerate(visits.map_layers(lambda piece: piece.values)):
        while found:
            number, values = found.pop()
            pieces[number].append(values)
        yield from ending_at(step)
