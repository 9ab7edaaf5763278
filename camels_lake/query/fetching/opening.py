"""Opening a lake together with its source."""

import math
from collections.abc import Iterable

from camels_lake.errors import UsageError, is_number, short_repr
from camels_lake.ingestion.ingest import check_destination
from camels_lake.ingestion.on_demand.offer import Offer
from camels_lake.ingestion.on_demand.supplier import LakeSource
from camels_lake.ingestion.publish import scratch_folder
from camels_lake.ingestion.request import make_request
from camels_lake.results.caching.cache import Cache
from camels_lake.schema.choices import NameChoice, select_names
from camels_lake.schema.selector import LenientSelector
from camels_lake.schema.suites import hydro_name
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Location, open_for_writing
from camels_lake.upkeep.size_limit import SizeLimit


def parse_size(option: str, size: float | str) -> float:
    """Return the bytes that are given as a number, or as text such as "30GB" or "1.5 TiB"."""
    from dask.utils import parse_bytes

    try:
        is_unlimited = size == math.inf or (isinstance(size, str) and size.strip() == "inf")
        count = math.inf if is_unlimited else parse_bytes(size) if isinstance(size, str) else size
    except (ValueError, OverflowError):
        count = math.nan
    has_digits = not isinstance(size, str) or is_unlimited or any(map(str.isdigit, size))
    if not (has_digits and (count == math.inf or is_number(count)) and count >= 0):
        raise UsageError(
            f'{option} is a number of bytes, or a size such as "30GB", not {short_repr(size)}.'
        )
    return float(count)


def open_offer(
    lake: Location,
    source: Location,
    suite: NameChoice,
    volume: NameChoice,
    *,
    parameters: Location | Iterable[Location],
    length_unit: str | None,
    refresh: bool,
) -> Offer:
    """Return what a source offers to a lake, which is created if need be."""
    if isinstance(suite, str):
        suite = hydro_name(suite)
    elif not isinstance(suite, slice | None):
        suite = sorted(set(map(hydro_name, select_names("suite", suite) or ())))
    selector = LenientSelector(suite, volume)  # since only some suites may have a product
    request = make_request(
        source, selector, products=None, parameters=parameters, length_unit=length_unit
    )
    storage = open_for_writing(lake)
    check_destination(storage)
    log = CommitLog.find(storage)
    if log is None:
        request.filesystem.is_folder(request.source)  # A mistyped source must not leave a lake.
        log = CommitLog.create(storage)
    return Offer.open(request, log, refresh=refresh)


def limited_source(
    offer: Offer, cache: Cache, max_size: float | None, max_fetch: float, scratch: Location | None
) -> LakeSource:
    """Return a lake's source with the limits and the scratch folder of `open_lake`."""
    limit = None if max_size is None or max_size == math.inf else SizeLimit(max_size, cache)
    return LakeSource(offer, limit, max_fetch, scratch_folder(offer.storage, scratch))
