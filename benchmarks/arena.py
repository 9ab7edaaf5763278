"""The files that everyone works on, and running one contender in a process of its own."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import camels_lake as cl
from benchmarks.environments import python_for
from camels_lake.errors import byte_size

FIELDS = [
    "Masses",
    "Velocities",
    "ParticleIDs",
    "Density",
    "InternalEnergy",
    "ElectronAbundance",
    "NeutralHydrogenAbundance",
    "StarFormationRate",
    "GFM_Metallicity",
    "GFM_Metals",
    "MagneticField",
]
DISAGREEMENTS: list[str] = []


@dataclass(frozen=True)
class Run:
    seconds: float
    memory: int
    answer: dict[str, np.ndarray]


@dataclass
class Arena:
    work: Path
    particles: int
    repeats: int
    fields: Sequence[str] = tuple(FIELDS)

    @cached_property
    def source(self) -> Path:
        """One hydro snapshot in gzip pieces with float64 positions, at the release's resolution."""
        return self.synthetic("source", "snapshot")

    def synthetic(self, folder: str, product: str) -> Path:
        """One product of the box, in a folder of its own."""
        root = self.work / f"{folder}-{self.particles}"
        if not (root / "ready").exists():
            size = 25 * self.particles / 256
            cl.synthetic.write_archive(
                root,
                products=product,
                particles=self.particles,
                box_size=size,
                volume=f"L{size:.0f}n{self.particles}",
                pieces=max(2, self.particles // 32),
                twins=False,
                tracers=False,
                fields=self.fields,
            )
            (root / "ready").touch()
        return root

    @cached_property
    def lake(self) -> Path:
        lake = self.work / f"lake-{self.particles}"
        cl.ingest(self.source, lake, progress=False)
        return lake

    def run(
        self,
        contender: str,
        job: str,
        *,
        repeats: int | None = None,
        memory: str = "",
        **options: object,
    ) -> Run:
        """Time `job` of `contenders/<contender>.py`. Its output folder is emptied each try."""
        if repeats == 1 and "source" in options and contender != "ours":
            _read_through(self.source)  # a peer that is too slow to repeat still starts warm
        answer, output = self.work / "answer.npz", self.work / "output"
        request = {
            "job": job,
            "options": options,
            "repeats": repeats or self.repeats,
            "answer": answer,
            "output": output,
        }
        script = Path(__file__).parent / "contenders" / f"{contender}.py"
        command = [python_for(contender, self.work), script, json.dumps(request, default=str)]
        quiet = os.environ | {"PYTHONWARNINGS": "ignore", "CAMELS_LAKE_MEMORY": memory}
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=quiet)
        shutil.rmtree(output, ignore_errors=True)
        with np.load(answer) as saved:
            arrays = dict(saved)
        return Run(float(arrays.pop("seconds")), int(arrays.pop("memory")), arrays)


def _read_through(root: Path) -> None:
    for path in root.rglob("*.hdf5"):
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


def row(
    task: str, contender: str, run: Run, ours: Run | str | None = None, agreement: str = ""
) -> str:
    """`ours` is our run to compare a peer's with, or the comparison in words."""
    ratio = f"{run.seconds / ours.seconds:.1f}x faster" if isinstance(ours, Run) else ours or ""
    cells = [task, contender, f"{run.seconds:.2f} s", ratio, byte_size(run.memory), agreement]
    return "| " + " | ".join(cells) + " |"


def agreed(error: float, limit: float, what: str) -> str:
    """A timing means nothing if the answers differ, so that is flagged and fails the command."""
    if error <= limit:
        return f"{what} {error:.0e}"
    DISAGREEMENTS.append(what)
    return f"DIFFERENT: {what} {error:.1e}, more than {limit:.0e}"


def exit_if_answers_differed() -> None:
    if DISAGREEMENTS:
        raise SystemExit(f"{len(DISAGREEMENTS)} of the answers differ by more than they may.")
