"""Telling the arguments of a sweep from the options of its statistic."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, get_args

from camels_lake.errors import UsageError, check_choice
from camels_lake.results.statistics.decorator import Statistic, Version, statistic
from camels_lake.schema.choices import Errors, Missing

P = ParamSpec("P")
R = TypeVar("R")


def refusing_unknown_options(method: Callable[P, R]) -> Callable[P, R]:
    """Have a misspelt keyword raise a UsageError that offers the nearest one."""
    known = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def checked(*arguments: P.args, **options: P.kwargs) -> R:
        for name in options:
            check_choice(f"option of {method.__name__}", name, known)
        return method(*arguments, **options)

    return checked


def as_statistic(
    f: Callable[..., Any],
    template: object,
    version: Version | None,
    missing: Missing,
    needs: str | Sequence[str],
) -> Statistic:
    """Declare a plain function. Refuses an argument that may have been meant for the function."""
    declared = f if isinstance(f, Statistic) else statistic(id=None)(f)
    given = {"template": template is not None, "version": version is not None}
    given |= {"missing": not isinstance(missing, str) or missing != "raise", "needs": bool(needs)}
    for name in (name for name in _unbound_options(declared) if given.get(name)):
        raise UsageError(
            f"{name}= is an option both of the sweep and of {declared.id}. Rename the latter, or "
            f"give it its value first: functools.partial({declared.id}, {name}=...)."
        )
    return declared if version is None else declared.with_version(version)


def split_options(
    declared: Statistic, options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the statistic's own options, and those of the sweep."""
    of_sweep = {"errors", "record_device"} if declared.on_gpu else {"errors"}
    of_sweep -= _unbound_options(declared)
    settings = {name: value for name, value in options.items() if name in of_sweep}
    check_choice("errors", settings.get("errors", "raise"), get_args(Errors))
    return {name: value for name, value in options.items() if name not in of_sweep}, settings


def _unbound_options(declared: Statistic) -> set[str]:
    """Return the options that a statistic names, without those that `functools.partial` gave."""
    names = set(list(inspect.signature(declared).parameters)[1:])
    is_partial = isinstance(declared.definition, functools.partial)
    return names - declared.definition.keywords.keys() if is_partial else names  # type: ignore[attr-defined]
