"""Lakes that have a commit log and no data, for tests of what reads only the log."""

import msgspec

from camels_lake.store.log import CommitLog
from camels_lake.store.storage import open_for_writing
from camels_lake.store.stored_products import Run, StoredProduct, products_to_rows

_WHOLE = StoredProduct(0, "0" * 12, "0" * 16, True, 0.5, 25.0, 10**10, 0, (8,) * 6)


def write_index(root, suite, volume, runs, products=("snapshot",)):
    """Write a lake whose log lists `runs`: {name: {snapshot: how it differs from a whole one}}."""
    log = CommitLog.create(open_for_writing(root))
    records = [Run(suite, volume, name, name.partition("_")[0], {}) for name in runs]
    if not records:
        return
    log.commit(records[0])  # a checkpoint is written only after an entry
    for run in records:
        log.runs[run.key] = run
        rows = products_to_rows(
            msgspec.structs.replace(_WHOLE, snapshot=number, **changes)
            for number, changes in runs[run.name].items()
        )
        for product in products:
            log.product_rows.setdefault(product, {})[run.key] = rows
    log.checkpoint()
