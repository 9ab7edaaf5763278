"""Cuts and statistics over the catalogs of a whole set."""

import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, alike
from benchmarks.s3_server import COPIED_RUNS
from camels_lake.schema.halos import CATALOG_KINDS

RUNS, DISTINCT, ROWS, PIECES = 1024, 32, 100_000, 16
FIELDS = ["Group_M_Crit200", "Group_R_Crit200", "GroupPos"]
# The first row of each row group. Polars is quickest with few groups, and DuckDB with the massive
# halos in a group of their own. More groups slow both, since each adds to a file's footer.
_ROW_GROUPS = {"whole": [0], "split": [0, 4096]}
_PARQUET_PEERS = {"Polars": "parquet_polars", "DuckDB": "parquet_duckdb"}
_ALL = f"{RUNS:,} catalogs"
_CUT = "select {run} as run, {id} as id, Group_M_Crit200, Group_R_Crit200, {xyz} from halos where "
_BY_RUN = "select {run} as run, count(*) as n, avg(Group_M_Crit200) as mean from halos "
_QUERIES = [
    ("mass cut", _CUT + "Group_M_Crit200 > 1e13{float}", RUNS),
    ("cut on an unsorted column", _CUT + "Group_R_Crit200 > 49.98046875{float}", RUNS),
    ("mass cut and group-by", _BY_RUN + "where Group_M_Crit200 > 1e13{float} group by 1", RUNS),
    ("group-by of all rows", _BY_RUN + "group by 1", RUNS),
    ("group-by of all rows", _BY_RUN + "group by 1", RUNS // 8),
]
_IN_LAKE = {
    "run": "run",
    "id": "id",
    "xyz": "GroupPos_x x, GroupPos_y y, GroupPos_z z",
    "float": "",
}
# The peer groups by a number, and its thresholds have the columns' own type. Both are quicker.
_IN_PARQUET = {
    "run": "file_index",
    "id": "file_row_number",
    "xyz": "GroupPos_0 x, GroupPos_1 y, GroupPos_2 z",
    "float": "::float",
}
_HEADER = {"Time": 1.0, "Redshift": 0.0, "BoxSize": 5e4, "Omega0": 0.3, "HubbleParam": 0.6711}


def _tables(rng: np.random.Generator) -> dict[str, dict[str, np.ndarray]]:
    """TNG's columns filled with noise, but masses as in a 50 Mpc/h box: 40 halos above 1e13."""
    tables = {
        CATALOG_KINDS[kind].tables[0]: {
            name: rng.uniform(1, 5e4, (ROWS, field.width)).squeeze().astype(field.dtype)
            for name, field in CATALOG_KINDS[kind].fields.items()
        }
        for kind in ("halos", "subhalos")
    }
    mass = np.sort(0.17 * rng.random(ROWS) ** (-1 / 0.9))[::-1].clip(max=1e5)
    groups = tables["Group"]
    groups["GroupMass"], groups["GroupLen"] = mass.astype("f4"), (mass * 200).astype("i4")
    groups["GroupLenType"][:, 1] = mass * 150
    groups["GroupLenType"][:, 2] = groups["GroupMassType"][:, 2] = 0  # or it would be a zoom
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


def _parquet_set(arena: Arena, layout: str) -> Path:
    """The same halos in one Parquet file a run, linked as the source's files are.

    The columns are in the units of the answer, and uncompressed, which reads fastest.
    """
    folder = arena.work / f"parquet-{layout}"
    if (folder / "ready").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    lake, starts = cl.open_lake(catalog_set(arena)[1], cache=False), _ROW_GROUPS[layout]
    paths = [folder / f"{run:04d}.parquet" for run in range(RUNS)]
    for run, path in enumerate(paths[:DISTINCT]):
        halos = lake.sel(run=f"SB35_{run}").box().catalog("halos")
        columns = {
            f"{name}_{component}" if field.ndim > 1 else name: values
            for name, field in halos.items()
            for component, values in enumerate(np.atleast_2d(field.values.T))
        }
        table = pa.table(columns)
        settings = {"compression": "none", "use_dictionary": False, "store_schema": False}
        with pq.ParquetWriter(path, table.schema, **settings) as writer:
            for start, stop in itertools.pairwise([*starts, ROWS]):
                writer.write_table(table[start:stop])
    for run in range(DISTINCT, RUNS):
        os.link(paths[run % DISTINCT], paths[run])
    (folder / "ready").touch()
    return folder


def _cut(arena: Arena, runs: int, least: float) -> Row:
    source, lake = catalog_set(arena)
    options = {"fields": FIELDS, "runs": runs, "least": least}
    ours = arena.run("ours", "cut", lake=lake, **options)
    peer = arena.run("catalog_h5py", "cut", catalogs=source, **options)
    feature = f"Catalog cut, {len(ours.answer['id']):,} rows"
    return Row(feature, ours, "h5py", peer, alike(ours, peer), f"{runs:,} catalogs")


def cut(arena: Arena) -> Iterator[Row]:
    yield _cut(arena, COPIED_RUNS if arena.way == "s3" else RUNS, 1e13)


def other_cuts(arena: Arena) -> Iterator[Row]:
    yield _cut(arena, RUNS // 8, 1e13)
    yield _cut(arena, RUNS, 1e11)


def against_parquet(arena: Arena) -> Iterator[Row]:
    """Each peer's time is that of the row groups which suit it best.

    Masses fall along a catalog, while the radii here are in random order. Both cuts keep about 40
    halos of each run.
    """
    _, lake = catalog_set(arena)
    layouts = [_parquet_set(arena, layout) for layout in _ROW_GROUPS]
    columns = {name: [name] for name in FIELDS} | {"GroupPos": [f"GroupPos_{n}" for n in range(3)]}
    cuts = {"Mass cut": (FIELDS[0], 1e13), "Cut on an unsorted column": (FIELDS[1], 49.98046875)}
    for feature, (by, least) in cuts.items():
        ours = arena.run("ours", "cut", lake=lake, fields=FIELDS, runs=RUNS, by=by, least=least)
        options = {"columns": columns, "by": by, "least": least, "rows": ROWS}
        for name, contender in _PARQUET_PEERS.items():
            tries = [arena.run(contender, "cut", catalogs=path, **options) for path in layouts]
            peer = min(tries, key=lambda run: run.seconds)
            label = f"{feature}, {len(ours.answer['id']):,} rows"
            yield Row(label, ours, f"{name} on Parquet", peer, alike(ours, peer), _ALL)


def sql(arena: Arena) -> Iterator[Row]:
    """The same queries on the lake and on Parquet, where the better layout of row groups counts.

    The last row repeats the one before on an eighth of the catalogs, to show that memory is flat.
    """
    _, lake = catalog_set(arena)
    layouts = [_parquet_set(arena, layout) for layout in _ROW_GROUPS]
    for feature, query, runs in _QUERIES:
        ours = arena.run("ours", "sql", lake=lake, query=query.format_map(_IN_LAKE), runs=runs)
        options = {"query": query.format_map(_IN_PARQUET), "runs": runs}
        tries = [arena.run("parquet_duckdb", "sql", catalogs=path, **options) for path in layouts]
        peer = min(tries, key=lambda run: run.seconds)
        agreement = alike(ours, peer, 1e-9)  # sums are taken in another order
        yield Row(
            f"SQL: {feature}", ours, "DuckDB on Parquet", peer, agreement, f"{runs:,} catalogs"
        )


def mass_functions(arena: Arena) -> Iterator[Row]:
    source, lake = catalog_set(arena)
    shutil.rmtree(cache := arena.work / "cache-catalogs", ignore_errors=True)
    peer = arena.run(
        "catalog_h5py", "of_each_run", catalogs=source, runs=RUNS, statistic="mass_function"
    )
    for feature, place in (("Mass functions", False), ("Mass functions, cached", cache)):
        options = {"statistic": "halo_mass_function", "cache": place}
        ours = arena.run("ours", "applied", lake=lake, repeats=arena.repeats + 1, **options)
        yield Row(feature, ours, "h5py, NumPy", peer, alike(ours, peer, 1e-9), _ALL)


def relations(arena: Arena) -> Iterator[Row]:
    source, lake = catalog_set(arena)
    options = {"kind": "halos", "x": FIELDS[0], "y": FIELDS[1], "limits": (1e10, 1e13)}
    ours = arena.run("ours", "applied", lake=lake, statistic="relation", **options)
    peer = arena.run(
        "catalog_h5py", "of_each_run", catalogs=source, runs=RUNS, statistic="relation"
    )
    yield Row("Median relations", ours, "h5py, NumPy", peer, alike(ours, peer, 1e-6), _ALL)
