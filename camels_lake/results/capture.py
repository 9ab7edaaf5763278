"""A user's function and options as they are at the call, by value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import cloudpickle

from camels_lake.box.recipes import recipe_of

T = TypeVar("T")


@dataclass(frozen=True)
class Captured(Generic[T]):
    """A value that later changes to the user's code and data cannot reach. It can be pickled."""

    data: bytes
    problem: str | None = None  # names what could not be captured, if anything

    def __reduce__(self) -> tuple[object, ...]:
        return Captured, (self.data, self.problem)

    @cached_property
    def value(self) -> T:
        """The copy to run."""
        return cloudpickle.loads(self.data)


def capture(value: T) -> Captured[T]:
    """Serialise a value with all of the user's own code and data that it reaches."""
    return Captured(cloudpickle.dumps(value))


def digest_of(value: object) -> str:
    """Return a fingerprint of part of a captured `value`, the same in every process."""
    return recipe_of(value)
