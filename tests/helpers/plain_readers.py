"""Reading sources with h5py, and lakes with json and zarr alone, as docs/format.md says."""

import json
from pathlib import Path

import h5py
import numpy as np
import zarr


def read_source(paths):
    parts = {}
    for path in paths:
        with h5py.File(path) as file:
            for kind in (name for name in file if name.startswith("PartType")):
                for name, dataset in file[kind].items():
                    parts.setdefault(kind, {}).setdefault(name, []).append(dataset[:])
    return {k: {name: np.concatenate(p) for name, p in v.items()} for k, v in parts.items()}


def log_records(lake):
    paths = sorted(Path(lake).glob("log/*/[0-9]*.json"))
    return [json.loads(path.read_text())["record"] for path in paths]


def data_folders(lake, product="snapshot"):
    """The current folder of each (suite, volume, run, snapshot)."""
    folders = {}
    for record in log_records(lake):
        if (unit := record["unit"]) and record["product"] == product:
            run = [record["run"][word] for word in ("suite", "volume", "name")]
            name = f"{product}_{unit['snapshot']:03d}-{unit['attempt']}"
            folders[*run, unit["snapshot"]] = Path(lake, "data", *run, name)
    return folders


def only_data_folder(lake):
    (folder,) = data_folders(lake).values()
    return folder


def read_manifest(folder):
    return json.loads((folder / "manifest.json").read_text())["record"]


def read_stored_snapshot(folder):
    """A snapshot's fields, back in the source's order."""
    lake, found = folder.parents[4], {}
    for kind, table in read_manifest(folder)["tables"].items():
        columns = table["columns"].items()
        if arrays := {name: zarr.open_array(lake / c["path"], mode="r")[:] for name, c in columns}:
            source_row = arrays.pop("source_row")
            order = np.argsort(source_row)
            assert np.array_equal(source_row[order], np.arange(table["rows"]))
            found[kind] = {name: values[order] for name, values in arrays.items()}
    return found


def assert_same_bits(found, expected):
    assert {k: set(v) for k, v in found.items()} == {k: set(v) for k, v in expected.items()}
    for kind, fields in expected.items():
        for name, values in fields.items():
            native, stored = values.astype(values.dtype.newbyteorder("=")), found[kind][name]
            assert (stored.dtype, stored.shape) == (native.dtype, native.shape), (kind, name)
            assert stored.tobytes() == native.tobytes(), (kind, name)


def file_states(folder):
    """Every file's time and contents."""
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
