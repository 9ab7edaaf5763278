"""What all pictures share: a place to draw, and labels."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camels_lake.errors import check_count

PANEL_INCHES = (5.6, 4.4)
UNKNOWN_COLOUR = "0.6"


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
