"""The cache keys under which lakes of format 1 store the results of built-in statistics.

Those keys name each statistic's module, and list its options in order, as they were in release
0.1.0. Nothing here may change. A user's statistic was keyed on its bytecode, so it cannot be found.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.store.records import digest, fingerprint

if TYPE_CHECKING:
    from camels_lake.results.statistics.statistic import Statistic

_BINS = "x where bins limits log reduced centers units"
_SAMPLE = "where top by kind catalog"
_COUNTS = "mass_functions", f"kind {_BINS} per_dex"
_RELATION = "relations", f"kind {_BINS} summary y"
_SPHERES = "where radius members star_forming"
_MODULES_AND_OPTIONS = {
    "aperture_sum": (
        "aperture_sums",
        f"field species {_SAMPLE} radius depth axis only members units",
    ),
    "baryon_fraction": _RELATION,
    "black_hole_mass": _RELATION,
    "circular_velocity": _RELATION,
    "compton_y": ("aperture_sums", f"{_SAMPLE} radius depth axis star_forming members units"),
    "concentration_mass": ("concentrations", f"{_BINS} summary estimator unsolved"),
    "galaxy_overdensity": ("environments", f"{_BINS} summary rank least_mass reference"),
    "galaxy_size": _RELATION,
    "gas_metallicity": _RELATION,
    "grids": ("meshes", "fields pixels kernel center width weight species wind device"),
    "halo_mass_function": _COUNTS,
    "igm_temperature": ("igm", "overdensity temperature weight where"),
    "ionisation_history": ("ionisation", "star_forming"),
    "maps": (
        "projections",
        "fields pixels slabs kernel axis center width depth weight species wind device",
    ),
    "mass_function": _COUNTS,
    "mass_growth": ("growth", f"{_BINS} summary y trees z relative"),
    "match_halos": ("matching", "kind"),
    "phase_diagram": ("phases", "x y species weight x_bins y_bins where outside units"),
    "power_spectrum": (
        "spectra",
        "species mesh window interlaced remove_shot_noise weight cross cross_weight where "
        "redshift_space multipoles wind device",
    ),
    "profiles": (
        "radial",
        f"fields {_SAMPLE} bins scale center peak_within axis depth star_forming emissivity band "
        "weight species units",
    ),
    "relation": _RELATION,
    "stamps": (
        "halo_images",
        f"fields {_SAMPLE} width depth pixels rotation seed twin kernel weight species wind",
    ),
    "star_formation_rate": _RELATION,
    "star_formation_rate_density": ("star_formation", "source z"),
    "stellar_mass_function": _COUNTS,
    "stellar_to_halo_ratio": _RELATION,
    "subhalo_temperature_function": ("temperatures", f"bins least_cells {_SPHERES}"),
    "subhalo_temperatures": ("temperatures", _SPHERES),
}
_SCALARS = type(None), bool, int, float, str, range, np.generic


def format1_digests(
    statistic: "Statistic", options: dict[str, Any], numpy_options: dict[str, Any]
) -> list[str]:
    """Return the digests under which format 1 may have stored this result of a built-in.

    Format 1 gave NumPy scalars other keys than Python numbers, so both spellings are returned.
    The list is empty if format 1 cannot have stored a result that is known to be right.
    """
    module, option_names = _MODULES_AND_OPTIONS.get(statistic.id, ("", ""))
    names = option_names.split()
    if options.keys() != set(names) - {"device"} or _may_be_stale(statistic, options):
        return []
    function, version = f"camels_lake.stats.{module}.{statistic.id}", repr(statistic.version)
    as_given = {k: v for k, v in numpy_options.items() if k in options and k != statistic.separable}
    spellings = ({name: each.get(name) for name in names} for each in (options | as_given, options))
    keys = {fingerprint([function, version, _describe_option(each)]) for each in spellings}
    return sorted(map(fingerprint, keys))


def describes_built_in(recipe: str) -> bool:
    """Return whether the description of a result of format 1 names a built-in statistic."""
    return recipe.partition("(")[0] in _MODULES_AND_OPTIONS


def _may_be_stale(statistic: "Statistic", options: dict[str, Any]) -> bool:
    """Return whether this is a redshift-space spectrum of halos, which may be out of date.

    It depends on Omega0, and format 1 recorded that dependency only for spectra of particles.
    """
    if statistic.id != "power_spectrum" or not options["redshift_space"]:
        return False
    return CATALOG_KINDS.keys() >= {*np.ravel(options["species"]), options["cross"]} - {None}


def _describe_option(value: Any) -> object:
    """Return an option's value in the form in which format 1 fingerprinted it.

    A value of an unknown type gives None, which matches no stored result.
    """
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
        return [str(value.dtype), value.shape, digest(value.tobytes())]
    if isinstance(value, np.ndarray):
        return _describe_option(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_describe_option, value))
    if isinstance(value, set | frozenset):
        return sorted(fingerprint(_describe_option(item)) for item in value)
    if isinstance(value, dict):
        return {"dict": _describe_option(list(value.items()))}
    if isinstance(value, xr.DataArray):
        return _describe_option(value.to_dict(data="array"))
    return None  # this matches no stored result
