"""Projecting the particles around many places, each along its own line of sight."""

import itertools
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from camels_lake.box import AperturePiece, Apertures, ApertureScan, Box
from camels_lake.errors import UsageError
from camels_lake.kernels.imaging import footprints
from camels_lake.kernels.imaging.project import MapSlabs, Projector
from camels_lake.kernels.spatial.cutouts import nearest_image, rows_in_view
from camels_lake.kernels.spatial.reach import TargetRegions
from camels_lake.limits import SEED
from camels_lake.schema.fields import QUANTITIES
from camels_lake.stats.halos.samples import HaloSample
from camels_lake.stats.imaging.channels import DepositedParticles
from camels_lake.stats.imaging.regions import AXES, triples_in

RANDOM = "random"
_FAR = 4  # boxes: a period at which the projector sees no second image of any sphere
_MOST_LOCAL_VOLUME = 0.1  # of the box; around halos, it holds far more of the particles
_ROUNDING = 1e-6  # of radii, which are float32


def rotations_of(sample: HaloSample, rotation: Any, seed: int) -> np.ndarray:
    """For each halo, a matrix whose rows are the directions of u, v and the line of sight."""
    SEED.check("seed", seed)
    if isinstance(rotation, str) and rotation == RANDOM:
        box = sample.box
        key = seed, zlib.crc32(box.run.encode()), box.snapshot
        return np.reshape([_random((*key, n)) for n in sample.ids.tolist()], (-1, 3, 3))
    matrix: np.ndarray
    if isinstance(rotation, str) and rotation in AXES:
        matrix = np.roll(np.eye(3), -1 - AXES.index(rotation), axis=0)
    else:
        matrix = triples_in(rotation)
        if matrix.shape != (3, 3) or not np.allclose(matrix @ matrix.T, np.eye(3), atol=1e-6):
            raise UsageError(
                f"rotation is x, y, z, {RANDOM!r}, or a 3 x 3 matrix whose rows are perpendicular "
                f"unit vectors, not {rotation!r:.200}."
            )
    return np.tile(matrix, (len(sample), 1, 1))


def _random(key: tuple[int, ...]) -> np.ndarray:
    """Uniform over all rotations."""
    first, second = np.random.default_rng(key).normal(size=(2, 3))
    u, sight = (vector / np.linalg.norm(vector) for vector in (first, np.cross(first, second)))
    return np.array([u, np.cross(sight, u), sight])


@dataclass(frozen=True)
class StampViews:
    """Squares with a depth, in a periodic box. Lengths are in comoving Mpc/h."""

    pixels: int
    kernel: str
    largest_radius: float  # that needs a coarse level
    centers: np.ndarray
    rotations: np.ndarray
    widths: np.ndarray
    depths: np.ndarray

    def _halves(self, margins: np.ndarray | float) -> np.ndarray:
        """Of the boxes along x, y and z that hold the views, each wider by a margin."""
        across = self.widths / 2 + margins
        sides = np.stack([across, across, self.depths / 2], axis=1)
        return np.einsum("nij,ni->nj", abs(self.rotations), sides)

    def surroundings(self, box: Box) -> TargetRegions | None:
        """Where radii are needed; None if that is so much of the box that all are worth having."""
        halves, size = self._halves(0), box.header.box_size
        if np.minimum(2 * halves / box.size, 1).prod(axis=1).sum() > _MOST_LOCAL_VOLUME:
            return None
        return TargetRegions(size, self.centers * (size / box.size), halves * (size / box.size))

    def _margins(self, source: DepositedParticles, scale: float) -> np.ndarray:
        """The largest radius in any cell from which a sphere could reach each view."""
        particles, margins = source.particles, np.zeros(len(self.centers))
        if source.radii is None:
            return margins + (self.kernel == "cic") * self.widths / self.pixels / 2
        cells, size = particles.cell_starts(), particles.header.box_size * scale
        shape, starts = cells.shape, cells.ravel()
        filled = np.diff(starts, append=particles.stored_rows) > 0
        largest = np.zeros(shape)
        largest.reshape(-1)[filled] = np.maximum.reduceat(source.radii, starts[filled])
        largest *= scale * (1 + _ROUNDING)
        most = largest.max()
        for number, view in enumerate(zip(self.centers, self._halves(0), strict=True)):
            gaps = [_gaps(*along, size) for along in zip(*view, shape, strict=True)]
            near = np.ix_(*(gap <= most for gap in gaps))
            squared = sum(gap[chosen] ** 2 for gap, chosen in zip(gaps, near, strict=True))
            radii = largest[near]
            margins[number] = radii.max(initial=0, where=squared <= radii**2)
        return margins

    def sums(self, source: DepositedParticles) -> np.ndarray:
        """Over (view, u, v, channel). A source that is smoothed must have its radii."""
        particles = source.particles
        scale = QUANTITIES["length"].scale("comoving", particles.header.frame)
        size, margins = particles.header.box_size * scale, self._margins(source, scale)
        halves = self._halves(margins)
        # A view that is wider than the box along some axis holds further periodic images.
        repeats = np.ceil(halves / size - 0.5 - 1e-9).astype(int)
        limits = np.where(halves < size / 2, halves, np.inf)

        def project(piece: AperturePiece) -> np.ndarray:
            assert piece.offsets is not None
            number = piece.number
            width, depth = float(self.widths[number]), float(self.depths[number])
            if source.radii is None:
                radii = np.full(len(piece.rows), margins[number], np.float32)
            else:
                radii = source.radii.take(piece.rows) * np.float32(scale)
            window = footprints.PixelWindow(_FAR * size, (-width / 2,) * 3, width, self.pixels)
            largest = min(self.largest_radius, float(radii.max(initial=0)))
            slab = MapSlabs(window.origin, width, 1)
            projector = Projector(window, slab, (2,), self.kernel, largest)
            image, view = np.zeros(projector.sums_shape(source.width)), self.rotations[number]
            for turns in itertools.product(*(range(-n, n + 1) for n in repeats[number])):
                shift = size * np.array(turns)
                rows, places = rows_in_view(piece.offsets, radii, shift, view, width / 2, depth / 2)
                values = footprints.interleave_channels(
                    [v.take(rows) for v in piece.values], source.width
                )
                projector.add(footprints.SmoothedParticles(places, radii.take(rows), values), image)
            return projector.image(image[0, 0])

        sums = np.zeros((len(self.centers), self.pixels, self.pixels, source.width))
        boxes = Apertures(scale, size, self.centers, np.full(len(sums), np.inf), limits)
        fields = list(map(particles.field_product, source.channels))
        for number, part in ApertureScan(particles, boxes, fields).map(project):
            sums[number] += part
        return sums


def _gaps(center: float, half: float, cells: int, size: float) -> np.ndarray:
    """From each cell along one axis to a periodic stretch of it."""
    apart = abs(nearest_image((np.arange(cells) + 0.5) * (size / cells) - center, size))
    return np.maximum(apart - half - size / cells / 2, 0)
