"""`migrate`: bringing a lake of an earlier format up to the current one."""

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import DamagedLakeError, listing, refusing_unknown_options
from camels_lake.results.caching.layout import FORMAT_1
from camels_lake.results.dependencies import dropped_products
from camels_lake.results.kept_results.writing import KeepPlan
from camels_lake.store.log import CommitLog
from camels_lake.store.marker import upgrade_marker
from camels_lake.store.storage import Location, open_for_writing
from camels_lake.upkeep.kept_results import open_caches
from camels_lake.upkeep.listing_checks import repair_listing


@fill_docstring
@refusing_unknown_options
def migrate(lake: Location, *, cache: Location | None = None) -> int:
    """Upgrade a lake to the current format, and record the results of all dropped data in its log.

    The call reads and copies those results, but no particles or catalogs. It also writes the
    listing by which other tools find the data. A lake can be read without migrating.

    Afterwards `cl.verify` notices a deleted result, and earlier releases refuse the lake. Migration
    is safe beside readers and writers. If it is killed, the lake answers every query as before; run
    it again to finish.

    Parameters
    ----------
    lake
        The lake's folder or `s3://` URL.
    {selector.CACHE}

    Returns
    -------
    int
        The number of dropped products that have results in the log.

    Raises
    ------
    DamagedLakeError
        If a result is damaged. All the others are kept, and its files are left as they are.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "old-lake", run="CV_0", z=0, products="subfind", progress=False)
    >>> cl.migrate("old-lake")
    0
    """
    log = CommitLog.open(open_for_writing(lake))
    caches = open_caches(log, cache)
    log.check_writable()
    log.marker = upgrade_marker(log.storage, log.marker)
    keep_plan = KeepPlan(log, caches, dropped_products(log))
    damaged = keep_plan.commit()
    damaged += [
        cached.layout.entry_path(cached.box, cached.digest)
        for cached in keep_plan.unusable
        if cached.storage is log.storage and cached.layout is FORMAT_1
    ]
    repair_listing(log)
    log.checkpoint()
    if damaged:
        raise DamagedLakeError(
            f"These results are damaged: {listing(damaged, 4)}. Restore results/ from a backup, or "
            "give them up by deleting their records. Then migrate again."
        )
    upgrade_marker(log.storage, log.marker, migrated=True)
    return sum(map(bool, keep_plan.descriptions.values()))
