"""Blosc is read and written without hdf5plugin, which only other HDF5 filters need.

This process writes the files with hdf5plugin. A new interpreter, in which importing hdf5plugin
fails, then reads them.
"""

import ctypes
import os
import subprocess
import sys
import textwrap

import h5py
import hdf5plugin
import numpy as np
import pytest

import camels_lake as cl
from camels_lake.errors import SourceError
from camels_lake.sources.formats.hdf5 import open_dataset, open_hdf5
from camels_lake.sources.formats.hdf5_filters import BLOSC, read_rows
from camels_lake.sources.formats.hdf5_segments import read_dataset
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import random_particles, run_folder, write_snapshot
from tests.helpers.handmade_trees import random_forest, write_sublink
from tests.helpers.paths import ROOT

WITH_BLOSC = dict(hdf5plugin.Blosc("zstd", 5, hdf5plugin.Blosc.BITSHUFFLE))
VALUES = (np.arange(1003 * 6).reshape(-1, 6) % 101 - 50).astype("f4")
NOISE = np.random.default_rng(0).integers(0, 2**32, (1003, 6), "u4")

# Each case is an array and the options with which it is stored.
CASES = {
    "as in the release": (VALUES, {"chunks": (256, 6)}),
    "one value": (VALUES[:1, 0], {"chunks": (1,)}),
    "no rows": (VALUES[:0], {"chunks": (4, 6), "maxshape": (None, 6)}),
    "chunks too small to compress": (VALUES[:20], {"chunks": (2, 1)}),
    "noise": (NOISE, {"chunks": (256, 6)}),
    "partly noise": (np.vstack([NOISE[:256], 0 * NOISE]), {"chunks": (256, 6)}),
    "split components": (VALUES, {"chunks": (300, 4)}),
    "chunk beyond the data": (VALUES, {"chunks": (2000, 7), "maxshape": (None, None)}),
    "grows sideways": (VALUES, {"chunks": (300, 4), "maxshape": (1003, None)}),
    "three axes": (VALUES.reshape(-1, 2, 3), {"chunks": (300, 1, 2)}),
    "big-endian": (VALUES.astype(">f8"), {"chunks": (300, 4)}),
    "booleans": (VALUES > 0, {"chunks": (300, 6)}),
    "shuffled first": (VALUES, {"chunks": (300, 4), "shuffle": True}),
    "checksummed": (VALUES, {"chunks": (300, 4), "shuffle": True, "fletcher32": True}),
    "checksummed noise": (NOISE, {"chunks": (300, 4), "shuffle": True, "fletcher32": True}),
}


@pytest.fixture
def run_without_plugin(tmp_path):
    """Return a function that runs code where no process can import hdf5plugin."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text('import sys\nsys.modules["hdf5plugin"] = None\n')
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), str(ROOT)]),
        "HDF5_PLUGIN_PATH": str(site),
    }

    def run(code, *arguments):
        check = f"import h5py\nassert not h5py.h5z.filter_avail({BLOSC})\n"
        command = [sys.executable, "-c", textwrap.dedent(code) + check, *map(str, arguments)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def write_low_level(file, name, stored_type, *, unfiltered_edges):
    """Store `VALUES` with Blosc, in ways that h5py's usual interface does not offer."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((300, 4))
    settings.set_filter(BLOSC, h5py.h5z.FLAG_OPTIONAL, WITH_BLOSC["compression_opts"])
    if unfiltered_edges:
        library = ctypes.CDLL(h5py.h5p.__file__)  # h5py does not wrap this function.
        assert library.H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) == 0
    space = h5py.h5s.create_simple(VALUES.shape)
    dataset = h5py.h5d.create(file.id, name.encode(), stored_type, space, settings)
    h5py.Dataset(dataset)[...] = VALUES


def recompress(path, **options):
    """Store every dataset of a file again, with other filters."""
    with h5py.File(path, "r+") as file:
        names = []
        file.visit(names.append)
        for name in names:
            if isinstance(file[name], h5py.Dataset):
                file.create_dataset(name, data=file.pop(name)[...], **options)


