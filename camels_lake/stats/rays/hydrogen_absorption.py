"""The Lyman-alpha optical depth of a box's neutral hydrogen, on given rays."""

import math
from functools import partial

import numpy as np

from camels_lake.box import Box, ParticleField
from camels_lake.box.physics import (
    BOLTZMANN,
    MEGAPARSEC,
    PROTON,
    SOLAR_MASS,
    hubble_rate,
)
from camels_lake.kernels.sightlines.absorption import Absorbers, optical_depths, working_bytes
from camels_lake.kernels.sightlines.chord_shapes import chord_shapes
from camels_lake.kernels.sightlines.segments import Segments
from camels_lake.kernels.sightlines.sph_kernels import TOP_HAT
from camels_lake.runtime.threads import cores, thread_for_each
from camels_lake.stats.rays.atomic_hydrogen import open_atomic_density, open_neutral_density
from camels_lake.stats.rays.choice import Rays
from camels_lake.stats.rays.gas_kernels import CELL_SHAPES
from camels_lake.stats.rays.tracing import RayTracer
from camels_lake.stats.species import StarForming

_WAVELENGTH = 1215.6701e-13  # km
_OSCILLATOR_STRENGTH = 0.4164
_DECAY_RATE = 6.265e8  # 1/s
_CLASSICAL_CROSS_SECTION = 2.6540088e-2  # pi e^2/(m_e c), in cm^2/s
_HYDROGEN_ATOM = 1.673533e-24  # g

_DAMPING = _DECAY_RATE * _WAVELENGTH / (4 * math.pi)  # the Lorentzian's half width, in km/s
_LINE_STRENGTH = _CLASSICAL_CROSS_SECTION * _OSCILLATOR_STRENGTH * _WAVELENGTH  # cm^2 km/s
_ATOMS_PER_COLUMN = SOLAR_MASS / MEGAPARSEC**2 / PROTON  # in Msun/Mpc^2
_DOPPLER_SQUARED_PER_KELVIN = 2 * BOLTZMANN / _HYDROGEN_ATOM / 1e10  # (km/s)^2/K

_PURPOSE = ("Lyman-alpha absorption",)  # which an error names if a field is missing
_CLOUD_KELVIN = 1e4  # of the neutral gas in a star-forming cell, as in HIMass
_LEAST_KELVIN = 1.0  # A line's cost grows as it narrows, and some codes write temperatures of 0.
_PIXELS_AT_ONCE = 1 << 18  # for each thread
_ABSORBER_BYTES = 32 << 20  # for each thread


def velocity_extent(box: Box) -> float:
    """Return the Hubble flow across a box, a H(a) L, in km/s."""
    rate = hubble_rate(box.a, box.cosmology("Omega0"), box.cosmology("OmegaLambda"))
    return box.a * rate * box.size


