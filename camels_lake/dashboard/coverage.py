"""The coverage that the Lake tab shows: what a lake stores, of what it is expected to have.

A product of a run at an output is expected if the lake has it, or if this cluster's work was asked
for it. So each set is counted against its own runs and outputs.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from camels_lake.dashboard.failures import INGEST, VERIFY, FailureKey
from camels_lake.dashboard.requested import SuiteRequests, output_numbers
from camels_lake.errors import LakeError
from camels_lake.execution.dashboard_events import sanitise
from camels_lake.execution.task_descriptions import ANY_PRODUCT
from camels_lake.schema.products import SNAPSHOT, STORED_PRODUCTS, WHOLE_RUN
from camels_lake.schema.suites import is_nbody, natural_key, nbody_name, released_run_count
from camels_lake.store.log import CommitLog, RunKey
from camels_lake.store.storage import open_storage
from camels_lake.store.stored_products import parse_label

# The states of an expected product, in the order in which a cell stacks them.
STATES = "whole", "in part", "freed", "header only", "failed", "to come"
_WHOLE, _PART, _FREED, _HEADER, _FAILED, _TO_COME = range(len(STATES))
_NOT_EXPECTED = -1
_LEAST_SHARE = 0.15  # of a cell's height, so that one run in a thousand is seen


class Cell(NamedTuple):
    """How many of a set's runs have a product in each of the `STATES`, at one output."""

    snapshot: int  # or WHOLE_RUN
    counts: list[int]

    @property
    def title(self) -> str:
        """The text that describes the cell, such as "snapshot 90: 3 of 4 runs, 1 failed"."""
        where = "" if self.snapshot == WHOLE_RUN else f"snapshot {self.snapshot}: "
        if not any(self.counts):
            return f"{where}not asked for"
        return ", ".join([f"{where}{stored_of(self.counts)} runs", *remarks(self.counts)])

    def edges(self, runs: int) -> list[int]:
        """Return the top of each state's band, in percent of a cell that stands for `runs` runs."""
        counts = [*self.counts, runs - sum(self.counts)]
        shares = [max(count / runs, _LEAST_SHARE) if count else 0 for count in counts]
        return [round(100 * top / sum(shares)) for top in accumulate(shares[:-1])]


def stored_of(counts: list[int]) -> str:
    """Return how many products are stored, whole or in part, of those expected: "3 of 4"."""
    return f"{counts[_WHOLE] + counts[_PART]:,} of {sum(counts):,}"


def remarks(counts: list[int]) -> list[str]:
    """Return a phrase, such as "1 failed", for each state other than whole and to come."""
    return [f"{counts[state]:,} {STATES[state]}" for state in range(1, _TO_COME) if counts[state]]


class CoverageRow(NamedTuple):
    """The coverage of one product in one set: a cell for each output, or one for whole runs."""

    label: str
    cells: list[Cell]

    @property
    def counts(self) -> list[int]:
        """The number of expected products in each of the `STATES`, over all outputs."""
        return [sum(counts) for counts in zip(*(cell.counts for cell in self.cells), strict=True)]

    @property
    def stored(self) -> str:
        """How many products are stored, of those expected."""
        return stored_of(self.counts)

    @property
    def remarks(self) -> list[str]:
        """A phrase for each state of the products that are not simply whole or still to come."""
        return remarks(self.counts)


class SetCoverage(NamedTuple):
    """The coverage of one set of runs, with a row for each product."""

    name: str
    runs: int  # those in the lake or asked for
    failed_runs: int
    released: int | None  # how many runs the release has, if that is known
    snapshots: list[int]
    rows: list[CoverageRow]


class SuiteCoverage(NamedTuple):
    """The coverage of one suite and volume of a lake, or the `problem` that prevents reading it."""

    title: str
    location: str
    problem: str = ""
    bytes: int = 0
    sets: tuple[SetCoverage, ...] = ()


class _FailedItem(NamedTuple):
    """A current failure that belongs to a run."""

    product: str  # "" for all
    snapshot: int | None  # None for all
    is_damage: bool  # whether it counts even if the lake has the product


def coverages(suites: list[SuiteRequests], failed: Iterable[FailureKey]) -> list[SuiteCoverage]:
    """Read the coverage of these suites, and of their N-body twins if their lakes have any.

    `failed` are the keys of the cluster's current failures.
    """
    failures: defaultdict[tuple[str, RunKey], list[_FailedItem]] = defaultdict(list)
    for location, activity, label in failed:
        if parsed := parse_label(label):
            run, product, number = parsed
            # A statistic's failure is its box's, and matters here only if it left data unfetched.
            is_own = activity in (INGEST, VERIFY)
            item = _FailedItem(product if is_own else "", number, is_own and number is not None)
            failures[location, run].append(item)
    by_key = {(each.location, each.suite, each.volume): each for each in suites}
    twins = {(at, nbody_name(suite), volume) for at, suite, volume in by_key if not is_nbody(suite)}
    find_log = functools.cache(lambda location: CommitLog.find(open_storage(location)))
    found = []
    for key in sorted(by_key.keys() | twins, key=lambda key: (key[0], key[2], key[1])):
        requests = by_key.get(key) or SuiteRequests(*key)
        title = f"{requests.suite} {requests.volume}"
        try:
            log = find_log(requests.location)
            if log is None:
                storage = open_storage(requests.location)
                log = CommitLog(storage, "") if requests.may_be_new else CommitLog.open(storage)
            coverage = _SuiteCounter(log, requests, failures).coverage(title)
        except LakeError as error:
            coverage = SuiteCoverage(title, requests.location, sanitise(str(error)))
        if key in by_key or coverage.sets:
            found.append(coverage)
    return found


