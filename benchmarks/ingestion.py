"""Converting every field, until it is on disk."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import h5py

from benchmarks.arena import Arena
from benchmarks.catalogs import catalog_set
from benchmarks.report import Row, Run, agreed, alike

_CATALOGS = 16


def conversion(arena: Arena) -> Iterator[Row]:
    source_bytes = sum(path.stat().st_size for path in arena.source.rglob("*.hdf5"))

    def size(run: Run) -> str:
        return f"{run.answer['bytes'] / source_bytes:.2f}"

    ours = arena.run("ours", "conversion", source=arena.source)
    plain = arena.run("plain", "conversion", source=arena.source, repeats=min(2, arena.repeats))
    same = agreed(plain.answer["checksum"] != ours.answer["checksum"], 0, "values")
    verdict = f"{same}; {size(ours)} / {size(plain)} of the source's size"
    yield Row("Ingesting snapshots", ours, "h5py, Dask, `to_zarr`", plain, verdict)


def verification(arena: Arena) -> Iterator[Row]:
    ours = arena.run("ours", "verification", lake=arena.lake)
    peer = arena.run("plain", "reading", source=arena.source)
    yield Row("`verify`", ours, "h5py, reading everything", peer)


def of_catalogs(arena: Arena) -> Iterator[Row]:
    plain = catalog_set(arena)[0]
    sources = {"": plain, ", gzip": _compressed_copy(plain, arena.work / "source-catalogs-gzip")}
    for storage, source in sources.items():
        ours = arena.run("ours", "catalog_conversion", source=source, runs=_CATALOGS)
        peer = arena.run("plain", "catalog_conversion", source=source, runs=_CATALOGS)
        data = f"{_CATALOGS} catalogs{storage}"
        yield Row("Ingesting Subfind", ours, "h5py, Parquet", peer, alike(ours, peer), data)


def _compressed_copy(source: Path, target: Path) -> Path:
    """Copies of the first catalog, with Arepo's filters and its one chunk for each dataset."""
    if (target / "ready").exists():
        return target
    original = next(source.glob("*/*/*/*/SB35_0/groups_090"))
    first = target / original.relative_to(source)
    first.mkdir(parents=True, exist_ok=True)
    filters = {"shuffle": True, "compression": "gzip", "compression_opts": 9, "fletcher32": True}
    for path in original.iterdir():
        with h5py.File(path) as old, h5py.File(first / path.name, "w") as new:
            for name, group in old.items():
                new.create_group(name).attrs.update(group.attrs)
                for field, values in group.items():
                    new[name].create_dataset(field, data=values, chunks=values.shape, **filters)
    for run in range(1, _CATALOGS):
        shutil.copytree(first, first.parents[1] / f"SB35_{run}" / first.name, dirs_exist_ok=True)
    (target / "ready").touch()
    return target
