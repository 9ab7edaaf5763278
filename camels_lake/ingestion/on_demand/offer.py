"""`Offer`: the runs and outputs that a source has for a lake, as far as they have been listed."""

import functools
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from camels_lake.errors import SourceError, outlook_of
from camels_lake.execution.tasks import warn_user
from camels_lake.ingestion.on_demand.outputs import Outputs, list_outputs, presumed_outputs
from camels_lake.ingestion.on_demand.remembered import Dated, Remembered
from camels_lake.ingestion.on_demand.runs import (
    OfferedRun,
    is_whole_release,
    labelled_runs,
    search_runs,
)
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.ingestion.source_runs import nothing_found_error
from camels_lake.runtime.threads import io_map
from camels_lake.schema.outputs import listed_outputs
from camels_lake.schema.products import PER_OUTPUT_PRODUCTS, PRODUCTS, SNAPSHOT
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.records import fingerprint
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import Run, RunContents

_RUNS_A_RECORD = 64  # the runs that are listed before what was found is written to the lake
_Listings = dict[str, Dated[Outputs]]  # by the run's suite, volume and name, joined by spaces


class _Runs(msgspec.Struct):
    """The runs of a source, and the products whose folders were searched to find them."""

    runs: list[Run]
    products: list[str]


def _name_of(request: IngestRequest) -> str:
    """Return the name under which a lake remembers the listings that a request leads to."""
    options = request.selector.suite, request.selector.volume, request.length_unit
    return fingerprint([str(request.source), options, [*map(str, request.parameter_tables)]])[:16]


