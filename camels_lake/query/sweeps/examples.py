"""Finding a box that can serve as the example for a sweep in which some boxes may fail."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from camels_lake.errors import ResourceError, UsageError

T = TypeVar("T")
R = TypeVar("R")

_MOST_EXAMPLES = 16


def example_indices(count: int, *, may_fail: bool) -> list[int]:
    """Return which of `count` boxes to try: the first and, if they `may_fail`, some others.

    Those are drawn from the whole sweep, since neighbours tend to fail together.
    """
    if not may_fail:
        return [0]
    drawn = np.random.default_rng(0).choice(count, min(count, _MOST_EXAMPLES), replace=False)
    return list(dict.fromkeys([0, count - 1, *drawn.tolist()]))


def first_success(attempt: Callable[[T], R], items: Sequence[T]) -> R:
    """Return `attempt(item)` for the first item at which it succeeds, or raise the first error.

    A wrong argument or too little memory is raised at once, since all items would fail alike.
    """
    errors = []
    for item in items:
        try:
            return attempt(item)
        except (UsageError, ResourceError):
            raise
        except Exception as error:  # The box's own task will fail again, and report it.
            errors.append(error)
    raise errors[0]
