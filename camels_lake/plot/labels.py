"""TODO."""

import re
from collections.abc import Sequence

import xarray as xr

from camels_lake.errors import UsageError

_TYPESETTING = (
    (r"\b1e(-?\d+)", r"10^\1"),
    (r"(?<=\d)e(-?\d+)", r"$\\times$10^\1"),
    (r"\^(-?[\d.]+)", r"$^{\1}$"),
    (r"\bMsun\b", r"M$_\\odot$"),
    (r"\bpi\b", r"$\\pi$"),
    (r"\b([ah])\b", r"$\1$"),
    (r"(?<!\\)\$\$", ""),
)
_SYMBOLS = (
    (r"\b([MRc])(200c?|vir)\b", r"$\1_\\mathrm{\2}$"),
    (r"\bOmega0\b", r"$\\Omega_\\mathrm{m}$"),
    (r"\bdn/dlog10\((\w)\)", r"d$n$/d$\\,\\log_{10}\1$"),
    (r"\bdelta(\d+)\b", r"$\\delta_{\1}$"),
)


def escape_mathtext(name: object) -> str:
    """A name from a file, so that no part of it is read as mathtext, or ends any beside it."""
    return str(name).replace("\\", "\N{SET MINUS}").replace("$", r"\$")


def check_names(names: Sequence[str] | None, count: int) -> None:
    if names is not None and (isinstance(names, str) or len(names) != count):
        raise UsageError(f"names lists one name for each of {count} results, not {names!r}.")


def typeset_units(units: str) -> str:
    """Units such as `(Msun/h)/(cMpc/h)^2` with their symbols and powers in mathtext."""
    units = escape_mathtext(units)
    for pattern, replacement in _TYPESETTING:
        units = re.sub(pattern, replacement, units)
    return units


def axis_label(array: xr.DataArray, name: str | None = None) -> str:
    """Its long name, or the mathtext `name`, with its units."""
    attrs, combined = array.attrs, is_combined(array)
    name = (
        name or escape_mathtext(attrs.get("long_name", array.name or "")) + ", combined" * combined
    )
    units = "1" if combined else attrs.get("units")
    label = f"{name} [{typeset_units(units)}]" if units and units != "1" else name
    for pattern, symbol in _SYMBOLS:
        label = re.sub(pattern, symbol, label)
    return label


def is_combined(array: xr.DataArray) -> bool:
    """Whether it came of arithmetic on two unlike results, so that its units are not to be trusted.

    xarray gives such a result the labels of its terms, and drops only those in which they differ.
    """
    kept = array.attrs.keys()
    return "volume" in kept and bool(kept & {"runs", "version"}) and not kept >= {"suite", "recipe"}