class Offer:
    """What a source has of the suites and volumes that a request selects.

    The source is listed no further than queries need. On a web server, a run is presumed to have
    the outputs of its set until its own folder is listed. All listings are remembered in the lake.
    Threads may share an offer, and each process that unpickles one makes it only once.
    """

    def __init__(self, request: IngestRequest, log: CommitLog, since: float) -> None:
        """Read nothing yet. `since` dates the listings, and older ones will be made again."""
        self.request, self.storage, self._log = request, log.storage, log
        self.remembered = Remembered(log.storage, _name_of(request), since)
        self.revision = 0  # changes whenever more becomes known about the outputs
        self._searches: dict[str, dict[RunKey, OfferedRun]] = {}
        self._unreachable: set[str] = set()  # the products whose search failed
        self._unlistable: set[str] = set()  # those of which a run's folder was out of reach
        self._listings: dict[str, _Listings] = {}
        self._log_lock, self._search_lock = threading.Lock(), threading.RLock()

    @classmethod
    def open(cls, request: IngestRequest, log: CommitLog, *, refresh: bool = False) -> "Offer":
        """Return the offer of a source. A web server's listings are reused, unless `refresh`."""
        earlier = None
        if request.filesystem.is_remote and not refresh:
            earlier = Remembered(log.storage, _name_of(request), 0).date_of("runs")
        return cls(request, log, earlier or time.time())

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only what names the offer. A worker reads the rest from the lake."""
        name = self.storage.location, self._log.lake_id, self.remembered.name, self.remembered.since
        return _offer_of_process, (name, self.request, self.storage)

    def latest_log(self) -> CommitLog:
        """Return the lake's commit log as it is now. Whoever changes it must take a copy first."""
        with self._log_lock:
            if not self._log.entries:  # A worker starts without any, and reads the checkpoint.
                self._log = CommitLog.open_latest(self.storage, self._log.lake_id)
            elif not self._log.is_latest():
                self._log = self._log.copy()
                self._log.catch_up()
            return self._log

    @functools.cached_property
    def _found(self) -> _Runs:
        """The runs of the source, from the lake's record of them or else from a search."""
        return self.remembered.get("runs", _Runs, self._search_all)

    @functools.cached_property
    def runs(self) -> dict[RunKey, Run]:
        """Every run of the source, with the parameters that its tables give."""
        return {run.key: run for run in self._found.runs}

    @property
    def main_products(self) -> list[str]:
        """The products of single outputs that decide which boxes the source has."""
        return [product for product in self._found.products if product in PER_OUTPUT_PRODUCTS]

    def _search_all(self) -> _Runs:
        """Search the folders of one product after another, until no run can be missing."""
        runs: dict[RunKey, OfferedRun] = {}
        products = []
        for product in PRODUCTS:
            if found := self._runs_with(product):
                products.append(product)
                runs = found | runs
            if self.request.filesystem.is_remote and is_whole_release(list(runs.values())):
                break
        if not runs:
            raise nothing_found_error(self.request)
        return _Runs(labelled_runs(runs.values(), self.request), products)

    def _runs_with(self, product: str) -> dict[RunKey, OfferedRun]:
        """Return the runs that have a folder in which a product may lie."""
        # On a disk any folder may have any product, and one search finds them all.
        is_remote = self.request.filesystem.is_remote
        name, products = (product, (product,)) if is_remote else ("all", tuple(PRODUCTS))
        with self._search_lock:
            if name not in self._searches:
                request = replace(self.request, products=products)
                search = functools.partial(search_runs, request, self.storage)
                runs = self.remembered.get(f"folders-{name}", list[OfferedRun], search)
                self._searches[name] = {run.key: run for run in runs}
            return self._searches[name]

    def _runs_if_reachable(self, product: str) -> dict[RunKey, OfferedRun]:
        """Return `_runs_with` a product or, if the search fails once, all runs from then on.

        What is local then still works, and fetching anything else gives the error.
        """
        if product not in self._unreachable:
            with suppress(SourceError):
                return self._runs_with(product)
            self._unreachable.add(product)
        return {
            key: OfferedRun(*key, run.set, [], run.has_release_numbers)
            for key, run in self.runs.items()
        }

    def source_run(self, run: RunKey, product: str) -> SourceRun | None:
        """Return a run with the folders in which a product may lie, or None if there are none."""
        offered = self._runs_with(product).get(run)
        return offered.in_source(self.request) if offered else None

    def labelled(self, run: RunKey, log: CommitLog) -> Run:
        """Return a run as the lake records it, with the source's parameters if it has none."""
        stored, offered = log.runs.get(run), self.runs.get(run)
        if stored and offered and offered.table_row and not stored.table_row:
            return msgspec.structs.replace(
                stored, table_row=offered.table_row, table_named=offered.table_named
            )
        return stored or self.runs[run]

    def with_table_origin(self, run: Run, log: CommitLog) -> Run:
        """Return a run to commit that says, as before, whether the user named its table."""
        return msgspec.structs.replace(run, table_named=self.labelled(run.key, log).table_named)

    def contents(self, run: RunKey, log: CommitLog | None = None) -> RunContents:
        """Return what the lake stores of a run, which may be nothing: now, or as of a `log`."""
        log = log or self.latest_log()
        return log.run_contents(run) if run in log.runs else RunContents(self.runs[run], {})

    def outputs(
        self, runs: Sequence[RunKey], product: str, *, certain: bool = False
    ) -> list[Outputs]:
        """Return the outputs at which each run has a product.

        Where a run's folder costs a request to list, its outputs are presumed, unless they have to
        be `certain`. If the source is out of reach, what is remembered has to do.
        """
        offered = self._runs_with(product) if certain else self._runs_if_reachable(product)
        is_cheap = not self.request.filesystem.is_remote or PRODUCTS[product].per_set
        due = [
            run
            for run in dict.fromkeys(runs)
            if run in offered
            and offered[run].folders
            and (certain or is_cheap or not offered[run].renumbered)
            and not self.is_listed(run, product)
        ]
        for start in range(0, len(due), _RUNS_A_RECORD):
            self._list(due[start : start + _RUNS_A_RECORD], product, certain)
        listings = self._listings_of(product)

        def outputs_of(run: RunKey) -> Outputs:
            """Return one run's listed outputs, or else the presumed ones."""
            if run not in offered:
                return {}
            listing = listings.get(" ".join(run))
            if listing and (run in due or listing.time >= self.remembered.since):
                return listing.value
            return _presumed(product, *run[:2], offered[run].set) if offered[run].renumbered else {}

        return list(map(outputs_of, runs))

    def possible_outputs(self, runs: Sequence[RunKey], products: Sequence[str]) -> list[Outputs]:
        """Return the distinct sets of outputs that some runs have of some products, or may have.

        A web server may have further products, unlisted so far, at any output of a run's set.
        """
        found = []
        if self.request.filesystem.is_remote:
            offered = (self.runs[run] for run in runs if run in self.runs)
            sets = {(*run.key[:2], run.set) for run in offered if run.has_release_numbers}
            found += [_presumed(SNAPSHOT, *names) for names in sets]
        for product in products:
            found += {id(outputs): outputs for outputs in self.outputs(runs, product)}.values()
        return found

    def is_listed(self, run: RunKey, product: str) -> bool:
        """Return whether a run's outputs of a product are known, and not merely presumed."""
        listing = self._listings_of(product).get(" ".join(run))
        return listing is not None and listing.time >= self.remembered.since

    def _listings_of(self, product: str) -> _Listings:
        """Return the listings of a product's folders, which are first read from the lake."""
        if product not in self._listings:
            known = self.remembered.read(f"outputs-{product}", _Listings) or {}
            self._listings.setdefault(product, known)
        return self._listings[product]

    def _list(self, runs: list[RunKey], product: str, certain: bool) -> None:
        """List the outputs of some runs, and remember them.

        A run whose folder cannot be read keeps its earlier listing or presumption, so that the
        error is that of its own boxes. With `certain`, one without a listing raises `SourceError`.
        """
        log, listings = self.latest_log(), self._listings_of(product)

        def list_run(run: RunKey) -> None:
            """List one run's outputs into `listings`."""
            source, name = self.source_run(run, product), " ".join(run)
            assert source is not None
            if product in self._unlistable and source.renumbered and not certain:
                return  # Offline, each attempt takes seconds, and the presumption will do.
            try:
                outputs = list_outputs(source, product, self.request, log)
            except SourceError as error:
                if outlook_of(error) == "passing":
                    self._unlistable.add(product)
                if certain and name not in listings:
                    raise
                if not (source.renumbered or name in listings):  # Nothing can be presumed of it.
                    warn_user(f"The {PRODUCTS[product].plural} of {name} are left out. {error}")
            else:
                listings[name] = Dated(self.remembered.since, outputs)

        before = {name: listing.value for name, listing in dict(listings).items()}
        list(io_map(list_run, runs, remote=self.request.filesystem.is_remote))
        names = [name for name in map(" ".join, runs) if name in listings]
        if not names:
            return
        self.revision += 1
        is_news = any(listings[name].value != before.get(name) for name in names)
        if is_news or self.request.filesystem.is_remote:
            of_others = self.remembered.read(f"outputs-{product}", _Listings) or {}
            self.remembered.write(f"outputs-{product}", of_others | {n: listings[n] for n in names})

    def note_absent(self, run: RunKey, product: str, snapshot: int) -> None:
        """Remember that an output has proved absent, together with those that the run does have."""
        with suppress(SourceError):
            outputs = self.outputs([run], product, certain=True)[0]
            if snapshot in outputs:  # Its files are named after it, but are of another time.
                name, listings = " ".join(run), self._listings_of(product)
                others = {number: a for number, a in outputs.items() if number != snapshot}
                listings[name] = Dated(listings[name].time, others)
                self.revision += 1

    def may_have(self, run: RunKey, product: str, snapshot: int) -> bool:
        """Return whether the source has a product of a box, or is presumed to."""
        outputs = self.outputs([run], product)[0]
        return bool(outputs) if PRODUCTS[product].whole_run else snapshot in outputs


@functools.cache
def _presumed(product: str, suite: str, volume: str, set_name: str) -> Outputs:
    """Return the presumed outputs of a set's runs, as one object that all of them share."""
    return presumed_outputs(product, listed_outputs(suite, volume, [set_name]))


_OFFERS_KEPT = 8
_offers: dict[tuple[object, ...], Offer] = {}  # by the process's ID and the offer's name


def _offer_of_process(
    name: tuple[str, str, str, float], request: IngestRequest, lake: Storage
) -> Offer:
    """Return this process's offer of some name, which is made the first time that it is unpickled.

    The lake is not read until the offer is used, since Dask's scheduler unpickles it too.
    """
    key = os.getpid(), *name
    if key not in _offers:
        for oldest in list(_offers)[: 1 - _OFFERS_KEPT]:
            _offers.pop(oldest, None)
        _offers.setdefault(key, Offer(request, CommitLog(lake, name[1]), name[3]))
    return _offers[key]
