"""Converting every field of one snapshot."""

from collections.abc import Iterator

from benchmarks.arena import Arena, Run, row


def conversion(arena: Arena) -> Iterator[str]:
    source_bytes = sum(path.stat().st_size for path in arena.source.rglob("*.hdf5"))

    def size(run: Run) -> str:
        return f"{run.answer['bytes'] / source_bytes:.3f}x the source's size"

    ours = arena.run("ours", "conversion", source=arena.source)
    yield row("all fields", "camels_lake", ours, None, size(ours))
    plain = arena.run("plain", "conversion", source=arena.source)
    if plain.answer["checksum"] != ours.answer["checksum"]:
        raise SystemExit("The two stores hold different values.")
    yield row("all fields", "h5py, dask.array, to_zarr", plain, ours, f"same values, {size(plain)}")
