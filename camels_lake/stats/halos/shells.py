"""Sums over particles in spherical shells and projected rings around many halos, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from camels_lake.box import (
    ID_FIELDS,
    AperturePiece,
    Apertures,
    ApertureScan,
    ParticleField,
    Particles,
)
from camels_lake.kernels.reductions.shells import (
    NO_LINE_OF_SIGHT,
    add_to_shells,
    rows_in_shells,
    shell_guesses,
)
from camels_lake.kernels.spatial.cutouts import rows_of_owner, unit_spans
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.fields import Units
from camels_lake.stats.arrays import as_floats
from camels_lake.stats.halos.samples import HaloSample
from camels_lake.where import parse


def condition_field(particles: Particles, condition: str, units: Units) -> ParticleField:
    """Return a boolean field that says whether each particle meets a condition on its fields."""
    expression = parse(condition)
    names = list(expression.names) or ["Masses"]  # a constant condition still needs a length

    def meets_condition(*values: np.ndarray) -> np.ndarray:
        """Return whether each particle meets the condition, given the fields that it names."""
        passes = expression.test(dict(zip(names, values, strict=True)).__getitem__)
        return np.broadcast_to(passes, len(values[0]))

    return ParticleField.computed(
        meets_condition, [particles.field_product(name, units=units) for name in names], {}
    )


def masked(field: ParticleField, mask: ParticleField | None) -> ParticleField:
    """Return a field that is 0 wherever the boolean field `mask`, if there is one, is false."""
    if mask is None:
        return field
    return ParticleField.computed(
        lambda values, counts: np.where(counts, values, 0), [field, mask], field.attrs
    )


@dataclass(frozen=True)
class Shells:
    """Radial bins around each halo of a sample, used as spherical shells or as projected rings.

    A ring contains the particles of the outermost sphere or, with `depths`, those of a cylinder.
    Lengths are in the sample's units.
    """

    sample: HaloSample
    centers: np.ndarray  # (halo, xyz)
    scales: np.ndarray  # of each halo
    edges: np.ndarray  # in units of a halo's scale
    line_of_sight: int = 2  # the axis along which rings are projected
    depths: np.ndarray | None = None  # the full length of each halo's cylinder
    reach: np.ndarray | None = None  # the radius at which each halo's spheres are cut off

    @property
    def volumes(self) -> np.ndarray:
        """The volume of each shell, over (halo, bin)."""
        return 4 / 3 * np.pi * np.outer(self.scales**3, np.diff(self.edges**3))

    @property
    def areas(self) -> np.ndarray:
        """The area of each ring, over (halo, bin)."""
        return np.pi * np.outer(self.scales**2, np.diff(self.edges**2))

    @property
    def _radii(self) -> np.ndarray:
        """The radius of each halo's outermost sphere or ring."""
        radii = self.scales * self.edges[-1]
        return radii if self.reach is None else np.minimum(radii, self.reach)

    def _apertures(self, halos: np.ndarray, has_rings: bool) -> Apertures:
        """Return apertures that enclose the shells and rings of the halos with these indices."""
        box, units = self.sample.box, self.sample.units
        centers, radii = self.centers[halos], self._radii[halos]
        if self.depths is None or not has_rings:
            return box.apertures(center=centers, radius=radii, units=units)
        widths = np.repeat(2 * radii[:, None], 3, axis=1)
        widths[:, self.line_of_sight] = np.maximum(2 * radii, self.depths[halos])
        return box.apertures(center=centers, width=widths, units=units)

    def sums(
        self,
        particles: Particles,
        shell_fields: Sequence[ParticleField],
        ring_fields: Sequence[ParticleField] = (),
        *,
        mask: ParticleField | None = None,
        members: bool = False,
    ) -> np.ndarray:
        """Read the particles around the halos, and sum some fields in shells and others in rings.

        Only particles for which `mask` is true count and, with `members`, only a halo's own.
        Returns float64 over (field, halo, bin), with the `shell_fields` first. A halo whose scale
        is zero gets NaN.
        """
        sample, summed = self.sample, [*shell_fields, *ring_fields]
        totals = np.zeros((len(summed), len(sample), len(self.edges) - 1))
        totals[:, self.scales == 0] = np.nan
        if not len(halos := np.flatnonzero(self.scales)):
            return totals
        fields = [masked(masked(field, mask), particles.species_mask) for field in summed]
        if members:
            fields.append(particles.field(ID_FIELDS[sample.kind], "code"))
        whole_type = sample.box.species(particles.particle_type)
        scan = ApertureScan(whole_type, self._apertures(halos, bool(ring_fields)), fields)
        counts = len(shell_fields), len(ring_fields)
        sum_layer = partial(self._sum_layer, scan, halos, counts, members)
        for in_layer, sums in thread_map(sum_layer, scan.layers, ahead=2 * cores()):
            totals[:, in_layer] += sums
        return totals

    def _sum_layer(
        self,
        scan: ApertureScan,
        halos: np.ndarray,
        counts: tuple[int, int],
        members: bool,
        layer: range,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read one layer, and return the halos that reach it and their sums (field, halo, bin).

        The scan has an aperture for each of `halos`. Its fields are `counts[0]` for shells, then
        `counts[1]` for rings and, with `members`, each particle's halo.
        """
        _, selectors, arrays, candidates = scan.read_layer(layer)
        apertures, in_layer, radii = scan.apertures, halos[scan.reaching(layer)], self._radii
        particles = selectors["positions"], apertures.scale, apertures.size
        guesses = shell_guesses(tuple(self.edges.tolist()))
        values = list(enumerate(map(as_floats, arrays[: sum(counts)])))
        in_shells, in_rings = values[: counts[0]], values[counts[0] :]
        sums = np.zeros((len(values), len(in_layer), len(self.edges) - 1))
        for at, (number, spans) in enumerate(candidates):
            halo = halos[number]
            if members:
                spans = unit_spans(rows_of_owner(spans, arrays[-1], self.sample.ids[halo], 0, 0))
            bins = apertures.centers[number], self.edges * self.scales[halo], guesses
            sphere = np.inf, radii[halo]
            cylinder = sphere if self.depths is None else (self.depths[halo] / 2, np.inf)
            for fields, shape in (
                (in_shells, (NO_LINE_OF_SIGHT, *sphere)),
                (in_rings, (self.line_of_sight, *cylinder)),
            ):
                if fields:
                    rows, shells = rows_in_shells(spans, *particles, *bins, *shape)
                    for index, field in fields:
                        add_to_shells(rows, shells, field, sums[index, at])
        return in_layer, sums


def density_peaks(sample: HaloSample, density: ParticleField, radii: np.ndarray) -> np.ndarray:
    """Return the position of the densest gas cell within a radius of each halo, over (halo, xyz).

    A halo without gas within its radius keeps the position that the catalog gives.
    """

    def densest_cell(piece: AperturePiece) -> tuple[float, np.ndarray]:
        """Return the highest density among some cells, and that cell's offset from the halo."""
        assert piece.offsets is not None
        row = piece.values[0].argmax()
        return piece.values[0][row], piece.offsets[row].copy()

    highest, offsets = np.full(len(sample), -np.inf), np.zeros((len(sample), 3))
    spheres = sample.box.apertures(center=sample.centers, radius=radii, units=sample.units)
    scan = ApertureScan(sample.box.species("gas"), spheres, [density])
    for halo, (value, offset) in scan.map(densest_cell):
        if value > highest[halo]:
            highest[halo], offsets[halo] = value, offset
    return sample.centers + offsets
