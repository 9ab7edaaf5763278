"""The command line of a script that draws one figure from any lake."""

import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camels_lake.cli.demo import SYNTHETIC_TITLE, is_synthetic
from camels_lake.cli.words import selection_options
from camels_lake.errors import LakeError, MissingDataError
from camels_lake.export.files import check_free, save_figure
from camels_lake.plot.figures import as_text, new_figure
from camels_lake.plot.overlays import drawing_as, is_blank, say_instead
from camels_lake.query.lake import Lake, open_lake
from camels_lake.query.selection import suites_and_volumes
from camels_lake.schema.suites import RELEASE
from camels_lake.store.log import Log
from camels_lake.store.storage import open_storage

Panel = Callable[[Lake, Axes], object]


def figure_script(
    *panels: Panel,
    columns: int = 3,
    sets: str | Sequence[str] | None = None,
    history: bool = False,
    overlay: bool = True,
) -> None:
    """Read the command line, call each `panel(lake, ax)`, and save the figure.

    Panels get the lake at its latest output or, for a `history`, at all. It holds the `sets`: by
    default all but 1P, if there are others. The command line's selection overrules both.
    With `--compare`, each panel is called again for the second lake: on the same axes, or without
    `overlay` on its own. A panel that lacks an input says so, and the others are still drawn.
    """
    script = Path(sys.argv[0])

    @click.command(help=sys.modules["__main__"].__doc__)
    @click.argument("lake")
    @selection_options
    @click.option("--compare", metavar="OTHER", help="Another lake, or a suite or volume of LAKE.")
    @click.option("-o", "--output", type=Path, default=f"{script.stem}.png", show_default=True)
    @click.option("--dpi", type=click.IntRange(min=1), default=150, show_default=True)
    @click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
    def command(
        lake: str, compare: str, output: Path, dpi: int, overwrite: bool, **words: Any
    ) -> None:
        try:
            _check_output(output, overwrite)
            lakes = _open(lake, words.pop("suite"), words.pop("volume"), compare)
            if not history:
                words |= _one_output(next(iter(lakes.values())), words)
            if words["set"] is None and words["run"] is None:
                words["set"] = sets
            save_figure(_draw(panels, lakes, words, columns, overlay), output, overwrite, dpi)
        except LakeError as error:
            raise click.ClickException(str(error)) from error
        click.echo(f"Saved {output}")

    command(prog_name=f"python {script}")


def _check_output(output: Path, overwrite: bool) -> None:
    if output.suffix not in (".png", ".jpg", ".pdf", ".svg"):
        raise click.BadParameter("It ends in .png, .jpg, .pdf or .svg.", param_hint="--output")
    check_free(output, overwrite)


def _held(location: str, suite: str | None, volume: str | None) -> list[tuple[str, str]]:
    return suites_and_volumes(Log.open(open_storage(location)), suite, volume)


def _open(location: str, suite: str | None, volume: str | None, other: str) -> dict[str, Lake]:
    """The lakes by the names that tell them apart. One alone needs no name."""
    if other is None:
        return {"": open_lake(location, suite=suite, volume=volume)}
    within = [pair for pair in _held(location, None, None) if other in pair]
    rest = [pair for pair in _held(location, suite, volume) if pair not in within]
    if within and not rest:
        raise click.BadParameter(f"{other} would be compared with itself.", param_hint="--compare")
    suite, volume = rest[0] if len(rest) == 1 else (suite, volume)
    lake = open_lake(location, suite=suite, volume=volume)
    first = lake.index.suite, lake.index.volume
    offered = within or _held(other, None, None) or [first]
    second = max(offered, key=lambda pair: (pair[0] == first[0], pair[1] == first[1]))
    compared = open_lake(location if within else other, suite=second[0], volume=second[1])
    names = [" ".join(w for w in a if w not in b) for a, b in [(first, second), (second, first)]]
    if first == second:
        names = [location, other] if location != other else ["first", "second"]
    return dict(zip(names, [lake, compared], strict=True))


def _one_output(lake: Lake, words: dict[str, Any]) -> dict[str, Any]:
    """As a redshift, since other volumes may number their outputs otherwise."""
    index = lake.sel(set=words["set"], run=words["run"]).index
    asked = words["z"] if words["snapshot"] is None else words["snapshot"]
    if isinstance(asked, list | slice):
        raise click.UsageError("This figure is of one output. Give one redshift or snapshot.")
    if asked is not None or not index.sizes["snapshot"]:
        return {}
    return {"z": max(float(index.redshift.min()), 0.0)}


def _selected(lake: Lake, words: dict[str, Any]) -> Lake:
    if words["set"] is None and words["run"] is None:
        # The 1P runs are no sample of anything, so a band over them says little.
        sampled = set(lake.index["set"].values.tolist()) - {RELEASE.one_parameter.set}
        lake = lake.sel(set=sorted(sampled) or None)
    # Panels summarise over `run`, which a single name would drop.
    runs = [words["run"]] if isinstance(words["run"], str) else words["run"]
    return lake.sel(set=words["set"], run=runs, snapshot=words["snapshot"], z=words["z"])


def _draw(
    panels: Sequence[Panel],
    lakes: dict[str, Lake],
    words: dict[str, Any],
    columns: int,
    overlay: bool,
) -> Figure:
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(columns, rows * (1 if overlay else len(lakes)), _title(lakes, words))
    grid = list(figure.axes)
    gaps: dict[Axes, list[str]] = {}
    for number, (name, lake) in enumerate(lakes.items()):
        for place, panel in enumerate(panels):
            ax = grid[place + (0 if overlay else number * rows * columns)]
            gaps.setdefault(ax, [])
            try:
                with drawing_as(ax, name, number, overlay):
                    panel(_selected(lake, words), ax)
            except MissingDataError as error:
                gaps[ax].append(f"{name}: {error}" if name else str(error))
                click.echo(f"Missing from panel {place + 1}: {gaps[ax][-1]}", err=True)
    if all(map(is_blank, gaps)):
        raise MissingDataError("There is nothing to draw, so no figure was saved.")
    for ax in grid:
        if ax not in gaps:
            ax.set_visible(False)
        elif is_blank(ax):
            say_instead(ax, gaps[ax])
    return figure


def _title(lakes: dict[str, Lake], words: dict[str, Any]) -> str:
    origins = dict.fromkeys(
        SYNTHETIC_TITLE if is_synthetic(lake) else "{suite} {volume}".format(**lake.index.attrs)
        for lake in lakes.values()
    )
    title = as_text(" and ".join(origins))
    if isinstance(words["z"], float):
        return f"{title}, $z$ = {round(words['z'], 2):g}"
    return title + (f", snapshot {words['snapshot']}" if isinstance(words["snapshot"], int) else "")
