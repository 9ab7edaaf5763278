"""`migrate`: bringing a lake of an earlier format up to the current one."""

from camels_lake.errors import DamagedLakeError, listing
from camels_lake.results.caching.layout import FORMAT_1
from camels_lake.results.dependencies import dropped_products
from camels_lake.results.kept_results.writing import KeepPlan
from camels_lake.store.log import CommitLog
from camels_lake.store.marker import upgrade_marker
from camels_lake.store.storage import Location, open_for_writing
from camels_lake.upkeep.kept_results import open_caches


def migrate(lake: Location, *, cache: Location | None = None) -> int:
    """Raise a lake to the current format, and name in its log the results of all dropped data.

    No lake needs this to be read. Afterwards `verify` notices a deleted result, and earlier
    releases refuse the lake. It is safe beside readers and writers, and if it is killed the lake
    answers every query as before; run it again to finish.

    Parameters
    ----------
    lake
        The lake's folder or URL.
    cache
        A cache as given to `open_lake`, whose results of dropped data are to be kept too.

    Returns
    -------
    int
        How many dropped units have results in the log.

    Raises
    ------
    DamagedLakeError
        If a result is damaged. All others are kept, and its files are left as they are.
    """
    log = CommitLog.open(open_for_writing(lake))
    caches = open_caches(log, cache)
    log.check_writable()
    log.marker = upgrade_marker(log.storage, log.marker)
    keeping = KeepPlan(log, caches, dropped_products(log))
    lost = keeping.commit()
    lost += [
        found.layout.entry_path(found.box, found.digest)
        for found in keeping.unusable
        if found.storage is log.storage and found.layout is FORMAT_1
    ]
    log.checkpoint()
    if lost:
        raise DamagedLakeError(
            f"These results are damaged: {listing(lost, 4)}. Restore results/ from a backup, or "
            "give them up by deleting their records. Then migrate again."
        )
    upgrade_marker(log.storage, log.marker, migrated=True)
    return sum(map(bool, keeping.descriptions.values()))
