"""`Report` and `Outcome`: what an ingestion, a job or a verification did to each product."""

import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from camels_lake.errors import Outlook, byte_size, counted, message_of, outlook_of
from camels_lake.schema.products import SNAPSHOT, STORED_PRODUCTS, WHOLE_RUN
from camels_lake.schema.suites import is_nbody, natural_key
from camels_lake.store.stored_products import Run

Action = Literal[
    "planned",
    "ingested",
    "extended",
    "replaced",
    "unchanged",
    "verified",
    "repaired",
    "restored",
    "failed",
    "computed",
    "cached",
]
_MAX_LINES = 20  # of notes, and of failures, in a report's summary


class Traffic(NamedTuple):
    """How many files and bytes were read from the source, and written to the lake."""

    files_read: int = 0
    bytes_read: int = 0
    files_written: int = 0
    bytes_written: int = 0


NO_TRAFFIC = Traffic()


@dataclass(frozen=True)
class Outcome:
    """What happened to one stored product, or to one statistic of one box in a job.

    A stored product is one product of one run, at one output or for the whole run. In a dry run,
    `bytes_read`, `files_written` and `bytes_written` are estimates.

    Attributes
    ----------
    unit
        The name of the stored product, such as "IllustrisTNG L50n512 CV_0 snapshot 90".
    action
        What was done. An ingestion reports "ingested", "extended" with more fields, "replaced",
        "restored" after a drop, "unchanged", or "planned" in a dry run. A verification reports
        "verified" or "repaired", and a statistic is "computed" or "cached". Any can have "failed".
    message
        For a failure, the file and the cause. Otherwise it is empty.
    files_read, bytes_read
        How many source files were read, and how many bytes of them.
    files_written, bytes_written
        How many files were written to the lake, and how many bytes of data.
    product
        The name of the product, such as "subfind", or of the statistic.
    outlook
        Whether a failure may go away by itself: "arriving" if files are still being downloaded,
        "passing" if a retry may work, and otherwise "final".

    Examples
    --------
    >>> report = cl.ingest("CAMELS", "plan", run="CV_0", z=0, products="subfind", dry_run=True)
    >>> outcome = report.planned[0]
    >>> outcome.unit, outcome.action
    ('IllustrisTNG L50n512 CV_0 subfind 90', 'planned')
    """

    unit: str
    action: Action
    message: str = ""
    files_read: int = 0
    bytes_read: int = 0
    files_written: int = 0
    bytes_written: int = 0
    product: str = SNAPSHOT
    outlook: Outlook = "final"

    @classmethod
    def failure(cls, label: str, error: Exception, product: str = SNAPSHOT) -> "Outcome":
        """Return the failed `Outcome` that describes an exception.

        :meta private:
        """
        outlook = outlook_of(error)
        hint = " Its files may still be arriving." if outlook == "arriving" else ""
        return cls(label, "failed", message_of(error) + hint, product=product, outlook=outlook)


