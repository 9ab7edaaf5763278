"""A tiny lake whose boxes are fetched on demand under a size limit, one step at a time."""

from contextlib import contextmanager
from dataclasses import replace

from camels_lake.ingestion.ingest import ingest_runs
from camels_lake.ingestion.request import make_request
from camels_lake.ingestion.source_runs import requested_runs
from camels_lake.results.caching.cache import Cache
from camels_lake.schema.selector import Selector
from camels_lake.store.leases import Lease, fetch_turn
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import open_storage
from camels_lake.upkeep.report import Report
from camels_lake.upkeep.size_limit import SizeLimit
from tests.helpers.source_and_lake import SourceAndLake


class FetchedBoxes(SourceAndLake):
    """A source and a lake, with the steps of a task that fetches snapshot 61 of a run."""

    def __init__(self, root, lake=None):
        super().__init__(root, lake)
        self.storage = open_storage(self.lake)
        CommitLog.create(self.storage)

    @property
    def log(self):
        return CommitLog.open(self.storage)

    def limit(self, max_bytes, cache=True):
        return SizeLimit(max_bytes, Cache.of(self.log, cache, None))

    def _request(self, run, suite="IllustrisTNG"):
        """Return the request for a run's snapshot, and the run without its twin."""
        request = make_request(self.source, Selector(suite, run=run), products="snapshot")
        runs = requested_runs(request, self.storage)[0]
        return request, next(found for found in runs if found.suite == suite)

    def key(self, run="CV_0", suite="IllustrisTNG"):
        return self._request(run, suite)[1].key

    def fetch(self, run="CV_0", columns=None, suite="IllustrisTNG"):
        """Fetch some columns of a run, or all of them, and return the `Outcome`."""
        request, found = self._request(run, suite)
        columns = None if columns is None else frozenset(columns)
        request, report = replace(request, transient=True, columns=columns), Report()
        options = {"scratch": None, "dry_run": False, "progress": False}
        ingest_runs(request, [found], self.storage, report, **options)
        assert not report.failed, report
        return report.outcomes[0]

    @contextmanager
    def task(self, limit, run, size, suite="IllustrisTNG"):
        """Lease a box and fetch it if need be, and enforce the limit after the block."""
        key = self.key(run, suite)
        with Lease(self.storage, key, 61, task=True):
            with fetch_turn(self.storage, key, "snapshot", 61):
                if (key, 61) not in (log := self.log).freeable:
                    with limit.room_for(log, key, 61, size, wait=True):
                        self.fetch(run, suite=suite)
            yield
        limit.enforce(log)

    def stored_runs(self):
        """Return the names of the runs that have shards on disk."""
        return {path.relative_to(self.lake).parts[3] for path in self.shards()}
