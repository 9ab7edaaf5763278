"""What all pictures share: a place to draw, and labels."""

import re
from collections.abc import Sequence

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camels_lake.errors import UsageError, check_count

PANEL_INCHES = (5.6, 4.4)
UNKNOWN_COLOUR = "0.6"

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


def new_figure(columns: int = 1, rows: int = 1, title: str | None = None) -> Figure:
    """Panels that pyplot knows nothing of, for scripts that only save them."""
    return laid_out(Figure(), columns, rows, title)


def laid_out(figure: Figure | None, columns: int, rows: int, title: str | None = None) -> Figure:
    check_count("columns", columns, 1)
    check_count("rows", rows, 1)
    if figure is None:
        import matplotlib.pyplot as plt  # chooses a back end, so only when one is needed

        figure = plt.figure()
    figure.set_size_inches(PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows)
    figure.set_layout_engine("constrained")
    figure.subplots(rows, columns)
    if title:
        figure.suptitle(title)
    return figure


def axes_or_new(ax: Axes | None) -> Axes:
    return ax or laid_out(None, 1, 1).axes[0]


def as_text(name: object) -> str:
    """A name from a file, so that no part of it is read as mathtext, or ends any beside it."""
    return str(name).replace("\\", "\N{SET MINUS}").replace("$", r"\$")


def check_names(names: Sequence[str] | None, count: int) -> None:
    if names is not None and (isinstance(names, str) or len(names) != count):
        raise UsageError(f"names lists one name for each of {count} results, not {names!r}.")


def typeset(units: str) -> str:
    """Units such as `(Msun/h)/(cMpc/h)^2` with their symbols and powers in mathtext."""
    units = as_text(units)
    for pattern, replacement in _TYPESETTING:
        units = re.sub(pattern, replacement, units)
    return units


def label_of(array: xr.DataArray, name: str | None = None) -> str:
    """Its long name, or the mathtext `name`, with its units."""
    attrs, combined = array.attrs, is_combined(array)
    name = name or as_text(attrs.get("long_name", array.name or "")) + ", combined" * combined
    units = "1" if combined else attrs.get("units")
    label = f"{name} [{typeset(units)}]" if units and units != "1" else name
    for pattern, symbol in _SYMBOLS:
        label = re.sub(pattern, symbol, label)
    return label


def is_combined(array: xr.DataArray) -> bool:
    """Whether it came of arithmetic on two unlike results, so that its units are not to be trusted.

    xarray gives such a result the labels of its terms, and drops only those in which they differ.
    """
    kept = array.attrs.keys()
    return "volume" in kept and bool(kept & {"runs", "version"}) and not kept >= {"suite", "recipe"}
