"""camels_lake, through its public interface, with the result cache off unless it is given."""

import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import xarray as xr
from clock import OUTPUT, REQUEST, compete, in_order_of_runs, store_summary

import camels_lake as cl


def _opened(lake: str, cache: str | bool = False, radii_in: str | None = None) -> cl.Lake:
    """With `radii_in`, that folder caches the radii. All else is removed from it first."""
    if radii_in:
        for folder in Path(radii_in).glob("cache/large/final-*"):
            shutil.rmtree(folder)
        for entry in Path(radii_in).glob("cache/*/*.msgpack"):
            if b", version " in entry.read_bytes():  # which radii do not have
                entry.unlink()
    return cl.open_lake(lake, cache=radii_in or cache)


def _arrays(lazy: xr.DataArray | xr.Dataset) -> dict:
    result = lazy.compute().squeeze()
    named = result.items() if isinstance(result, xr.Dataset) else [("value", result)]
    return {name: array.values for name, array in named}


def spectrum(lake: str, published: bool = False, **options: object) -> dict:
    power = _opened(lake).power_spectrum(published=published, **options).compute().squeeze()
    modes = {} if published else {"modes": power.modes.values}
    return {"power": power.values, "has_multipoles": "ell" in power.dims} | modes


def first_spectrum(source: str, mesh: int) -> dict:
    cl.ingest(source, OUTPUT, fields="mass", progress=False)
    return spectrum(str(OUTPUT), mesh=mesh)


def bispectrum(lake: str, **options: object) -> dict:
    result = _opened(lake).apply(cl.stats.bispectrum, **options).compute().squeeze()
    return {name: result[name].values for name in ("B", "Q", "k1", "k2", "k3", "triangles")}


def mesh_spectra(path: str) -> dict:
    power = cl.stats.mesh_spectrum(path, size=25, ndim=np.load(path, mmap_mode="r").ndim - 1)
    return {"power": power.values, "k": power.k.values, "modes": power.modes.values}


def mesh_pdfs(path: str, edges: list[float]) -> dict:
    return {"pdf": cl.stats.mesh_pdf(path, bins=edges, ndim=2).values}


def compared_meshes(model: str, truth: str, edges: list[float]) -> dict:
    result = cl.stats.compare_meshes(model, truth, size=25, ndim=2, bins=edges)
    resolved = result.isel(k=~result.beyond_nyquist)
    return _arrays(resolved.assign(correlation=1 + resolved.correlation))


def radii(lake: str) -> Callable:
    box = _opened(lake).box()
    values = box.radii("dm", units="code").values
    return lambda: {"radii": values[np.argsort(box.particles("dm", []).source_row.values)]}


def maps(lake: str, radii_in: str | None = None, **options: object) -> dict:
    return _arrays(_opened(lake, radii_in=radii_in).maps(**options))


def grid(lake: str, pixels: int) -> dict:
    return _arrays(_opened(lake).grids("Mtot", pixels, "cic"))


def hot_fraction(box: cl.Box) -> float:
    """As in the tutorial."""
    hot = total = 0.0
    for gas in box.blocks("gas", ["Masses", "Temperature"]):
        hot += float(gas.Masses[gas.Temperature > 1e6].sum())
        total += float(gas.Masses.sum())
    return hot / total


def applied(
    lake: str, statistic: str, cache: str | bool = False, radii_in: str = "", **options: object
) -> dict:
    function = hot_fraction if statistic == "hot_fraction" else getattr(cl.stats, statistic)
    return _arrays(_opened(lake, cache, radii_in).apply(function, **options))


def forest(lake: str, positions_in: str, **options: object) -> dict:
    return applied(lake, "lyman_alpha", positions=np.load(positions_in), **options)


def star_formation_logs(lake: str, runs: int) -> dict:
    chosen = _opened(lake).sel(run=slice("SB35_0", f"SB35_{runs - 1}"))
    return _arrays(chosen.apply(cl.stats.star_formation_rate_density))


def whole_field(lake: str) -> Callable:
    positions = _opened(lake).particles("gas", "Coordinates", units="code").Coordinates.values
    return lambda: {"sums": positions.sum(axis=0)}


def cutout(lake: str, fields: list[str], **place: object) -> Callable:
    gas = _opened(lake).particles("gas", fields, units="code", **place).compute()
    return lambda: _arrays(gas.sortby("source_row"))


def cut(lake: str, fields: list[str], runs: int, least: float, by: str = "") -> dict:
    chosen = _opened(lake).sel(run=slice("SB35_0", f"SB35_{runs - 1}"), z=0)
    table = chosen.catalog("halos", fields, f"{by or fields[0]} > {least}").compute()
    return {name: table[name].values for name in [*fields, "id"]}


def sql(lake: str, query: str, runs: int) -> Callable:
    chosen = _opened(lake).sel(run=slice("SB35_0", f"SB35_{runs - 1}"), z=0)
    table = chosen.sql(query).fetchnumpy()
    return lambda: in_order_of_runs(table)


def main_branches(lake: str, kind: str, field: str, ids: list[int]) -> Callable:
    trees = _opened(lake).sel(run="CV_0", snapshot=90).trees(kind)
    masses = trees.main_branch(ids, field, units="code")[field]
    return lambda: {"masses": masses.reindex(snapshot=range(91)).values}


def by_id(lake: str, snapshot: int, ids: str, fields: list[str]) -> dict:
    box = _opened(lake).sel(snapshot=snapshot).box()
    return _arrays(box.particles("dm", fields, ids=np.load(ids), units="code"))


def face_on(lake: str, snapshot: int, **options: object) -> dict:
    return _arrays(_opened(lake).sel(snapshot=snapshot).apply(cl.stats.stamps, **options))


def followed_sums(lake: str, snapshot: int, halos: int) -> dict:
    last = _opened(lake).sel(snapshot=snapshot)
    start = last.catalog("halos", []).isel(row=slice(halos))
    return {"total": last.trees("sublink").follow(start, cl.stats.aperture_sum).total.values}


def followed_particles(lake: str, snapshot: int, halos: list[int]) -> Callable:
    last = _opened(lake).sel(snapshot=snapshot)
    start = last.catalog("halos", []).isel(row=halos)
    dm = last.trees("sublink").follow(start, "dm", units="code")
    positions = dm.Coordinates.values
    return lambda: {"Coordinates": positions[dm.particle_id.values.argsort()]}


def ingestion(source: str, **choice: object) -> dict:
    return {"bytes": cl.ingest(source, OUTPUT, progress=False, **choice).total("bytes_written")}


def conversion(source: str) -> Callable:
    ingestion(source)
    return lambda: store_summary(OUTPUT, leave_out=("source_row", "cell_offsets"))


def verification(lake: str) -> dict:
    cl.verify(lake, progress=False)
    return {}


def catalog_conversion(source: str, runs: int) -> Callable:
    ingestion(source, run=slice("SB35_0", f"SB35_{runs - 1}"))
    return lambda: {
        "values": _opened(OUTPUT).catalog("subhalos", units="code").SubhaloPos.values[:, 2]
    }


def hlist_ingestion(source: str) -> Callable:
    ingestion(source)

    def sums() -> dict:
        halos = _opened(OUTPUT).catalog("rockstar", units="code").compute()
        names = ["scale", "id", *list(halos)[1:]]
        return {"sums": [halos[name].values.sum(dtype=float) for name in names]}

    return sums


with cl.cluster() if REQUEST["way"] == "cluster" else nullcontext():
    compete(globals())
