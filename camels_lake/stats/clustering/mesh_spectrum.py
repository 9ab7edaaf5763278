"""The power spectrum of a ready-made grid."""

import numpy as np
import xarray as xr

from camels_lake.errors import UsageError
from camels_lake.kernels.spectra.spectrum import SpectrumEstimator, choose_layout, measure_power
from camels_lake.kernels.spectra.windows import ORDERS
from camels_lake.runtime.memory import memory
from camels_lake.stats.clustering.power_spectrum import spectrum_labels


def mesh_spectrum(grid: xr.DataArray) -> xr.DataArray:
    """Compute the power spectrum of the density contrast of each whole-box grid.

    The result is lazy if the grid is. The window of a "cic" grid is divided out, but the smoothing
    of spheres and splines is not. Unlike the other statistics, this takes an array and not a box.

    Parameters
    ----------
    grid
        One field of `Lake.grids` or `cl.stats.grids`, with its attributes. It must cover the whole
        periodic box and be a density, with no negative values.

    Returns
    -------
    xarray.DataArray
        P(k) in (Mpc/h)^3, with the dimension ``k`` in h/Mpc in place of (x, y, z). The coordinates
        along ``k`` are those of `cl.stats.power_spectrum`.

    Raises
    ------
    UsageError
        If the array is not a whole-box grid, or has negative values.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> power = cl.stats.mesh_spectrum(lake.grids("Mgas", pixels=16, kernel="cic").Mgas)
    >>> power.dims, power.units
    (('run', 'k'), '(Mpc/h)^3')
    """
    axes = ["x", "y", "z"]
    if not isinstance(grid, xr.DataArray) or not {"kernel", "periodic"} <= grid.attrs.keys():
        raise UsageError("mesh_spectrum takes one field of `grids`, with its attributes.")
    sides = {grid.sizes.get(axis) for axis in axes}
    if not grid.attrs["periodic"] or sides != {grid.attrs["pixels"]}:
        raise UsageError("mesh_spectrum needs a grid of the whole periodic box.")
    mesh, size, kernel = grid.attrs["pixels"], grid.attrs["width_Mpc_h"], grid.attrs["kernel"]
    estimator = SpectrumEstimator(mesh, ORDERS.get(kernel, 0))

    def spectrum_of(cube: np.ndarray) -> np.ndarray:
        """Return P(k) of one grid in (Mpc/h)^3, once there is enough memory for its transform.

        A grid with a negative value raises a UsageError.
        """
        if cube.min() < 0:
            raise UsageError("mesh_spectrum divides by the mean: give a density, not a contrast.")
        layout = choose_layout(estimator, 1, mesh, memory.budget)
        with memory.reserve(layout.bytes, "The spectrum of a grid"):
            return size**3 * measure_power([cube], estimator, layout)[0]

    coords, attrs = spectrum_labels(mesh, size)
    power = xr.apply_ufunc(
        spectrum_of,
        grid,
        input_core_dims=[axes],
        output_core_dims=[["k"]],
        vectorize=True,
        keep_attrs=False,
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {"k": len(coords["k"][1])}, "allow_rechunk": True},
    )
    attrs["window"] = kernel if kernel in ORDERS else "none"
    return power.assign_coords(coords).assign_attrs(attrs).rename("power")
