"""The auto and cross spectra of ready-made maps and grids."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    UsageError,
    check_choice,
    check_flags,
    refusing_unknown_options,
    short_repr,
)
from camels_lake.kernels.spectra.meshes import MeshEstimator
from camels_lake.kernels.spectra.windows import ORDERS
from camels_lake.results import derived_from
from camels_lake.stats.clustering.mesh_arrays import (
    COMOVING,
    Field,
    Meshes,
    for_each_mesh,
    open_meshes,
)
from camels_lake.stats.clustering.mesh_geometry import (
    check_same_pixels,
    resolve_geometry,
    warn_of_edges,
)
from camels_lake.stats.clustering.power_spectrum import spectrum_labels

_WINDOWS = {"none": 0} | ORDERS
_PAIR = "<pair>"  # the dimension of the spectra that are measured together


@fill_docstring
@refusing_unknown_options
def mesh_spectrum(
    field: Field,
    other: Field | None = None,
    *,
    size: float | None = None,
    ndim: int | None = None,
    contrast: bool | Sequence[bool] = True,
    periodic: bool | None = None,
    window: str | Sequence[str] | None = None,
) -> xr.DataArray:
    """Compute the power spectrum of each map or grid, or the cross spectrum of each pair.

    This takes arrays and not a box, and needs no lake. The result is lazy if an argument is, and is
    otherwise computed now, on all cores. The estimator is that of Pylians' `Pk_plane` and `Pk`.

    Parameters
    ----------
    field
        {meshes.FIELD}
    other
        A second field on the same meshes, which makes the result a cross spectrum. Either may lack
        leading dimensions of the other. A plain array takes the labels of a DataArray beside it.
    {meshes.SIZE}
    {meshes.NDIM}
    {meshes.SPECTRUM}

    Returns
    -------
    xarray.DataArray
        P(k) in (Mpc/h)^2 for maps and (Mpc/h)^3 for grids, with the dimension ``k`` in h/Mpc in
        place of the pixels'. The coordinates along ``k`` are those of `cl.stats.power_spectrum`.
        A mesh that is empty, or has a value that is not finite, gives NaN.

    Raises
    ------
    UsageError
        If the labels show that the meshes are not periodic, unless `periodic` is given. Also if
        their values mostly cancel or are negative, unless `contrast` is false.

    See Also
    --------
    cl.stats.compare_meshes : The spectra, transfer function and PDFs of generated and true meshes.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> power = cl.stats.mesh_spectrum(lake.grids("Mgas", pixels=16, kernel="cic").Mgas)
    >>> power.dims, power.units
    (('run', 'k'), '(Mpc/h)^3')
    >>> maps = np.random.default_rng(0).lognormal(size=(10, 64, 64))
    >>> power = cl.stats.mesh_spectrum(maps, size=25, ndim=2)
    >>> power.dims, power.units
    (('sample', 'k'), '(Mpc/h)^2')
    """
    fields = {"field": field} if other is None else {"field": field, "other": other}
    meshes = open_meshes("mesh_spectrum", fields, ndim)
    options: Any = {"size": size, "contrast": contrast, "periodic": periodic, "window": window}
    [power] = MeshSpectra(meshes, **options).measure([(0, len(meshes) - 1)])
    return derived_from(
        power, "mesh_spectrum", [each.array for each in meshes], options | {"ndim": ndim}
    )


class MeshSpectra:
    """The spectra of one or two arguments, with the options of `mesh_spectrum` resolved."""

    def __init__(
        self, meshes: list[Meshes], size: Any, contrast: Any, periodic: Any, window: Any
    ) -> None:
        """Check the options against the meshes' labels. This reads nothing."""
        if periodic is not None:
            check_flags({"periodic": periodic}, "periodic")
        self.contrasts = _for_each_field("contrast", contrast, len(meshes))
        for flag in self.contrasts:
            check_flags({"contrast": flag}, "contrast")
        self._size, self._units, stated = resolve_geometry(meshes, size, periodic)
        if window is None:
            # A plain array beside a lake's meshes is taken to be made like them.
            shared = next((each.window for each in stated if each.window), "none")
            window = [each.window or shared for each in stated]
        self._windows = _for_each_field("window", window, len(meshes))
        for name in self._windows:
            check_choice("window", name, _WINDOWS)
        self._meshes, self._tapered = meshes, periodic is not None and not periodic
        self._is_doubtful = [periodic is None and each.periodic is None for each in stated]

    def measure(self, pairs: Sequence[tuple[int, int]]) -> list[xr.DataArray]:
        """Return a labelled spectrum for each pair of the arguments' numbers.

        Each argument in them is transformed once, and all the spectra lie over the dimensions of
        all those arguments.
        """
        used = sorted({number for pair in pairs for number in pair})
        meshes = [self._meshes[number] for number in used]
        check_same_pixels(meshes[0], meshes[-1])
        side, ndim = meshes[0].sides[0], meshes[0].ndim
        estimator = MeshEstimator(
            side,
            ndim,
            tuple(_WINDOWS[self._windows[number]] for number in used),
            tuple(bool(self.contrasts[number]) for number in used),
            tuple((used.index(a), used.index(b)) for a, b in pairs),
            self._tapered,
        )
        doubts = [self._meshes[n].subject if self._is_doubtful[n] else None for n in used]
        coords, attrs = spectrum_labels(side, self._size, ndim)
        if self._units != COMOVING:  # as for stamps whose width is a multiple of R200c
            for name in ("k", "k_low", "k_high"):
                coords[name][2]["units"] = f"1/({self._units})"
        measure = partial(_spectra_of_meshes, estimator, self._size**ndim, doubts, {})
        sizes = {_PAIR: len(pairs), "k": len(coords["k"][1])}
        spectra = for_each_mesh(measure, meshes, sizes).assign_coords(coords).rename("power")
        return [
            spectra.isel({_PAIR: number}).assign_attrs(attrs | self._attrs(*pair))
            for number, pair in enumerate(pairs)
        ]

    def _attrs(self, first: int, second: int) -> dict[str, Any]:
        """Return the units of the spectrum of two arguments, and how it was measured."""
        length = "Mpc/h" if self._units == COMOVING else self._units
        kept = [self._meshes[n].units for n in (first, second) if not self.contrasts[n]]
        powers = {f"({units})": kept.count(units) for units in kept if units != "1"}
        powers[f"({length})"] = self._meshes[0].ndim
        units = " ".join(
            base if power == 1 else f"{base}^{power}" for base, power in powers.items()
        )
        return {
            "units": "unknown" if "unknown" in kept else units,
            "window": " x ".join(dict.fromkeys(self._windows[n] for n in (first, second))),
            "taper": "Hann" if self._tapered else "none",
            "contrast": int(not kept),
        }


def _for_each_field(option: str, value: Any, count: int) -> list[Any]:
    """Return an option's value for each of `count` fields, given one value or a list of them."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise UsageError(f"{option} is one value, or one for each field, not {short_repr(value)}.")
    return list(value)


def _spectra_of_meshes(
    estimator: MeshEstimator,
    volume: float,
    doubts: list[str | None],
    warned: dict[Any, Any],
    *fields: Any,
) -> np.ndarray:
    """Return the spectra of arrays of meshes of this area or volume, over (..., pair, k).

    `doubts` has the subject of each field that nothing shows to be periodic, and otherwise None.
    """
    for subject, values in zip(doubts, fields, strict=True):
        if subject:
            warn_of_edges(subject, values, estimator.ndim, warned)
    power = estimator.measure(*fields)
    power *= volume
    return power
