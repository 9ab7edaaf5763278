"""From the fields of a map or grid to the numbers that each particle carries, and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from camels_lake.box import (
    Box,
    ParticleField,
    Particles,
    gpu_staging_bytes,
    radii_memory,
    split_product,
)
from camels_lake.errors import UsageError, check_choice, unknown_name
from camels_lake.kernels.blocks import LazyBlock, block_ranges
from camels_lake.kernels.imaging import footprints
from camels_lake.kernels.imaging.footprints import padded_channel_count
from camels_lake.kernels.spatial.reach import TargetRegions
from camels_lake.runtime.devices import Device
from camels_lake.schema.choices import as_list
from camels_lake.schema.fields import description_of
from camels_lake.schema.maps import MAP_FIELDS, SMOOTHING, MapField
from camels_lake.stats.clustering.weighted_particles import MASSIVE, members_of

if TYPE_CHECKING:
    from camels_lake.kernels.gpu.radii import ResidentSpecies

SUM = "sum"


@dataclass
class DepositedParticles:
    """One particle type, with every product of fields that is to be spread from it."""

    particles: Particles
    channels: list[str]
    smoothed: bool
    device: Device = "cpu"
    radii: Any = None  # on the host, or on the GPU with the positions
    _resident_positions: Any = None
    _reach: np.ndarray | float = 0.0  # the largest radius in each slab that has rows

    @property
    def width(self) -> int:
        return padded_channel_count(len(self.channels))

    @property
    def largest_radius(self) -> float:
        """The largest of all radii, in the file's length unit."""
        return float(np.max(self._reach, initial=0))

    def use_radii(self, found: "np.ndarray | ResidentSpecies") -> None:
        """Take the radii of all stored rows, with their positions if those are on the GPU."""
        starts = np.unique(self.particles.slab_offsets)[:-1]
        if isinstance(found, np.ndarray):
            self.radii, self._reach = found, np.maximum.reduceat(found, starts)
        else:
            from camels_lake.kernels.gpu import scheduling
            from camels_lake.kernels.gpu.radii import largest_radii

            self._resident_positions, self.radii = found
            scheduling.at_task_end(self._leave_gpu)
            self._reach = largest_radii(self.radii, starts.tolist())

    def _leave_gpu(self) -> None:
        """The error of a box that fails is kept, and its traceback keeps this object alive."""
        self._resident_positions = self.radii = None

    def ranges(
        self, low: float, high: float, margin: float, device: Device
    ) -> list[tuple[int, int]]:
        """Stored rows that can reach from `low` to `high` in periodic x, given a further margin."""
        offsets, size = np.array(self.particles.slab_offsets), self.particles.header.box_size
        filled = np.flatnonzero(np.diff(offsets))
        half = size / (len(offsets) - 1) / 2
        apart = abs(((2 * filled + 1) * half - (low + high) / 2 + size / 2) % size - size / 2)
        near = filled[apart <= (half + (high - low) / 2 + self._reach + margin) * (1 + 1e-6)]
        streaks = np.split(near, np.flatnonzero(offsets[near[1:]] != offsets[near[:-1] + 1]) + 1)
        spans = ((offsets[run[0]], offsets[run[-1] + 1]) for run in streaks if len(run))
        return [
            piece for start, stop in spans for piece in block_ranges(int(start), int(stop), device)
        ]

    def blocks(
        self, ranges: Sequence[tuple[int, int]]
    ) -> list[LazyBlock[footprints.SmoothedParticles]]:
        """Return the blocks of these rows. On a GPU, this waits for the task's turn."""

        def radii(start: int, stop: int) -> np.ndarray | float:
            return 0.0 if self.radii is None else self.radii[start:stop]

        def finish(positions: Any, reach: Any, *columns: Any) -> footprints.SmoothedParticles:
            return footprints.SmoothedParticles(
                positions, reach, footprints.interleave_channels(columns, self.width)
            )

        if self._resident_positions is None:
            positions = self.particles.field("Coordinates", "code")
            fields = [positions, ParticleField.generated(radii, np.dtype("f4"), (), {})]
        else:
            arrays = (lambda: self._resident_positions), (lambda: self.radii)
            fields = list(map(_resident_field, arrays))
        fields += map(self.particles.field_product, self.channels)
        blocks = list(starmap(self.particles.block_reader(fields, finish), ranges))
        if self.device == "cpu":
            return blocks
        from camels_lake.kernels.gpu import scheduling

        return scheduling.take_turn(blocks)


def _resident_field(array: Callable[[], Any]) -> ParticleField:
    """Return a field that looks its array up at each use, so that it does not keep it alive."""
    return ParticleField(
        lambda start, stop, empty: array()[start:stop], array().dtype, array().shape[1:]
    )


