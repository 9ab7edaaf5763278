"""What an ingestion or a verification did, unit by unit."""

import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from camels_lake.errors import Outlook, byte_size, message_of, outlook_of
from camels_lake.schema.products import SNAPSHOT, STORED_PRODUCTS, WHOLE_RUN
from camels_lake.schema.suites import is_nbody, natural_key
from camels_lake.store.stored_products import Run, StoredProduct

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
Traffic = tuple[int, int, int, int]  # files and bytes read, files and bytes written
_MAX_LINES = 20


@dataclass(frozen=True)
class ConversionResult:
    unit: StoredProduct
    action: Action
    traffic: Traffic
    notes: list[str]


@dataclass(frozen=True)
class Outcome:
    """What became of one `unit`: its `action`, a `message`, and the files and bytes moved."""

    unit: str
    action: Action
    message: str = ""
    # For a planned unit, the last three are estimates.
    files_read: int = 0
    bytes_read: int = 0
    files_written: int = 0
    bytes_written: int = 0
    product: str = SNAPSHOT
    outlook: Outlook = "final"  # of a failure

    @classmethod
    def failure(cls, unit: str, error: Exception, product: str = SNAPSHOT) -> "Outcome":
        """:meta private:"""
        outlook = outlook_of(error)
        hope = " Its files may still be arriving." * (outlook == "arriving")
        return cls(unit, "failed", message_of(error) + hope, product=product, outlook=outlook)


@dataclass
class Report:
    """One `Outcome` for each unit, and notes on whatever else deserves a look. Reads no data.

    A unit is one product of one run, at one output or for the whole run.
    """

    outcomes: list[Outcome] = field(default_factory=list)
    """Each has `unit`, `product`, `action`, `message`, and the files and bytes read and written."""
    notes: list[str] = field(default_factory=list)
    """What was left out, relabelled or overruled, as sentences."""
    scratch_bytes: int = 0
    """In a dry run, the most scratch space that the units would hold at one time."""

    def _outcomes_with(self, *actions: Action) -> list[Outcome]:
        chosen = (outcome for outcome in self.outcomes if outcome.action in actions)
        return sorted(chosen, key=lambda outcome: natural_key(outcome.unit))

    @property
    def done(self) -> list[Outcome]:
        """The units that were written, verified or computed, in natural order."""
        return self._outcomes_with(
            "ingested", "extended", "replaced", "verified", "repaired", "restored", "computed"
        )

    @property
    def planned(self) -> list[Outcome]:
        """The units that a dry run would convert. Their bytes and files are estimates."""
        return self._outcomes_with("planned")

    @property
    def skipped(self) -> list[Outcome]:
        """The units and statistics that the lake already had."""
        return self._outcomes_with("unchanged", "cached")

    @property
    def failed(self) -> list[Outcome]:
        """The units that failed. The `message` of each names the file and the cause."""
        return self._outcomes_with("failed")

    def total(self, quantity: str) -> int:
        """The sum over units of `files_read`, `bytes_read`, `files_written` or `bytes_written`."""
        return sum(getattr(outcome, quantity) for outcome in self.outcomes)

    def __repr__(self) -> str:
        counts = Counter(outcome.action for outcome in self.outcomes)
        titles = {name: product.plural for name, product in STORED_PRODUCTS.items()}
        titles |= {o.product: o.product for o in self.outcomes if o.product not in STORED_PRODUCTS}
        lines = [
            f"{title}: " + ", ".join(f"{n:,} {action}" for action, n in sorted(tally)) + "."
            for name, title in titles.items()
            if (tally := Counter(o.action for o in self.outcomes if o.product == name).items())
        ] or ["Nothing was done."]
        read = f"{byte_size(self.total('bytes_read'))} in {self.total('files_read'):,} files"
        written = (
            f"{byte_size(self.total('bytes_written'))} in {self.total('files_written'):,} files"
        )
        if counts["planned"]:
            lines.append(f"Would read {read} and write about {written}.")
            if self.scratch_bytes:
                lines.append(f"Would use up to {byte_size(self.scratch_bytes)} of scratch space.")
        elif self.total("bytes_written"):
            lines.append(f"Read {read} and wrote {written}.")
        for label, messages in (
            ("Note", list(dict.fromkeys(self.notes))),
            ("Failed", [f"{outcome.unit}: {outcome.message}" for outcome in self.failed]),
        ):
            lines += [f"{label}: {message}" for message in messages[:_MAX_LINES]]
            if len(messages) > _MAX_LINES:
                lines.append(f"{label}: {len(messages) - _MAX_LINES:,} more.")
        return "\n".join(lines)


def drop_command(run: Run, snapshot: int, product: str) -> str:
    """For a message that offers to give one unit up."""
    words = ["--suite", run.suite, "--volume", run.volume, "--run", run.name, "--products", product]
    words += [] if snapshot == WHOLE_RUN else ["--snapshot", str(snapshot)]
    words.append("--force")
    twin = "" if is_nbody(run.suite) else " (which drops its twin's too, until the next ingestion)"
    return f"`camels-lake drop LAKE {shlex.join(words)}`{twin}"