class _SuiteCounter:
    """Counts one suite and volume of a lake, given its requests and the failures by run."""

    def __init__(
        self,
        log: CommitLog,
        requests: SuiteRequests,
        failures: dict[tuple[str, RunKey], list[_FailedItem]],
    ) -> None:
        self._log, self._requests, self._failures = log, requests, failures
        self._suite = requests.suite, requests.volume
        self._numbers_of = functools.cache(lambda bits: np.array(output_numbers(bits), int))
        self._bytes = 0

    def coverage(self, title: str) -> SuiteCoverage:
        """Return the coverage, set by set."""
        sets = {run: name or run.partition("_")[0] for run, name in self._requests.sets.items()}
        sets |= {run.name: run.set for key, run in self._log.runs.items() if key[:2] == self._suite}
        members = defaultdict(list)
        for run, name in sets.items():
            members[name].append(run)
        names = sorted(members, key=natural_key)
        counted = tuple(self._count_set(name, members[name]) for name in names)
        return SuiteCoverage(title, self._requests.location, "", self._bytes, counted)

    def _count_set(self, name: str, runs: list[str]) -> SetCoverage:
        """Return the coverage of one set, whose rows all have a cell for each of its outputs."""
        keys = [(*self._suite, run) for run in runs]
        failures = [self._failures.get((self._requests.location, key), []) for key in keys]
        states = {product: self._states(product, keys, failures) for product in STORED_PRODUCTS}
        numbers = {
            product: np.flatnonzero((grid != _NOT_EXPECTED).any(axis=0)) + WHOLE_RUN
            for product, grid in states.items()
        }
        snapshots = sorted({n for each in numbers.values() for n in each.tolist()} - {WHOLE_RUN})
        rows = []
        for product, grid in states.items():
            if numbers[product].size:
                counts = np.transpose([(grid == state).sum(axis=0) for state in range(len(STATES))])
                by_number = dict(enumerate(counts.tolist(), WHOLE_RUN))
                shown = [WHOLE_RUN] if STORED_PRODUCTS[product].whole_run else snapshots
                cells = [Cell(n, by_number.get(n, [0] * len(STATES))) for n in shown]
                rows.append(CoverageRow("particles" if product == SNAPSHOT else product, cells))
        has_failed = np.any([(grid == _FAILED).any(axis=1) for grid in states.values()], axis=0)
        has_failed |= [any(item.snapshot is None for item in items) for items in failures]
        released = released_run_count(*self._suite, name)
        return SetCoverage(sanitise(name), len(runs), has_failed.sum(), released, snapshots, rows)

    def _states(
        self, product: str, keys: list[RunKey], failures: list[list[_FailedItem]]
    ) -> np.ndarray:
        """Return a product's state over (run, snapshot - WHOLE_RUN), and add up its bytes."""
        by_run = self._log.product_rows.get(product, {})
        asked_by_run = self._requests.outputs.get(product, {})
        asked = [asked_by_run.get(key[2], 0) for key in keys]
        open_by_run = self._requests.outputs.get(ANY_PRODUCT, {})
        maybe_asked = [open_by_run.get(key[2], 0) for key in keys]
        stored = {index: by_run[key] for index, key in enumerate(keys) if key in by_run}
        columns = {
            field: np.concatenate([rows[field] for rows in stored.values()] or [np.zeros(0, int)])
            for field in ("snapshot", "bytes", "complete", "dropped")
        }
        width = max(
            max(asked + maybe_asked).bit_length(), columns["snapshot"].max(initial=WHOLE_RUN) + 2
        )
        grid = np.full((len(keys), width), _NOT_EXPECTED, np.int8)
        if not (stored or any(asked)):
            return grid
        for index, bits in enumerate(asked):
            grid[index, self._numbers_of(bits) - WHOLE_RUN] = _TO_COME
        dropped, complete = columns["dropped"].astype(bool), columns["complete"].astype(bool)
        owners = np.repeat(np.array(list(stored), int), [len(rows) for rows in stored.values()])
        grid[owners, columns["snapshot"] - WHOLE_RUN] = np.select(
            [dropped, complete, columns["bytes"] > 0], [_FREED, _WHOLE, _PART], _HEADER
        )
        if any(maybe_asked):
            self._expect_if_fetched(grid, maybe_asked)
        self._bytes += int(columns["bytes"][~dropped].sum())
        for states, items in zip(grid, failures, strict=True):
            for item in items:
                if item.product in ("", product):
                    _mark_failed(states, item)
        return grid

    def _expect_if_fetched(self, grid: np.ndarray, outputs: list[int]) -> None:
        """Expect a product at each run's `outputs`, if a sweep of those seems to be fetching it.

        A user's function does not say which products it needs, but what it fetches is partial.
        """
        is_swept = np.zeros(grid.shape, bool)
        for index, bits in enumerate(outputs):
            is_swept[index, self._numbers_of(bits) - WHOLE_RUN] = True
        if np.isin(grid[is_swept], (_PART, _FREED)).any():
            grid[is_swept & (grid == _NOT_EXPECTED)] = _TO_COME


def _mark_failed(states: np.ndarray, item: _FailedItem) -> None:
    """Mark as failed those of a run's expected outputs that a failure concerns."""
    if item.snapshot is not None:
        states = states[item.snapshot - WHOLE_RUN :][:1]
    lacking = (states == _TO_COME) | (states == _HEADER)
    states[states != _NOT_EXPECTED if item.is_damage else lacking] = _FAILED
