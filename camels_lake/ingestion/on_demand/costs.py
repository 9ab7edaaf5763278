"""`FetchCost`: what it takes to fetch something from a source, and to store it."""

from dataclasses import astuple, dataclass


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
