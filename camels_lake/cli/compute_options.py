"""The options of the commands that compute: which boxes, where to run, and which cache."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from camels_lake.cli.selection_options import (
    parameter_option,
    select,
    selection_options,
    source_options,
    with_options,
    without_unset,
)
from camels_lake.errors import UsageError
from camels_lake.runtime.devices import DEVICES

if TYPE_CHECKING:
    from camels_lake.query.lake import Lake

box_options: Any = with_options(
    selection_options,
    parameter_option,
    source_options,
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
execution_options: Any = with_options(
    click.option("--workers", type=int, help="Run on a local cluster of this many processes."),
    click.option("--cache", metavar="FOLDER", help="The folder in which to cache results."),
    click.option(
        "--cache-size", type=float, metavar="BYTES", help="The cache's size limit, such as 5e11."
    ),
    click.option("--no-cache", is_flag=True, help="Neither read nor write cached results."),
)
abundances_option: Any = click.option(
    "--abundances",
    type=click.Choice(["corrected", "stored"]),
    help="SIMBA's electron and neutral abundances: corrected (default), or as stored, which "
    "is how the CAMELS library takes them.",
)
errors_option: Any = click.option(
    "--errors",
    type=click.Choice(["raise", "nan"]),
    help="What to do about boxes that fail. Default: raise.",
)
sweep_options: Any = with_options(
    click.option("--wind/--no-wind", default=None, help="Count winds as stars, as CAMELS does."),
    abundances_option,
    box_options,
    errors_option,
    click.option(
        "--device",
        type=click.Choice(DEVICES),
        help="Where to compute. Default: auto, which is a GPU if there is one.",
    ),
    execution_options,
    overwrite_option,
)


estimate_option: Any = click.option(
    "--estimate",
    is_flag=True,
    help="Estimate the bytes to fetch, read and write, and the memory needed; compute nothing.",
)


def show_estimate(lake: "Lake", statistic: str, options: dict[str, Any]) -> None:
    """Print what computing the built-in `statistic` for every box of `lake` would cost.

    `statistic` is a name in `cl.stats`. "published" is removed from `options`, and raises a
    UsageError if it is true.
    """
    from camels_lake import stats

    if options.pop("published", False):
        raise UsageError("--published computes nothing, so there is nothing to estimate.")
    click.echo(lake.estimate(getattr(stats, statistic), **options))


def output_option(default: str, text: str) -> Any:
    """Return the option `-o`, a path with this default and help `text`."""
    path = click.Path(path_type=Path)
    return click.option("-o", "--output", type=path, default=default, show_default=True, help=text)


def units_option(text: str) -> Any:
    """Return the option `--units` of a command that reads catalogs, with the help `text`."""
    systems = click.Choice(["comoving", "physical", "code"])
    return click.option("--units", type=systems, default="comoving", show_default=True, help=text)


def flag_option(name: str, text: str) -> Any:
    """Return a Click flag with the help `text`, which is True if it is typed and else None."""
    return click.option(name, is_flag=True, default=None, help=text)


@contextmanager
def open_for_sweep(
    location: str, options: dict[str, Any]
) -> Iterator[tuple["Lake", dict[str, Any]]]:
    """Open the lake at `location` and select its boxes, as a command's `options` say.

    Yields the lake (its N-body twins with `--nbody`) and the remaining options that the user set,
    which are for the statistic. The options for the selection, the cache and the workers are
    removed from `options`. With `--workers`, a local cluster runs until the block ends.
    """
    import camels_lake

    cache, workers = options.pop("cache") or True, options.pop("workers")
    if options.pop("no_cache"):
        cache = False
    lake_options = without_unset({"abundances": options.pop("abundances", None)})
    lake = select(
        location, options, cache=cache, cache_size=options.pop("cache_size"), **lake_options
    )
    if options.pop("nbody"):
        lake = lake.nbody
    with nullcontext() if workers is None else camels_lake.cluster(workers=workers):
        yield lake, without_unset(options)
