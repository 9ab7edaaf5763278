"""From the fields of a map, grid or stamp to the channels that particles carry, and back.

A channel is a product of particle fields that is summed in each pixel. A density needs one channel,
and a weighted mean two: the weighted field and the weight.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from camels_lake.box import Box, radii_memory, split_product
from camels_lake.errors import UsageError, check_choice, unknown_name
from camels_lake.kernels.backends import backend_of
from camels_lake.kernels.spatial.reach import TargetRegions
from camels_lake.runtime.devices import Device
from camels_lake.schema.choices import as_list
from camels_lake.schema.fields import description_of
from camels_lake.schema.maps import MAP_FIELDS, SMOOTHING, MapField
from camels_lake.stats.imaging.deposited_particles import DepositedParticles
from camels_lake.stats.species import MASSIVE_SPECIES, check_summable, component_names

SUM = "sum"  # the value of the option `weight` that asks for a density
KSZ_SIGN = "negative for gas that moves along the line of sight, away from the observer"


class FieldChannels:
    """The requested map fields of one box, and the particle types and channels that they need.

    A channel is a product of particle fields that is summed in each pixel. Making this reads no
    particles. `device` is where they are deposited. `axes` are the indices of the box's axes along
    which some line of sight has a component; a grid has none.
    """

    def __init__(
        self,
        box: Box,
        fields: str | Sequence[str],
        kernel: str,
        weight: str | None,
        species: str | None,
        wind: bool,
        device: Device = "cpu",
        axes: Sequence[int] = (0, 1, 2),
    ) -> None:
        """Fill `fields` with each field's definition, and `sources` with the particle types.

        A repeated name counts once. `weight` and `species` apply only to particle fields, and
        `wind` only to named maps. An unknown or missing field raises an error.
        """
        self.box, self._kernel, self._axes = box, kernel, axes
        self._device, self._backend = device, backend_of(device)
        self.fields: dict[str, MapField] = {}
        self.sources: dict[str, DepositedParticles] = {}  # by the name of the particle type
        self._source_names: dict[str, list[str]] = {}  # the particle types of each field
        for name in dict.fromkeys(as_list("fields", fields, str, "a name")):
            field = box.map_field(name) or particle_map_field(box, name, weight, species)
            if depends_on_sight(field) and not axes:
                raise UsageError(
                    f"{name} needs a line of sight, which a grid does not have. Use maps or "
                    'stamps, or grid "ElectronDensity*Volume*Velocities[2]" with weight="sum".'
                )
            self.fields[name], self._source_names[name] = field, []
            # Only the named maps follow CAMELS in counting winds as stars.
            for component in component_names(field.species, wind and name in MAP_FIELDS):
                self._add_channels(name, component)

    def _add_channels(self, name: str, component: str) -> None:
        """Record in `sources` what the map field `name` sums over the particle type `component`.

        The type is added if it is new, and skipped if it has no mass in this box. Its fields are
        opened, so that a missing one raises an error now.
        """
        source = self.sources.get(component)
        if source is None:
            particles = self.box.species(component)
            if not particles.is_matter:
                return
            smoothed = self._kernel != "cic" and particles.particle_type in SMOOTHING.types
            source = DepositedParticles(particles, [], smoothed, self._backend)
            self.sources[component] = source
        self._source_names[name].append(component)
        # Opening the fields now reports a missing one before anything is computed.
        source.particles.field("Coordinates", "code")
        field = self.fields[name]
        sums = [f"{field.sum}[{n}]" for n in self._axes] if depends_on_sight(field) else [field.sum]
        for channel in filter(None, [*sums, field.per]):
            source.particles.field_product(
                channel, () if name in split_product(channel) else (name,)
            )
            if channel not in source.channels:
                source.channels.append(channel)

    @property
    def _smoothed_sources(self) -> list[DepositedParticles]:
        """The particle types that need smoothing radii."""
        return [source for source in self.sources.values() if source.smoothed]

    @property
    def radii_bytes(self) -> int:
        """The bytes that the smoothing radii take once they are loaded."""
        return sum(4 * source.particles.stored_rows for source in self._smoothed_sources)

    @property
    def radii_search_bytes(self) -> int:
        """The most bytes of host memory in use while the smoothing radii are computed."""
        searches = (radii_memory(s.particles, self._device) for s in self._smoothed_sources)
        return self.radii_bytes + max(searches, default=0)

    def load_radii(self) -> None:
        """Load or compute all smoothing radii, and keep them in the `sources` that need them.

        On a GPU they stay on the device, so call this within the task that deposits them.
        """
        for source in self._smoothed_sources:
            particle_type = source.particles.particle_type
            if self._backend.has_own_memory:
                source.set_radii(self.box.resident_radii(particle_type))
            else:
                source.set_radii(self.box.stored_radii(particle_type, self._device))

    def load_radii_near(self, region: TargetRegions | None) -> None:
        """Load or compute the smoothing radii that can reach a region, and keep them in `sources`.

        They are NumPy arrays. A `region` of None means the whole box.
        """
        for source in self._smoothed_sources:
            source.set_radii(self.box.stored_radii(source.particles.particle_type, "auto", region))

    def field_values(
        self,
        name: str,
        sums: dict[str, np.ndarray],
        pixel_measure: float,
        sight: np.ndarray | None = None,
    ) -> np.ndarray | float:
        """Return the pixels of a field in its units, from the sums of the channels.

        `sums` has an array over (..., channel) for each particle type. `pixel_measure` is the area
        or volume of a pixel, in powers of comoving Mpc/h. A mean without any weight is NaN.
        `sight` is the unit vector away from the observer, over (..., xyz), which "kSZ" needs.
        """
        field = self.fields[name]

        def total(channel: str) -> Any:
            """Return the sum of a channel over the particle types of this field."""
            terms = (
                sums[component][..., self.sources[component].channels.index(channel)]
                for component in self._source_names[name]
            )
            return sum(terms, np.float64(0))

        scale = field.factor * self.box.a**field.a * self.box.h**field.h
        if depends_on_sight(field):
            assert sight is not None
            along = sum(total(f"{field.sum}[{n}]") * sight[..., n] for n in self._axes)
            return along * (scale / pixel_measure)
        if field.per is None:
            return total(field.sum) * (scale / pixel_measure)
        weights = total(field.per)
        return total(field.sum) * scale / np.where(weights == 0, np.nan, weights)

    def attrs(self, name: str, dimensions: int) -> dict[str, str]:
        """Return the attributes of the field `name` on a map (2 dimensions) or a grid (3)."""
        return field_attrs(self.fields[name], dimensions)


def depends_on_sight(field: MapField) -> bool:
    """Return whether a map field sums the velocity along the line of sight, as "kSZ" does."""
    return field.sum.endswith("*Velocities")


def field_attrs(field: MapField, dimensions: int) -> dict[str, str]:
    """Return the long name, units and definition of a field on a map (2 dimensions) or grid (3)."""
    attrs = {
        "long_name": field.description,
        "units": field.units[min(dimensions - 2, len(field.units) - 1)],
        "species": field.species,
        "sum": field.sum,
        "per": field.per or ("area" if dimensions == 2 else "volume"),
    }
    return attrs | {"sign": KSZ_SIGN} if depends_on_sight(field) else attrs


def check_weighting(fields: str | Sequence[str], weight: str | None, species: str | None) -> None:
    """Raise a UsageError if `weight` or `species` is given although all fields are named maps.

    Call this on a user's whole request. The fields that the cache lacks may well be named maps
    alone, which ignore both options.
    """
    if weight is None and species is None:
        return
    if set(as_list("fields", fields, str, "a name")) <= MAP_FIELDS.keys():
        option = "species" if weight is None else "weight"
        raise UsageError(
            f"{option}= is for a particle field, such as Temperature or MetalFraction. "
            "A named map has its own species and weighting."
        )


def particle_map_field(box: Box, name: str, weight: str | None, species: str | None) -> MapField:
    """Return the definition of a map of any particle field, with the weighting that a user gave.

    `weight` is "sum" for a density, or a field for a weighted mean; None raises a UsageError. The
    default `species` is gas.
    """
    if weight is None:
        raise UsageError(
            f"{unknown_name('map field', name, MAP_FIELDS)} For a particle field, state its "
            'weighting: weight="Masses" (or another field) for a weighted mean, or '
            f'"{SUM}" for a density.'
        )
    species = "gas" if species is None else species
    check_choice("species", species, MASSIVE_SPECIES)
    components = [box.species(component) for component in component_names(species, wind=False)]
    most_numerous = max(components, key=lambda part: part.stored_rows if part.is_matter else 0)
    units = most_numerous.field_product(name).attrs["units"]
    check_summable(name if weight == SUM else str(weight), species)
    if weight == SUM:
        density_units = f"({units})/(cMpc/h)^2", f"({units})/(cMpc/h)^3"
        return MapField(species, name, density_units, f"density of {description_of(name)}")
    return MapField(species, f"{weight}*{name}", (units,), description_of(name), weight)
