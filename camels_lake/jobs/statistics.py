"""Computing a job's statistics into the lake, where queries find them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from camels_lake.box.box import Box
from camels_lake.box.tracing import with_empty_trace
from camels_lake.errors import MissingDataError, ResourceError, UsageError
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.jobs.job_file import JobStatistic
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sweeps.worker import task_name
from camels_lake.results.caching.cache import Cache
from camels_lake.results.caching.eviction import CacheLocation
from camels_lake.results.evaluate import evaluate, parts_to_compute
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import SelectionContext
from camels_lake.schema.choices import select_snapshots
from camels_lake.schema.suites import is_nbody
from camels_lake.store.log import CommitLog
from camels_lake.store.stored_products import Run
from camels_lake.upkeep.report import Action, Outcome


@dataclass(frozen=True)
class StatisticTask:
    """One statistic of one box."""

    call: StatisticCall
    box: Box
    entry: int  # its place in the job file, from 1

    @property
    def label(self) -> str:
        return f"{self.box.label} statistic {self.entry} ({self.call.name})"

    def is_cached(self) -> bool:
        return not parts_to_compute(self.call, with_empty_trace(self.box))

    def compute(self) -> Action:
        if self.is_cached():
            return "cached"
        evaluate(self.call, with_empty_trace(self.box), _raise_not_stored)
        return "computed"


def _raise_not_stored(message: str) -> None:
    """A job computes only in order to store, so a result that is not stored is a failure."""
    raise ResourceError(message)


def plan_statistics(
    statistics: list[JobStatistic], request: IngestRequest, runs: list[SourceRun], log: CommitLog
) -> list[StatisticTask]:
    """For those of the runs' boxes that the request selects and the lake has."""
    # In the lake alone, without a cap, and without radii, which outweigh the maps made with them.
    cache = replace(
        Cache.of(log, False, None),
        read_from=(log.storage,),
        write_to=(CacheLocation(log.storage, math.inf),),
    )
    groups: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in runs:
        if run.key in log.runs:
            groups[run.suite, run.volume].append(log.runs[run.key])
    tasks = []
    for (suite, volume), held in groups.items():
        times = Selection(log, suite, volume, tuple(held)).times
        try:
            numbers = (
                set(select_snapshots(request.snapshot, request.z, volume, times)) & times.keys()
            )
        except MissingDataError:
            continue
        selection = Selection(log, suite, volume, tuple(held), tuple(sorted(numbers)))
        for entry, wanted in enumerate(statistics, 1):
            if ("nbody" if is_nbody(suite) else "hydro") in wanted.sides:
                bound = wanted.statistic.bind(wanted.options, SelectionContext(selection.has_any))
                call = StatisticCall.of(bound, cache)
                boxes = boxes_of(selection.requiring(bound.needs), cache).distinct
                tasks += [StatisticTask(call, box, entry) for box in boxes]
    return tasks


def compute_statistics(tasks: list[StatisticTask]) -> Iterator[tuple[StatisticTask, Outcome]]:
    """A box fails alone, but a wrong option would fail every box, so it stops the job."""
    for task, action in run_each(
        StatisticTask.compute,
        tasks,
        name=lambda task: task_name(task.call),
        label="",
        progress=False,
    ):
        if isinstance(action, UsageError):
            raise UsageError(f"{task.label}: {action}")
        if isinstance(action, Exception):
            yield task, Outcome.failure(task.label, action, task.call.name)
        else:
            yield task, Outcome(task.label, action, product=task.call.name)
