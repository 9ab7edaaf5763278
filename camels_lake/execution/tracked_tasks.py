"""The function of a task that has a progress bar, and a row on the dashboard."""

from typing import Any

from camels_lake.execution.task_descriptions import DescribedCall
from camels_lake.execution.task_reports import Advance, running_task

# Where the calls that run in this process report their progress, by the identity of the call.
local_reports: dict[int, Advance] = {}


class TrackedCall(DescribedCall):
    """A described call that reports its progress while it runs."""

    __slots__ = ()

    def __call__(self, *args: Any) -> Any:
        """Return `function(*args)`, and report the bytes and items that it gets through."""
        with running_task(local_reports.get(id(self))):
            return self.function(*args)
