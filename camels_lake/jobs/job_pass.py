"""One pass of a job over some runs: ingest, compute and, if it keeps no particles, drop."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from camels_lake.errors import IngestError, SourceError, listing
from camels_lake.ingestion.ingest import ingest_runs
from camels_lake.ingestion.planning.scan import scan_run
from camels_lake.ingestion.request import IngestRequest, SourceRun, twin_keys
from camels_lake.jobs.job_file import JobFile
from camels_lake.jobs.journal import Journal
from camels_lake.jobs.statistics import StatisticTask, compute_statistics, plan_statistics
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.schema.suites import is_nbody
from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import product_label
from camels_lake.upkeep.drop import drop_transient
from camels_lake.upkeep.report import Outcome

# A statistic that fails this often, and never works, is not worth fetching every box for.
_MAX_FAILURES = 5

_Signatures = dict[SourceRun, str]  # the signature of each run's files of one snapshot


class JobPass:
    def __init__(
        self,
        job: JobFile,
        request: IngestRequest,
        storage: Storage,
        journal: Journal,
        dry_run: bool,
    ) -> None:
        self.job, self.request, self.storage, self.dry_run = job, request, storage, dry_run
        self.report = journal.new_report()
        self._journal = journal
        self._log: CommitLog | None = None
        self._passed: set[tuple[SourceRun, int]] = set()
        self._worked: set[int] = set()
        self._failures: Counter[int] = Counter()

    def process(self, runs: list[SourceRun]) -> None:
        request = self.request
        if self.job.keep_particles or SNAPSHOT not in request.products:
            self._ingest(request, runs)
            self._compute(self._tasks(request, runs))
            return
        if self.dry_run:
            self.report.notes.append(
                f"Particles are dropped as the job goes (runs_at_once = {self.job.runs_at_once}), "
                "so they are not all on disk together. The statistics are not counted."
            )
        others = replace(request, products=tuple(p for p in request.products if p != SNAPSHOT))
        if others.products:
            self._ingest(others, runs)
        for batch in _batches(runs, self.job.runs_at_once):
            for number, offered in sorted(self._available_snapshots(batch).items()):
                only = replace(request, snapshot=number, z=None, products=(SNAPSHOT,))
                self._ingest_compute_drop(replace(only, transient=True), number, offered)
        self._compute([task for task in self._tasks(request, runs) if not _reads_particles(task)])

    @property
    def log(self) -> CommitLog | None:
        self._log = self._log or CommitLog.find(self.storage)
        if self._log:
            self._log.catch_up()
        return self._log

    def _ingest(self, request: IngestRequest, runs: list[SourceRun]) -> set[str]:
        """Returns the units that failed."""
        report, scratch = self._journal.new_report(), self.job.scratch
        try:
            ingest_runs(
                request,
                runs,
                self.storage,
                report,
                scratch=scratch,
                dry_run=self.dry_run,
                progress=False,
            )
        finally:
            self.report.outcomes.extend(report.outcomes)  # which have been told
            self.report.notes += report.notes
            self.report.scratch_bytes = max(self.report.scratch_bytes, report.scratch_bytes)
        return {outcome.unit for outcome in report.failed}

    def _tasks(self, request: IngestRequest, runs: list[SourceRun]) -> list[StatisticTask]:
        log = self.log if self.job.statistics else None
        return plan_statistics(self.job.statistics, request, runs, log) if log else []

    def _compute(
        self,
        tasks: list[StatisticTask],
        fetched: Sequence[ProductKey] = (),
        *,
        last_try: bool = True,
    ) -> list[StatisticTask]:
        """Returns those that failed, unless this is their last try."""
        again = []
        for task, outcome in () if self.dry_run else compute_statistics(tasks):
            if outcome.action != "failed":
                self._worked.add(task.entry)
            elif taken := self._dropped_labels(fetched):
                message = f"Another job dropped {listing(taken)} while this one was reading it."
                outcome = replace(outcome, message=message, outlook="passing")
            elif last_try:
                self._failures[task.entry] += 1
            else:
                again.append(task)
                continue
            self.report.outcomes.append(outcome)
        return again

    def _dropped_labels(self, keys: Sequence[ProductKey]) -> list[str]:
        log = self.log
        gone = (key for key in keys if log and (unit := log.stored_product(*key)) and unit.dropped)
        return [product_label(run, number, product) for run, product, number in gone]

    def _available_snapshots(self, runs: list[SourceRun]) -> dict[int, _Signatures]:
        """The chosen snapshots that the source has, by number."""
        by_name = self.dry_run and bool(self.request.remote)
        request, log = (
            replace(self.request, products=(SNAPSHOT,), trust_file_names=by_name),
            self.log,
        )
        offered: dict[int, _Signatures] = defaultdict(dict)
        for run in runs:
            held = log.run_contents(run.key) if log and run.key in log.runs else None
            try:
                seen = scan_run(run, held, request)[0][SNAPSHOT]
            except SourceError as error:
                self.report.outcomes.append(Outcome.failure(run.label(), error))
                continue
            self.report.notes += seen.notes
            for item in seen.unusable:
                label = run.label(item.number, SNAPSHOT)
                self.report.outcomes.append(Outcome.failure(label, item.error))
            for number, found in seen.usable.items():
                offered[number][run] = found.signature
        return offered

    def _ingest_compute_drop(
        self, request: IngestRequest, number: int, offered: _Signatures
    ) -> None:
        """Fetch the boxes whose statistics are not all there, compute those, and drop the boxes."""

        def tasks(runs: list[SourceRun]) -> list[StatisticTask]:
            return [task for task in self._tasks(request, runs) if _reads_particles(task)]

        def is_finished(run: SourceRun) -> bool:
            unit = log.stored_products(run.key).get(number) if (log := self.log) else None
            current = unit is not None and unit.dropped and unit.signature == offered[run]
            return current and all(task.is_cached() for task in tasks([run]))

        def fetch(runs: list[SourceRun]) -> list[SourceRun]:
            failed = self._ingest(request, runs) if runs else set()
            return [run for run in runs if run.label(number, SNAPSHOT) not in failed]

        def units(runs: list[SourceRun]) -> list[ProductKey]:
            return [(run.key, SNAPSHOT, number) for run in runs]

        new = [run for run in offered if (run, number) not in self._passed]  # twins are shared
        self._passed |= {(run, number) for run in new}
        needed = [run for run in new if not is_finished(run)]
        finished = [run for run in new if run not in needed]
        if finished:  # which reports them, and takes up a corrected parameter table
            self._ingest(replace(request, restore=False, fields=frozenset()), finished)
        fetched = fetch(needed)
        # Only trying tells whether a statistic reads the twin, which may have been dropped before.
        twins = [r for r in offered if r not in needed and r.key in twin_keys(fetched, [*offered])]
        if again := self._compute(tasks(finished + fetched), units(fetched), last_try=not twins):
            labels = {task.label for task in again}
            fetched += fetch(twins)
            self._compute([task for task in tasks(fetched) if task.label in labels], units(fetched))
        if not self.dry_run and (log := self.log):
            # The finished ones too, in case a kill came between their drop and its deletions.
            freed = drop_transient(log, [run.key for run in finished + fetched], number)
            self.report.notes += freed.notes
            if freed.units:
                self._journal.log_event(
                    "drop", f"Dropped {', '.join(freed.units)}.", units=freed.units
                )
        for entry, count in self._failures.items():
            if count >= _MAX_FAILURES and entry not in self._worked:
                raise IngestError(f"Stopped, since statistic {entry} failed for every box so far.")


def _reads_particles(task: StatisticTask) -> bool:
    needs = task.call.bound.needs
    return not needs or SNAPSHOT in needs or MEMBERS in needs


def _batches(runs: list[SourceRun], size: int) -> Iterator[list[SourceRun]]:
    """Hydro runs with their twins, then the N-body runs that are nobody's twin."""
    hydro = iter([run for run in runs if not is_nbody(run.suite)])
    paired = set()
    while batch := list(itertools.islice(hydro, size)):
        twins = twin_keys(batch, runs)
        paired |= twins
        yield batch + [run for run in runs if run.key in twins]
    alone = iter([run for run in runs if is_nbody(run.suite) and run.key not in paired])
    while batch := list(itertools.islice(alone, size)):
        yield batch
