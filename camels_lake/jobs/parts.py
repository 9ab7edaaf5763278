"""Dividing a job's runs among independent processes, such as the tasks of a Slurm array."""

import os
import re
import zlib
from typing import NamedTuple

from camels_lake.errors import UsageError
from camels_lake.ingestion.request import SourceRun
from camels_lake.schema.suites import RELEASE, hydro_name, is_fiducial
from camels_lake.schema.twins import released_twin

_FIDUCIAL = RELEASE.one_parameter.fiducial


class JobPart(NamedTuple):
    """Part `number` of a job that is divided into `total` parts, counting from 0."""

    number: int
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def includes(self, run: SourceRun, *, with_twin: bool) -> bool:
        """Return whether a run belongs to this part of the job.

        Only the run's name decides, so it does not matter what else the source contains. With
        `with_twin`, runs that share an N-body twin fall into the same part as that twin.
        """
        # All the names of the fiducial run link to the same files, so they go to the same part.
        name = _FIDUCIAL if is_fiducial(run.name) else run.name
        if with_twin:
            name = released_twin(name, run.set)
        # Numbered runs go to the parts in rotation, which is more even than any hash.
        numbered = re.fullmatch(r"([^_]+)_(\d+)", name)
        stem, run_number = (numbered[1], int(numbered[2])) if numbered else (name, 0)
        start = zlib.crc32(f"{hydro_name(run.suite)} {run.volume} {stem}".encode())
        return (start + run_number) % self.total == self.number


def parse_part(text: str | None) -> JobPart:
    """Return the part that "I/N" or "slurm" names. None means the whole job."""
    if text is None:
        return JobPart(0, 1)
    if text == "slurm":
        return _slurm_part()
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(text))
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f"A part is I/N with I from 0 to N - 1, or slurm; not {text!r}.")
    return JobPart(int(match[1]), int(match[2]))


def _slurm_part() -> JobPart:
    """Return this Slurm array task's part, from the SLURM_ARRAY_TASK_* environment variables."""

    def read_variable(suffix: str) -> int:
        """Return the whole number in the environment variable `SLURM_ARRAY_TASK_<suffix>`."""
        name = f"SLURM_ARRAY_TASK_{suffix}"
        text = os.environ.get(name, "")
        if not text.isdecimal():
            raise UsageError(f"--part slurm needs {name}. Submit with `sbatch --array=0-7`.")
        return int(text)

    task, first, last, count = map(read_variable, ("ID", "MIN", "MAX", "COUNT"))
    if first > 1 or count < 2 or count != last - first + 1:
        raise UsageError(
            "--part slurm divides the whole job among an array such as 0-15 or 1-16, but this one "
            f"runs from {first} to {last}, with a count of {count}. To redo a task, submit the "
            "whole array again, which skips what is done, or give that task's --part I/N."
        )
    return JobPart(task - first, count)
