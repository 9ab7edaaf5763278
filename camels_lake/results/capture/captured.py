"""Some values as they are at the moment of a query, with their fingerprints."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from camels_lake.results.capture.copies import dump, load
from camels_lake.results.capture.fingerprints import Fingerprinter


@dataclass(frozen=True, eq=False)
class Captured:
    """Values that later changes to the user's code and data cannot reach. It can be pickled."""

    data: bytes
    fingerprints: dict[str, str]  # of each value
    problem: str | None  # names something that could not be copied, so that nothing is cached
    shared: tuple[object, ...]  # all such objects, which are used as they are

    def __reduce__(self) -> tuple[object, ...]:
        return Captured, (self.data, self.fingerprints, self.problem, self.shared)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The copies to run."""
        return load(self.data, self.shared)


def capture(values: dict[str, Any]) -> Captured:
    """Copy named values, with all of the user's own code and data that they reach."""
    fingerprinter = Fingerprinter()
    fingerprints = fingerprinter.of_variables(values)
    uncapturable = fingerprinter.uncapturable.values()
    shared, problem = (
        tuple(v for v, _ in uncapturable),
        next((why for _, why in uncapturable), None),
    )
    try:
        captured = Captured(dump(values, shared), fingerprints, problem, shared)
        captured.values  # noqa: B018 - some classes refuse only when they are made again
    except Exception as error:
        problem = f"{next(iter(values))} cannot be copied: {str(error).rstrip('.')}"
        return Captured(dump(values, [values]), fingerprints, problem, (values,))
    return captured
