"""Ingesting real snapshots, which Arepo and Gadget-4 wrote."""

import h5py
import numpy as np

import camels_lake as cl
from tests.helpers.plain_readers import (
    assert_same_bits,
    data_folders,
    only_data_folder,
    read_source,
    read_stored_snapshot,
)


def assert_same_header(lake, path):
    """Assert that a lake's one box has exactly the header attributes of an HDF5 file."""
    stored = lake.box().source_header
    with h5py.File(path) as file:
        assert stored.keys() == set(file["Header"].attrs)
        for name, value in file["Header"].attrs.items():
            np.testing.assert_array_equal(stored[name], value, strict=True)


def test_arepo_runs_read_back_bit_for_bit(shared_data, lake_root):
    cl.ingest(shared_data / "arepo", lake_root)
    folders = data_folders(lake_root)
    assert len(folders) == 8
    for (suite, volume, run, number), folder in folders.items():
        source = shared_data / "arepo/Sims" / suite / volume / "CV" / run
        paths = sorted(source.rglob(f"snapshot_{number:03d}*.hdf5"))
        assert_same_bits(read_stored_snapshot(folder), read_source(paths))
        assert_same_header(cl.open_lake(lake_root, suite=suite).sel(snapshot=number), paths[0])
    today = cl.open_lake(lake_root).sel(run="CV_0", z=0).index
    assert (today.n_gas, today.n_dm, today.n_stars) == (11988, 13824, 1011)
    assert (today.sigma8, today.HubbleParam, today.box_size) == (0.9, 0.72, 10)
    assert today.nbody_present and today.redshift == 0


def test_a_gadget4_snapshot_reads_back_bit_for_bit(shared_data, lake_root):
    (path,) = shared_data.glob("gadget4/*.hdf5")
    names = {"suite": "Gadget", "set": "Test", "run": "Test_0"}
    cl.ingest(path.parent, lake_root, **names)
    assert_same_bits(read_stored_snapshot(only_data_folder(lake_root)), read_source([path]))
    lake = cl.open_lake(lake_root)
    assert_same_header(lake, path)
    with h5py.File(path) as file:
        parameters = dict(file["Parameters"].attrs)
    megaparsecs = parameters["BoxSize"] * parameters["UnitLength_in_cm"] / 3.085678e24
    np.testing.assert_allclose(lake.box().size, megaparsecs, rtol=1e-6)
    assert lake.box().h == parameters["HubbleParam"]
    assert len(cl.verify(lake_root, path, **names).done) == 1
