"""Separating the arguments of a sweep from the options of its statistic.

`Lake` imports this module, so it must not import Dask.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from camels_lake.errors import UsageError, check_choice, check_flags
from camels_lake.results.statistics.decorator import statistic
from camels_lake.results.statistics.statistic import (
    Statistic,
    Version,
    check_definition,
    checked_needs,
)
from camels_lake.schema.choices import Errors, Missing


@dataclass(frozen=True)
class SweepSettings:
    """The arguments of `Lake.apply` that control the sweep, and do not reach its statistic."""

    template: object = None
    missing: Missing = "raise"
    needs: tuple[str, ...] = ()
    errors: Errors = "raise"
    record_device: bool = False
    parameters: bool = False  # whether a table's rows get their runs' parameters

    def __post_init__(self) -> None:
        """Raise `UsageError` unless `errors` and `parameters` have allowed values."""
        check_flags({"parameters": self.parameters}, "parameters")
        check_choice("errors", self.errors, get_args(Errors))


def parse_arguments(
    f: Callable[..., Any],
    template: object,
    version: Version | None,
    missing: Missing,
    needs: str | Sequence[str],
    options: dict[str, Any],
) -> tuple[Statistic, dict[str, Any], SweepSettings]:
    """Return the statistic, its own options and the sweep's settings, from `apply`'s arguments.

    A plain function is made a `Statistic`, and `version` is added to it. `errors`, `parameters`
    and, for a GPU statistic, `record_device` move from `options` to the settings, unless the
    function has options of those names. Raises `UsageError` if another argument of the sweep was
    given and is also an option of the function.
    """
    check_definition(f)  # or `statistic(None)` would return a decorator
    declared = f if isinstance(f, Statistic) else statistic(f)
    own_names = _unbound_options(declared)
    was_given = {
        "template": template is not None,
        "version": version is not None,
        "missing": not isinstance(missing, str) or missing != "raise",
        "needs": bool(needs),
    }
    for name in own_names:
        if was_given.get(name):
            raise UsageError(
                f"{name}= is an option both of the sweep and of {declared.id}. Rename the latter, "
                f"or give it its value first: functools.partial({declared.id}, {name}=...)."
            )
    if version is not None:
        declared = declared.with_version(version)
    sweep_names = {"errors", "parameters", *(["record_device"] if declared.on_gpu else [])}
    sweep_names -= own_names
    own_options = {name: value for name, value in options.items() if name not in sweep_names}
    sweep_options = {name: value for name, value in options.items() if name in sweep_names}
    settings = SweepSettings(template, missing, checked_needs(needs), **sweep_options)
    return declared, own_options, settings


def _unbound_options(declared: Statistic) -> set[str]:
    """Return the names of a statistic's options, except those that `functools.partial` has set."""
    names = set(list(inspect.signature(declared).parameters)[1:])
    if isinstance(declared.definition, functools.partial):
        return names - declared.definition.keywords.keys()
    return names
