"""What the commands that compute share: which boxes, where to run, and where results are kept."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.words import parameter_option, select, selection_options, with_options
from camels_lake.errors import UsageError

if TYPE_CHECKING:
    from camels_lake.query.lake import Lake

box_options: Any = with_options(
    selection_options,
    parameter_option,
    click.option("--nbody", is_flag=True, help="Use the N-body twins."),
    click.option(
        "--missing",
        type=click.Choice(["raise", "nan", "drop"]),
        default="raise",
        help="What to do about boxes that were never ingested.",
    ),
)
overwrite_option: Any = click.option(
    "--overwrite", is_flag=True, help="Replace the output if it exists."
)
place_options: Any = with_options(
    click.option("--workers", type=int, help="Run on a local cluster of this many processes."),
    click.option("--cache", metavar="FOLDER", help="Where to keep computed results."),
    click.option("--cache-size", type=float, metavar="BYTES", help="Its cap, such as 5e11."),
    click.option("--no-cache", is_flag=True, help="Neither read nor keep computed results."),
)
sweep_options: Any = with_options(
    click.option("--wind/--no-wind", default=None, help="Count winds as stars, as CAMELS does."),
    box_options,
    click.option("--errors", type=click.Choice(["raise", "nan"]), help="For boxes that fail."),
    click.option("--device", type=click.Choice(["auto", "cpu", "gpu"]), help="Default: auto."),
    place_options,
    overwrite_option,
)


estimate_option: Any = click.option(
    "--estimate", is_flag=True, help="Only say what would be read, written and held."
)


def show_estimate(lake: "Lake", statistic: str, options: dict[str, Any]) -> None:
    from camels_lake import stats

    if options.pop("published", False):
        raise UsageError("--published computes nothing, so there is nothing to estimate.")
    click.echo(lake.estimate(getattr(stats, statistic), **options))


def output_option(default: str, text: str) -> Any:
    path = click.Path(path_type=Path)
    return click.option("-o", "--output", type=path, default=default, show_default=True, help=text)


def flag(name: str, text: str) -> Any:
    return click.option(name, is_flag=True, default=None, help=text)


@contextmanager
def sweeping(location: str, options: dict[str, Any]) -> Iterator[tuple["Lake", dict[str, Any]]]:
    """The lake that `sweep_options` describe, and the options that are left for a statistic.

    Only those that the user set are left, so that defaults live in one place.
    """
    import camels_lake

    place, uncached, workers = (options.pop(word) for word in ("cache", "no_cache", "workers"))
    cache = not uncached and (place or True)
    lake = select(location, options, cache=cache, cache_size=options.pop("cache_size"))
    lake = lake.nbody if options.pop("nbody") else lake
    with nullcontext() if workers is None else camels_lake.cluster(workers=workers):
        yield lake, {name: value for name, value in options.items() if value is not None}
