"""camels_lake: from hlists to a lake that is on disk."""

from collections.abc import Callable

from clock import OUTPUT, compete

import camels_lake as cl


def ingestion(folder: str) -> Callable:
    cl.ingest(folder, OUTPUT, progress=False)

    def sums() -> dict:
        lake = cl.open_lake(OUTPUT, suite="IllustrisTNG_DM", cache=False)
        halos = lake.catalog("rockstar", units="code").compute()
        names = ["scale", "id", *list(halos)[1:]]
        return {"sums": [halos[name].values.sum(dtype=float) for name in names]}

    return sums


compete(globals())
