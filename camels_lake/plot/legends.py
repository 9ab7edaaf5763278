"""Telling apart the suites, volumes and results that are drawn in the same axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from camels_lake.errors import UsageError
from camels_lake.plot.labels import escape_mathtext
from camels_lake.query.suite_parts import split_suites, suite_and_volume

_LINE_STYLES = ("-", "--", ":", "-.", (0, (7, 2)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 3)))


class NamedPart(NamedTuple):
    """One suite and volume of a result, with its name in the legend and its style of line."""

    values: Any
    name: str  # empty if nothing need be told apart
    style: Any

    def label(self, text: str) -> str:
        """Return the legend's text for one of the part's lines."""
        return ", ".join(filter(None, [self.name, text]))


def line_style(number: int) -> Any:
    """Return the style of the lines of part `number`. The first is solid."""
    return _LINE_STYLES[number % len(_LINE_STYLES)]


def named_parts(results: Sequence[Any], names: Sequence[str] | None = None) -> list[NamedPart]:
    """Split results into their suites and volumes, and name each part by what tells it apart.

    `names` are the user's, one for each result. Any other number raises a UsageError.
    """
    if names is not None and (isinstance(names, str) or len(names) != len(results)):
        raise UsageError(f"names lists one name for each of {len(results)} results, not {names!r}.")
    of_results = [split_suites(result) for result in results]
    parts = [part for own in of_results for part in own]
    if names is None:
        texts = _names_of(parts)
    else:
        texts = [
            ", ".join(filter(None, [name, text]))
            for name, own in zip(names, of_results, strict=True)
            for text in _names_of(own)
        ]
    return [NamedPart(parts[n], text, line_style(n)) for n, text in enumerate(texts)]


def _names_of(parts: list[Any]) -> list[str]:
    """Return the names that tell some parts apart, as text that is drawn literally."""
    return list(map(escape_mathtext, distinguishing_names(list(map(suite_and_volume, parts)))))


def distinguishing_names(origins: Sequence[tuple[str, str]]) -> list[str]:
    """Return each (suite, volume) as text, leaving out whichever of the two they all share."""
    differing = [n for n in range(2) if len({origin[n] for origin in origins}) > 1]
    return [" ".join(origin[n] for n in differing).strip() for origin in origins]