@dataclass
class Report:
    """What `cl.ingest`, `cl.verify` or `cl.run_job` did to each stored product.

    A stored product is one product of one run, at one output or for the whole run. Printing a
    report gives a summary. Nothing in it reads data.

    Attributes
    ----------
    outcomes
        An `Outcome` for each stored product, and for each statistic of each box in a job.
    notes
        Sentences on whatever was left out, relabelled or overruled.
    scratch_bytes
        In a dry run, the most scratch space that the ingestion would use at one time.

    Examples
    --------
    >>> report = cl.ingest("CAMELS", "plan", run="CV_0", z=0, products="subfind", dry_run=True)
    >>> len(report.planned), len(report.failed)
    (2, 0)
    """

    outcomes: list[Outcome] = field(default_factory=list)
    """An `Outcome` for each stored product, and for each statistic of each box in a job."""
    notes: list[str] = field(default_factory=list)
    """Sentences on whatever was left out, relabelled or overruled."""
    scratch_bytes: int = 0
    """In a dry run, the most scratch space that the ingestion would use at one time."""

    def _outcomes_with(self, *actions: Action) -> list[Outcome]:
        """Return the outcomes with any of the given actions, in natural order of their names."""
        chosen = (outcome for outcome in self.outcomes if outcome.action in actions)
        return sorted(chosen, key=lambda outcome: natural_key(outcome.unit))

    @property
    def done(self) -> list[Outcome]:
        """The outcomes of what was written, verified or computed, in natural order by name."""
        return self._outcomes_with(
            "ingested", "extended", "replaced", "verified", "repaired", "restored", "computed"
        )

    @property
    def planned(self) -> list[Outcome]:
        """The outcomes of what a dry run would convert. Their bytes and files are estimates."""
        return self._outcomes_with("planned")

    @property
    def skipped(self) -> list[Outcome]:
        """The outcomes of the products and statistics that the lake already had."""
        return self._outcomes_with("unchanged", "cached")

    @property
    def failed(self) -> list[Outcome]:
        """The outcomes of what failed. The `message` of each names the file and the cause."""
        return self._outcomes_with("failed")

    def total(self, quantity: str) -> int:
        """Return the sum of one count over all the outcomes.

        Parameters
        ----------
        quantity
            One of "files_read", "bytes_read", "files_written" and "bytes_written".

        Returns
        -------
        int
            The total number of files or bytes.

        Examples
        --------
        >>> report = cl.ingest("CAMELS", "plan", run="CV_0", z=0, products="subfind", dry_run=True)
        >>> report.total("bytes_read") > 0
        True
        """
        return sum(getattr(outcome, quantity) for outcome in self.outcomes)

    def __repr__(self) -> str:
        """Return a summary of the actions, the traffic, the notes and the failures."""
        lines = self._action_lines() or ["Nothing was done."]
        lines += self._traffic_lines()
        failures = [f"{outcome.unit}: {outcome.message}" for outcome in self.failed]
        for heading, messages in ("Note", list(dict.fromkeys(self.notes))), ("Failed", failures):
            lines += [f"{heading}: {message}" for message in messages[:_MAX_LINES]]
            if len(messages) > _MAX_LINES:
                lines.append(f"{heading}: {len(messages) - _MAX_LINES:,} more.")
        return "\n".join(lines)

    def _action_lines(self) -> list[str]:
        """Return a line such as "Snapshots: 2 ingested." for each product and statistic."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for outcome in self.outcomes:
            counts[outcome.product][outcome.action] += 1
        lines = []
        for name in dict.fromkeys([*STORED_PRODUCTS, *counts]):
            if name in counts:
                title = STORED_PRODUCTS[name].plural if name in STORED_PRODUCTS else name
                tally = (f"{count:,} {action}" for action, count in sorted(counts[name].items()))
                lines.append(f"{title}: {', '.join(tally)}.")
        return lines

    def _traffic_lines(self) -> list[str]:
        """Return the lines that say how much was, or would be, read and written."""
        read, written = (
            f"{byte_size(self.total(f'bytes_{verb}'))} in "
            f"{counted(self.total(f'files_{verb}'), 'file')}"
            for verb in ("read", "written")
        )
        if any(outcome.action == "planned" for outcome in self.outcomes):
            lines = [f"Would read {read} and write about {written}."]
            if self.scratch_bytes:
                lines.append(f"Would use up to {byte_size(self.scratch_bytes)} of scratch space.")
            return lines
        return [f"Read {read} and wrote {written}."] if self.total("bytes_written") else []


def drop_command(run: Run, snapshot: int, product: str) -> str:
    """Return the command that drops one stored product by force, quoted for an error message."""
    arguments = ["--suite", run.suite, "--volume", run.volume, "--run", run.name]
    arguments += ["--products", product]
    if snapshot != WHOLE_RUN:
        arguments += ["--snapshot", str(snapshot)]
    command = f"`camels-lake drop LAKE {shlex.join(arguments)} --force`"
    if is_nbody(run.suite):
        return command
    return f"{command} (which drops its twin's too, until the next ingestion)"
