"""Baryonic suppression: the power spectrum of a box over that of its N-body twin."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import xarray as xr

from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice, check_flags
from camels_lake.results import Term, check_has_twin, statistic
from camels_lake.runtime.devices import Device
from camels_lake.stats.clustering.power_spectrum import power_spectrum
from camels_lake.stats.published import published_counterpart
from camels_lake.stats.whole_box import check_whole_box

_SPECIES = "matter", "dm"
_K_TOLERANCE = 1e-6  # relative; published files round their wavenumbers


@fill_docstring
@dataclass(frozen=True)
class Suppression:
    """Compute the matter power spectrum of a hydrodynamic run over that of its N-body twin.

    Both spectra are those of `cl.stats.power_spectrum`, with the same options. A sweep caches and
    finds them as such, and computes a twin that several runs share only once.

    Parameters
    ----------
    {statistics.BOX}
    {suppression.OPTIONS}

    Returns
    -------
    xarray.DataArray
        The dimensionless ratio over ``k`` in comoving h/Mpc, with the coordinates along ``k`` that
        a power spectrum has. It is below 1 where baryons suppress the power.

    Raises
    ------
    UsageError
        If the box is itself an N-body run.
    MissingDataError
        If its twin was not ingested.

    See Also
    --------
    Lake.suppression : The suppression of all selected boxes, computed lazily.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> ratio = cl.stats.suppression(box, mesh=32)
    >>> ratio.dims, ratio.units, ratio.long_name
    (('k',), '1', 'baryonic suppression')
    """

    species: str = "matter"
    mesh: int | None = None
    _: KW_ONLY
    window: str = "cic"
    interlaced: bool = False
    remove_shot_noise: bool = False
    redshift_space: bool = False
    device: Device = "auto"
    published: bool = False

    def __post_init__(self) -> None:
        """Raise a UsageError for an invalid option. The spectra check those that are theirs."""
        check_choice("species of a suppression", self.species, _SPECIES)
        check_flags(vars(self), "published")

    def terms(self, allow_absent: bool) -> list[Term]:
        """Return the spectrum of the box, and the matter spectrum of its twin.

        With `allow_absent`, a published file that is missing gives NaN.
        """
        own = {name: value for name, value in vars(self).items() if name != "published"}
        calls = [(power_spectrum, options) for options in (own, own | {"species": "matter"})]
        if self.published:
            calls = [published_counterpart(*call, allow_absent=allow_absent) for call in calls]
        return [Term(*calls[0], of_twin=False), Term(*calls[1], of_twin=True)]

    def combine(self, hydro: xr.DataArray, nbody: xr.DataArray) -> xr.DataArray:
        """Return the labelled ratio of two spectra, of one box or of many, lazy if they are.

        Raises a UsageError if their wavenumbers differ.
        """
        if hydro.k.shape != nbody.k.shape or not np.allclose(hydro.k, nbody.k, _K_TOLERANCE, 0):
            raise UsageError(
                f"The runs' spectra have {hydro.k.size} bins up to k = {hydro.k.item(-1):g} h/Mpc, "
                f"but their twins' have {nbody.k.size} up to {nbody.k.item(-1):g}. If the twins "
                "have another resolution, give both the same mesh=."
            )
        # The bare values are divided, since xarray would compute lazy coordinates to compare them.
        below = nbody.variable.where(nbody.variable != 0)
        ratio = hydro.copy(data=(hydro.variable / below).data).drop_vars(
            ["shot_noise", "device"], errors="ignore"
        )
        return ratio.assign_attrs(long_name="baryonic suppression", units="1").rename("suppression")

    def compute(self, box: Box) -> xr.DataArray:
        """Read the box and its twin, and return the ratio of their spectra."""
        terms = self.terms(allow_absent=False)
        check_whole_box(box, "a power spectrum")
        check_has_twin("suppression", box.label, box.is_nbody)
        boxes = box, box.nbody  # A missing twin is reported before anything is read.
        return self.combine(
            *(term.statistic(each, **term.options) for term, each in zip(terms, boxes, strict=True))
        )

    def memory(self, box: Box) -> int:
        """Return 0, since each spectrum reserves its own memory."""
        return 0


suppression = statistic(Suppression, id="suppression")
