"""The release's folder tree, filled from the model."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from camels_lake.errors import UsageError, check_choice
from camels_lake.schema.fields import WIND_MARKER
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.schema.suites import RELEASE, nbody_name, twin_names
from camels_lake.synthetic.cosmology import MPC, Cosmology
from camels_lake.synthetic.epoch import Epoch, output_time
from camels_lake.synthetic.galaxies import Galaxies
from camels_lake.synthetic.halos import Halos
from camels_lake.synthetic.hdf5 import write_hydro, write_twin
from camels_lake.synthetic.lattice import Lattice
from camels_lake.synthetic.matter import TRACERS
from camels_lake.synthetic.runs import check_integer, run_parameters, set_of, write_table
from camels_lake.synthetic.snapshot import FIELDS, hydro_populations, nbody_population

SUITE = "IllustrisTNG"

_MARKER = "SYNTHETIC.txt"


def write_archive(
    root: str | os.PathLike[str],
    *,
    runs: str | Iterable[str] = ("CV_0",),
    snapshots: int | Iterable[int] = (90,),
    particles: int = 32,
    box_size: float = 50.0,
    volume: str = "L50n512",
    pieces: int = 4,
    twins: bool = True,
    tracers: bool = True,
    fields: str | Iterable[str] | None = None,
    seed: int = 0,
) -> None:
    """Write synthetic IllustrisTNG snapshots and their parameter tables under `root/Sims`.

    A run's values depend only on its name, `particles`, `box_size` and `seed`. In an earlier
    synthetic archive, the same snapshots are replaced and the others are kept. Any other folder
    that already holds this volume is refused.

    Parameters
    ----------
    runs
        Names as in the release: `SB35_17`, `CV_0`, `1P_p3_n1`.
    snapshots
        Numbers from 0 (z = 15) to 90 (z = 0).
    particles
        Dark-matter particles per side; at least 4.
    box_size
        In comoving Mpc/h. `volume` is only the folder's name.
    pieces
        Files per hydro snapshot.
    twins, tracers
        Whether to write the N-body twins, and the tracers of the hydro runs.
    fields
        The fields to write besides `Coordinates` and `GFM_StellarFormationTime`. Default: all.
    """
    parameters = {run: run_parameters(run, seed) for run in _as_list(runs)}
    numbers = _as_list(snapshots)
    named = FIELDS if fields is None else _as_list(fields)
    if not parameters or not numbers:
        raise UsageError("A synthetic archive needs at least one run and one snapshot.")
    for number in numbers:
        check_integer("A snapshot number", number, 0, len(SCALE_FACTORS) - 1)
    for field in named:
        check_choice("field", field, FIELDS)
    check_integer("particles", particles, 4)
    check_integer("pieces", pieces, 1)
    if not isinstance(box_size, Real) or not 0 < float(box_size) < math.inf:
        raise UsageError(f"box_size must be a positive length in Mpc/h, not {box_size!r}.")
    if not isinstance(volume, str) or not volume.replace("_", "").isalnum():
        raise UsageError(f"volume must be a folder name such as 'L50n512', not {volume!r}.")

    wanted = frozenset(["Coordinates", WIND_MARKER, *TRACERS, *named])
    archive = _Archive(Path(root), volume, pieces, twins, tracers, wanted)
    archive.mark_as_synthetic()
    archive.write_tables(parameters, seed)

    # Runs that differ in astrophysics alone share their halos and their twin.
    families: dict[tuple[Cosmology, int], dict[str, dict[str, float]]] = defaultdict(dict)
    for run, values in parameters.items():
        families[Cosmology.of(values), int(values["seed"])][run] = values
    for (cosmology, phases), family in families.items():
        halos = Halos(Lattice(cosmology, int(particles), float(box_size) * MPC, phases))
        for number in dict.fromkeys(numbers):
            archive.write_snapshots(Epoch(halos, output_time(number, phases)), number, family)
        del halos  # or two full-size boxes would be in memory at once


@dataclass(frozen=True)
class _Archive:
    root: Path
    volume: str
    pieces: int
    twins: bool
    tracers: bool
    fields: frozenset[str]

    def mark_as_synthetic(self) -> None:
        """The files have the release's own names, so they must never land on a real copy of it."""
        for suite in (SUITE, nbody_name(SUITE)):
            folder = self.root / "Sims" / suite / self.volume
            if folder.exists() and not (self.root / _MARKER).exists():
                raise UsageError(
                    f"{folder} exists and may hold real data, since {self.root} has no {_MARKER}. "
                    "Write the synthetic archive to another folder."
                )
        self.root.mkdir(parents=True, exist_ok=True)
        (self.root / _MARKER).write_text("Made up by camels_lake.synthetic; not CAMELS data.\n")

    def write_tables(self, runs: Iterable[str], seed: int) -> None:
        sets: dict[str, set[str]] = defaultdict(set)
        for run in runs:
            sets[set_of(run)] |= {run, _twin_of(run)}
        for name, rows in sets.items():
            table = f"CosmoAstroSeed_{SUITE}_{self.volume}_{name}.txt"
            write_table(self.root / "Sims" / SUITE / self.volume / name / table, rows, seed)

    def write_snapshots(self, epoch: Epoch, number: int, runs: dict[str, dict[str, float]]) -> None:
        for run, parameters in runs.items():
            paths = self._prepare(SUITE, run, number, self.pieces)
            populations = hydro_populations(Galaxies(epoch, parameters), tracers=self.tracers)
            write_hydro(paths, epoch, populations, self.fields)
            del populations
        for twin in {_twin_of(run) for run in runs if self.twins}:
            (path,) = self._prepare(nbody_name(SUITE), twin, number, pieces=1)
            write_twin(path, epoch, nbody_population(epoch), self.fields)

    def _prepare(self, suite: str, run: str, number: int, pieces: int) -> list[Path]:
        """The paths of a snapshot's pieces, with any earlier version of it removed."""
        folder = self.root / "Sims" / suite / self.volume / set_of(run) / run
        stem = f"snapshot_{number:03}"
        whole, snapdir = folder / f"{stem}.hdf5", folder / f"snapdir_{number:03}"
        for earlier in [whole, *snapdir.glob(f"{stem}.*.hdf5")]:
            earlier.unlink(missing_ok=True)
        with suppress(OSError):  # absent, or not empty
            snapdir.rmdir()
        paths = [whole] if pieces == 1 else [snapdir / f"{stem}.{k}.hdf5" for k in range(pieces)]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        return paths


def _twin_of(run: str) -> str:
    return twin_names(run, set_of(run), [RELEASE.one_parameter.fiducial])[0]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
