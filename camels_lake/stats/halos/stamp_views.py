"""Projecting the particles around many positions, each along its own line of sight."""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from camels_lake.box import AperturePiece, Apertures, ApertureScan, Box
from camels_lake.errors import UsageError, check_unused
from camels_lake.kernels.imaging import footprints
from camels_lake.kernels.imaging.project import MapSlabs, Projector
from camels_lake.kernels.spatial.cutouts import nearest_image, rows_in_view
from camels_lake.kernels.spatial.reach import TargetRegions
from camels_lake.limits import SEED
from camels_lake.schema.fields import QUANTITIES
from camels_lake.schema.products import ROW
from camels_lake.stats.halos.angular_momentum import SpinAxes
from camels_lake.stats.halos.samples import HaloSample
from camels_lake.stats.imaging.deposited_particles import DepositedParticles
from camels_lake.stats.imaging.regions import AXES, three_items_as_array

RANDOM, FACE_ON, EDGE_ON = "random", "face-on", "edge-on"
_DISC_VIEWS = FACE_ON, EDGE_ON
# The projector is periodic. With a period of this many boxes, it sees no sphere a second time.
_PROJECTOR_PERIOD = 4
# The largest fraction of the box's volume for which radii are found only near the views. Around
# halos, that volume contains a far larger fraction of the particles.
_MAX_LOCAL_VOLUME = 0.1
# With at least _MANY_VIEWS views of a zoom, particles are read in groups by their smoothing radii.
# The largest radius grows by the factor _RADIUS_STEP from one group to the next.
_MANY_VIEWS, _RADIUS_STEP = 32, 4
_RADIUS_ROUNDING = 1e-6  # relative, since radii are float32
# The options that stamps gained for the views FACE_ON and EDGE_ON, with their defaults.
SPIN_SPECIES, SPIN_RADIUS = "stars", "2 * SubhaloHalfmassRadType[stars]"
SPIN_OPTIONS = {"spin_species": SPIN_SPECIES, "spin_radius": SPIN_RADIUS}
_PARALLEL = 1e-6  # the sine of the angle below which a spin counts as lying along x


class Orientation:
    """How each halo of a sample is turned in its stamp. Making it reads no particles.

    `options` is a dataclass with `rotation`, `seed`, `spin_species` and `spin_radius`.
    """

    def __init__(self, sample: HaloSample, options: Any) -> None:
        """Check the options, and open the fields of any angular momentum that is needed."""
        self._sample, self._options, self._spins = sample, options, None
        if isinstance(options.rotation, str) and options.rotation in _DISC_VIEWS:
            self._spins = SpinAxes(sample, options.spin_species, options.spin_radius)
        else:
            needed = f'without rotation="{FACE_ON}" or "{EDGE_ON}"'
            check_unused(options, " ".join(SPIN_OPTIONS), needed)

    @property
    def bytes_needed(self) -> int:
        """The bytes of the particles that `measure` reads at once."""
        return self._spins.bytes_needed if self._spins else 0

    def measure(self) -> tuple[np.ndarray, dict[str, Any]]:
        """Return each halo's matrix, as `rotation_matrices` does, and any coordinates to add.

        A view that is face-on or edge-on reads particles. Its matrix is NaN for a halo without
        angular momentum, and it adds the coordinate `spin_particles`.
        """
        options = self._options
        if self._spins is None:
            return rotation_matrices(self._sample, options.rotation, options.seed, _DISC_VIEWS), {}
        axes, counts = self._spins.measure()
        attrs = {"long_name": "particles that set the orientation"}
        attrs |= {"species": options.spin_species, "radius": options.spin_radius}
        return _disc_views(axes, options.rotation), {"spin_particles": (ROW, counts, attrs)}


def _disc_views(axes: np.ndarray, view: str) -> np.ndarray:
    """Return the right-handed matrices that show discs with these unit axes face-on or edge-on.

    The axis is the line of sight of a face-on view, and v of an edge-on one. In both, u is the
    box's x projected onto the disc, or its y if the axis lies along x.
    """
    is_along_x = np.hypot(axes[:, 1], axes[:, 2]) < _PARALLEL
    across = np.cross(axes, np.eye(3)[is_along_x.astype(int)])
    across /= np.linalg.norm(across, axis=1, keepdims=True)
    u = np.cross(across, axes)
    return np.stack([u, across, axes] if view == FACE_ON else [u, axes, -across], axis=1)


