"""A job's running log, as text or as JSON lines, and its exit code."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, Literal, Self

from camels_lake.errors import LakeError, TryLaterError, UsageError, check_choice
from camels_lake.upkeep.report import Outcome, Report

LogStyle = Literal["text", "json"] | None
# These are counted at the end, but are too many for a line each.
_UNLOGGED_ACTIONS = "unchanged", "cached", "planned"


def exit_code(error: LakeError | None) -> int:
    """Return a job's exit code: 0 for success, 75 to try later, 2 for misuse, and otherwise 1."""
    if error is None:
        return 0
    if isinstance(error, TryLaterError):
        return 75  # EX_TEMPFAIL
    return 2 if isinstance(error, UsageError) else 1


class Journal:
    """A job's log on standard output, with one line for each event.

    `style` is "text", "json" for JSON lines, or None to print nothing.
    """

    def __init__(self, style: LogStyle) -> None:
        """Raise a UsageError unless `style` is "text", "json" or None."""
        if style is not None:
            check_choice("log", style, ("text", "json"))
        self.style = style

    def log_event(self, event: str, message: str, **details: Any) -> None:
        """Print one time-stamped line. Only the JSON style includes `event` and the `details`.

        In the text style, a line with a non-zero `exit_code` goes to standard error.
        """
        time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        if self.style == "json":
            print(
                json.dumps({"time": time, "event": event, "message": message} | details), flush=True
            )
        elif self.style == "text":
            stream = sys.stderr if details.get("exit_code") else sys.stdout
            print(time, message, file=stream, flush=True)

    def log_outcome(self, outcome: Outcome) -> None:
        """Log what happened to one stored product or statistic, unless no work was done on it."""
        if outcome.action in _UNLOGGED_ACTIONS:
            return
        details = asdict(outcome)
        message = details.pop("message")
        if outcome.action != "failed":
            del details["outlook"]
        self.log_event("unit", f"{outcome.unit}: {outcome.action}. {message}".strip(), **details)

    def new_report(self) -> Report:
        """Return an empty `Report` that logs each outcome as it is added."""
        return Report(_LoggedOutcomes(self))

    def log_end(self, report: Report, error: LakeError | None) -> None:
        """Log the job's last line, with its summary or error, its exit code and its totals."""
        self.log_event(
            "end",
            repr(report) if error is None else str(error),
            exit_code=exit_code(error),
            counts=Counter(outcome.action for outcome in report.outcomes),
            notes=list(dict.fromkeys(report.notes)),
            **{name: report.total(name) for name in ("bytes_read", "bytes_written")},
        )


class _LoggedOutcomes(list[Outcome]):
    """A list that logs the outcomes added by `append` or `+=`, but not those added by `extend`."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def append(self, outcome: Outcome) -> None:
        """Add an outcome to the list, and log it."""
        super().append(outcome)
        self._journal.log_outcome(outcome)

    def __iadd__(self, outcomes: Iterable[Outcome]) -> Self:  # type: ignore[override, misc]
        """Append and log each outcome, and return this list."""
        for outcome in outcomes:
            self.append(outcome)
        return self