def test_every_kind_of_blosc_dataset_is_read_without_the_plugin(tmp_path, run_without_plugin):
    bfloat16 = h5py.h5t.IEEE_F32LE.copy()
    bfloat16.set_fields(15, 7, 8, 0, 7)
    bfloat16.set_size(2)
    expected = {name: values for name, (values, _) in CASES.items()}
    expected |= {"bfloat16": VALUES, "unfiltered edges": VALUES}
    file_options = [{"libver": "earliest"}, {"libver": "latest"}, {"userblock_size": 512}]
    paths = [tmp_path / f"{number}.hdf5" for number in range(len(file_options))]
    for path, options in zip(paths, file_options, strict=True):
        with h5py.File(path, "w", **options) as file:
            for name, (values, storage) in CASES.items():
                file.create_dataset(name, data=values, **storage, **WITH_BLOSC)
            write_low_level(file, "bfloat16", bfloat16, unfiltered_edges=False)
            write_low_level(file, "unfiltered edges", h5py.h5t.IEEE_F32LE, unfiltered_edges=True)

    code = """
        import sys
        from pathlib import Path
        import numpy as np
        from camels_lake.sources.formats import hdf5_segments
        from camels_lake.sources.formats.hdf5 import open_dataset, open_hdf5

        hdf5_segments.PART_BYTES = 10_000  # So that there are several segments.
        for path in map(Path, sys.argv[1:]):
            with open_hdf5(path) as file:
                datasets = {name: open_dataset(path, file, name) for name in file}
                values = {n: hdf5_segments.read_dataset(path, d) for n, d in datasets.items()}
            np.savez(path.with_suffix(".npz"), **values)
    """
    run_without_plugin(code, *paths)
    for path in paths:
        with np.load(path.with_suffix(".npz")) as actual:
            for name, values in expected.items():
                np.testing.assert_array_equal(actual[name], values, err_msg=f"{path}: {name}")


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (5, 299), (299, 301), (450, 1003), (7, 7)])
def test_any_range_of_blosc_rows_is_read(tmp_path, start, stop):
    with h5py.File(path := tmp_path / "file.hdf5", "w") as file:
        file.create_dataset("d", data=VALUES, chunks=(300, 4), **WITH_BLOSC)
    with open_hdf5(path) as file:
        rows = read_rows(path, open_dataset(path, file, "d"), start, stop)
    np.testing.assert_array_equal(rows, VALUES[start:stop], strict=True)


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("fletcher32", [False, True])
@pytest.mark.parametrize("length", [3, 40])
def test_a_truncated_blosc_chunk_is_refused(tmp_path, dtype, fletcher32, length):
    with h5py.File(path := tmp_path / "file.hdf5", "w") as file:
        options = {"chunks": (300, 6), "fletcher32": fletcher32, **WITH_BLOSC}
        dataset = file.create_dataset("d", data=VALUES.astype(dtype), **options)
        dataset.id.write_direct_chunk((0, 0), dataset.id.read_direct_chunk((0, 0))[1][:length])
    with pytest.raises(SourceError, match=r"file\.hdf5"), open_hdf5(path) as file:
        read_dataset(path, open_dataset(path, file, "d"))


def test_products_in_blosc_are_ingested_without_the_plugin(
    release_root, lake_root, run_without_plugin
):
    paths = [
        *write_snapshot(run_folder(release_root)),
        *write_catalog(product_folder(release_root, "FOF_Subfind")),
        write_sublink(release_root, random_forest(0), "CV_1", name="tree.hdf5"),
        write_sublink(release_root, random_forest(0), "CV_2"),
    ]
    originals = [path.read_bytes() for path in paths]
    for path in paths:
        recompress(path, **WITH_BLOSC)
    code = "import sys, camels_lake as cl; cl.ingest(*sys.argv[1:], progress=False)\n"
    run_without_plugin(code, release_root, lake_root)
    for path, original in zip(paths, originals, strict=True):
        path.write_bytes(original)
    report = cl.verify(lake_root, release_root, progress=False)
    assert [outcome.action for outcome in report.outcomes] == ["verified"] * len(paths)


def test_another_filter_names_the_file_the_filter_and_the_extra(
    release_root, lake_root, run_without_plugin
):
    [path] = write_snapshot(run_folder(release_root), random_particles(dm=100))
    recompress(path, **hdf5plugin.Zstd())
    write_snapshot(run_folder(release_root, "CV_1"))
    code = """
        import sys
        import camels_lake as cl

        try:
            cl.ingest(*sys.argv[1:], progress=False)
        except cl.IngestError as error:
            assert len(error.report.done) == 1
            print(error)
    """
    message = run_without_plugin(code, release_root, lake_root)
    for part in (str(path), "filter 32015", "hdf5plugin", "hdf5-filters"):
        assert part in message


def test_another_filter_is_read_if_the_plugin_is_installed(release_root, lake_root):
    [path] = write_snapshot(run_folder(release_root), random_particles(dm=100))
    recompress(path, **hdf5plugin.Zstd())
    # This needs a new interpreter, in which nothing has imported the plugin yet.
    command = [sys.executable, "-m", "camels_lake", "ingest", release_root, lake_root]
    subprocess.run(command, check=True, capture_output=True)
    assert cl.verify(lake_root, release_root, progress=False).done


@pytest.mark.slow
def test_the_demo_runs_without_the_plugin_and_the_plugin_reads_its_twins(
    tmp_path, run_without_plugin
):
    code = """
        import sys
        from camels_lake.cli import main

        main(["demo", sys.argv[1], "--particles", "16"], standalone_mode=False)
    """
    run_without_plugin(code, tmp_path / "demo")
    [path] = tmp_path.glob("demo/archive/Sims/IllustrisTNG_DM/*/CV/CV_0/snapshot_090.hdf5")
    twin = cl.open_lake(tmp_path / "demo/lake").nbody.sel(run="CV_0", z=0)
    stored = twin.particles("dm", ["Coordinates", "Velocities", "ParticleIDs"], units="code").load()
    with h5py.File(path) as file:
        for name, dataset in file["PartType1"].items():
            assert dataset.id.get_create_plist().get_filter(0)[0] == BLOSC
            np.testing.assert_array_equal(stored[name], dataset[:][stored.source_row])