def rotation_matrices(
    sample: HaloSample, rotation: Any, seed: int, other_names: tuple[str, ...] = ()
) -> np.ndarray:
    """Return each halo's matrix, whose rows are the directions of u, v and the line of sight.

    `rotation` is an axis or an orthonormal matrix, which all halos share, or "random", which draws
    one for each from `seed`, its run, its snapshot and its ID. Anything else raises a UsageError,
    which also lists the `other_names` that the caller takes.
    """
    SEED.check("seed", seed)
    if isinstance(rotation, str) and rotation == RANDOM:
        box = sample.box
        key = seed, zlib.crc32(box.run.encode()), box.snapshot
        matrices = [_random_rotation((*key, halo_id)) for halo_id in sample.ids.tolist()]
        return np.reshape(matrices, (-1, 3, 3))
    matrix: np.ndarray
    if isinstance(rotation, str) and rotation in AXES:
        matrix = np.roll(np.eye(3), -1 - AXES.index(rotation), axis=0)
    else:
        matrix = three_items_as_array(rotation)
        if matrix.shape != (3, 3) or not np.allclose(matrix @ matrix.T, np.eye(3), atol=1e-6):
            names = ", ".join(map(repr, (RANDOM, *other_names)))
            raise UsageError(
                f"rotation is x, y, z, {names}, or a 3 x 3 matrix whose rows are perpendicular "
                f"unit vectors, not {rotation!r:.200}."
            )
    return np.tile(matrix, (len(sample), 1, 1))


def _random_rotation(seed: tuple[int, ...]) -> np.ndarray:
    """Return a 3 x 3 matrix that is drawn uniformly from all rotations."""
    first, second = np.random.default_rng(seed).normal(size=(2, 3))
    u, sight = (vector / np.linalg.norm(vector) for vector in (first, np.cross(first, second)))
    return np.array([u, np.cross(sight, u), sight])


