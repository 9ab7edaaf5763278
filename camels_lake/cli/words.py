"""The selection words of `Lake.sel`, as options."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from camels_lake.errors import UsageError

if TYPE_CHECKING:
    from camels_lake.query.lake import Lake

F = TypeVar("F", bound=Callable[..., Any])


def parse_choice(text: str, kind: Callable[[str], Any]) -> Any:
    from camels_lake.schema.choices import choice_of_text

    try:
        return choice_of_text(text, kind)
    except UsageError as error:
        raise click.BadParameter(str(error)) from None


def choice_option(
    name: str, kind: Callable[[str], Any], metavar: str, text: str
) -> Callable[[F], F]:
    def convert(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> Any:
        return parse_choice(",".join(given), kind) if given else None

    return click.option(name, multiple=True, callback=convert, metavar=metavar, help=text)


def with_options(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _ranges(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    pairs = [text.partition("=") for text in given]
    if bare := [name for name, equals, _ in pairs if not equals]:
        raise click.BadParameter(f"{bare[0]!r} is not NAME=RANGE, such as Omega0=0.2:0.4.")
    ranges = {name.strip(): parse_choice(value, float) for name, _, value in pairs}
    if len(ranges) < len(pairs):
        raise click.BadParameter("Give each parameter once, as a range A:B or a list A,B.")
    return ranges


selection_options: Callable[[Any], Any] = with_options(
    click.option("--suite", metavar="NAME", help="Such as IllustrisTNG."),
    click.option("--volume", metavar="NAME", help="Such as L50n512."),
    choice_option("--set", str, "NAMES", "Such as SB35, or CV,1P."),
    choice_option("--run", str, "NAMES", "Such as CV_0, or SB35_0:SB35_99."),
    choice_option("--snapshot", int, "NUMBERS", "Such as 90, or 44,90, or 80:90."),
    choice_option("--z", float, "REDSHIFTS", "The nearest outputs, such as 0, or 0,1,2, or 0:2."),
)
parameter_option: Callable[[Any], Any] = click.option(
    "--parameter",
    "ranges",
    multiple=True,
    callback=_ranges,
    metavar="NAME=RANGE",
    help="Such as Omega0=0.2:0.4. May be repeated.",
)


def narrowings(words: dict[str, Any]) -> list[dict[str, Any]]:
    """Take the options that narrow a lake out of `words`, as keywords for calls of `sel`."""
    runs = {"set": words.pop("set"), "run": words.pop("run")}
    return [runs, words.pop("ranges"), {"snapshot": words.pop("snapshot"), "z": words.pop("z")}]


def _default_to_threads() -> None:
    """Spare this command the import of `distributed`, in which Dask would look for a client.

    A cluster that the command goes on to start overrides this.
    """
    import dask.threaded

    if "distributed" not in sys.modules and not dask.config.get("scheduler", None):
        click.get_current_context().with_resource(dask.config.set(scheduler=dask.threaded.get))


def select(location: str, words: dict[str, Any], **opening: Any) -> "Lake":
    """Open a lake and narrow it by the selection options, which are taken out of `words`."""
    from camels_lake.query.lake import open_lake

    _default_to_threads()
    lake = open_lake(location, suite=words.pop("suite"), volume=words.pop("volume"), **opening)
    for choices in narrowings(words):
        lake = lake.sel(**choices)
    return lake
