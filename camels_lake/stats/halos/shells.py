"""Sums over the particles in shells and rings around many halos, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from camels_lake.box import ID_FIELDS, AperturePiece, ApertureScan, ParticleField, Particles
from camels_lake.kernels.reductions.histograms import NO_LINE_OF_SIGHT, add_to_shells, shell_indices
from camels_lake.stats.halos.samples import HaloSample
from camels_lake.where import parse


def condition(particles: Particles, text: str, sample: HaloSample) -> ParticleField:
    """Whether each particle meets a condition on its fields."""
    expression = parse(text)
    names = list(expression.names) or ["Masses"]

    def test(*values: np.ndarray) -> np.ndarray:
        passes = expression.test(dict(zip(names, values, strict=True)).__getitem__)
        return np.broadcast_to(passes, len(values[0]))

    return ParticleField.computed(
        test, [particles.field_product(n, units=sample.units) for n in names], {}
    )


@dataclass(frozen=True)
class Shells:
    """Edges are in units of each halo's scale.

    Rings cut across the line of `sight`: through the outermost sphere, or cylinders of `depths`.
    """

    sample: HaloSample
    centers: np.ndarray
    scales: np.ndarray
    edges: np.ndarray
    sight: int = 2
    depths: np.ndarray | None = None

    @property
    def volumes(self) -> np.ndarray:
        return 4 / 3 * np.pi * np.outer(self.scales**3, np.diff(self.edges**3))

    @property
    def areas(self) -> np.ndarray:
        return np.pi * np.outer(self.scales**2, np.diff(self.edges**2))

    def _visits(
        self, particles: Particles, fields: list[ParticleField], rings: bool
    ) -> ApertureScan:
        box, units = self.sample.box, self.sample.units
        radii = self.scales * self.edges[-1]
        if self.depths is None or not rings:
            around = box.apertures(center=self.centers, radius=radii, units=units)
        else:
            widths = np.repeat(2 * radii[:, None], 3, axis=1)
            widths[:, self.sight] = np.maximum(2 * radii, self.depths)
            around = box.apertures(center=self.centers, width=widths, units=units)
        return ApertureScan(particles, around, fields)

    def sums(
        self,
        particles: Particles,
        in_shells: Sequence[ParticleField],
        in_rings: Sequence[ParticleField] = (),
        *,
        kept: ParticleField | None = None,
        members: bool = False,
    ) -> np.ndarray:
        """Over (field, halo, shell), in float64. NaN for a halo whose scale is zero."""
        sample, summed = self.sample, [*in_shells, *in_rings]
        tested = [kept] if kept else []
        tested += [particles.field(ID_FIELDS[sample.kind], "code")] if members else []

        def measure(piece: AperturePiece) -> np.ndarray:
            assert piece.offsets is not None
            edges = self.edges * self.scales[piece.number]
            reach = np.inf, edges[-1]
            if self.depths is not None:
                reach = self.depths[piece.number] / 2, np.inf
            views = [
                (NO_LINE_OF_SIGHT, np.inf, np.inf, len(in_shells)),
                (self.sight, *reach, len(in_rings)),
            ]
            sums = np.zeros((len(summed), len(edges) + 1))
            columns = zip(piece.values, sums, strict=False)
            for *view, count in (view for view in views if view[-1]):
                shells = shell_indices(piece.offsets, edges, *view)  # type: ignore[arg-type]
                if kept:
                    shells *= piece.values[len(summed)]
                if members:
                    shells *= piece.values[-1] == sample.ids[piece.number]
                for _ in range(count):
                    add_to_shells(shells, *next(columns))
            return sums[:, 1:-1]

        totals = np.zeros((len(summed), len(sample), len(self.edges) - 1))
        if len(sample):
            visits = self._visits(particles, summed + tested, bool(in_rings))
            for number, part in visits.map(measure):
                totals[:, number] += part
        totals[:, self.scales == 0] = np.nan
        return totals


def density_peaks(sample: HaloSample, density: ParticleField, radii: np.ndarray) -> np.ndarray:
    """The densest gas cell within each radius of a halo's position; without any, that position."""

    def densest(piece: AperturePiece) -> tuple[float, np.ndarray]:
        assert piece.offsets is not None
        row = piece.values[0].argmax()
        return piece.values[0][row], piece.offsets[row].copy()

    highest, offsets = np.full(len(sample), -np.inf), np.zeros((len(sample), 3))
    spheres = sample.box.apertures(center=sample.centers, radius=radii, units=sample.units)
    visits = ApertureScan(sample.box.species("gas"), spheres, [density])
    for number, (value, offset) in visits.map(densest):
        if value > highest[number]:
            highest[number], offsets[number] = value, offset
    return sample.centers + offsets
