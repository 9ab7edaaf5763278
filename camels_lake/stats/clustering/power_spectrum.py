"""The power spectrum of one box, or of a ready mesh."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box, BoxList, gpu_staging_bytes, split_product
from camels_lake.errors import UsageError, check_choice, check_flags
from camels_lake.kernels.spectra.modes import mode_bins
from camels_lake.kernels.spectra.paint import ParticleStream
from camels_lake.kernels.spectra.spectrum import (
    SpectrumEstimator,
    SpectrumLayout,
    choose_layout,
    measure_power,
)
from camels_lake.kernels.spectra.windows import ORDERS
from camels_lake.results import Result, statistic
from camels_lake.runtime.devices import Device
from camels_lake.runtime.memory import memory
from camels_lake.schema.fields import FIELDS
from camels_lake.schema.halos import CATALOG_KINDS, HALO_KINDS
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats.clustering.weighted_halos import WeightedHalos
from camels_lake.stats.clustering.weighted_particles import (
    MASSIVE,
    WeightedParticles,
    indexed_noise,
    particle_stream,
    shot_noise,
    slab_count,
)
from camels_lake.where import parse

_HALO_MESH = 256  # catalogs are too sparse for a finer one to show more than shot noise
_DENSITIES = {"density", "number_density", "pressure", "electron_pressure"}
_POWER = {"long_name": "power spectrum", "units": "(Mpc/h)^3"}
NOISE = {"long_name": "shot noise", "units": "(Mpc/h)^3"}


def species_in(choice: Any) -> list[Any]:
    return limits.LIST.listed("species", choice) if isinstance(choice, list | tuple) else [choice]


def _check_adds_up(weight: str) -> None:
    """Cells differ in size a billionfold, so their densities alone trace nothing."""
    kinds = {FIELDS[name].quantity if name in FIELDS else None for name in split_product(weight)}
    is_density = kinds & _DENSITIES or "Overdensity" in split_product(weight)
    if is_density and not kinds & {"mass", "volume", None}:
        raise UsageError(
            f"A weight is summed over cells, but {weight} is a density, which would count small "
            f'cells as much as large ones. For its spectrum, pass "{weight}*Volume".'
        )


@dataclass(frozen=True)
class PowerSpectrum:
    """P(k) of a species' contrast in (Mpc/h)^3, over `k` in h/Mpc. Reads the box's particles.

    - `species`: particles, or halos, subhalos or rockstar, of which `where` keeps some.
    - `window`: ngp, cic, tsc or pcs. It is always divided out.
    - `interlaced`: average with a mesh shifted by half a cell, which cancels most aliasing.
    - `remove_shot_noise`: subtract the coordinate `shot_noise` from the monopole.
    - `weight`: what each particle carries: a field, or a product such as
      `"ElectronPressure*Volume"`. The spectrum is of its density over the mean density.
      A density of the gas is refused without `Volume` or a mass.
      By default particles carry their mass, and halos count alike.
    - `cross`, `cross_weight`: a second species and its weight, for a cross spectrum.
    - `redshift_space`: move particles along z by their peculiar velocities.
    - `multipoles`: add the dimension `ell` = 0, 2, 4, about z.
    - `wind`: count winds as stars, as CAMELS does. They are always matter.
    - `device`: "auto" takes the GPU of a worker that has one; "cpu" and "gpu" insist.
    """

    species: str | Sequence[str] = "matter"
    mesh: int | None = None
    _: KW_ONLY
    window: str = "cic"
    interlaced: bool = False
    remove_shot_noise: bool = False
    weight: str | None = None
    cross: str | None = None
    cross_weight: str | None = None
    where: str | None = None
    redshift_space: bool = False
    multipoles: bool = False
    wind: bool = True
    device: Device = "auto"

    def __post_init__(self) -> None:
        for name in self.traced if self.names else [""]:
            check_choice("species", name, [*MASSIVE, *HALO_KINDS])
        check_choice("window", self.window, ORDERS)
        check_flags(vars(self), "interlaced remove_shot_noise redshift_space multipoles wind")
        if self.mesh is not None:
            limits.MESH.check("mesh", self.mesh)
        for weight in (self.weight, self.cross_weight):
            if not isinstance(weight, str | None):
                raise UsageError(f"A weight is a field or a product of fields, not {weight!r}.")
            limits.EXPRESSION.check_length("The weight", weight)
        for weight, names in ((self.weight, self.names), (self.cross_weight, [self.cross])):
            if weight and "gas" in names:
                _check_adds_up(weight)
        if self.cross is None and self.cross_weight is not None:
            raise UsageError("cross_weight needs cross=, the species that it weights.")
        if self.where is not None and parse(self.where) and self.needs() == (SNAPSHOT,):
            raise UsageError("where= chooses among halos, subhalos or rockstar, not particles.")

    @property
    def names(self) -> list[str]:
        return species_in(self.species)

    @property
    def traced(self) -> list[str]:
        return self.names + ([] if self.cross is None else [self.cross])

    def needs(self) -> tuple[str, ...]:
        return tuple(
            {CATALOG_KINDS[n].product if n in CATALOG_KINDS else SNAPSHOT: 0 for n in self.traced}
        )

    @property
    def pairs(
        self,
    ) -> list[tuple[WeightedParticles | WeightedHalos, WeightedParticles | WeightedHalos]]:
        def tracer(name: str, weight: str | None) -> WeightedParticles | WeightedHalos:
            if name in CATALOG_KINDS:
                return WeightedHalos(name, weight or "1", self.where)
            return WeightedParticles(name, weight or "Masses", self.wind)

        firsts = [tracer(name, self.weight) for name in self.names]
        other = self.cross and tracer(self.cross, self.cross_weight)
        return [(first, other or first) for first in firsts]

    def slabs(self, box: Box) -> int:
        return slab_count(box, SNAPSHOT in self.needs())

    def clouds(self, box: Box) -> list[list[ParticleStream]]:
        return [[self._cloud(box, tracer) for tracer in dict.fromkeys(pair)] for pair in self.pairs]

    def _cloud(self, box: Box, tracer: WeightedParticles | WeightedHalos) -> ParticleStream:
        if isinstance(tracer, WeightedHalos):
            return tracer.cloud(box, self.slabs(box), self.redshift_space)
        return particle_stream(box, tracer, self.redshift_space, self.device)

    def estimator(self, box: Box) -> SpectrumEstimator:
        mesh = self.mesh and int(self.mesh)
        if mesh is None:
            of_particles = SNAPSHOT in self.needs()
            side = box.particles_per_side if of_particles else 0
            mesh = 2 * side or _HALO_MESH
        return SpectrumEstimator(mesh, ORDERS[self.window], self.interlaced, self.multipoles)

    def layout(self, box: Box) -> SpectrumLayout:
        clouds = 1 if self.cross is None else 2
        return choose_layout(self.estimator(box), clouds, self.slabs(box), memory.budget)

    def memory(self, box: Box) -> int:
        """On the host."""
        if self.device == "cpu":
            return self.layout(box).bytes
        return gpu_staging_bytes(sum(box.row_counts()) if SNAPSHOT in self.needs() else 0, 64)

    def measure(self, box: Box, clouds: list[ParticleStream]) -> np.ndarray:
        if self.device == "cpu":
            return measure_power(clouds, self.estimator(box), self.layout(box))
        from camels_lake.kernels.gpu import spectrum

        return spectrum.measure_power(clouds, self.estimator(box))

    def shot_noise(self, box: Box) -> list[float]:
        return [shot_noise(box, *pair) * box.size**3 for pair in self.pairs]

    def template(self, box: Box) -> xr.DataArray:
        return cast(xr.DataArray, self._labelled(box, np.nan, np.nan).as_xarray())

    def labels(self, boxes: BoxList) -> dict[str, xr.DataArray]:
        """From the index where it can be, as xarray computes lazy coordinates to divide spectra."""
        if not all(
            isinstance(t, WeightedParticles) and t.is_indexed for pair in self.pairs for t in pair
        ):
            return {}
        sums = [boxes.indexed(SNAPSHOT, field) for field in ("mass", "squared_mass")]
        volumes = boxes.indexed(SNAPSHOT, "box_size") ** 3
        values = [indexed_noise(*sums, *pair) * volumes for pair in self.pairs]  # type: ignore
        noise = xr.DataArray(np.transpose(values), dims=("box", "species"), attrs=NOISE)
        return {"shot_noise": noise.squeeze("species") if isinstance(self.species, str) else noise}

    def inputs(self, box: Box) -> int:
        self.clouds(box)
        return 0

    def compute(self, box: Box) -> Result:
        clouds = self.clouds(box)
        if self.device == "gpu":
            from camels_lake.kernels.gpu import self_check, spectrum

            spectrum.require_memory(self.estimator(box), len(clouds[0]), self.slabs(box))
            self_check.check_spectra(self.estimator(box))
        noise = np.array(self.shot_noise(box))
        power = box.size**3 * np.array([self.measure(box, pair) for pair in clouds])
        if self.remove_shot_noise:
            power[:, 0] -= noise[:, None]
        return self._labelled(box, power, noise)

    def _labelled(self, box: Box, power: Any, noise: Any) -> Result:
        """`power` broadcasts to (species, multipole, k), and `noise` to (species)."""
        coords, attrs = _bin_labels(self.estimator(box).mesh, box.size)
        names, poles = self.names, self.estimator(box).poles
        each = {} if isinstance(self.species, str) else {"species": names}
        leading = each | ({"ell": list(poles)} if self.multipoles else {})
        noise = np.full(len(names), noise).reshape([len(names)] * len(each))
        coords |= leading | {"shot_noise": (tuple(each), noise, NOISE)}
        attrs |= {
            "window": self.window,
            "interlaced": int(self.interlaced),
            "shot_noise_removed": int(self.remove_shot_noise),
            "weight": self.pairs[0][0].weight,
            "space": "redshift, along z" if self.redshift_space else "real",
            "wind": "counted as stars" if self.wind else "not counted as stars",
        }
        if self.cross:
            attrs |= {"cross": self.cross, "cross_weight": self.pairs[0][1].weight}
        if self.where:
            attrs["where"] = self.where
        if not each:
            attrs["species"] = names[0]
        values = np.full((len(names), len(poles), len(coords["k"][1])), power)
        values = values.reshape(*map(len, leading.values()), -1)
        return Result.labelled(values, coords, (*leading, "k"), "power", attrs)


power_spectrum = statistic(PowerSpectrum, id="power_spectrum", version=1, on_gpu=True)


def _bin_labels(mesh: int, size: float) -> tuple[dict[str, Any], dict[str, Any]]:
    bins, fundamental = mode_bins(mesh), 2 * np.pi / size
    low = np.arange(1, len(bins.modes) + 1)

    def wavenumbers(n: np.ndarray, name: str) -> tuple[str, np.ndarray, dict[str, str]]:
        return "k", n * fundamental, {"units": "h/Mpc", "long_name": name}

    coords = {
        "k": wavenumbers(bins.mean_n, "wavenumber"),
        "k_low": wavenumbers(low, "lower edge of the bin"),
        "k_high": wavenumbers(low + 1, "upper edge of the bin"),
        "modes": ("k", bins.modes, {"long_name": "independent modes"}),
        "beyond_nyquist": ("k", 2 * (low + 1) > mesh),
    }
    return coords, _POWER | {"mesh": mesh, "k_nyquist": fundamental * mesh / 2}


def mesh_spectrum(grid: xr.DataArray) -> xr.DataArray:
    """P(k) of the contrast of each whole-box grid from `Lake.grids`, lazily if the grid is lazy.

    It is in (Mpc/h)^3, over `k` in h/Mpc in place of (x, y, z).
    A grid remembers its kernel: a `cic` window is divided out, and a sphere's smoothing is not.
    """
    axes = ["x", "y", "z"]
    if not isinstance(grid, xr.DataArray) or not {"kernel", "periodic"} <= grid.attrs.keys():
        raise UsageError("mesh_spectrum takes one field of `grids`, with its attributes.")
    sides = {grid.sizes.get(axis) for axis in axes}
    if not grid.attrs["periodic"] or sides != {grid.attrs["pixels"]}:
        raise UsageError("mesh_spectrum needs a grid of the whole periodic box.")
    mesh, size, window = grid.attrs["pixels"], grid.attrs["width_Mpc_h"], grid.attrs["kernel"]
    estimator = SpectrumEstimator(mesh, ORDERS.get(window, 0))

    def spectrum(cube: np.ndarray) -> np.ndarray:
        if cube.min() < 0:
            raise UsageError("mesh_spectrum divides by the mean: give a density, not a contrast.")
        layout = choose_layout(estimator, 1, mesh, memory.budget)
        with memory.reserve(layout.bytes, "The spectrum of a grid"):
            return size**3 * measure_power([cube], estimator, layout)[0]

    coords, attrs = _bin_labels(mesh, size)
    power = xr.apply_ufunc(
        spectrum,
        grid,
        input_core_dims=[axes],
        output_core_dims=[["k"]],
        vectorize=True,
        keep_attrs=False,
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {"k": len(coords["k"][1])}, "allow_rechunk": True},
    )
    attrs["window"] = window if window in ORDERS else "none"
    return power.assign_coords(coords).assign_attrs(attrs).rename("power")
