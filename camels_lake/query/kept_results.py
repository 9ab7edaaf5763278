"""`kept_results`: a box's stored results, without the query that made them."""

from collections.abc import Iterator

import xarray as xr

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, refusing_unknown_options
from camels_lake.query.provenance.recording import stored_provenance
from camels_lake.results.dependencies import BoxKey
from camels_lake.results.entries import ResultEntry
from camels_lake.results.provenance_attributes import with_provenance
from camels_lake.schema.choices import NameChoice, NumberChoice
from camels_lake.schema.selector import Selector
from camels_lake.store.backends.website import Website
from camels_lake.store.log import CommitLog
from camels_lake.store.states import At, open_state
from camels_lake.store.storage import Location, open_storage
from camels_lake.upkeep.kept_results import open_caches, read_results
from camels_lake.upkeep.selecting import select_boxes


@fill_docstring
@refusing_unknown_options
def kept_results(
    lake: Location,
    *,
    suite: NameChoice = None,
    volume: NameChoice = None,
    set: NameChoice = None,
    run: NameChoice = None,
    snapshot: NumberChoice = None,
    z: NumberChoice = None,
    at: At = None,
    cache: Location | None = None,
) -> Iterator[xr.Dataset]:
    """Read the stored results of the selected boxes one by one, without the queries that made them.

    This reaches the results of boxes whose particles were dropped, even after an upgrade has
    changed their statistic. Results that are only cached, and those of N-body twins, are included.
    Each is read when the iterator reaches it.

    Parameters
    ----------
    lake
        The lake's folder or URL.
    {selector.OPTIONS}
    at
        The name of a tag, or a commit number, whose state of the lake to read.
    {selector.CACHE}

    Returns
    -------
    iterator of xarray.Dataset
        One Dataset for each result of each box, with the dimensions and units that it was computed
        in. Its `attrs` give the `suite`, `volume`, `run` and `snapshot`; `recipe`, which names the
        statistic and its options; and `outdated`, which is 1 if its inputs or definition have
        changed since.

    Raises
    ------
    MissingDataError
        If the lake has nothing in the selection.

    See Also
    --------
    drop_particles : Free particles, and keep their results.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "small", run="CV_0", z=0, products="snapshot", progress=False)
    >>> _ = cl.open_lake("small").power_spectrum(mesh=8).compute()
    >>> _ = cl.drop_particles("small")
    >>> [(result.run, result.snapshot, result.outdated) for result in cl.kept_results("small")]
    [('CV_0', 90, 0)]
    """
    log = open_state(open_storage(lake), at)
    if isinstance(log.storage, Website) and not log.marker.migrated:
        raise UsageError(
            "A web server does not list the results of format 1. Open the lake as a folder or "
            "bucket, or have its host run `camels-lake migrate`."
        )
    boxes = select_boxes(log, Selector(suite, volume, set, run, snapshot, z))
    results = read_results(log, open_caches(log, cache), boxes)
    return (_with_provenance(log, *result) for result in results)


def _with_provenance(
    log: CommitLog, box: BoxKey, entry: ResultEntry, result: xr.Dataset
) -> xr.Dataset:
    """Return a stored result with the provenance that its record and the lake show."""
    record = stored_provenance(log, box, entry, is_outdated=bool(result.attrs["outdated"]))
    return with_provenance(result, record)
