"""Choosing the particles or halos that a statistic paints on a mesh, and opening them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.errors import UsageError, check_choice, check_flags
from camels_lake.kernels.spectra.paint import ParticleStream
from camels_lake.runtime.devices import Device
from camels_lake.schema.halos import CATALOG_KINDS, HALO_KINDS
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats.clustering.weighted_halos import WeightedHalos
from camels_lake.stats.clustering.weighted_particles import (
    WeightedParticles,
    particle_stream,
    shot_noise_and_totals,
    slab_count,
)
from camels_lake.stats.species import MASSIVE_SPECIES, check_summable
from camels_lake.where import parse

PointSource = WeightedParticles | WeightedHalos

_HALO_MESH = 256  # catalogs are too sparse for a finer mesh to show more than shot noise


@dataclass(frozen=True)
class PaintedPoints:
    """The options that choose a statistic's points, as `power_spectrum` describes them.

    Creating it raises a UsageError if an option is invalid, or contradicts another.
    """

    species: str | Sequence[str]
    weight: str | None = None
    where: str | None = None
    redshift_space: bool = False
    wind: bool = True
    cross: str | None = None
    cross_weight: str | None = None
    top: int | None = None  # with `by`, this keeps a catalog's largest rows
    by: str | None = None

    def __post_init__(self) -> None:
        """Check the options."""
        # An empty list of species is refused in the same way as an unknown name.
        for name in self._all_names if self.names else [""]:
            check_choice("species", name, [*MASSIVE_SPECIES, *HALO_KINDS])
        check_flags(vars(self), "redshift_space wind")
        for weight in (self.weight, self.cross_weight):
            if not isinstance(weight, str | None):
                raise UsageError(f"A weight is a field or a product of fields, not {weight!r}.")
            limits.EXPRESSION.check_length("The weight", weight)
        if self.weight and "gas" in self.names:
            check_summable(self.weight)
        if self.cross_weight and self.cross == "gas":
            check_summable(self.cross_weight)
        if self.cross is None and self.cross_weight is not None:
            raise UsageError("cross_weight needs cross=, the species that it weights.")
        if self.where is not None:
            parse(self.where)  # refuses a malformed condition
            if self.products == (SNAPSHOT,):
                raise UsageError("where= chooses among halos, subhalos or rockstar, not particles.")

    @property
    def names(self) -> list[str]:
        """The option `species` as a list."""
        return species_list(self.species)

    @property
    def products(self) -> tuple[str, ...]:
        """The products that the species come from: the snapshot, catalogs, or both."""
        products = (
            CATALOG_KINDS[n].product if n in CATALOG_KINDS else SNAPSHOT for n in self._all_names
        )
        return tuple(dict.fromkeys(products))

    @property
    def pairs(self) -> list[tuple[PointSource, PointSource]]:
        """Each species with its weight, and the points to cross it with: itself unless `cross`."""
        firsts = [self._weighted(name, self.weight) for name in self.names]
        if self.cross is None:
            return [(first, first) for first in firsts]
        second = self._weighted(self.cross, self.cross_weight)
        return [(first, second) for first in firsts]

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that record this choice on a result."""
        first, second = self.pairs[0]
        attrs = {
            "weight": first.weight,
            "space": "redshift, along z" if self.redshift_space else "real",
            "wind": "counted as stars" if self.wind else "not counted as stars",
        }
        if self.cross:
            attrs |= {"cross": self.cross, "cross_weight": second.weight}
        if self.where:
            attrs["where"] = self.where
        if isinstance(self.species, str):
            attrs["species"] = self.species
        return attrs

    def default_mesh(self, box: Box) -> int:
        """Return twice the box's particles per side, or 256 if the points are all from catalogs."""
        if SNAPSHOT in self.products and box.particles_per_side:
            return 2 * box.particles_per_side
        return _HALO_MESH

    def particle_count(self, box: Box) -> int:
        """Return the number of particles in the box's snapshot, or 0 if none are painted."""
        return sum(box.row_counts()) if SNAPSHOT in self.products else 0

    def slab_count(self, box: Box) -> int:
        """Return the number of slabs along x that all the points are sorted into."""
        return slab_count(box, SNAPSHOT in self.products)

    def open_fields(self, box: Box) -> None:
        """Open the fields that painting will read, which records them as inputs of the box."""
        for pair in self.pairs:
            self._streams(box, pair, "cpu", {})

    def streams(
        self, box: Box, pair: Sequence[PointSource], device: Device
    ) -> tuple[list[ParticleStream], float]:
        """Return the points of one of `pairs`, and their shot noise in units of the box's volume.

        There is one stream, or two if the members differ. Their weights are read now unless the
        lake's index has their sums, and weights without a mean raise a UsageError.
        """
        noise, totals = shot_noise_and_totals(box, *pair)
        return self._streams(box, pair, device, totals), noise

    @property
    def _all_names(self) -> list[str]:
        """The names in `species`, followed by `cross` if there is one."""
        return self.names if self.cross is None else [*self.names, self.cross]

    def _weighted(self, species: str, weight: str | None) -> PointSource:
        """Return a species with its weight, which by default is 1 for halos and else the mass."""
        if species in CATALOG_KINDS:
            return WeightedHalos(species, weight or "1", self.where, self.top, self.by)
        return WeightedParticles(species, weight or "Masses", self.wind)

    def _streams(
        self,
        box: Box,
        pair: Sequence[PointSource],
        device: Device,
        totals: dict[WeightedParticles, float],
    ) -> list[ParticleStream]:
        """Open each distinct member of a pair. `totals` has any known sums of their weights."""

        def stream_of(source: PointSource) -> ParticleStream:
            """Open the points of one species."""
            if isinstance(source, WeightedHalos):
                return source.stream(box, self.slab_count(box), self.redshift_space)
            total = totals.get(source, 1.0)
            return particle_stream(box, source, self.redshift_space, device, total)

        return list(map(stream_of, dict.fromkeys(pair)))


def species_list(species: Any) -> list[Any]:
    """Return the option `species`, which is one name or a list of names, as a list."""
    if isinstance(species, list | tuple):
        return limits.LIST.listed("species", species)
    return [species]
