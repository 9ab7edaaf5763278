"""No result depends on how the files, the lake, the memory or the work is divided."""

import sys
from contextlib import ExitStack
from unittest import mock

import dask
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.particles import fields as box_fields
from camels_lake.kernels import blocks
from camels_lake.store import manifest
from camels_lake.store.tables import packed_tables
from tests.helpers import handmade_snapshots
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.small_lakes import VOLUME, ingest_and_open, memory_limit, thread_limit, write_run

HALOS = random_halos(300)
DATA = handmade_snapshots.random_particles(gas=700, dm=900, stars=90, bh=3)
for _fields in DATA.values():  # one cluster holds half of each species, across a corner of the box
    _fields["Coordinates"][::2] = (_fields["Coordinates"][::2] / 40 - 200) % handmade_snapshots.BOX


def results_of(root, pieces):
    """Ingest the test box from so many files, and return the results of many kinds of query."""
    write_run(root, DATA, pieces=pieces)
    folder = product_folder(root / "release", "FOF_Subfind", volume=VOLUME)
    write_catalog(folder, HALOS, pieces=pieces)
    lake = ingest_and_open(root).sel(run="CV_0")
    fields = ["Coordinates", "Masses"]
    lazy = {
        "spectra": lake.power_spectrum(["matter", "stars"], 9, wind=False),
        "maps": lake.maps(["Mtot", "T"], 7, 3, axis=["x", "z"]),
        "grids": lake.grids("Mtot", 5, "cic"),
        "cut": lake.catalog("halos", ["GroupPos"], "GroupMass > 1e12 and id % 3 != 1"),
        "top": lake.catalog("halos", ["GroupMass"], "GroupPos[x] < 9", top=11, by="GroupMass"),
        "sphere": lake.particles("stars", fields, center=(0.1, 24.9, 0), radius=9),
        "stars": lake.particles("stars", fields),
        "mass function": lake.apply(cl.stats.mass_function, x="GroupMass", where="id > 40"),
        "phases": lake.apply(cl.stats.phase_diagram, x_bins=5, y_bins=3),
        "apertures": lake.apply(cl.stats.aperture_sum, where="id < 5", radius=6),
    }
    return dict(zip(lazy, dask.compute(*lazy.values()), strict=True))


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """The results with one source file and the default blocks, chunks, threads and memory."""
    return results_of(tmp_path_factory.mktemp("usual"), pieces=1)


def test_a_dominant_cluster_loses_no_mass_on_odd_meshes(usual):
    stored = sum(
        fields["Masses"].sum(dtype=float) for fields in DATA.values() if "Masses" in fields
    )
    total = 1e10 * (stored + 900 * handmade_snapshots.DM_MASS)
    on_maps = usual["maps"].Mtot.sum(["slab", "u", "v"]) * (25 / 7) ** 2
    np.testing.assert_allclose(on_maps, total, rtol=1e-5)
    np.testing.assert_allclose(usual["grids"].Mtot.sum() * 5**3, total, rtol=1e-5)
    for name, result in usual.items():  # or any division would agree with it
        values = result if isinstance(result, xr.DataArray) else next(iter(result.values()))
        assert np.count_nonzero(values > 0) > 2, name


@pytest.mark.parametrize("seed", range(3))
def test_results_are_the_same_however_things_are_divided(usual, tmp_path, seed):
    pieces, cores, block, short, chunk, memory = (
        np.random.default_rng(seed)
        .integers([2, 1, 40, 30, 5, 4e8], [8, 6, 400, 300, 90, 9e8])
        .tolist()
    )
    with ExitStack() as patches:
        usual_block = manifest.BLOCK_ROWS
        for name, module in list(sys.modules.items()):
            if name.startswith("camels_lake.") and vars(module).get("BLOCK_ROWS") == usual_block:
                patches.enter_context(mock.patch.object(module, "BLOCK_ROWS", block))
        patches.enter_context(mock.patch.dict(blocks.ROWS_PER_BLOCK, cpu=short))
        for module in (packed_tables, box_fields):
            patches.enter_context(mock.patch.object(module, "CHUNK_ROWS", chunk))
        with thread_limit(cores), memory_limit(memory), dask.config.set(num_workers=1 + seed):
            results = results_of(tmp_path, pieces)
            box = cl.open_lake(tmp_path / "lake").box()
            assert len(list(box.blocks("dm", []))) > 2
            assert Catalog(box._reader, "halos").layout.chunk_starts[1] == chunk
    for name, result in results.items():
        exact = name in ("cut", "top", "sphere", "stars", "mass function")
        xr.testing.assert_allclose(result, usual[name], rtol=0 if exact else 1e-6, atol=0)
