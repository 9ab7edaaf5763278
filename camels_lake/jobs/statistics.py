"""Computing a job's statistics and storing them in the lake's cache, where queries find them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from camels_lake.box.box import Box
from camels_lake.box.tracing import with_empty_trace
from camels_lake.errors import MissingDataError, ResourceError, UsageError
from camels_lake.execution.tasks import run_each
from camels_lake.ingestion.request import SourceRun
from camels_lake.jobs.job_file import JobFile
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sweeps.worker import task_name
from camels_lake.results.caching.cache import Cache
from camels_lake.results.evaluate import evaluate, parts_to_compute
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import SelectionContext
from camels_lake.schema.selector import Selector
from camels_lake.schema.suites import is_nbody
from camels_lake.store.log import CommitLog
from camels_lake.store.stored_products import Run
from camels_lake.upkeep.report import Action, Outcome


@dataclass(frozen=True)
class StatisticTask:
    """One statistic to compute for one box."""

    call: StatisticCall
    box: Box
    entry: int  # the statistic's position in the job file, counting from 1

    @property
    def label(self) -> str:
        """The name of the box and the statistic, for reports."""
        return f"{self.box.label} statistic {self.entry} ({self.call.name})"

    def is_cached(self) -> bool:
        """Return whether the lake already has the whole result."""
        return not parts_to_compute(self.call, with_empty_trace(self.box))

    def compute(self) -> Action:
        """Compute and store the result unless the lake has it. Return "computed" or "cached".

        A `ResourceError` is raised if the result cannot be stored.
        """
        if self.is_cached():
            return "cached"
        evaluate(self.call, with_empty_trace(self.box), _raise_not_stored)
        return "computed"


def _raise_not_stored(message: str) -> None:
    """Raise a warning about a result that could not be stored as a `ResourceError`.

    A job computes results only in order to store them, so for a job this is a failure.
    """
    raise ResourceError(message)


def plan_statistics(
    job: JobFile, selector: Selector, runs: list[SourceRun], log: CommitLog
) -> list[StatisticTask]:
    """Return a task for each statistic and each box of the runs that is selected and stored.

    A box that lacks a product which a statistic needs is skipped silently. Hydro and N-body runs
    get only the statistics whose `sides` include them.
    """
    cache = Cache.in_lake(log)
    by_volume: dict[tuple[str, str], list[Run]] = defaultdict(list)
    listed = {(run.suite, run.volume): run.common_outputs for run in runs}
    for run in runs:
        if run.key in log.runs:
            by_volume[run.suite, run.volume].append(log.runs[run.key])
    tasks = []
    for (suite, volume), stored_runs in by_volume.items():
        scale_factors = Selection(log, suite, volume, tuple(stored_runs)).times
        try:
            chosen = selector.match_outputs(listed[suite, volume], scale_factors)
        except MissingDataError:
            continue
        numbers = scale_factors.keys() & chosen
        selection = Selection(log, suite, volume, tuple(stored_runs), tuple(sorted(numbers)))
        selection = replace(selection, stored_abundances=job.abundances == "stored")
        side = "nbody" if is_nbody(suite) else "hydro"
        for entry in job.statistics:
            if side in entry.sides:
                bound = entry.statistic.bind(entry.options, SelectionContext(selection.has_any))
                call = StatisticCall.of(bound, cache)
                boxes = boxes_of(selection.requiring(bound.needs), cache).distinct
                tasks += [StatisticTask(call, box, entry.position) for box in boxes]
    return tasks


def compute_statistics(tasks: list[StatisticTask]) -> Iterator[tuple[StatisticTask, Outcome]]:
    """Run the tasks, and yield each one with its `Outcome` as it finishes.

    A box that fails does not stop the others. But a `UsageError` is raised, since a wrong option
    would fail for every box.
    """
    for task, action in run_each(
        StatisticTask.compute,
        tasks,
        name=lambda task: task_name(task.call),
        label="Computing statistics",
        progress=False,
    ):
        if isinstance(action, UsageError):
            raise UsageError(f"{task.label}: {action}")
        if isinstance(action, Exception):
            yield task, Outcome.failure(task.label, action, task.call.name)
        else:
            yield task, Outcome(task.label, action, product=task.call.name)
