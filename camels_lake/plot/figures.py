"""Making the figures and axes that plots are drawn in."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camels_lake.errors import check_count, refusing_unknown_options

UNKNOWN_COLOUR = "0.6"  # the grey of a value that is NaN
_PANEL_WIDTH, _PANEL_HEIGHT = 5.6, 4.4  # inches


@refusing_unknown_options
def new_figure(columns: int = 1, rows: int = 1, title: str | None = None) -> Figure:
    """Make a figure with a grid of empty panels, without using pyplot.

    It is never shown and need not be closed, which suits scripts that only save figures.

    Parameters
    ----------
    columns
        The number of panels across.
    rows
        The number of panels down.
    title
        A title above all the panels. By default there is none.

    Returns
    -------
    matplotlib.figure.Figure
        The figure. Its `axes` list the panels row by row, to pass as `ax` to the other functions.

    Examples
    --------
    >>> figure = cl.plot.new_figure(columns=2, title="Two panels")
    >>> len(figure.axes)
    2
    """
    return _add_grid(Figure(), columns, rows, title)


def axes_or_new(ax: Axes | None) -> Axes:
    """Return `ax` or, if it is None, the single panel of a new pyplot figure."""
    return ax or _add_grid(None, 1, 1).axes[0]


def add_panels(figure: Figure | None, count: int, columns: int, title: str | None = None) -> Figure:
    """Return `figure`, or a new pyplot figure, with `count` empty panels in rows of `columns`.

    The figure is resized to fit them, and gets the `title` if there is one.
    """
    check_count("columns", columns, 1)
    figure = _add_grid(figure, columns, math.ceil(count / columns), title)
    for ax in figure.axes[count:]:
        ax.remove()
    return figure


def squarish_columns(count: int) -> int:
    """Return the columns for `count` panels: one row for up to three, and else about a square."""
    return count if count <= 3 else math.ceil(math.sqrt(count))


def _add_grid(figure: Figure | None, columns: int, rows: int, title: str | None = None) -> Figure:
    """Return `figure`, or a new pyplot figure, resized and filled with a grid of empty panels."""
    check_count("columns", columns, 1)
    check_count("rows", rows, 1)
    if figure is None:
        import matplotlib.pyplot as plt  # this chooses a back end, so it waits until one is needed

        figure = plt.figure()
    figure.set_size_inches(_PANEL_WIDTH * columns, _PANEL_HEIGHT * rows)
    figure.set_layout_engine("constrained")
    figure.subplots(rows, columns)
    if title:
        figure.suptitle(title)
    return figure
