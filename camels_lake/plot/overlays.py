"""Telling apart the curves of several lakes in one figure, and marking panels that stay empty."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from camels_lake.errors import MissingDataError
from camels_lake.plot.labels import escape_mathtext
from camels_lake.plot.legends import line_style

_MARKERS = "x+12"  # of the lakes after the first


@contextmanager
def label_new_lines(ax: Axes, name: str, number: int, overlay: bool) -> Iterator[None]:
    """Mark what the block draws in `ax` as coming from the lake `name`, which is lake `number`.

    With `overlay`, the name goes in the legend, and lakes after the first (number 0) get dashes or
    crosses. Otherwise it goes in the title. Lines without a finite point are removed, and a
    MissingDataError is raised if nothing is left to see.
    """
    earlier_count, name = len(ax.lines), escape_mathtext(name)
    yield
    added = list(ax.lines)[earlier_count:]
    visible = list(filter(_has_points, added))
    for line in set(added) - set(visible):
        line.remove()
    if overlay:
        _distinguish_lines(ax, visible, name, number)
    else:
        ax.set_title(", ".join(filter(None, [name, ax.get_title()])), fontsize="medium")
    if (added and not visible) or is_blank(ax):
        raise MissingDataError("No run has a value in these bins.")


def _distinguish_lines(ax: Axes, lines: list[Line2D], name: str, number: int) -> None:
    """Put `name` before the lines' legend labels, and redraw the legend.

    Unless `number` is 0, the lines also get that lake's dashes, or its kind of cross if they are
    only markers. Lines without a legend label are left alone.
    """
    for line in filter(_is_labelled, lines):
        line.set_label(", ".join(filter(None, [name, str(line.get_label())])))
        if number and line.get_linestyle() == "None":
            line.set_marker(_MARKERS[(number - 1) % len(_MARKERS)])
        elif number:
            line.set_linestyle(line_style(number))
    if any(map(_is_labelled, ax.lines)):
        ax.legend(frameon=False, fontsize="small")


def is_blank(ax: Axes) -> bool:
    """Return whether `ax` shows no image, no coloured mesh and no line with a finite point."""
    has_mesh = any(mesh.get_array() is not None for mesh in ax.collections)
    return not (ax.images or has_mesh or any(map(_has_points, ax.lines)))


def replace_with_messages(ax: Axes, messages: Sequence[str]) -> None:
    """Clear a panel, and write "Not drawn" and the `messages` that explain why in its place."""
    ax.clear()
    ax.set_axis_off()
    text = "\n\n".join(
        textwrap.fill(textwrap.shorten(message, 300), 55) for message in ["Not drawn", *messages]
    )
    ax.text(0.5, 0.5, text, ha="center", va="center", color="0.35", parse_math=False)


def _has_points(line: Line2D) -> bool:
    """Return whether a line has any point with finite coordinates."""
    return bool(np.isfinite(line.get_xydata()).all(axis=1).any())


def _is_labelled(line: Line2D) -> bool:
    """Return whether a line appears in the legend, as those whose labels start with _ do not."""
    return not str(line.get_label()).startswith("_")
