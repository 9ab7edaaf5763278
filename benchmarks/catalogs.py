"""A cut over the catalogs of a whole set."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena, agreed, row
from camels_lake.schema.halos import KINDS

RUNS, DISTINCT, ROWS, PIECES = 1024, 32, 100_000, 16
FIELDS = ["Group_M_Crit200", "Group_R_Crit200", "GroupPos"]
_HEADER = {"Time": 1.0, "Redshift": 0.0, "BoxSize": 5e4, "Omega0": 0.3, "HubbleParam": 0.6711}


def _tables(rng: np.random.Generator) -> dict[str, dict[str, np.ndarray]]:
    """TNG's columns filled with noise, but masses as in a 50 Mpc/h box: 40 halos above 1e13."""
    tables = {
        KINDS[kind].tables[0]: {
            name: rng.uniform(1, 5e4, (ROWS, field.width)).squeeze().astype(field.dtype)
            for name, field in KINDS[kind].fields.items()
        }
        for kind in ("halos", "subhalos")
    }
    mass = np.sort(0.17 * rng.random(ROWS) ** (-1 / 0.9))[::-1].clip(max=1e5)
    groups = tables["Group"]
    groups["GroupMass"], groups["GroupLen"] = mass.astype("f4"), (mass * 200).astype("i4")
    groups["GroupLenType"][:, 1] = mass * 150
    groups["Group_M_Crit200"] = (mass * rng.lognormal(-0.2, 0.15, ROWS)).astype("f4")
    return tables


def _write(folder: Path, tables: dict[str, dict[str, np.ndarray]]) -> None:
    # Arepo gives each piece a like share of the particles, so the first hold few groups.
    particles = tables["Group"]["GroupLen"].cumsum()
    edges = [0, *particles.searchsorted(np.arange(1, PIECES) * particles[-1] / PIECES), ROWS]
    for piece, (start, stop) in enumerate(zip(edges, edges[1:], strict=False)):  # noqa: RUF007
        with h5py.File(folder / f"groups_090.{piece}.hdf5", "w") as file:
            counts = {"ThisFile": stop - start, "Total": ROWS}
            stated = {f"N{w}groups_{end}": n for w in ("", "sub") for end, n in counts.items()}
            file.create_group("Header").attrs.update(_HEADER | stated | {"NumFiles": PIECES})
            for group, size in (("Config", 98), ("Parameters", 151)):
                file.create_group(group).attrs.update({f"Setting{n}": 1.0 for n in range(size)})
            for table, fields in tables.items():
                group = file.create_group(table)
                for name, values in fields.items() if stop > start else ():
                    group[name] = values[start:stop]


def catalog_set(arena: Arena) -> tuple[Path, Path]:
    """The source and its lake. Runs are hard links to a few catalogs, or they would take 94 GB."""
    source, lake = arena.work / "source-catalogs", arena.work / "lake-catalogs"
    runs = source / "FOF_Subfind/IllustrisTNG/L50n512/SB35"
    for run in range(0 if (source / "ready").exists() else RUNS):
        folder = runs / f"SB35_{run}/groups_090"
        folder.mkdir(parents=True)
        if run < DISTINCT:
            _write(folder, _tables(np.random.default_rng(run)))
        for path in (
            (runs / f"SB35_{run % DISTINCT}/groups_090").iterdir() if run >= DISTINCT else ()
        ):
            os.link(path, folder / path.name)
    (source / "ready").touch()
    cl.ingest(source, lake, progress=False)
    return source, lake


def cuts(arena: Arena) -> Iterator[str]:
    source, lake = catalog_set(arena)
    for runs, least in ((RUNS, 1e13), (RUNS // 8, 1e13), (RUNS, 1e11)):
        task, options = f"{runs:,} runs, above {least:.0e}", {"runs": runs, "least": least}
        ours = arena.run("catalog_ours", "cut", lake=lake, fields=FIELDS, **options)
        yield row(task, "camels_lake", ours, None, f"{len(ours.answer[FIELDS[0]]):,} halos")
        peer = arena.run("catalog_h5py", "cut", catalogs=source, fields=FIELDS, **options)
        same = all(np.array_equal(ours.answer[name], peer.answer[name]) for name in peer.answer)
        yield row(task, "h5py, two processes", peer, ours, agreed(not same, 0, "rows differing:"))


def mass_functions(arena: Arena) -> Iterator[str]:
    source, lake = catalog_set(arena)
    task, results = f"{RUNS:,} halo mass functions", arena.work / "cache-catalogs"
    shutil.rmtree(results, ignore_errors=True)
    ours = arena.run("catalog_ours", "mass_functions", lake=lake, cache=False)
    yield row(task, "camels_lake", ours)
    peer = arena.run("catalog_h5py", "mass_functions", catalogs=source, runs=RUNS)
    arena.run("catalog_ours", "mass_functions", repeats=1, lake=lake, cache=results)
    cached = arena.run("catalog_ours", "mass_functions", lake=lake, cache=results)
    expected = peer.answer["dn_dM"]
    for name, run in (("h5py, two processes", ours), ("h5py, against our cache", cached)):
        if run is cached:
            yield row(task, "camels_lake, from the cache", cached)
        error = np.abs(run.answer["dn_dM"] - expected) / np.where(expected, expected, 1e-300)
        yield row(task, name, peer, run, agreed(error.max(), 1e-9, "largest relative difference"))
