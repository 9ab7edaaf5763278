"""The release's small text files, once they are in a lake, against parsing them again."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, alike
from camels_lake.kernels.spectra.modes import mode_bins

SPECTRA, LOGS, STEPS = 1024, 64, 50_000
_HEADING = "#Name Omega0 HubbleParam\n"
_RUNS = "IllustrisTNG/L50n512/SB35"


def _write(root: Path) -> None:
    random, k = np.random.default_rng(0), mode_bins(1024).mean_n * 2 * np.pi / 50
    for run in range(SPECTRA):
        (folder := root / f"Pk/{_RUNS}/SB35_{run}").mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / "Pk_m_z=0.00.txt", np.transpose([k, random.lognormal(5 - np.log(k))]))
    for run in range(LOGS):
        (folder := root / f"Sims/{_RUNS}/SB35_{run}").mkdir(parents=True, exist_ok=True)
        columns = [np.geomspace(1 / 128, 1, STEPS), *random.lognormal(size=(5, STEPS))]
        np.savetxt(folder / "sfr.txt", np.transpose(columns), "%14e")
    (tables := root / f"Sims/{_RUNS}").mkdir(parents=True, exist_ok=True)
    rows = "".join(f"SB35_{run} 0.3 0.6711\n" for run in range(SPECTRA))
    (tables / "CosmoAstroSeed_IllustrisTNG_L50n512_SB35.txt").write_text(_HEADING + rows)
    (root / "ready").touch()


def published(arena: Arena) -> Iterator[Row]:
    source, lake = arena.work / "source-text", arena.work / "lake-text"
    if not (source / "ready").exists():
        _write(source)
    cl.ingest(source, lake, progress=False)
    ours = arena.run("ours", "spectrum", lake=lake, published=True)
    peer = arena.run("text_numpy", "spectra", folder=source / "Pk" / _RUNS, runs=SPECTRA)
    data = f"{SPECTRA:,} runs"
    yield Row("Published spectra", ours, "`loadtxt`", peer, alike(ours, peer, 1e-12), data)
    ours = arena.run("ours", "star_formation_logs", lake=lake, runs=LOGS)
    peer = arena.run("text_numpy", "logs", folder=source / "Sims" / _RUNS, runs=LOGS)
    data = f"{LOGS} logs of {STEPS:,} steps"
    yield Row("Star-formation histories", ours, "`loadtxt`", peer, alike(ours, peer, 1e-9), data)
