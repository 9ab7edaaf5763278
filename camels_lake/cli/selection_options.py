"""The arguments of `Lake.sel` as command-line options, and helpers for declaring options."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from camels_lake.errors import UsageError

if TYPE_CHECKING:
    from camels_lake.query.lake import Lake

F = TypeVar("F", bound=Callable[..., Any])


def parse_choice(text: str, kind: Callable[[str], Any]) -> Any:
    """Return the value, list `A,B` or slice `A:B` that `text` spells, with items of type `kind`.

    Malformed text raises Click's BadParameter.
    """
    from camels_lake.schema.choices import choice_from_text

    try:
        return choice_from_text(text, kind)
    except UsageError as error:
        raise click.BadParameter(str(error)) from None


def choice_option(
    name: str, kind: Callable[[str], Any], metavar: str, text: str
) -> Callable[[F], F]:
    """Return a repeatable option that takes a value, a list `A,B` or a range `A:B` of `kind`.

    Repeats are joined into one list, and the value is None if the option is not typed. `text` is
    its help.
    """

    def convert(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
        """Parse all repeats of the option as one comma-separated text; None if there are none."""
        return parse_choice(",".join(texts), kind) if texts else None

    return click.option(name, multiple=True, callback=convert, metavar=metavar, help=text)


def with_options(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Return one decorator that adds all these options to a command, in this order."""

    def decorate(command: F) -> F:
        """Add all the options to `command`, so that its help lists them in the given order."""
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def without_unset(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are not None, so that the called function's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


def split_assignments(texts: tuple[str, ...], expected: str) -> list[tuple[str, str]]:
    """Return the (name, value) of each text `NAME=VALUE`, without surrounding spaces.

    A text without "=" raises Click's BadParameter, whose message quotes the `expected` form.
    """
    pairs = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise click.BadParameter(f"{text!r} is not {expected}.")
        pairs.append((name.strip(), value.strip()))
    return pairs


def _parse_ranges(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    """Return the range or list of each repeated `--parameter NAME=RANGE`, by name.

    A parameter that is given twice raises Click's BadParameter.
    """
    pairs = split_assignments(texts, "NAME=RANGE, such as Omega0=0.2:0.4")
    ranges = {name: parse_choice(value, float) for name, value in pairs}
    if len(ranges) < len(pairs):
        raise click.BadParameter("Give each parameter once, as a range A:B or a list A,B.")
    return ranges


selection_options: Callable[[Any], Any] = with_options(
    choice_option("--suite", str, "NAMES", "The suites, such as SIMBA, or IllustrisTNG,SIMBA."),
    choice_option("--volume", str, "NAMES", "The volumes, such as L50n512, or L25n256,L50n512."),
    choice_option("--set", str, "NAMES", "The sets, such as SB35, or CV,1P."),
    choice_option("--run", str, "NAMES", "The runs, such as CV_0, or SB35_0:SB35_99."),
    choice_option("--snapshot", int, "NUMBERS", "The snapshots, such as 90, or 44,90, or 80:90."),
    choice_option(
        "--z",
        float,
        "REDSHIFTS",
        "The outputs nearest to these redshifts, such as 0, or 0,1,2, or 0:2.",
    ),
)
source_options: Callable[[Any], Any] = with_options(
    click.option("--at", metavar="TAG", help="Open LAKE as it was at this tag or commit number."),
    click.option(
        "--source",
        metavar="PATH",
        help="The release's folder or URL, from which to fetch whatever LAKE lacks.",
    ),
    click.option(
        "--max-size",
        metavar="SIZE",
        help="The most fetched particles to keep, such as 30GB. Default: no limit.",
    ),
    click.option("--max-fetch", metavar="SIZE", help="The most to fetch. Default: 50GB."),
    click.option(
        "--refresh", is_flag=True, default=None, help="List a source on a web server again."
    ),
)
parameter_option: Callable[[Any], Any] = click.option(
    "--parameter",
    "ranges",
    multiple=True,
    callback=_parse_ranges,
    metavar="NAME=RANGE",
    help="Select runs by a parameter, such as Omega0=0.2:0.4. May be repeated.",
)


def pop_selections(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove the selection from `options`, and return keywords for three successive calls of `sel`.

    They are the set and run, the parameters' ranges, and the snapshot and redshift. The suite and
    volume stay in `options`.
    """
    runs = {"set": options.pop("set"), "run": options.pop("run")}
    return [
        runs,
        options.pop("ranges"),
        {"snapshot": options.pop("snapshot"), "z": options.pop("z")},
    ]


def pop_source(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `source_options` from `options`, and return those given, for `open_lake`."""
    names = "at", "source", "max_size", "max_fetch", "refresh"
    return without_unset({name: options.pop(name) for name in names})


def _default_to_threads() -> None:
    """Set Dask's scheduler to threads for this command, unless one has been chosen.

    Otherwise Dask would import `distributed`, which is slow, to look for a client. A cluster that
    the command starts later overrides this.
    """
    import dask.threaded

    if "distributed" not in sys.modules and not dask.config.get("scheduler", None):
        click.get_current_context().with_resource(dask.config.set(scheduler=dask.threaded.get))


def select(location: str, options: dict[str, Any], **lake_options: Any) -> "Lake":
    """Open a lake and narrow it by the selection options, which are removed from `options`.

    `lake_options` go to `open_lake`, and so do the `source_options`. Dask's scheduler is also set
    to threads for this command, unless one has been chosen.
    """
    from camels_lake.query.lake import open_lake

    _default_to_threads()
    lake_options |= pop_source(options)
    lake = open_lake(
        location, suite=options.pop("suite"), volume=options.pop("volume"), **lake_options
    )
    for choices in pop_selections(options):
        lake = lake.sel(**choices)
    return lake
