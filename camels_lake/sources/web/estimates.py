"""When whole files are quicker than some of their datasets, and what a download will cost."""

from typing import NamedTuple

from camels_lake.sources.web.download_queue import REQUEST_BYTES
from camels_lake.sources.web.ranges import MOST_RANGES, REQUEST_GAP

# Ranges must spare at least so many bytes of each file, and this fraction of it.
LEAST_SAVING, _LEAST_SHARE = 256 << 10, 0.1
# Typical costs of finding datasets in a file: the bytes of metadata, and the requests of a server
# that takes several ranges in each, or only one.
_METADATA_BYTES = 64 << 10
_REQUESTS_WITH_MULTIPLE_RANGES, _REQUESTS_WITH_ONE_RANGE = 3, 16


class FetchEstimate(NamedTuple):
    """The bytes and requests that fetching a product takes, and whether its files come whole."""

    bytes: int
    requests: int
    is_whole: bool


def estimate_fetch(
    files: int, size: int, wanted: int | None, most_ranges: int = MOST_RANGES
) -> FetchEstimate:
    """Estimate the cost of fetching `wanted` stored bytes of `files` files with `size` in all.

    `wanted` is None for everything. `most_ranges` is the server's, as far as that is known. The
    requests include those for the files' versions, but no listings.
    """
    whole = FetchEstimate(size, 2 * files + size // REQUEST_BYTES, is_whole=True)
    if wanted is None or not most_ranges:
        return whole
    if most_ranges > 1:
        requests, least_saving = _REQUESTS_WITH_MULTIPLE_RANGES, LEAST_SAVING
    else:
        requests = _REQUESTS_WITH_ONE_RANGE
        least_saving = requests * REQUEST_GAP
    if size - wanted < max(files * least_saving, _LEAST_SHARE * size):
        return whole
    fetched = min(wanted + files * _METADATA_BYTES, size)
    return FetchEstimate(fetched, files * requests + wanted // REQUEST_BYTES, is_whole=False)
