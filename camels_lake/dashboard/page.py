"""The dashboard's tab "Lake": throughput, failures, and coverage by set and snapshot."""

import asyncio
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from distributed import Scheduler
from tornado.web import RequestHandler

from camels_lake.dashboard.activity import MINUTES, Activity
from camels_lake.errors import byte_size
from camels_lake.execution.dask_internals import add_dashboard_tab

if TYPE_CHECKING:
    from camels_lake.dashboard.coverage import LakeCoverage

# The page shows names that come from files, so it is forbidden to run scripts.
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src 'self'"


def add_page(scheduler: Scheduler) -> None:
    """Add the Lake tab, and the plugin that collects its data, unless the scheduler has them."""
    if Activity.name in scheduler.plugins:
        return
    activity = Activity()
    scheduler.add_plugin(activity)
    options = {"activity": activity, "tabs": add_dashboard_tab(scheduler, "lake")}
    scheduler.http_application.add_handlers(".*", [("/lake", _LakePage, options)])


def _read_coverages(lakes: list[tuple[str, str, str]]) -> list["LakeCoverage"]:
    """Read the coverage of each lake, given as (location, suite, volume).

    The results are sorted, without repeats. An N-body suite is left out if its hydro suite is
    there, whose coverage includes the twins.
    """
    # Imported late, since xarray and Numba would slow every cluster's start.
    from camels_lake.dashboard.coverage import coverages

    return coverages(lakes)


class _LakePage(RequestHandler):
    """The Tornado handler that serves the Lake tab."""

    def initialize(self, activity: Activity, tabs: list[str]) -> None:
        """Receive the scheduler's record of activity and the names of the dashboard's tabs."""
        self._activity, self._tabs = activity, tabs

    def get_template_path(self) -> str:
        """Return the folder that contains `lake.html`."""
        return str(Path(__file__).parent)

    async def get(self) -> None:
        """Render the page with the current throughput, failures and coverage."""
        # On a thread, so that a slow disk does not hold up the scheduler.
        lakes = await asyncio.to_thread(_read_coverages, list(self._activity.lakes))
        tasks = self._activity.tasks.items()
        self.set_header("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        await self.render(
            "lake.html",
            tabs=self._tabs,
            lakes=lakes,
            tasks=[(name, tally, tally.by_minute(time.monotonic())) for name, tally in tasks],
            failures=self._activity.failures,
            minutes=MINUTES,
            byte_size=byte_size,
            since=lambda then: timedelta(seconds=round(time.time() - then)),
        )
