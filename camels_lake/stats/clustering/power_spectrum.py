"""The power spectrum of the particles or halos of one box."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box, BoxList
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import check_choice, check_flags
from camels_lake.kernels.backends import backend_of
from camels_lake.kernels.backends.interface import SpectrumJob
from camels_lake.kernels.spectra.modes import mode_bins
from camels_lake.kernels.spectra.spectrum import SpectrumEstimator
from camels_lake.kernels.spectra.windows import ORDERS
from camels_lake.results import Result, statistic
from camels_lake.runtime.devices import Device
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats.clustering.painted_points import PaintedPoints
from camels_lake.stats.clustering.weighted_particles import WeightedParticles, shot_noise_from_index
from camels_lake.stats.whole_box import check_size_known, check_whole_box

_POWER_ATTRS = {"long_name": "power spectrum", "units": "(Mpc/h)^3"}
_SHOT_NOISE_ATTRS = {"long_name": "shot noise", "units": "(Mpc/h)^3"}


@fill_docstring
@dataclass(frozen=True)
class PowerSpectrum:
    """Compute the power spectrum of the density contrast of particles or halos.

    The defaults are the estimator of the published CAMELS spectra: cloud-in-cell assignment with
    its window divided out, no interlacing, and shot noise left in. Reads the positions and weights
    of the species, and their velocities in redshift space.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.POWER_SPECTRUM}

    Returns
    -------
    xarray.DataArray
        P(k) in (Mpc/h)^3 over ``k`` in h/Mpc, both comoving, after the dimensions ``species`` and
        ``ell`` if they were asked for. Bins are one fundamental mode wide, and ``k`` is the mean
        wavenumber of a bin's modes. The other coordinates are the edges ``k_low`` and ``k_high``,
        the number of independent ``modes``, whether a bin reaches ``beyond_nyquist``, and the
        ``shot_noise`` in (Mpc/h)^3.

    See Also
    --------
    Lake.power_spectrum : The spectra of all selected boxes, computed lazily.
    cl.stats.mesh_spectrum : The spectra of ready-made maps and grids.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> power = cl.stats.power_spectrum(box, ["gas", "dm"], mesh=32)
    >>> power.dims, power.units, power.k.units
    (('species', 'k'), '(Mpc/h)^3', 'h/Mpc')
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
        """Raise a UsageError if an option is invalid, or contradicts another."""
        self.needs()  # checks the choice of points
        check_choice("window", self.window, ORDERS)
        check_flags(vars(self), "interlaced remove_shot_noise multipoles")
        if self.mesh is not None:
            limits.MESH.check("mesh", self.mesh)

    def needs(self) -> tuple[str, ...]:
        """Return the products that the species come from: the snapshot, catalogs, or both."""
        return self._points.products

    def template(self, box: Box) -> xr.DataArray:
        """Return a spectrum that has all its labels, and NaN for its values."""
        return cast(xr.DataArray, self._labelled(box, np.nan, np.nan).as_xarray())

    def labels(self, boxes: BoxList) -> dict[str, xr.DataArray]:
        """Return {"shot_noise": its value for each box}, from the lake's index of summed masses.

        Returns {} unless all points are whole particle types weighted by mass, and their masses
        were ingested. The shot noise is then a lazy coordinate, which xarray computes whenever
        spectra are divided.
        """
        sources = [source for pair in self._points.pairs for source in pair]
        if not all(isinstance(s, WeightedParticles) and s.is_indexed for s in sources):
            return {}
        noise, is_known = self.indexed_shot_noise(boxes)
        return {"shot_noise": noise} if is_known else {}

    def indexed_shot_noise(self, boxes: BoxList) -> tuple[xr.DataArray, bool]:
        """Return the shot noise of whole particle types, and whether it is known for all boxes.

        It is NaN for a box whose masses are not in the lake.
        """
        pairs = cast(list[tuple[WeightedParticles, WeightedParticles]], self._points.pairs)
        mass, squared_mass = (boxes.indexed(SNAPSHOT, name) for name in ("mass", "squared_mass"))
        volumes = boxes.indexed(SNAPSHOT, "box_size") ** 3
        is_unknown = (boxes.indexed(SNAPSHOT, "rows") > 0) & (mass == 0) | (volumes == 0)[:, None]
        used = sorted({n for pair in pairs for source in pair for n in source.types_with_mass})
        mass[:, used] = np.where(is_unknown, np.nan, mass)[:, used]
        values = [shot_noise_from_index(mass, squared_mass, *pair) * volumes for pair in pairs]
        noise = xr.DataArray(np.transpose(values), dims=("box", "species"), attrs=_SHOT_NOISE_ATTRS)
        noise = noise.squeeze("species") if isinstance(self.species, str) else noise
        return noise, not is_unknown[:, used].any()

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        self._points.open_fields(box)
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes of host memory that the spectrum of this box needs."""
        rows = self._points.particle_count(box)
        return backend_of(self.device).spectrum_bytes(self._job(box), rows)

    def compute(self, box: Box) -> Result:
        """Read the box, and return the labelled spectrum of each species."""
        backend, job, pairs = backend_of(self.device), self._job(box), self._points.pairs
        backend.check_spectrum(job._replace(streams=len(set(pairs[0]))))
        opened = (self._points.streams(box, pair, self.device) for pair in pairs)
        streams, noises = zip(*opened, strict=True)
        noise = np.array(noises) * box.size**3
        power = box.size**3 * np.array([backend.spectrum(pair, job) for pair in streams])
        if self.remove_shot_noise:
            power[:, 0] -= noise[:, None]
        return self._labelled(box, power, noise)

    @cached_property
    def _points(self) -> PaintedPoints:
        """The options that choose the points."""
        choice = self.species, self.weight, self.where, self.redshift_space, self.wind
        return PaintedPoints(*choice, self.cross, self.cross_weight)

    def _estimator(self, box: Box) -> SpectrumEstimator:
        """Return the spectrum kernel's settings: mesh, window order, interlacing and multipoles.

        Without the option `mesh`, it is twice the box's particles per side, or 256 for catalogs.
        Every use of a box starts here, so this also refuses a zoom and a box of unknown size.
        """
        check_whole_box(box, "a power spectrum")
        check_size_known(box)
        mesh = self._points.default_mesh(box) if self.mesh is None else int(self.mesh)
        return SpectrumEstimator(mesh, ORDERS[self.window], self.interlaced, self.multipoles)

    def _job(self, box: Box) -> SpectrumJob:
        """Return the estimator and the numbers of streams and slabs, for a back end to plan by."""
        streams = 1 if self.cross is None else 2
        return SpectrumJob(self._estimator(box), streams, self._points.slab_count(box))

    def _labelled(self, box: Box, power: Any, noise: Any) -> Result:
        """Return the labelled spectrum, with `noise` as its coordinate `shot_noise`.

        `power` broadcasts to (species, multipole, k), and `noise` to (species,). The result has the
        first two dimensions only if the options ask for them.
        """
        estimator, names = self._estimator(box), self._points.names
        coords, attrs = spectrum_labels(estimator.mesh, box.size)
        has_one_species = isinstance(self.species, str)
        leading: dict[str, list[Any]] = {} if has_one_species else {"species": names}
        noise = np.full(len(names), noise).reshape(() if has_one_species else len(names))
        noise_coord = tuple(leading), noise, _SHOT_NOISE_ATTRS
        if self.multipoles:
            leading["ell"] = list(estimator.poles)
        coords |= leading | {"shot_noise": noise_coord}
        attrs |= {
            "window": self.window,
            "interlaced": int(self.interlaced),
            "shot_noise_removed": int(self.remove_shot_noise),
            **self._points.attrs,
        }
        values = np.full((len(names), len(estimator.poles), len(coords["k"][1])), power)
        values = values.reshape(*map(len, leading.values()), -1)
        return Result.labelled(values, coords, (*leading, "k"), "power", attrs)


power_spectrum = statistic(PowerSpectrum, id="power_spectrum", version=1, on_gpu=True)


def spectrum_labels(
    mesh: int, box_size: float, ndim: int = 3
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a spectrum's coordinates along `k`, and its attributes. `box_size` is in Mpc/h."""
    bins, fundamental = mode_bins(mesh, ndim), 2 * np.pi / box_size
    low = np.arange(1, len(bins.modes) + 1)

    def wavenumbers(n: np.ndarray, name: str) -> tuple[str, np.ndarray, dict[str, str]]:
        """Return a coordinate along `k` in h/Mpc, given multiples `n` of the fundamental mode."""
        return "k", n * fundamental, {"units": "h/Mpc", "long_name": name}

    coords = {
        "k": wavenumbers(bins.mean_n, "wavenumber"),
        "k_low": wavenumbers(low, "lower edge of the bin"),
        "k_high": wavenumbers(low + 1, "upper edge of the bin"),
        "modes": ("k", bins.modes, {"long_name": "independent modes"}),
        "beyond_nyquist": ("k", 2 * (low + 1) > mesh),
    }
    return coords, _POWER_ATTRS | {"mesh": mesh, "k_nyquist": fundamental * mesh / 2}
