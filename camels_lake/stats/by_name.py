"""Finding a built-in statistic by the name that a job file or a command gives."""

import inspect

from camels_lake import stats
from camels_lake.errors import UsageError, check_choice
from camels_lake.results import Statistic


def built_in_statistics() -> dict[str, Statistic]:
    """Return the statistics of a box, by name. Functions of arrays are left out."""
    exported = {name: getattr(stats, name) for name in dir(stats)}
    return {name: each for name, each in exported.items() if isinstance(each, Statistic)}


def built_in_statistic(name: object) -> Statistic:
    """Return the statistic of this name, or raise a UsageError that suggests the nearest ones."""
    # Only a wrong name imports them all.
    found = getattr(stats, name) if isinstance(name, str) and name in dir(stats) else None
    if not isinstance(found, Statistic):
        if inspect.isfunction(found):
            raise UsageError(
                f"The statistic {name!r} takes maps or grids, and not a box. For those of a "
                f"lake, use field_spectrum or field_pdf, or call cl.stats.{name} in Python."
            )
        check_choice("statistic", name, built_in_statistics())
    assert isinstance(found, Statistic)
    return found
