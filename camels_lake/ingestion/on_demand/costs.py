"""`FetchCost`: what it takes to fetch something from a source, and to store it."""

from dataclasses import astuple, dataclass

from camels_lake.ingestion.planning.plan import Conversion
from camels_lake.schema.products import SNAPSHOT
from camels_lake.sources.web.datasets import estimate_product
from camels_lake.upkeep.report import Outcome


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


def cost_of_conversion(conversion: Conversion, estimate: Outcome) -> FetchCost:
    """Return the cost of a planned conversion."""
    files, requests = conversion.files, 0
    if files.is_downloaded:
        is_partial = estimate.bytes_read < files.size()
        requests = estimate_product(files, estimate.bytes_read if is_partial else None).requests
    elif files.filesystem.is_remote:  # one run's part of each of a set's files
        requests = len(conversion.columns or ())
    if files.filesystem.is_remote:
        requests += len({path.parent for path in files.paths}) + (len(files.pieces) > 1)  # listings
    if conversion.product == SNAPSHOT:
        return FetchCost(estimate.bytes_read, requests, particle_bytes=estimate.bytes_written)
    return FetchCost(estimate.bytes_read, requests, other_bytes=estimate.bytes_written)
