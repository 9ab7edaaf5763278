"""Dividing a job among tasks that never talk to one another."""

import os
import re
import zlib
from typing import NamedTuple

from camels_lake.errors import UsageError
from camels_lake.ingestion.request import SourceRun
from camels_lake.schema.suites import RELEASE, hydro_name, is_fiducial
from camels_lake.schema.twins import twin_candidates

_FIDUCIAL = RELEASE.one_parameter.fiducial


class JobPart(NamedTuple):
    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def includes(self, run: SourceRun, *, with_twin: bool) -> bool:
        """Decided by the run's name alone, so it does not matter what else the source holds."""
        name = _FIDUCIAL if is_fiducial(run.name) else run.name  # these link to the same files
        if with_twin:
            name = twin_candidates(name, run.set, [_FIDUCIAL])[0]
        # Numbered runs are dealt in turn, which is more even than any hash.
        numbered = re.fullmatch(r"([^_]+)_(\d+)", name)
        stem, turn = (numbered[1], int(numbered[2])) if numbered else (name, 0)
        start = zlib.crc32(f"{hydro_name(run.suite)} {run.volume} {stem}".encode())
        return (start + turn) % self.total == self.number


def parse_part(text: str | None) -> JobPart:
    if text is None:
        return JobPart(0, 1)
    if text == "slurm":
        return _slurm_part()
    given = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(text))
    if not given or int(given[1]) >= int(given[2]):
        raise UsageError(f"A part is I/N with I from 0 to N - 1, or slurm; not {text!r}.")
    return JobPart(int(given[1]), int(given[2]))


def _slurm_part() -> JobPart:
    def number(word: str) -> int:
        text = os.environ.get(name := f"SLURM_ARRAY_TASK_{word}", "")
        if not text.isdecimal():
            raise UsageError(f"--part slurm needs {name}. Submit with `sbatch --array=0-7`.")
        return int(text)

    task, first, last, count = map(number, ("ID", "MIN", "MAX", "COUNT"))
    if first > 1 or count < 2 or count != last - first + 1:
        raise UsageError(
            "--part slurm divides the whole job among an array such as 0-15 or 1-16, but this one "
            f"runs from {first} to {last}, with a count of {count}. To redo a task, submit the "
            "whole array again, which skips what is done, or give that task's --part I/N."
        )
    return JobPart(task - first, count)