class FieldChannels:
    """The requested fields of one box. Making it checks them, and reads no particles."""

    def __init__(
        self,
        box: Box,
        fields: str | Sequence[str],
        kernel: str,
        weight: str | None,
        species: str | None,
        wind: bool,
    ) -> None:
        self.box = box
        self.fields: dict[str, MapField] = {}
        self._members: dict[str, list[str]] = {}
        self.sources: dict[str, DepositedParticles] = {}
        for name in dict.fromkeys(as_list("fields", fields, str, "a name")):
            field = box.map_field(name) or _own_field(box, name, weight, species)
            # Only the named maps follow CAMELS in counting winds as stars.
            members = members_of(field.species, wind and name in MAP_FIELDS)
            self.fields[name] = field
            self._members[name] = [m for m in members if self._add(m, name, field, kernel)]

    def _add(self, member: str, name: str, field: MapField, kernel: str) -> bool:
        source = self.sources.get(member)
        particles = source.particles if source else self.box.species(member)
        if not particles.is_matter:
            return False
        smoothed = kernel != "cic" and particles.particle_type in SMOOTHING.types
        source = self.sources.setdefault(member, DepositedParticles(particles, [], smoothed))
        particles.field("Coordinates", "code")
        for channel in filter(None, [field.sum, field.per]):
            particles.field_product(channel, () if name in split_product(channel) else (name,))
            source.channels += [] if channel in source.channels else [channel]
        return True

    @property
    def radii_bytes(self) -> tuple[int, int]:
        """What the radii take once they are there, and the most while they are computed."""
        smoothed = [source.particles for source in self.sources.values() if source.smoothed]
        held = sum(4 * particles.stored_rows for particles in smoothed)
        return held, held + max(map(radii_memory, smoothed), default=0)

    @property
    def staging_bytes(self) -> int:
        sources = self.sources.values()
        sizes = (gpu_staging_bytes(s.particles.stored_rows, 32 + 16 * s.width) for s in sources)
        return max(sizes, default=0)

    def load_radii(self, device: Device, near: TargetRegions | None = None) -> None:
        """Prepare the sources for a device. "gpu" is for a caller within a task on the GPU."""
        for source in self.sources.values():
            source.device = "gpu" if device == "gpu" else "cpu"
            if source.smoothed and device == "gpu":
                source.use_radii(self.box.resident_radii(source.particles.particle_type))
            elif source.smoothed:
                source.use_radii(
                    self.box.stored_radii(source.particles.particle_type, device, near)
                )

    def finish(self, name: str, sums: dict[str, np.ndarray], measure: float) -> np.ndarray | float:
        """A field from each source's sums (channel last), in pixels of this area or volume."""
        field = self.fields[name]

        def total(channel: str) -> Any:
            places = ((m, self.sources[m].channels.index(channel)) for m in self._members[name])
            return sum((sums[member][..., index] for member, index in places), np.float64(0))

        scale = field.factor * self.box.a**field.a * self.box.h**field.h
        if field.per is None:
            return total(field.sum) * (scale / measure)
        weights = total(field.per)
        return total(field.sum) * scale / np.where(weights == 0, np.nan, weights)

    def attrs(self, name: str, dimensions: int) -> dict[str, str]:
        return field_attrs(self.fields[name], dimensions)


def field_attrs(field: MapField, dimensions: int) -> dict[str, str]:
    return {
        "long_name": field.description,
        "units": field.units[min(dimensions - 2, len(field.units) - 1)],
        "species": field.species,
        "sum": field.sum,
        "per": field.per or ("area" if dimensions == 2 else "volume"),
    }


def check_weighting(fields: str | Sequence[str], weight: str | None, species: str | None) -> None:
    """Of a whole request, not of the fields that a cache lacks: named maps ignore these words."""
    given = [
        word for word, value in (("weight", weight), ("species", species)) if value is not None
    ]
    if given and set(as_list("fields", fields, str, "a name")) <= MAP_FIELDS.keys():
        raise UsageError(
            f"{given[0]}= is for a particle field, such as Temperature or MetalFraction. "
            "A named map has its own species and weighting."
        )


def _own_field(box: Box, name: str, weight: str | None, species: str | None) -> MapField:
    """Any particle field, with the weighting that the user states."""
    if weight is None:
        raise UsageError(
            f"{unknown_name('map field', name, MAP_FIELDS)} For a particle field, state its weighting: "
            f'weight="Masses" (or another field) for a weighted mean, or "{SUM}" for a density.'
        )
    species = "gas" if species is None else species
    check_choice("species", species, MASSIVE)
    parts = [box.species(member) for member in members_of(species, wind=False)]
    units = (
        max(parts, key=lambda part: part.is_matter * part.stored_rows)
        .field_product(name)
        .attrs["units"]
    )
    if weight == SUM:
        per_size = f"({units})/(cMpc/h)^2", f"({units})/(cMpc/h)^3"
        return MapField(species, name, per_size, f"density of {description_of(name)}")
    return MapField(species, f"{weight}*{name}", (units,), description_of(name), weight)
