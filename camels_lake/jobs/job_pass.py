"""One pass of a job over some runs: ingest them, and compute its statistics."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from camels_lake.errors import IngestError, SourceError
from camels_lake.execution.eager_progress import overall_progress
from camels_lake.ingestion.ingest import ingest_runs
from camels_lake.ingestion.planning.scan import scan_run
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.jobs.job_file import JobFile
from camels_lake.jobs.journal import Journal
from camels_lake.jobs.statistics import StatisticTask, compute_statistics, plan_statistics
from camels_lake.results.caching.cache import Cache
from camels_lake.results.dependencies import BoxKey
from camels_lake.schema.products import MEMBERS, SNAPSHOT
from camels_lake.schema.selector import Selector
from camels_lake.schema.suites import is_nbody
from camels_lake.schema.twins import best_twins
from camels_lake.store.claims import subject_of
from camels_lake.store.leases import Lease, record_use
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Storage
from camels_lake.upkeep.report import Outcome
from camels_lake.upkeep.size_limit import SizeLimit

# If a statistic fails this often and has never worked, the job stops fetching boxes for it.
_MAX_FAILURES = 5

_Signatures = dict[SourceRun, str]  # for one snapshot, the signature of each run's source files


class JobPass:
    """One pass of a job over some runs. Its outcomes are logged, and collected in `report`.

    `request` says what `job` ingests, `storage` holds the lake, and `journal` prints the log. With
    `dry_run`, the ingestion is only planned, and nothing is written or computed.
    """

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
        self._visited: set[BoxKey] = set()
        # Both are by the statistic's position in the job file.
        self._succeeded: set[int] = set()
        self._failures: Counter[int] = Counter()

    def process(self, runs: list[SourceRun]) -> None:
        """Ingest the runs and compute the job's statistics for them.

        If the job keeps no particles, snapshots are ingested a few runs at a time, as transient.
        The size limit frees them once their statistics have been tried, even if those failed.
        """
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
        without_particles = replace(
            request, products=tuple(p for p in request.products if p != SNAPSHOT)
        )
        if without_particles.products:
            self._ingest(without_particles, runs)
        batches = list(_batches(runs, self.job.runs_at_once))
        with overall_progress("Job", sum(map(len, batches))) as advance:
            for batch in batches:
                for number, signatures in sorted(self._available_snapshots(batch).items()):
                    with self._leasing(list(signatures), number):
                        self._fetch_and_compute(number, signatures)
                    self._check_failures()
                advance(len(batch))
        self._compute([task for task in self._tasks(request, runs) if not _reads_particles(task)])

    @property
    def log(self) -> CommitLog | None:
        """The lake's commit log, brought up to date, or None if the lake does not exist yet."""
        self._log = self._log or CommitLog.find(self.storage)
        if self._log:
            self._log.catch_up()
        return self._log

    def _ingest(self, request: IngestRequest, runs: list[SourceRun]) -> set[str]:
        """Ingest what the request chooses of the runs, and return the labels of what failed."""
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
            # These have been logged already, and `extend` does not log them again.
            self.report.outcomes.extend(report.outcomes)
            self.report.notes += report.notes
            self.report.scratch_bytes = max(self.report.scratch_bytes, report.scratch_bytes)
        return {outcome.unit for outcome in report.failed}

    def _tasks(self, request: IngestRequest, runs: list[SourceRun]) -> list[StatisticTask]:
        """Return a task for each statistic of the job and each selected, stored box of the runs."""
        log = self.log if self.job.statistics else None
        return plan_statistics(self.job, request.selector, runs, log) if log else []

    def _compute(self, tasks: list[StatisticTask], *, last_try: bool = True) -> list[StatisticTask]:
        """Run statistic tasks, and add their outcomes to the report.

        Unless this is the `last_try`, failed tasks are returned instead of being reported. A dry
        run does nothing.
        """
        if self.dry_run:
            return []
        to_retry = []
        for task, outcome in compute_statistics(tasks):
            if outcome.action != "failed":
                self._succeeded.add(task.entry)
            elif last_try:
                self._failures[task.entry] += 1
            else:
                to_retry.append(task)
                continue
            self.report.outcomes.append(outcome)
        return to_retry

    def _check_failures(self) -> None:
        """Raise `IngestError` if a statistic has failed 5 times and never worked in this pass."""
        for entry, count in self._failures.items():
            if count >= _MAX_FAILURES and entry not in self._succeeded:
                raise IngestError(f"Stopped, since statistic {entry} failed for every box so far.")

    def _available_snapshots(self, runs: list[SourceRun]) -> dict[int, _Signatures]:
        """Return the selected snapshots in the source, as {number: {run: signature of its files}}.

        Files that cannot be used are added to the report as failures.
        """
        trust_names = self.dry_run and self.request.filesystem.is_remote
        request = replace(self.request, products=(SNAPSHOT,), trust_file_names=trust_names)
        log = self.log
        available: dict[int, _Signatures] = defaultdict(dict)
        for run in runs:
            contents = log.run_contents(run.key) if log and run.key in log.runs else None
            try:
                scan = scan_run(run, contents, request, self.storage)[0][SNAPSHOT]
            except SourceError as error:
                self.report.outcomes.append(Outcome.failure(run.label(), error))
                continue
            self.report.notes += scan.notes
            for item in scan.unusable:
                label = run.label(item.number, SNAPSHOT)
                self.report.outcomes.append(Outcome.failure(label, item.error))
            for number, source_files in scan.usable.items():
                available[number][run] = source_files.signature
        return available

    @contextmanager
    def _leasing(self, runs: list[SourceRun], number: int) -> Iterator[None]:
        """Lease the runs' snapshot `number` for the block, and then enforce the job's size limit.

        Without a `max_size`, the job frees all the boxes that it has visited, and no others.
        """
        if self.dry_run:
            yield
            return
        log = self.log or CommitLog.create(self.storage)
        with ExitStack() as leases:
            for run in runs:
                leases.enter_context(Lease(self.storage, run.key, number, task=True))
            yield
            log.catch_up()
            for box in log.freeable.keys() & {(run.key, number) for run in runs}:
                record_use(self.storage, subject_of(*box))
        limit = SizeLimit(float(self.job.max_size), Cache.in_lake(log))
        freed = limit.enforce(log, None if limit.max_bytes else self._visited)
        self.report.notes += freed.notes
        if freed.units:
            self._journal.log_event("drop", f"Dropped {', '.join(freed.units)}.", units=freed.units)

    def _fetch_and_compute(self, number: int, signatures: _Signatures) -> None:
        """Ingest one snapshot of some runs as transient, and compute the statistics that read it.

        `signatures` maps each run to a fingerprint of its source files. A box that has all its
        results is not ingested again, unless those files changed.
        """
        selector = Selector(snapshot=number)
        request = replace(self.request, selector=selector, products=(SNAPSHOT,), transient=True)

        def particle_tasks(runs: list[SourceRun]) -> list[StatisticTask]:
            """Return the runs' tasks at this snapshot whose statistics read particles."""
            return [task for task in self._tasks(request, runs) if _reads_particles(task)]

        def is_finished(run: SourceRun) -> bool:
            """Return whether these files were fetched before, and left all the results."""
            stored = log.stored_product(run.key, SNAPSHOT, number) if (log := self.log) else None
            current = stored and not stored.is_kept and stored.signature == signatures[run]
            return bool(current) and all(task.is_cached() for task in particle_tasks([run]))

        def fetch(runs: list[SourceRun]) -> list[SourceRun]:
            """Ingest the runs' snapshot, and return the runs for which that succeeded."""
            failed = self._ingest(request, runs) if runs else set()
            return [run for run in runs if run.label(number, SNAPSHOT) not in failed]

        # A twin that several batches share is visited only once.
        new = [run for run in signatures if (run.key, number) not in self._visited]
        self._visited |= {(run.key, number) for run in new}
        finished = list(filter(is_finished, new))
        unfinished = [run for run in new if run not in finished]
        if finished:  # this reports them, and applies a corrected parameter table
            self._ingest(replace(request, restore=False, columns=frozenset()), finished)
        fetched = fetch(unfinished)
        # Only running a statistic shows whether it reads the twin, which may have been freed
        # before. So the twins are fetched again only if a task fails.
        twin_keys = best_twins(fetched, signatures)
        twins = [run for run in signatures if run not in unfinished and run.key in twin_keys]
        if failed_tasks := self._compute(particle_tasks(finished + fetched), last_try=not twins):
            labels = {task.label for task in failed_tasks}
            tasks = particle_tasks(fetched + fetch(twins))
            self._compute([task for task in tasks if task.label in labels])


def _reads_particles(task: StatisticTask) -> bool:
    """Return whether a task's statistic needs particles or their halo membership.

    One that does not say what it needs is assumed to.
    """
    needs = task.call.bound.needs
    return not needs or SNAPSHOT in needs or MEMBERS in needs


def _batches(runs: list[SourceRun], size: int) -> Iterator[list[SourceRun]]:
    """Yield batches of `size` hydro runs plus their twins, then batches of unpaired N-body runs."""
    hydro = iter([run for run in runs if not is_nbody(run.suite)])
    paired = set()
    while batch := list(itertools.islice(hydro, size)):
        twins = best_twins(batch, runs)
        paired |= twins
        yield batch + [run for run in runs if run.key in twins]
    unpaired = iter([run for run in runs if is_nbody(run.suite) and run.key not in paired])
    while batch := list(itertools.islice(unpaired, size)):
        yield batch
