"""Readers that use no camels_lake code: h5py for sources, and json and zarr for lakes.

They follow docs/format.md, so tests that use them also check that page.
"""

import json
from pathlib import Path

import h5py
import numpy as np
import zarr


def read_source(paths):
    """Return the fields of a snapshot's HDF5 files, joined, by particle type and name."""
    parts = {}
    for path in paths:
        with h5py.File(path) as file:
            for particle_type in (name for name in file if name.startswith("PartType")):
                for name, dataset in file[particle_type].items():
                    parts.setdefault(particle_type, {}).setdefault(name, []).append(dataset[:])
    return {k: {name: np.concatenate(p) for name, p in v.items()} for k, v in parts.items()}


def log_records(lake):
    """Return every entry of a lake's commit log, in order."""
    paths = sorted(Path(lake).glob("log/*/[0-9]*.json"))
    return [json.loads(path.read_text())["record"] for path in paths]


def data_folders(lake, product="snapshot"):
    """Return the current data folder of a product for each (suite, volume, run, snapshot)."""
    folders = {}
    for record in log_records(lake):
        if (stored := record["unit"]) and record["product"] == product:
            run = [record["run"][key] for key in ("suite", "volume", "name")]
            name = f"{product}_{stored['snapshot']:03d}-{stored['attempt']}"
            folders[*run, stored["snapshot"]] = Path(lake, "data", *run, name)
    return folders


def only_data_folder(lake):
    """Return the data folder of a lake's only snapshot."""
    (folder,) = data_folders(lake).values()
    return folder


def read_manifest(folder):
    """Return the manifest in a snapshot's data folder."""
    return json.loads((folder / "manifest.json").read_text())["record"]


def read_stored_snapshot(folder):
    """Return the fields in a snapshot's data folder, by type and name, in the source's order."""
    lake, fields = folder.parents[4], {}
    for particle_type, table in read_manifest(folder)["tables"].items():
        columns = table["columns"].items()
        if arrays := {name: zarr.open_array(lake / c["path"], mode="r")[:] for name, c in columns}:
            source_row = arrays.pop("source_row")
            order = np.argsort(source_row)
            assert np.array_equal(source_row[order], np.arange(table["rows"]))
            fields[particle_type] = {name: values[order] for name, values in arrays.items()}
    return fields


def assert_same_bits(actual, expected):
    """Assert that two snapshots have the same fields with identical bytes, byte order aside."""
    assert {k: set(v) for k, v in actual.items()} == {k: set(v) for k, v in expected.items()}
    for particle_type, fields in expected.items():
        for name, values in fields.items():
            native, stored = (
                values.astype(values.dtype.newbyteorder("=")),
                actual[particle_type][name],
            )
            assert (stored.dtype, stored.shape) == (native.dtype, native.shape), (
                particle_type,
                name,
            )
            assert stored.tobytes() == native.tobytes(), (particle_type, name)


def file_states(folder):
    """Return the modification time and contents of every file below a folder."""
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def flip_bit(path, offset):
    """Flip one bit of the byte at `offset` in a file."""
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
