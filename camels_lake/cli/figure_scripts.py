"""`figure_script`: the command line of a script that draws one figure from any lake."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camels_lake.cli.demo import SYNTHETIC_TITLE, is_synthetic
from camels_lake.cli.selection_options import pop_source, selection_options, source_options
from camels_lake.errors import LakeError, MissingDataError
from camels_lake.export.files import check_output_path, save_figure
from camels_lake.plot.figures import new_figure
from camels_lake.plot.labels import escape_mathtext
from camels_lake.plot.legends import distinguishing_names
from camels_lake.plot.overlays import is_blank, label_new_lines, replace_with_messages
from camels_lake.query.lake import Lake, open_lake
from camels_lake.query.selections.selection import suites_and_volumes
from camels_lake.schema.suites import RELEASE
from camels_lake.store.states import At, open_state
from camels_lake.store.storage import open_storage

Panel = Callable[[Lake, Axes], object]


def figure_script(
    *panels: Panel,
    columns: int = 3,
    sets: str | Sequence[str] | None = None,
    history: bool = False,
    overlay: bool = True,
) -> None:
    """Turn functions that each draw a panel into a script that saves a figure of any lake.

    This reads the script's command line, calls each `panel(lake, ax)`, saves the figure and
    exits. It reads whatever data the panels ask for. The command line takes a lake, the usual
    selection options, `-o`, `--dpi`, `--overwrite`, and `--compare` for a second lake, suite or
    volume. With a list in `--suite` or `--volume`, each panel is called once for each of them. A
    panel whose data is missing says so, and the other panels are still drawn.

    Parameters
    ----------
    *panels
        Functions of a `Lake` and a Matplotlib `Axes`, one for each panel.
    columns
        The most panels in a row.
    sets
        The sets that the panels get, unless the command line selects sets or runs. By default
        they get every set but 1P, or 1P if the lake has no other.
    history
        Whether the panels get all outputs. Otherwise they get the latest one, or the one that
        the command line selects.
    overlay
        Whether several suites, volumes or lakes are drawn on the same axes. Otherwise each gets
        panels of its own.

    Examples
    --------
    >>> from pathlib import Path
    >>> import subprocess, sys
    >>> script = '''
    ... import camels_lake as cl
    ... cl.figure_script(lambda lake, ax: cl.plot.spectra(lake.power_spectrum(), ax=ax))
    ... '''
    >>> _ = Path("pk.py").write_text(script)
    >>> _ = subprocess.run([sys.executable, "pk.py", "demo/lake", "--set", "CV"], check=True)
    >>> Path("pk.png").exists()
    True
    """
    script = Path(sys.argv[0])

    @click.command(help=sys.modules["__main__"].__doc__ or "")
    @click.argument("lake")
    @selection_options
    @source_options
    @click.option("--compare", metavar="OTHER", help="Another lake, or a suite or volume of LAKE.")
    @click.option("-o", "--output", type=Path, default=f"{script.stem}.png", show_default=True)
    @click.option("--dpi", type=click.IntRange(min=1), default=150, show_default=True)
    @click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
    def command(
        lake: str, compare: str, output: Path, dpi: int, overwrite: bool, **choices: Any
    ) -> None:
        """Open the lakes that the command line names, draw the panels, and save the figure."""
        try:
            _check_output(output, overwrite)
            suite, volume = choices.pop("suite"), choices.pop("volume")
            lakes = _open_lakes(lake, suite, volume, compare, pop_source(choices))
            if not history:
                choices |= _first_default_output(list(lakes.values()), choices)
            if choices["set"] is None and choices["run"] is None:
                choices["set"] = sets
            save_figure(
                _draw_figure(panels, lakes, choices, columns, overlay), output, overwrite, dpi
            )
        except LakeError as error:
            raise click.ClickException(str(error)) from error
        click.echo(f"Saved {output}")

    command(prog_name=f"python {script}")


def _check_output(output: Path, overwrite: bool) -> None:
    """Raise an error if `output` is no .png, .jpg, .pdf or .svg, or exists without `overwrite`."""
    if output.suffix not in (".png", ".jpg", ".pdf", ".svg"):
        raise click.BadParameter("It ends in .png, .jpg, .pdf or .svg.", param_hint="--output")
    check_output_path(output, overwrite)


def _stored_volumes(
    location: str, suite: str | None, volume: str | None, at: At = None
) -> list[tuple[str, str]]:
    """Return the (suite, volume) pairs in a lake that match `suite` and `volume`, if given.

    An N-body suite is left out if its hydro suite is returned.
    """
    return suites_and_volumes(open_state(open_storage(location), at).runs, suite, volume)


def _open_lakes(
    location: str,
    suite: str | list[str] | None,
    volume: str | list[str] | None,
    other: str | None,
    of_source: dict[str, Any],
) -> dict[str, Lake]:
    """Open the lake and the one to compare it with, and return them by their labels.

    `other` is a suite or volume of the same lake, or the location of another lake. A label says
    what tells a lake from the other one, and is empty if there is only one. A suite or volume that
    would be compared with itself raises Click's BadParameter.
    """
    if other is None:
        return _by_label(open_lake(location, suite=suite, volume=volume, **of_source).split())
    if not isinstance(suite, str | None) or not isinstance(volume, str | None):
        raise click.BadParameter(
            "It takes one suite and volume to compare with. List them all in --suite or --volume.",
            param_hint="--compare",
        )
    fetches, at = of_source.keys() - {"at"}, of_source.get("at")
    if fetches and (other in RELEASE.suites or other in RELEASE.box_sizes):
        lake = open_lake(location, suite=suite, volume=volume, **of_source)
        names: dict[str, Any] = {dim: lake.index.attrs[dim] for dim in ("suite", "volume")}
        option = "suite" if other in RELEASE.suites else "volume"
        if names[option] == other:
            raise click.BadParameter(
                f"{other} would be compared with itself.", param_hint="--compare"
            )
        other_names: dict[str, Any] = names | {option: other}
        compared = open_lake(location, **other_names, **of_source)
        return {names[option]: lake, other: compared}
    stored = [] if fetches else _stored_volumes(location, None, None, at)
    matches = [pair for pair in stored if other in pair]
    rest = (
        [pair for pair in _stored_volumes(location, suite, volume, at) if pair not in matches]
        if stored
        else []
    )
    if matches and not rest:
        raise click.BadParameter(f"{other} would be compared with itself.", param_hint="--compare")
    if len(rest) == 1:
        suite, volume = rest[0]
    lake = open_lake(location, suite=suite, volume=volume, **of_source)
    first = lake.index.attrs["suite"], lake.index.attrs["volume"]

    # Prefer the same suite as the first lake's, and then the same volume.
    candidates = matches or _stored_volumes(other, None, None) or [first]
    second = max(candidates, key=lambda pair: (pair[0] == first[0], pair[1] == first[1]))
    path, at = (location, at) if matches else (other, None)  # a tag is of one lake only
    compared = open_lake(path, at=at, suite=second[0], volume=second[1])

    if first != second:
        labels = [
            " ".join(name for name in first if name not in second),
            " ".join(name for name in second if name not in first),
        ]
    elif location != other:
        labels = [location, other]
    else:
        labels = ["first", "second"]
    return dict(zip(labels, [lake, compared], strict=True))


def _by_label(lakes: list[Lake]) -> dict[str, Lake]:
    """Return the lakes of some suites and volumes by the names that tell them apart."""
    origins = [(lake._selection.suite, lake._selection.volume) for lake in lakes]
    return dict(zip(distinguishing_names(origins), lakes, strict=True))


def _first_default_output(lakes: list[Lake], choices: dict[str, Any]) -> dict[str, Any]:
    """Return the `_default_output` of the first lake that has the chosen sets and runs."""
    for lake in lakes[:-1]:
        with suppress(MissingDataError):
            return _default_output(lake, choices)
    return _default_output(lakes[-1], choices)


def _default_output(lake: Lake, choices: dict[str, Any]) -> dict[str, Any]:
    """Return {"z": the lowest redshift of the selected runs}, or {} if the user chose an output.

    It is also {} if there are no outputs. A list or range of outputs raises Click's UsageError. The
    choice is a redshift and not a snapshot number, since a compared volume may number its outputs
    differently.
    """
    index = lake.sel(set=choices["set"], run=choices["run"]).index
    asked = choices["z"] if choices["snapshot"] is None else choices["snapshot"]
    if isinstance(asked, list | slice):
        raise click.UsageError("This figure is of one output. Give one redshift or snapshot.")
    if asked is not None or not index.sizes["snapshot"]:
        return {}
    if "in_source" in index and index.redshift.isel(snapshot=-1).isnull().all():
        return {"snapshot": int(index.snapshot.max())}  # whose redshift is not known yet
    return {"z": max(float(index.redshift.min()), 0.0)}


def _select(lake: Lake, choices: dict[str, Any]) -> Lake:
    """Return the sets, runs and outputs of a lake that `choices` name, keeping the dimension `run`.

    If they name neither sets nor runs, 1P is left out, unless it is the only set.
    """
    if choices["set"] is None and choices["run"] is None:
        # The 1P runs are not a random sample, so a band over them means little.
        sampled = set(lake.index["set"].values.tolist()) - {RELEASE.one_parameter.set}
        lake = lake.sel(set=sorted(sampled) or None)
    # Panels summarise over `run`, which a single name would drop.
    runs = [choices["run"]] if isinstance(choices["run"], str) else choices["run"]
    return lake.sel(set=choices["set"], run=runs, snapshot=choices["snapshot"], z=choices["z"])


def _draw_figure(
    panels: Sequence[Panel],
    lakes: dict[str, Lake],
    choices: dict[str, Any],
    columns: int,
    overlay: bool,
) -> Figure:
    """Draw every panel for every lake, and return the figure.

    With `overlay` the lakes share their axes, and otherwise each has its own rows. Missing data is
    reported on standard error, and in place of a panel that stays empty. If all are empty, a
    MissingDataError is raised.
    """
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(
        columns, rows * (1 if overlay else len(lakes)), _figure_title(lakes, choices)
    )
    grid = list(figure.axes)
    messages: dict[Axes, list[str]] = {}
    for number, (name, lake) in enumerate(lakes.items()):
        for position, panel in enumerate(panels):
            ax = grid[position + (0 if overlay else number * rows * columns)]
            messages.setdefault(ax, [])
            try:
                with label_new_lines(ax, name, number, overlay):
                    panel(_select(lake, choices), ax)
            except MissingDataError as error:
                messages[ax].append(f"{name}: {error}" if name else str(error))
                click.echo(f"Missing from panel {position + 1}: {messages[ax][-1]}", err=True)
    if all(map(is_blank, messages)):
        raise MissingDataError("There is nothing to draw, so no figure was saved.")
    for ax in grid:
        if ax not in messages:
            ax.set_visible(False)
        elif is_blank(ax):
            replace_with_messages(ax, messages[ax])
    return figure


def _figure_title(lakes: dict[str, Lake], choices: dict[str, Any]) -> str:
    """Return a title that names the lakes' suites and volumes, and the chosen output.

    A synthetic lake is named as "Synthetic data, not CAMELS" instead.
    """
    origins = dict.fromkeys(
        SYNTHETIC_TITLE if is_synthetic(lake) else "{suite} {volume}".format(**lake.index.attrs)
        for lake in lakes.values()
    )
    title = escape_mathtext(" and ".join(origins))
    if isinstance(choices["z"], float):
        return f"{title}, $z$ = {round(choices['z'], 2):g}"
    return title + (
        f", snapshot {choices['snapshot']}" if isinstance(choices["snapshot"], int) else ""
    )
