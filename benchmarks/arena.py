"""The files that everyone works on, and running one contender in a process of its own."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import camels_lake as cl
from benchmarks.environments import python_for
from benchmarks.report import Run
from benchmarks.s3_server import copy_of
from benchmarks.shapes import Shape

WAYS = {
    "threads": "",
    "cold": "cold disk",
    "cli": "command line",
    "cluster": "on `cl.cluster()`",
    "s3": "from S3",
}


@dataclass
class Arena:
    work: Path
    shape: Shape
    repeats: int = 3
    way: str = "threads"

    @property
    def particles(self) -> int:
        return self.shape.particles

    @cached_property
    def source(self) -> Path:
        return self.synthetic("source", "snapshot")

    @cached_property
    def catalog(self) -> Path:
        return self.synthetic("catalog", "subfind")

    @cached_property
    def snapshots(self) -> list[Path]:
        """The folder of each. A peer takes one at a time, or one on each core."""
        return sorted({path.parent for path in self.source.rglob("*.hdf5")})

    def synthetic(self, folder: str, product: str) -> Path:
        """One product of the boxes, in a folder of its own."""
        root = self.work / f"{folder}-{self.shape.name}"
        if not (root / "ready").exists():
            self.shape.write(root, product)
            (root / "ready").touch()
        return root

    @cached_property
    def lake(self) -> Path:
        lake = self.work / f"lake-{self.shape.name}"
        cl.ingest(self.source, lake, progress=False)
        return lake

    @cached_property
    def lake_with_halos(self) -> Path:
        cl.ingest(self.catalog, self.lake, progress=False)
        return self.lake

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
        repeats, is_ours = repeats or self.repeats, contender == "ours"
        if repeats == 1 and not is_ours and {"source", "each"} & options.keys():
            _read_through(self.source)  # a peer that is too slow to repeat still starts warm
        if self.way == "s3":  # a peer's snapshots stay on the disk
            options |= {word: copy_of(options[word]) for word in {"lake", "catalogs"} & {*options}}
        if self.way == "cli":
            return self._as_command(
                "ours_cli" if is_ours else contender, job, options, repeats, memory
            )
        return self._run(contender, job, options, repeats, memory)[0]

    def _as_command(
        self, contender: str, job: str, options: dict, repeats: int, memory: str
    ) -> Run:
        """Each try is a new process, timed whole and then again with its imports made beforehand.

        Beside a command, a peer is a script. Both times include compiling or loading kernels.
        """
        wholes = [self._run(contender, job, options, 1, memory) for _ in range(repeats)]
        options = options | {"imports": self.work / "modules.txt"}
        tries = [self._run(contender, job, options, 1, memory)[0] for _ in range(repeats)]
        return wholes[0][0]._replace(
            seconds=min(run.seconds for run in tries),
            with_imports=min(whole for _, whole in wholes),
        )

    def _run(
        self, contender: str, job: str, options: dict, repeats: int, memory: str
    ) -> tuple[Run, float]:
        """Also the seconds of the whole process, but for checking its answer."""
        answer, output = self.work / "answer.npz", self.work / "output"
        request = {"job": job, "options": options, "repeats": repeats, "way": self.way}
        request |= {"answer": answer, "output": output}
        script = Path(__file__).parent / "contenders" / f"{contender}.py"
        command = [python_for(contender, self.work), script, json.dumps(request, default=str)]
        quiet = os.environ | {"PYTHONWARNINGS": "ignore", "CAMELS_LAKE_MEMORY": memory}
        start = time.time()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=quiet)
        shutil.rmtree(output, ignore_errors=True)
        with np.load(answer) as saved:
            arrays = dict(saved)
        (self.work / "modules.txt").write_text("\n".join(arrays.pop("modules")))
        whole = float(arrays.pop("ended")) - start
        return Run(float(arrays.pop("seconds")), int(arrays.pop("memory")), arrays), whole


def _read_through(root: Path) -> None:
    for path in root.rglob("*.hdf5"):
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