def row_blocks(rays: int, pixels: int) -> list[slice]:
    """Return the slices of an array over (ray, pixel) that threads take one at a time."""
    step = max(1, _PIXELS_AT_ONCE // pixels)
    return [slice(first, min(first + step, rays)) for first in range(0, rays, step)]


def _open_hydrogen(box: Box, star_forming: StarForming) -> list[ParticleField]:
    """Open the comoving mass density of HI, and the temperature that broadens its line."""
    gas = box.species("gas")
    field = partial(gas.field, units="comoving", needed_for=_PURPOSE)
    kelvin = field("Temperature")
    density = open_neutral_density(box, _PURPOSE)
    if star_forming == "stored" or not gas.marks_star_formation:
        return [density, kelvin]
    rate = field("StarFormationRate")

    def replaced(stored: ParticleField, value: float) -> ParticleField:
        """Return a field that has `value` in star-forming cells."""
        return ParticleField.computed(
            lambda x, sfr: np.where(sfr > 0, value, x), [stored, rate], {}
        )

    if star_forming == "excluded":
        density = replaced(density, 0.0)
    else:
        density = open_atomic_density(box, _PURPOSE)
    return [density, replaced(kelvin, _CLOUD_KELVIN)]


def _as_in_fake_spectra(absorbers: Absorbers) -> Absorbers:
    """Return uniform absorbers as fake_spectra takes them, which loses an eighth of their gas.

    It sums over the seven inner points of eight equal steps, and its atoms weigh 1.00794 protons.
    """
    starts, depth, centre, width, doppler = absorbers
    points, atom = (np.arange(1, 8) - 4) / 8, 1.00794 * PROTON
    return Absorbers(
        starts * len(points),
        (depth / 8 * (PROTON / atom)).repeat(len(points)),
        (centre[:, None] + width[:, None] * points).ravel(),
        np.zeros(len(points) * len(width)),
        (doppler * math.sqrt(_HYDROGEN_ATOM / atom)).repeat(len(points)),
    )


class HydrogenAbsorption:
    """The spectra of a box on some rays. Creating it opens the fields, and reads no particles."""

    def __init__(
        self,
        box: Box,
        rays: Rays,
        *,
        pixels: int,
        kernel: str | None,
        star_forming: StarForming,
        like_fake_spectra: bool,
    ) -> None:
        """Take the options of `cl.stats.lyman_alpha`."""
        self._like_fake_spectra = like_fake_spectra
        if like_fake_spectra and kernel is None:
            kernel = TOP_HAT
        self._rays, self._pixels, self._size = rays, pixels, box.size
        self._extent = velocity_extent(box)
        # The mean optical depth of a ray with a comoving column of 1 (Msun/h)/(Mpc/h)^2.
        self._strength = _LINE_STRENGTH * _ATOMS_PER_COLUMN * box.h / box.a**2 / self._extent
        speed = box.species("gas").field(f"Velocities[{rays.axis}]", "comoving")
        self._tracer = RayTracer(box, [*_open_hydrogen(box, star_forming), speed], kernel)
        self.kernel = self._tracer.kernel

    def memory(self) -> int:
        """Return the bytes that `optical_depths` needs, with those of its result."""
        count, pixels = len(self._rays), self._pixels
        narrowest = math.sqrt(_DOPPLER_SQUARED_PER_KELVIN * _LEAST_KELVIN) / self._extent
        working = working_bytes(max(1, _PIXELS_AT_ONCE // pixels), pixels, narrowest)
        threads = min(cores(), len(row_blocks(count, pixels)))
        return (
            self._tracer.memory(count) + 4 * count * pixels + threads * (working + _ABSORBER_BYTES)
        )

    def optical_depths(self) -> np.ndarray:
        """Read the gas, and return the optical depth as float32 over (ray, pixel)."""
        depths = np.zeros((len(self._rays), self._pixels), np.float32)
        for segments, values in self._tracer.trace(self._rays.positions, self._rays.axis):
            shapes = None if self.kernel in CELL_SHAPES else chord_shapes(segments.shares)
            # Few pixels do not make a ray cheap, so its absorbers limit a block as well.
            per_ray = max(self._pixels, 4 * len(segments.path) // max(1, len(segments.rays)))
            fill = partial(self._fill, depths, segments, values, shapes)
            thread_for_each(fill, row_blocks(len(segments.rays), per_ray))
        return depths

    def _fill(
        self,
        depths: np.ndarray,
        segments: Segments,
        values: list[np.ndarray],
        shapes: np.ndarray | None,
        block: slice,
    ) -> None:
        """Compute the rows of `depths` for a block of the rays in `segments`.

        `shapes` is from `chord_shapes`, or None if the gas is uniform along each segment.
        """
        starts = segments.starts[block.start : block.stop + 1].astype(np.int64)
        part = slice(starts[0], starts[-1])
        density, kelvin, speed = (array[part].astype(float) for array in values)
        width = segments.length[part] / self._size
        centre = segments.entry[part] / self._size + width / 2 + speed / self._extent
        squared = np.maximum(kelvin, _LEAST_KELVIN) * _DOPPLER_SQUARED_PER_KELVIN / self._extent**2
        if shapes is not None and not self._like_fake_spectra:
            impacts, top_hats, variances = shapes
            squared += 2 * width**2 * np.interp(segments.impact[part], impacts, variances)
            width *= np.interp(segments.impact[part], impacts, top_hats)
        depth = self._strength * density * segments.path[part]
        absorbers = Absorbers(starts - starts[0], depth, centre, width, np.sqrt(squared))
        if self._like_fake_spectra:
            absorbers = _as_in_fake_spectra(absorbers)
        damping = _DAMPING / self._extent
        depths[segments.rays[block]] = optical_depths(absorbers, damping, self._pixels)
