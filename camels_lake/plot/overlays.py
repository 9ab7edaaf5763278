"""Telling apart what several lakes draw in one figure, and saying what none of them could."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from camels_lake.errors import MissingDataError
from camels_lake.plot.labels import escape_mathtext


@contextmanager
def label_new_lines(ax: Axes, name: str, number: int, overlay: bool) -> Iterator[None]:
    """What is drawn meanwhile bears the `name`. After the first, it has dashes or crosses."""
    earlier, name = len(ax.lines), escape_mathtext(name)
    yield
    added = list(ax.lines)[earlier:]
    lines = list(filter(_has_points, added))
    for line in set(added) - set(lines):
        line.remove()
    if overlay:
        _mark(ax, lines, name, number)
    else:
        ax.set_title(", ".join(filter(None, [name, ax.get_title()])), fontsize="medium")
    if (added and not lines) or is_blank(ax):
        raise MissingDataError("No run has a value in these bins.")


def _mark(ax: Axes, lines: list[Line2D], name: str, number: int) -> None:
    for line in filter(_is_labelled, lines):
        line.set_label(", ".join(filter(None, [name, str(line.get_label())])))
        if number and line.get_linestyle() == "None":
            line.set_marker("x")
        elif number:
            line.set_linestyle("--")
    if any(map(_is_labelled, ax.lines)):
        ax.legend(frameon=False, fontsize="small")


def is_blank(ax: Axes) -> bool:
    filled = any(mesh.get_array() is not None for mesh in ax.collections)
    return not (ax.images or filled or any(map(_has_points, ax.lines)))


def replace_with_messages(ax: Axes, messages: Sequence[str]) -> None:
    ax.clear()
    ax.set_axis_off()
    text = "\n\n".join(
        textwrap.fill(textwrap.shorten(m, 300), 55) for m in ["Not drawn", *messages]
    )
    ax.text(0.5, 0.5, text, ha="center", va="center", color="0.35", parse_math=False)


def _has_points(line: Line2D) -> bool:
    return bool(np.isfinite(line.get_xydata()).all(axis=1).any())


def _is_labelled(line: Line2D) -> bool:
    return not str(line.get_label()).startswith("_")