@dataclass(frozen=True)
class StampViews:
    """The geometry of many stamps. Each view is a rotated square with a depth, in a periodic box.

    Lengths are in comoving Mpc/h.
    """

    pixels: int
    kernel: str
    largest_radius: float  # the largest smoothing radius for which a coarse level is made
    centers: np.ndarray  # (view, xyz)
    rotations: np.ndarray  # (view, direction, xyz)
    widths: np.ndarray
    depths: np.ndarray
    is_zoom: bool = field(kw_only=True)

    def _bounding_half_widths(self, margins: np.ndarray | float) -> np.ndarray:
        """Return half the sides, over (view, xyz), of the axis-aligned boxes around the views.

        Each view is first widened by its margin across the line of sight.
        """
        across = self.widths / 2 + margins
        half_sides = np.stack([across, across, self.depths / 2], axis=1)
        return np.einsum("nij,ni->nj", abs(self.rotations), half_sides)

    def regions_needing_radii(self, box: Box) -> TargetRegions | None:
        """Return the cuboids around the views, in code units, near which to find smoothing radii.

        Returns None if they fill over a tenth of the box, so that all radii are worth computing.
        """
        half_widths, code_size = self._bounding_half_widths(0), box.header.box_size
        if np.minimum(2 * half_widths / box.size, 1).prod(axis=1).sum() > _MAX_LOCAL_VOLUME:
            return None
        to_code = code_size / box.size
        return TargetRegions(code_size, self.centers * to_code, half_widths * to_code)

    def _margins(self, source: DepositedParticles, scale: float) -> np.ndarray:
        """Return how far outside each view, in comoving Mpc/h, a particle can lie and reach it.

        For spheres it is the largest radius in any of the lake's spatial cells from which one could
        reach the view. It is half a pixel for "cic", and 0 for points. `scale` converts code units
        to comoving Mpc/h.
        """
        particles, margins = source.particles, np.zeros(len(self.centers))
        if source.radii is None:
            return self.widths / self.pixels / 2 if self.kernel == "cic" else margins
        cell_starts, box_size = particles.cell_starts(), particles.header.box_size * scale
        shape, starts = cell_starts.shape, cell_starts.ravel()
        has_rows = np.diff(starts, append=particles.stored_rows) > 0
        cell_radii = np.zeros(shape)  # the largest radius in each cell
        cell_radii.reshape(-1)[has_rows] = np.maximum.reduceat(source.radii, starts[has_rows])
        cell_radii *= scale * (1 + _RADIUS_ROUNDING)
        largest = cell_radii.max()
        bounds = zip(self.centers, self._bounding_half_widths(0), strict=True)
        for view, (center, half_widths) in enumerate(bounds):
            axes = zip(center, half_widths, shape, strict=True)
            gaps = [_cell_gaps(middle, half, cells, box_size) for middle, half, cells in axes]
            near = np.ix_(*(gap <= largest for gap in gaps))
            squared_gaps = sum(gap[chosen] ** 2 for gap, chosen in zip(gaps, near, strict=True))
            radii = cell_radii[near]
            margins[view] = radii.max(initial=0, where=squared_gaps <= radii**2)
        return margins

    def project(self, source: DepositedParticles) -> np.ndarray:
        """Read one particle type around the views, and return its sums over (view, u, v, channel).

        If the particles are smoothed, their radii must have been loaded.
        """
        scale = QUANTITIES["length"].scale("comoving", source.particles.header.frame)
        margins = self._margins(source, scale)
        totals = np.zeros((len(self.centers), self.pixels, self.pixels, source.channel_count))
        for only, largest_radius in self._radius_groups(source, scale, margins.max()):
            self._add_images(source, scale, np.minimum(margins, largest_radius), only, totals)
        return totals

    def _radius_groups(
        self, source: DepositedParticles, scale: float, largest_margin: float
    ) -> Iterator[tuple[np.ndarray | None, float]]:
        """Yield each group of particles to project: a mask of rows or None, and its largest radius.

        In a zoom, the same cells of the index hold tiny particles and huge ones. With one margin
        for all, each small view would gather most of the high-resolution region.
        """
        if source.radii is None or not self.is_zoom or len(self.centers) < _MANY_VIEWS:
            yield None, np.inf
            return
        low, high = -np.inf, float(np.median(self.widths))
        while low < largest_margin:
            only = (source.radii > low / scale) & (source.radii <= high / scale)
            if only.any():
                yield only, high * (1 + _RADIUS_ROUNDING)
            low, high = high, high * _RADIUS_STEP

    def _add_images(
        self,
        source: DepositedParticles,
        scale: float,
        margins: np.ndarray,
        only: np.ndarray | None,
        totals: np.ndarray,
    ) -> None:
        """Add the particles within each view's margin to `totals`, over (view, u, v, channel).

        `only` is a mask of the stored rows that count, or None for all. `scale` converts code units
        to comoving Mpc/h.
        """
        particles, channels = source.particles, source.channel_count
        box_size = particles.header.box_size * scale
        half_widths = self._bounding_half_widths(margins)
        # A view that is wider than the box along some axis contains further periodic images.
        extra_images = np.ceil(half_widths / box_size - 0.5 - 1e-9).astype(int)
        half_widths = np.where(half_widths < box_size / 2, half_widths, np.inf)

        def project_piece(piece: AperturePiece) -> np.ndarray:
            """Return the image, over (u, v, channel), of some of the particles around one view."""
            assert piece.offsets is not None
            view = piece.number
            width, depth = float(self.widths[view]), float(self.depths[view])
            if source.radii is None:
                radii = np.full(len(piece.rows), margins[view], np.float32)
            else:
                radii = source.radii.take(piece.rows) * np.float32(scale)
            period, corner = _PROJECTOR_PERIOD * box_size, (-width / 2,) * 3
            window = footprints.PixelWindow(period, corner, width, self.pixels)
            largest = min(self.largest_radius, float(radii.max(initial=0)))
            projector = Projector(window, MapSlabs(corner, width, 1), (2,), self.kernel, largest)
            sums, rotation = np.zeros(projector.sums_shape(channels)), self.rotations[view]
            for image in itertools.product(*(range(-n, n + 1) for n in extra_images[view])):
                shift = box_size * np.array(image)
                rows, rotated = rows_in_view(
                    piece.offsets, radii, shift, rotation, width / 2, depth / 2
                )
                values = footprints.interleave_channels(
                    [v.take(rows) for v in piece.values], channels
                )
                projector.add(footprints.SmoothedParticles(rotated, radii.take(rows), values), sums)
            return projector.image(sums[0, 0])

        no_radius = np.full(len(totals), np.inf)
        apertures = Apertures(scale, box_size, self.centers, no_radius, half_widths)
        fields = list(map(particles.field_product, source.channels))
        scan = ApertureScan(particles, apertures, fields, only=only)
        for view, piece_image in scan.map(project_piece):
            totals[view] += piece_image


def _cell_gaps(center: float, half_width: float, cells: int, box_size: float) -> np.ndarray:
    """Return the periodic distance from each of the cells along one axis to an interval on it."""
    cell_centers = (np.arange(cells) + 0.5) * (box_size / cells)
    distances = abs(nearest_image(cell_centers - center, box_size))
    return np.maximum(distances - half_width - box_size / cells / 2, 0)
