"""What it takes to fetch something from a source and to store it, and what a query has taken."""

from dataclasses import astuple, dataclass, field


@dataclass(frozen=True)
class FetchCost:
    """The bytes and requests that a fetch takes, and the bytes that the lake gains by it."""

    bytes: int = 0
    requests: int = 0
    particle_bytes: int = 0
    other_bytes: int = 0

    def __add__(self, other: "FetchCost") -> "FetchCost":
        return FetchCost(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def times(self, factor: float) -> "FetchCost":
        """Return the cost of so many such fetches."""
        return FetchCost(*(round(factor * value) for value in astuple(self)))

    def downloaded(self, factor: float) -> "FetchCost":
        """Return the bytes and requests of so many such fetches, without what they store."""
        return FetchCost(self.bytes, self.requests).times(factor)

    def stored(self) -> "FetchCost":
        """Return only what the lake gains."""
        return FetchCost(0, 0, self.particle_bytes, self.other_bytes)


@dataclass
class Allowance:
    """What the boxes of one computation are expected to fetch, and what they have so far.

    They share it within a process, so each worker of a cluster counts for itself.
    """

    boxes: int = 1
    planned_bytes: int | None = None  # None if no box could be tried
    fetched_bytes: list[int] = field(default_factory=list)  # Threads may append to it.
