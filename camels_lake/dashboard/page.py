"""The dashboard's tab "Lake": throughput, failures, and coverage by set and snapshot."""

import asyncio
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from distributed import Scheduler
from distributed.dashboard.scheduler import template_variables
from tornado.web import RequestHandler

from camels_lake.dashboard.activity import MINUTES, Activity
from camels_lake.errors import byte_size

if TYPE_CHECKING:
    from camels_lake.dashboard.coverage import LakeCoverage

# The page shows names from files, and needs no script.
_POLICY = "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src 'self'"


def add_page(scheduler: Scheduler) -> None:
    if Activity.name in scheduler.plugins:
        return
    activity = Activity()
    scheduler.add_plugin(activity)
    tabs = template_variables(scheduler)["pages"]  # the list that Dask's own pages draw from
    tabs.insert(1, "lake")
    options = {"activity": activity, "tabs": tabs}
    scheduler.http_application.add_handlers(".*", [("/lake", _LakePage, options)])


def _read_lakes(lakes: list[tuple[str, str, str]]) -> list["LakeCoverage"]:
    # Imported late, since xarray and Numba would slow every cluster's start.
    from camels_lake.dashboard.coverage import coverages

    return coverages(lakes)


class _LakePage(RequestHandler):
    def initialize(self, activity: Activity, tabs: list[str]) -> None:
        self._activity, self._tabs = activity, tabs

    def get_template_path(self) -> str:
        return str(Path(__file__).parent)

    async def get(self) -> None:
        # On a thread, so that a slow disk does not hold up the scheduler.
        lakes = await asyncio.to_thread(_read_lakes, list(self._activity.lakes))
        tasks = self._activity.tasks.items()
        self.set_header("Content-Security-Policy", _POLICY)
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
