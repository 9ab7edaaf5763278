"""The bispectrum of the particles or halos of one box."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import check_choice, check_flags, check_unused
from camels_lake.kernels.backends import backend_of
from camels_lake.kernels.bispectra.bispectrum import BispectrumJob, triangle_counts
from camels_lake.kernels.spectra.spectrum import SpectrumEstimator
from camels_lake.kernels.spectra.windows import ORDERS
from camels_lake.results import Result, statistic
from camels_lake.runtime.devices import Device
from camels_lake.stats.bins import Bins
from camels_lake.stats.clustering.painted_points import PaintedPoints
from camels_lake.stats.clustering.triangle_choice import AllTriangles, Numbers, TrianglesByAngle
from camels_lake.stats.whole_box import check_size_known, check_whole_box

_ATTRS = {
    "B": {"long_name": "bispectrum", "units": "(Mpc/h)^6"},
    "Q": {"long_name": "reduced bispectrum", "units": "1"},
}


@fill_docstring
@dataclass(frozen=True)
class Bispectrum:
    """Compute the bispectrum of the density contrast of particles or halos.

    With `k1` and `k2`, this is B(k1, k2, mu) as CAMELS published it, by the estimator of Pylians.
    Without them, it is B for all triangles of shells. The default mesh and window are CAMELS', and
    shot noise is left in. Only triangles that close are counted, and none that the mesh aliases.
    Reads the positions and weights of the species, and their velocities in redshift space.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.PAINTED_SPECIES}
    mesh
        The number of mesh nodes along each side of the box.
    k1
        One wavenumber or several, in comoving h/Mpc. Each stands for the modes within one
        fundamental frequency of it.
    k2
        The wavenumbers of the second side, likewise.
    mu
        One cosine or several, of the angle between the vectors k1 and k2, so that an equilateral
        triangle has mu = -0.5. The default is CAMELS' -0.9, -0.7, ..., 0.9.
    bins
        Without `k1` and `k2`: the edges of the shells in comoving h/Mpc, closed below, or the
        number of shells. Those start at the fundamental frequency, and are as many of it wide as
        fit below two thirds of the Nyquist frequency. The default is 20, or fewer on a coarse mesh.
    {statistics.PAINTING}
    remove_shot_noise
        Whether to subtract the terms in which a particle is counted more than once, from B and
        from the power spectra in Q. Unequal weights are then painted a second time, squared.
    {statistics.PAINTED_WEIGHT}
    {statistics.PAINTED_CUT}
    {statistics.PAINTED_WIND_AND_DEVICE}

    Returns
    -------
    xarray.Dataset
        ``B`` in comoving (Mpc/h)^6 and ``Q`` = B / (P1 P2 + P2 P3 + P3 P1), averaged over all
        orientations. They are over (k1, k2, mu), where they are NaN if the shell of ``k3`` passes
        the Nyquist frequency. Or they are over ``triangle``, with the mean wavenumbers ``k1`` >=
        ``k2`` >= ``k3`` of its shells, and their edges ``k1_low``, ``k1_high`` and so on. A list
        of species adds the first dimension ``species``. The coordinate ``triangles`` is the number
        of ordered triples of modes in each value.

    See Also
    --------
    cl.plot.triangles : Draw all triangles of one size, by their shape.
    cl.stats.power_spectrum : The power spectrum of the same points.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> result = cl.stats.bispectrum(box, mesh=32, k1=[0.5, 0.7], k2=0.7)
    >>> dict(result.sizes), result.B.units
    ({'k1': 2, 'k2': 1, 'mu': 10}, '(Mpc/h)^6')
    >>> cl.stats.bispectrum(box, "gas", mesh=32, bins=4).Q.dims
    ('triangle',)
    """

    species: str | Sequence[str] = "matter"
    _: KW_ONLY
    mesh: int = 128
    k1: Numbers | None = None
    k2: Numbers | None = None
    mu: Numbers | None = None
    bins: Bins | None = None
    window: str = "tsc"
    interlaced: bool = False
    remove_shot_noise: bool = False
    weight: str | None = None
    where: str | None = None
    redshift_space: bool = False
    wind: bool = True
    device: Device = "auto"

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid, or contradicts another."""
        self.needs()  # checks the choice of points
        check_choice("window", self.window, ORDERS)
        check_flags(vars(self), "interlaced remove_shot_noise")
        limits.MESH.check("mesh", self.mesh)
        if isinstance(self._choice, TrianglesByAngle):
            check_unused(self, "bins", "with k1= and k2=")

    def needs(self) -> tuple[str, ...]:
        """Return the products that the species come from: the snapshot, catalogs, or both."""
        return self._points.products

    def template(self, box: Box) -> xr.Dataset:
        """Return a bispectrum that has all its labels, and NaN for its values."""
        job = self._job(box)
        blank = np.full((len(self._points.names), len(job.triangles.sides())), np.nan)
        return self._labelled(box, job, blank, blank).as_dataset()

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        self._points.open_fields(box)
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes of host memory that the bispectrum of this box needs."""
        rows = self._points.particle_count(box)
        return backend_of(self.device).bispectrum_bytes(self._job(box), rows)

    def compute(self, box: Box) -> Result:
        """Read the box, and return the labelled bispectrum of each species."""
        backend, job, points = backend_of(self.device), self._job(box), self._points
        backend.check_bispectrum(job)
        streams = [points.streams(box, pair, self.device)[0][0] for pair in points.pairs]
        measured = [backend.bispectrum(stream, job) for stream in streams]
        bispectra = np.array([each.bispectrum for each in measured])
        powers = np.array([each.power for each in measured])[:, job.triangles.sides()]
        products = (powers * np.roll(powers, 1, axis=-1)).sum(axis=-1)
        reduced = bispectra / np.where(products, products, np.nan)
        return self._labelled(box, job, bispectra * box.size**6, reduced)

    @cached_property
    def _points(self) -> PaintedPoints:
        """The options that choose the points."""
        return PaintedPoints(self.species, self.weight, self.where, self.redshift_space, self.wind)

    @cached_property
    def _choice(self) -> AllTriangles | TrianglesByAngle:
        """The options that choose the triangles."""
        if self.k1 is None and self.k2 is None and self.mu is None:
            return AllTriangles(self.bins)
        return TrianglesByAngle(self.k1, self.k2, self.mu)

    def _job(self, box: Box) -> BispectrumJob:
        """Return the kernel's settings for a box.

        Every use of a box starts here, so this also refuses a zoom, a box of unknown size, and
        shells that the mesh does not resolve.
        """
        check_whole_box(box, "a bispectrum")
        check_size_known(box)
        estimator = SpectrumEstimator(int(self.mesh), ORDERS[self.window], bool(self.interlaced))
        triangles = self._choice.triangles(estimator.mesh, box.size)
        slabs = self._points.slab_count(box)
        return BispectrumJob(estimator, triangles, slabs, bool(self.remove_shot_noise))

    def _labelled(
        self, box: Box, job: BispectrumJob, bispectra: np.ndarray, reduced: np.ndarray
    ) -> Result:
        """Return the labelled result, given B and Q over (species, triangle of the kernel)."""
        mesh = job.estimator.mesh
        dims, numbers, coords = self._choice.layout(mesh, box.size, triangle_counts(job.triangles))
        attrs: dict[str, Any] = {
            "mesh": mesh,
            "k_nyquist": np.pi * mesh / box.size,
            "window": self.window,
            "interlaced": int(self.interlaced),
            "shot_noise_removed": int(self.remove_shot_noise),
            **self._points.attrs,
        }
        has_one_species = isinstance(self.species, str)
        if not has_one_species:
            dims, coords = ("species", *dims), coords | {"species": self._points.names}
        variables: dict[str, Any] = {}
        for name, measured in zip(_ATTRS, (bispectra, reduced), strict=True):
            values = np.where(numbers < 0, np.nan, measured[:, numbers])
            values = values[0] if has_one_species else values
            variables |= Result.labelled(values, coords, dims, name, _ATTRS[name] | attrs).variables
        return Result(variables, {"long_name": "bispectrum"} | attrs, None)


bispectrum = statistic(Bispectrum, id="bispectrum", version=1, on_gpu=True)
