"""Pair counts of galaxies, from files to numbers."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, agreed, alike

RUNS, DISTINCT = 1024, 32
GALAXIES = "SubhaloLenType[stars] >= 20"
_FIELD_MESH = 64


def _clustered_positions(rng: np.random.Generator, count: int, size: float) -> np.ndarray:
    """Satellites with isothermal profiles, around halos that follow a log-normal field."""
    k = np.linalg.norm(np.meshgrid(*[np.fft.fftfreq(_FIELD_MESH)] * 3), axis=0)
    field = np.fft.ifftn(np.fft.fftn(rng.normal(size=k.shape)) / np.where(k, k, np.inf)).real
    density = np.exp(1.5 * field.ravel() / field.std())
    cells = rng.choice(len(density), count // 2, p=density / density.sum())
    corners = np.transpose(np.unravel_index(cells, k.shape))
    centrals = (corners + rng.random(corners.shape)) * size / _FIELD_MESH
    masses = (rng.random(len(cells)) ** (-1 / 0.9)).clip(max=count / 4)
    hosts = rng.choice(len(cells), count - len(cells), p=masses / masses.sum())
    directions = rng.normal(size=(len(hosts), 3))
    radii = 0.03 * np.cbrt(masses[hosts]) * rng.random(len(hosts))
    offsets = directions * (radii / np.linalg.norm(directions, axis=1))[:, None]
    return np.concatenate([centrals, centrals[hosts] + offsets]) % size


def _write(path: Path, seed: int, subhalos: int, galaxies: int, size: float) -> None:
    """A catalog in a single file, which is the quickest for h5py, with few columns."""
    rng = np.random.default_rng(seed)
    lengths = np.zeros((subhalos, 6), "i4")
    lengths[:, 1] = 100
    lengths[rng.permutation(subhalos)[:galaxies], 4] = 20
    header = {"Time": 1.0, "Redshift": 0.0, "BoxSize": 1e3 * size, "NumFiles": 1}
    header |= {"Omega0": 0.3, "OmegaLambda": 0.7, "HubbleParam": 0.6711}
    for end in ("ThisFile", "Total"):
        header |= {f"Ngroups_{end}": 1, f"Nsubgroups_{end}": subhalos}
    with h5py.File(path, "w") as file:
        file.create_group("Header").attrs.update(header)
        file["Group/GroupNsubs"] = np.array([subhalos], "i4")
        file["Subhalo/SubhaloPos"] = (1e3 * _clustered_positions(rng, subhalos, size)).astype("f4")
        file["Subhalo/SubhaloLenType"] = lengths
        file["Subhalo/SubhaloVmax"] = rng.uniform(40, 400, subhalos).astype("f4")


def galaxy_catalogs(
    arena: Arena, runs: int, subhalos: int, galaxies: int, size: int
) -> tuple[list[Path], Path]:
    """Each run's file, and the lake of them all. Most runs are hard links to the first few."""
    name = f"galaxies-{runs}-{galaxies}"
    source, lake = arena.work / f"source-{name}", arena.work / f"lake-{name}"
    volume, set_name = {25: ("L25n256", "SB28"), 50: ("L50n512", "SB35")}[size]
    folder = source / "FOF_Subfind/IllustrisTNG" / volume / set_name
    paths = [folder / f"{set_name}_{run}/groups_090.hdf5" for run in range(runs)]
    if not (source / "ready").exists():
        shutil.rmtree(source, ignore_errors=True)
        for run, path in enumerate(paths):
            path.parent.mkdir(parents=True)
            if run < DISTINCT:
                _write(path, run, subhalos, galaxies, size)
            else:
                os.link(paths[run % DISTINCT], path)
        (source / "ready").touch()
    cl.ingest(source, lake, progress=False)
    return paths, lake


def _row(arena: Arena, feature: str, data: str, catalogs: tuple, **options: object) -> Row:
    """Corrfunc is timed in float32, which is quicker, and its counts are compared in float64."""
    paths, lake = catalogs
    ours = arena.run(
        "ours", "applied", lake=lake, statistic="pair_counts", where=GALAXIES, **options
    )
    options |= {"source_folder": paths[0].parents[1], "runs": len(paths)}
    exact = arena.run("corrfunc", "pairs", dtype="f8", repeats=1, **options)
    peer = arena.run("corrfunc", "pairs", dtype="f4", repeats=min(arena.repeats, 2), **options)
    if options.get("multipoles"):  # Corrfunc's come from 100 bins of mu
        found, expected = ours.answer["DD"], exact.answer["DD"]
        error = np.abs((found - expected) / expected[0]).max(axis=1)
        verdict = f"{agreed(error[0], 0, 'counts')}; {agreed(error.max(), 1e-3, 'multipoles')}"
    else:
        verdict = alike(ours, exact, 1e-10 if "weight" in options else 0)
    return Row(feature, ours, "h5py, Corrfunc", peer, verdict, data)


def _edges(top: float) -> list[float]:
    return np.geomspace(0.1, top, 21).tolist()


def of_many_runs(arena: Arena) -> Iterator[Row]:
    """The galaxies are a quarter of the subhalos, and the bins are those of CosmoBench."""
    runs = RUNS if arena.particles >= 256 else DISTINCT
    catalogs, data = (
        galaxy_catalogs(arena, runs, 16_000, 4000, 25),
        f"{runs:,} runs of 4,000 galaxies",
    )
    bins = np.geomspace(0.1, 12, 20).tolist()
    yield _row(arena, "Pair counts to 12 Mpc/h", data, catalogs, bins=bins)


def of_one_catalog(arena: Arena) -> Iterator[Row]:
    count = 300_000 if arena.particles >= 256 else 30_000
    catalogs, data = galaxy_catalogs(arena, 1, count, count, 50), f"{count:,} clustered galaxies"
    for feature, options in {
        "Pair counts to 12 Mpc/h": {"bins": _edges(12)},
        "Pair counts to 1 Mpc/h": {"bins": _edges(1)},
        "Pairs for w_p, to 5 and 10 Mpc/h": {"bins": _edges(5), "pi_max": 10},
        "Weighted pairs to 5 Mpc/h": {"bins": _edges(5), "weight": "SubhaloVmax"},
        "Multipoles to 5 Mpc/h": {"bins": _edges(5), "multipoles": True},
    }.items():
        yield _row(arena, feature, data, catalogs, **options)
