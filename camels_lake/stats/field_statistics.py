"""The spectra and PDFs of a box's own maps or grids, which are measured and then discarded."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_count, check_flags, short_repr
from camels_lake.results import Statistic, statistic
from camels_lake.runtime.devices import Device
from camels_lake.stats.bins import Bins, are_edges, check_not_logarithms
from camels_lake.stats.clustering.mesh_arrays import Meshes, open_meshes
from camels_lake.stats.clustering.mesh_pdf import measure_pdf, pdf_edges
from camels_lake.stats.clustering.mesh_spectrum import MeshSpectra
from camels_lake.stats.imaging.grids import grids
from camels_lake.stats.imaging.maps import maps
from camels_lake.stats.imaging.regions import AXES
from camels_lake.stats.published import published_counterpart

_ONLY_OF_MAPS = "slabs", "axis", "depth"
# Cached results must also go out of date when the maps or grids would change.
_VERSIONS_OF_MESHES = f"maps {maps.version}, grids {grids.version}"
_COPIES = 3  # of the meshes in memory while they are measured: they, and what is made of them


@dataclass(frozen=True)
class FieldStatistic(ABC):
    """A statistic of the maps or grids of one box. A subclass adds `measure` and its options."""

    ID: ClassVar[str]

    field: str
    pixels: int | None = None
    slabs: int | None = None
    kernel: str | None = None
    _: KW_ONLY
    axis: str | Sequence[str] = AXES
    center: Sequence[float] | None = None
    width: float | None = None
    depth: float | None = None
    weight: str | None = None
    species: str | None = None
    wind: bool = True
    device: Device = "auto"
    ndim: int = 2
    published: bool = False

    def __post_init__(self) -> None:
        """Raise a UsageError for an invalid option. The meshes check those that are theirs."""
        check_count("ndim", self.ndim, 2, 3)
        check_flags(vars(self), "published")
        for option, name in self.names.items():
            if not isinstance(name, str):
                raise UsageError(f'{option} is one name, such as "Mgas", not {short_repr(name)}.')
        for option in _ONLY_OF_MAPS if self.ndim == 3 else ():
            if not np.array_equal(getattr(self, option), getattr(FieldStatistic, option)):
                raise UsageError(f"{option}= has no effect on grids, which ndim=3 asks for.")

    @property
    def names(self) -> dict[str, Any]:
        """The name of each field that is measured, by the option that gives it."""
        return {"field": self.field}

    @abstractmethod
    def measure(self, meshes: list[Meshes]) -> xr.DataArray:
        """Return the labelled statistic of the meshes of the fields in `names`."""

    @cached_property
    def _source(self) -> tuple[Statistic, dict[str, Any]]:
        """The statistic that computes or reads the meshes, and its options."""
        source = maps if self.ndim == 2 else grids
        taken = source.complete_options(None)
        options = {f.name: getattr(self, f.name) for f in fields(self) if f.name in taken}
        options["fields"] = list(dict.fromkeys(self.names.values()))
        if self.kernel is None:
            del options["kernel"]
        if not self.published:
            return source, options
        del options["device"]  # which a sweep sets to that of the worker
        return published_counterpart(source, options, allow_absent=False)

    @property
    def _maker(self) -> Any:
        """The dataclass of `_source`, which computes without waiting for memory or a GPU again."""
        source, options = self._source
        return source.definition(**options)

    def _measured(self, made: xr.Dataset) -> xr.DataArray:
        """Return `measure` of the fields in a Dataset of maps or grids."""
        arrays = {option: made[name] for option, name in self.names.items()}
        return self.measure(open_meshes(self.ID, arrays, self.ndim))

    def needs(self) -> tuple[str, ...]:
        """Return the product that the meshes come from."""
        return self._source[0].needs

    def template(self, box: Box) -> xr.DataArray:
        """Return a result that has all its labels, and NaN for its values."""
        # An empty stack of meshes gives the labels, and nothing is transformed or counted.
        empty = self._measured(self._maker.template(box).expand_dims(stack=0))
        blank = np.full(empty.shape[1:], np.nan)
        return xr.DataArray(blank, empty.coords, empty.dims[1:], empty.name, empty.attrs)

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes of radii that will be cached."""
        if self.published:
            self._maker.template(box)
            return 0
        return int(self._maker.inputs(box))

    def memory(self, box: Box) -> int:
        """Return the bytes needed to make the meshes or, later, to measure them."""
        return int(max(self._maker.memory(box), _COPIES * self._maker.template(box).nbytes))

    def compute(self, box: Box) -> xr.DataArray:
        """Compute or read the box's meshes, and return their labelled statistic."""
        self.template(box)  # refuses bad options before anything is read
        return self._measured(self._maker.compute(box))


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class FieldSpectrum(FieldStatistic):
    """Compute the power spectrum of each of a box's maps of a field, or of its grid.

    This is `cl.stats.mesh_spectrum` of `cl.stats.maps` or `cl.stats.grids`. Only the spectra are
    cached or kept, and not the meshes.

    Parameters
    ----------
    {statistics.BOX}
    {meshes.OF_A_BOX}
    cross
        The name of a second field, which makes the result a cross spectrum.
    {meshes.SPECTRUM}

    Returns
    -------
    xarray.DataArray
        P(k) in (Mpc/h)^2 over (axis, slab, k) for maps, or in (Mpc/h)^3 over ``k`` for a grid.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> power = lake.apply(cl.stats.field_spectrum, field="Mgas", pixels=32, kernel="cic")
    >>> power.dims, power.units
    (('run', 'axis', 'slab', 'k'), '(Mpc/h)^2')
    """

    ID = "field_spectrum"

    cross: str | None = None
    contrast: bool | Sequence[bool] = True
    periodic: bool | None = None
    window: str | Sequence[str] | None = None

    @property
    def names(self) -> dict[str, Any]:
        """The name of each field that is measured, by the option that gives it."""
        return super().names | ({} if self.cross is None else {"cross": self.cross})

    def measure(self, meshes: list[Meshes]) -> xr.DataArray:
        """Return the auto spectra of one field's meshes, or the cross spectra of two."""
        spectra = MeshSpectra(meshes, None, self.contrast, self.periodic, self.window)
        return spectra.measure([(0, len(meshes) - 1)])[0]


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class FieldPdf(FieldStatistic):
    """Compute the distribution of the values in each of a box's maps of a field, or in its grid.

    This is `cl.stats.mesh_pdf` of `cl.stats.maps` or `cl.stats.grids`. Only the PDFs are cached or
    kept, and not the meshes.

    Parameters
    ----------
    {statistics.BOX}
    {meshes.OF_A_BOX}
    bins
        The edges of the bins in the field's own units, or the number of bins between `limits`.
    limits
        The lowest and the highest edge, if `bins` is a number.
    {meshes.BIN_SCALES}

    Returns
    -------
    xarray.DataArray
        The probability density over (axis, slab, value) for maps, or over ``value`` for a grid.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> bins = {"bins": 25, "limits": (1e9, 1e14), "per_dex": True}
    >>> pdf = lake.apply(cl.stats.field_pdf, field="Mgas", pixels=32, kernel="cic", **bins)
    >>> pdf.dims, pdf.units
    (('run', 'axis', 'slab', 'value'), 'dex^-1')
    """

    ID = "field_pdf"

    bins: Bins
    limits: Sequence[float] | None = None
    log: bool | None = None
    per_dex: bool = False

    def __post_init__(self) -> None:
        """Raise a UsageError also if the bins would depend on the values, and so on the box."""
        super().__post_init__()
        if self.limits is None and not are_edges(self.bins):
            raise UsageError("A number of bins needs limits=(low, high), which all boxes share.")

    def measure(self, meshes: list[Meshes]) -> xr.DataArray:
        """Return the PDFs of one field's meshes."""
        [own], edges = meshes, pdf_edges(meshes, self.bins, self.limits, self.log)
        check_not_logarithms(f"the bins of {self.field}", edges, own.units)
        return measure_pdf(own, edges, self.per_dex, own)


field_spectrum = statistic(
    FieldSpectrum, id=FieldSpectrum.ID, version=f"1, {_VERSIONS_OF_MESHES}", on_gpu=True
)
field_pdf = statistic(FieldPdf, id=FieldPdf.ID, version=f"1, {_VERSIONS_OF_MESHES}", on_gpu=True)
