"""The text of axis labels and titles, made from a result's names, units and coordinates."""

import re

import numpy as np
import xarray as xr

from camels_lake.schema.suites import known_parameters

# Patterns in units and their mathtext, which are applied in this order.
_UNIT_MATHTEXT = (
    (r"\b1e(-?\d+)", r"10^\1"),
    (r"(?<=\d)e(-?\d+)", r"$\\times$10^\1"),
    (r"\^(-?[\d.]+)", r"$^{\1}$"),
    (r"\bMsun\b", r"M$_\\odot$"),
    (r"\bpi\b", r"$\\pi$"),
    (r"\b([ah])\b", r"$\1$"),
    (r"(?<!\\)\$\$", ""),  # joins pieces of mathtext that touch
)
# Patterns anywhere in a label, and their mathtext.
_SYMBOL_MATHTEXT = (
    (r"\b([MRc])(200c?|vir)\b", r"$\1_\\mathrm{\2}$"),
    (r"\bOmega0\b", r"$\\Omega_\\mathrm{m}$"),
    (r"\bdn/dlog10\((\w)\)", r"d$n$/d$\\,\\log_{10}\1$"),
    (r"\bdelta(\d+)\b", r"$\\delta_{\1}$"),
)


def escape_mathtext(name: object) -> str:
    """Return a name from a file as text that Matplotlib draws literally.

    No part of it can start mathtext, or end any mathtext that is put beside it.
    """
    return str(name).replace("\\", "\N{SET MINUS}").replace("$", r"\$")


def typeset_units(units: str) -> str:
    """Return units such as `(Msun/h)/(cMpc/h)^2` with their symbols and powers in mathtext."""
    units = escape_mathtext(units)
    for pattern, replacement in _UNIT_MATHTEXT:
        units = re.sub(pattern, replacement, units)
    return units


def axis_label(array: xr.DataArray, name: str | None = None) -> str:
    """Return "long name [units]" for an array, with the mathtext `name` as its name if given.

    Units of "1" or "unknown" are left out. So are those of an array that `is_combined`, whose own
    name gets ", combined". Symbols such as M200c become mathtext.
    """
    attrs, combined = array.attrs, is_combined(array)
    if not name:
        name = escape_mathtext(attrs.get("long_name", array.name or ""))
        if combined:
            name += ", combined"
    units = "1" if combined else attrs.get("units")
    label = f"{name} [{typeset_units(units)}]" if units and units not in ("1", "unknown") else name
    for pattern, symbol in _SYMBOL_MATHTEXT:
        label = re.sub(pattern, symbol, label)
    return label


def wrap_before_units(label: str) -> str:
    """Return an axis label with its units moved to a second line."""
    return label.replace(" [", "\n[")


def parameter_label(name: str, suite: str) -> str:
    """Return the symbol of a suite's parameter in mathtext, or its plain name if it has none."""
    parameter = known_parameters(suite).get(name)
    return f"${parameter.symbol}$" if parameter else escape_mathtext(name)


def box_title(result: xr.DataArray | xr.Dataset) -> str:
    """Return a title with whichever of its run, redshift, slab and axis one box's result has."""
    scalars = {name: coord.item() for name, coord in result.coords.items() if not coord.ndim}
    parts = [scalars["run"]] if "run" in scalars else []
    if np.isfinite(scalars.get("redshift", np.nan)):
        parts.append(f"redshift {abs(scalars['redshift']):.2f}")
    if {"slab", "axis"} <= scalars.keys():
        parts.append(f"slab {scalars['slab']} along {scalars['axis']}")
    return escape_mathtext(", ".join(parts))


def is_combined(array: xr.DataArray) -> bool:
    """Return whether an array came from arithmetic on unlike results, so its units may be wrong.

    xarray gives such an array the attributes of its terms, and drops only those in which they
    differ. So the sign is that some attributes of every result remain, but its suite or recipe is
    gone. Two suites or volumes of one result have the same attributes, and lose the coordinate.
    """
    if any(f"{dim}s" in array.attrs and dim not in array.coords for dim in ("suite", "volume")):
        return True
    keys = {str(key).replace("suites", "suite").replace("volumes", "volume") for key in array.attrs}
    was_a_result = "volume" in keys and ("runs" in keys or "version" in keys)
    return was_a_result and not ("suite" in keys and "recipe" in keys)
