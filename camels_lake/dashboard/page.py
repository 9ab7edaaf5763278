"""The dashboard's tab "Lake": progress, failures, coverage by set and snapshot, and throughput."""

import asyncio
import time
from pathlib import Path

from distributed import Scheduler
from tornado.web import RequestHandler, StaticFileHandler

from camels_lake.dashboard import failures
from camels_lake.dashboard.activity import MINUTES, Activity
from camels_lake.dashboard.coverage import SuiteCoverage, coverages
from camels_lake.errors import byte_size, counted
from camels_lake.execution.dask_internals import add_dashboard_tab
from camels_lake.execution.progress_plugin import progress_plugin
from camels_lake.execution.tally import duration

_FOLDER = Path(__file__).parent
_ENDED_SHOWN = 6  # older work is folded away
# The page shows text that comes from files and from users' code, so it may run only our script.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src 'self'; script-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'"
)


def add_page(scheduler: Scheduler) -> None:
    """Add the Lake tab, and the plugins that collect its data, unless the scheduler has them."""
    if Activity.name in scheduler.plugins:
        return
    activity = Activity(progress_plugin(scheduler))
    scheduler.add_plugin(activity)
    tabs = add_dashboard_tab(scheduler, "lake")
    options = {"activity": activity, "tabs": tabs, "coverage": _CoverageReader(activity)}
    routes = [
        ("/lake", _LakePage, options),
        ("/lake-static/(.*)", StaticFileHandler, {"path": str(_FOLDER / "static")}),
    ]
    scheduler.http_application.add_handlers(".*", routes)


class _LakeReading:
    """The last coverage of one lake, read so seldom that it takes little of a scheduler's time."""

    def __init__(self, activity: Activity, location: str) -> None:
        self._activity, self._location = activity, location
        self.latest: list[SuiteCoverage] = []
        self._task: asyncio.Task[None] | None = None
        self._stale_at = 0.0

    def refresh(self) -> "asyncio.Task[None] | None":
        """Start to read the lake again if that is due, and return the task that does so."""
        if self._task or time.monotonic() < self._stale_at:
            return None
        self._task = asyncio.create_task(self._read())
        return self._task

    async def _read(self) -> None:
        """Read the coverage on a thread, so that a slow disk does not hold up the scheduler."""
        start, suites = time.monotonic(), self._activity.suites.values()
        own = [requests.copy() for requests in suites if requests.location == self._location]
        try:
            failed = list(self._activity.failures.current)
            self.latest = await asyncio.to_thread(coverages, own, failed)
        finally:
            self._task, self._stale_at = None, start + 5 * (time.monotonic() - start)


class _CoverageReader:
    """Reads coverage for all open pages. A lake that answers slowly delays no other."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._lakes: dict[str, _LakeReading] = {}

    async def latest(self) -> list[SuiteCoverage]:
        """Return the coverage of each lake: the last that was read, if reading takes a second."""
        locations = sorted({location for location, _, _ in self._activity.suites})
        self._lakes = lakes = {
            location: self._lakes.get(location) or _LakeReading(self._activity, location)
            for location in locations
        }
        if started := [task for lake in lakes.values() if (task := lake.refresh())]:
            await asyncio.wait(started, timeout=1)
        return [suite for lake in lakes.values() for suite in lake.latest]


class _LakePage(RequestHandler):
    """The Tornado handler that serves the Lake tab."""

    def initialize(self, activity: Activity, tabs: list[str], coverage: _CoverageReader) -> None:
        """Receive the scheduler's records and the names of the dashboard's tabs."""
        self._activity, self._tabs, self._coverage = activity, tabs, coverage

    def get_template_path(self) -> str:
        """Return the folder that contains `lake.html`."""
        return str(_FOLDER)

    async def get(self) -> None:
        """Render the page as it is now."""
        suites, activity = await self._coverage.latest(), self._activity
        running = [work for work in activity.progress.running.values() if not work.is_repeat]
        ended, tasks = list(activity.progress.ended), activity.tasks.items()
        self.set_header("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        self.set_header("Cache-Control", "no-store")
        await self.render(
            "lake.html",
            tabs=self._tabs,
            recent_work=running + ended[:_ENDED_SHOWN],
            earlier_work=ended[_ENDED_SHOWN:],
            failing={label for _, _, label in activity.failures.current},
            failure_count=len(activity.failures.current),
            current=failures.latest(activity.failures.current),
            resolved=failures.latest(activity.failures.resolved),
            suites=suites,
            tasks=[(name, tally, tally.by_minute(time.monotonic())) for name, tally in tasks],
            minutes=MINUTES,
            byte_size=byte_size,
            counted=counted,
            duration=duration,
            ago=_ago,
        )


def _ago(then: float) -> str:
    """Return how long ago a Unix time was, in its largest unit: "5 min ago"."""
    seconds = max(0, time.time() - then)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"
