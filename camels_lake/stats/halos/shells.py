"""Sums over particles in spherical shells and projected rings around many halos, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from camels_lake.box import ID_FIELDS, AperturePiece, ApertureScan, ParticleField, Particles
from camels_lake.kernels.reductions.histograms import NO_LINE_OF_SIGHT, add_to_shells, shell_indices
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

    @property
    def volumes(self) -> np.ndarray:
        """The volume of each shell, over (halo, bin)."""
        return 4 / 3 * np.pi * np.outer(self.scales**3, np.diff(self.edges**3))

    @property
    def areas(self) -> np.ndarray:
        """The area of each ring, over (halo, bin)."""
        return np.pi * np.outer(self.scales**2, np.diff(self.edges**2))

    def _scan(
        self, particles: Particles, fields: list[ParticleField], has_rings: bool
    ) -> ApertureScan:
        """Return a scan of `fields` in apertures that enclose each halo's shells and rings."""
        box, units = self.sample.box, self.sample.units
        radii = self.scales * self.edges[-1]
        if self.depths is None or not has_rings:
            apertures = box.apertures(center=self.centers, radius=radii, units=units)
        else:
            widths = np.repeat(2 * radii[:, None], 3, axis=1)
            widths[:, self.line_of_sight] = np.maximum(2 * radii, self.depths)
            apertures = box.apertures(center=self.centers, width=widths, units=units)
        return ApertureScan(particles, apertures, fields)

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
        in_shells, in_rings = range(len(shell_fields)), range(len(shell_fields), len(summed))
        fields = list(summed)
        if mask is not None:
            fields.append(mask)
        if members:
            fields.append(particles.field(ID_FIELDS[sample.kind], "code"))

        def sum_piece(piece: AperturePiece) -> np.ndarray:
            """Return the sums over (field, bin) of some of the particles around one halo."""
            assert piece.offsets is not None
            edges = self.edges * self.scales[piece.number]
            if self.depths is None:
                half_depth, radius = np.inf, edges[-1]
            else:
                half_depth, radius = self.depths[piece.number] / 2, np.inf
            # The first and last slot of a field collect the particles that are in no bin.
            sums = np.zeros((len(summed), len(edges) + 1))
            for indices, geometry in (
                (in_shells, (NO_LINE_OF_SIGHT, np.inf, np.inf)),
                (in_rings, (self.line_of_sight, half_depth, radius)),
            ):
                if not indices:
                    continue
                slots = shell_indices(piece.offsets, edges, *geometry)
                # Multiplying by False sends a particle to slot 0.
                if mask is not None:
                    slots *= piece.values[len(summed)]
                if members:
                    slots *= piece.values[-1] == sample.ids[piece.number]
                for index in indices:
                    add_to_shells(slots, as_floats(piece.values[index]), sums[index])
            return sums[:, 1:-1]

        totals = np.zeros((len(summed), len(sample), len(self.edges) - 1))
        if len(sample):
            for halo, piece_sums in self._scan(particles, fields, bool(ring_fields)).map(sum_piece):
                totals[:, halo] += piece_sums
        totals[:, self.scales == 0] = np.nan
        return totals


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
