"""What a job says as it goes, to people or as JSON lines, and how it ends."""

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
_QUIET = "unchanged", "cached", "planned"  # counted, but too many for a line each


def exit_code(error: LakeError | None) -> int:
    if error is None:
        return 0
    return 75 if isinstance(error, TryLaterError) else 2 if isinstance(error, UsageError) else 1


class Journal:
    def __init__(self, style: LogStyle) -> None:
        if style is not None:
            check_choice("log", style, ("text", "json"))
        self.style = style

    def log_event(self, event: str, message: str, **facts: Any) -> None:
        time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        if self.style == "json":
            print(
                json.dumps({"time": time, "event": event, "message": message} | facts), flush=True
            )
        elif self.style == "text":
            stream = sys.stderr if facts.get("exit_code") else sys.stdout
            print(time, message, file=stream, flush=True)

    def log_outcome(self, outcome: Outcome) -> None:
        if outcome.action in _QUIET:
            return
        facts = asdict(outcome)
        message = facts.pop("message")
        if outcome.action != "failed":
            del facts["outlook"]
        self.log_event("unit", f"{outcome.unit}: {outcome.action}. {message}".strip(), **facts)

    def new_report(self) -> Report:
        """An empty report, whose outcomes are told as they come in."""
        return Report(_LoggedOutcomes(self))

    def log_end(self, report: Report, error: LakeError | None) -> None:
        self.log_event(
            "end",
            repr(report) if error is None else str(error),
            exit_code=exit_code(error),
            counts=Counter(outcome.action for outcome in report.outcomes),
            notes=list(dict.fromkeys(report.notes)),
            **{name: report.total(name) for name in ("bytes_read", "bytes_written")},
        )


class _LoggedOutcomes(list[Outcome]):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def append(self, outcome: Outcome) -> None:
        super().append(outcome)
        self._journal.log_outcome(outcome)

    def __iadd__(self, outcomes: Iterable[Outcome]) -> Self:  # type: ignore[override, misc]
        for outcome in outcomes:
            self.append(outcome)
        return self
