"""The stacked SZ signal of one box's halos, in bins of any field of their catalog."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from camels_lake.box import evaluate_expression
from camels_lake.docstrings import fill_docstring
from camels_lake.results import statistic
from camels_lake.schema.products import ROW
from camels_lake.stats.bins import Bins
from camels_lake.stats.catalogs.binned import BinnedStatistic
from camels_lake.stats.halos.aperture_photometry import PhotometryPlan, PhotometryStatistic
from camels_lake.stats.halos.samples import HALO_PRODUCTS
from camels_lake.stats.halos.stacking import KSZ, bin_numbers, check_v_rms, stack_rows
from camels_lake.stats.imaging.angles import THETA, theta_coords
from camels_lake.where import parse


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class SzStack(PhotometryStatistic):
    """Stack the aperture photometry of a box's halos, in bins of any field of their catalog.

    The chosen halos that fall in a bin are measured as by `cl.stats.aperture_photometry`. Reads the
    Subfind catalog, and the parts of the snapshot that their lines of sight pass through.

    Parameters
    ----------
    {statistics.BOX}
    {statistics.PHOTOMETRY}
    x
        The field of the catalog that is binned, or an expression of its fields, in Msun/h and
        comoving Mpc/h. A halo also has its central's fields, such as "SubhaloMassType[stars]".
    {statistics.STACK_BINS}

    Returns
    -------
    xarray.Dataset
        The stacks over (mass, theta), or (x, theta) if `x` is no mass, in the unit of each field's
        map times arcmin^2.
        {statistics.STACK_VARIABLES}

    See Also
    --------
    cl.ensemble.stack : One stack of the halos of many runs, or of their stamps.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> stacks = lake.apply(cl.stats.sz_stack, bins=[1e13, 1e14, 1e15], observed_z=0.5)
    >>> stacks.kSZ.dims, stacks.kSZ_error.units, stacks.v_rms.dims
    (('run', 'mass', 'theta'), 'arcmin^2', ('run', 'mass'))
    """

    x: str = "Group_M_Crit200"
    bins: Bins = (1e12, 1e13, 1e14, 1e15)
    limits: tuple[float, float] | None = None
    log: bool = True
    v_rms: float | None = None

    def result(self, plan: PhotometryPlan) -> xr.Dataset:
        """Read the particles around those of the plan's halos that are in a bin, and stack them."""
        sample, has_ksz = plan.sample, KSZ in plan.channels.fields
        check_v_rms(self.v_rms, has_ksz)
        binning = BinnedStatistic(
            kind=sample.kind,
            x=self.x,
            where=self.where,
            bins=self.bins,
            limits=self.limits,
            log=self.log,
        )
        catalog = sample.box.catalog_columns(sample.kind)
        dim, coords, attrs = binning.describe_bins(catalog)
        x = evaluate_expression(catalog, parse(self.x), sample.ids)
        numbers = bin_numbers(np.broadcast_to(x, len(sample)), binning.edges)
        rows = np.flatnonzero(numbers >= 0)
        attrs |= plan.attrs
        fields = {
            name: xr.Variable((ROW, THETA), values, plan.field_attrs(name) | attrs)
            for name, values in plan.measure(rows).items()
        }
        velocities = xr.Variable(ROW, plan.velocities()[rows]) if has_ksz else None
        binned = xr.Variable(ROW, numbers[rows])
        stacks = stack_rows(fields, binned, velocities, self.v_rms, dim, len(binning.edges) - 1)
        return xr.Dataset(stacks, coords | theta_coords(plan.radii), attrs)


sz_stack = statistic(SzStack, id="sz_stack", version=1, needs=HALO_PRODUCTS)
