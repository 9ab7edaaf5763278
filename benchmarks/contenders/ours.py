"""camels_lake, through its public interface, with the result cache off."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from clock import OUTPUT, compete, store_summary

import camels_lake as cl


def spectrum(lake: str, **options: object) -> dict:
    power = cl.open_lake(lake, cache=False).power_spectrum(**options).squeeze().compute()
    return {"power": power.values, "modes": power.modes.values}


def first_spectrum(source: str, mesh: int) -> dict:
    cl.ingest(source, OUTPUT, fields="mass", progress=False)
    return spectrum(str(OUTPUT), mesh=mesh)


def radii(lake: str) -> Callable:
    box = cl.open_lake(lake, cache=False).box()
    values = box.radii("dm", units="code").values
    return lambda: {"radii": values[np.argsort(box.particles("dm", []).source_row.values)]}


def _with_radii(lake: str, radii_in: str | None) -> cl.Lake:
    """With `radii_in`, that folder caches the radii. All else is removed from it first."""
    if radii_in:
        shutil.rmtree(Path(radii_in, "results", "large", "final"), ignore_errors=True)
        for entry in Path(radii_in).glob("results/*/*.msgpack"):
            if b"radii" not in entry.read_bytes():  # a small map is inside its entry
                entry.unlink()
    return cl.open_lake(lake, cache=radii_in or False)


def maps(lake: str, radii_in: str | None = None, **options: object) -> dict:
    result = _with_radii(lake, radii_in).maps(**options).squeeze().compute()
    return {name: array.values for name, array in result.items()}


def of_halos(lake: str, statistic: str, radii_in: str | None = None, **options: object) -> dict:
    result = _with_radii(lake, radii_in).apply(getattr(cl.stats, statistic), **options).compute()
    return {name: array.values for name, array in result.items()}


def main_branches(lake: str, kind: str, field: str, ids: list[int]) -> Callable:
    trees = cl.open_lake(lake, cache=False).sel(run="CV_0", snapshot=90).trees(kind)
    masses = trees.main_branch(ids, field, units="code")[field]
    return lambda: {"masses": masses.reindex(snapshot=range(91)).values}


def ingestion(source: str) -> dict:
    return {"bytes": cl.ingest(source, OUTPUT, progress=False).total("bytes_written")}


def conversion(source: str) -> Callable:
    ingestion(source)
    return lambda: store_summary(OUTPUT, leave_out=("source_row", "cell_offsets"))


compete(globals())
