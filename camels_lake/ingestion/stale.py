"""Telling stale results from current ones, without the query that made them."""

from camels_lake.box.snapshot import Dependencies, Snapshot, is_own_input
from camels_lake.errors import LakeError
from camels_lake.store.log import Log, RunKey


def is_stale(log: Log, box: tuple[RunKey, int], reads: Dependencies) -> bool:
    """Only if that is certain: formulas and twins are for the query to judge."""
    stored = Snapshot(log.storage, log.holdings(box[0]), box[1], {})
    own = filter(is_own_input, reads)
    try:
        return any(stored.fingerprint(name) != reads[name] for name in own)
    except LakeError:
        return False
