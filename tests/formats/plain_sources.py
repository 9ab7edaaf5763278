"""Reading the archived lakes' sources with h5py and NumPy alone, as an independent reference."""

import re
from collections import defaultdict

import h5py
import hdf5plugin  # noqa: F401  (the twins are compressed with Blosc)
import numpy as np


def hdf5_tables(paths):
    """Return the datasets of some HDF5 files, concatenated, as {table: {field: values}}."""
    parts = defaultdict(lambda: defaultdict(list))
    for path in sorted(paths):
        with h5py.File(path) as file:
            groups = {name: item for name, item in file.items() if isinstance(item, h5py.Group)}
            for table, group in (groups or {"Tree": file}).items():
                for name, dataset in group.items():
                    parts[table][name].append(dataset[...])
    return {t: {name: np.concatenate(p) for name, p in parts[t].items()} for t in parts}


def text_table(path):
    """Return the columns of a Rockstar or Consistent-Trees text file, by name."""
    heading, *lines = path.read_text().splitlines()
    names = [re.sub(r"\(\d+\)$", "", token) for token in heading.removeprefix("#").split()]
    rows = [line for line in lines if not line.startswith("#") and len(line.split()) > 1]
    return dict(zip(names, np.loadtxt(rows, ndmin=2).T, strict=True))


def rockstar_binary(path):
    """Return the one halo's numbers, in the order of Rockstar's struct, and its particles' IDs."""
    data = path.read_bytes()
    numbers = np.frombuffer(data, "<i8, (48,)<f4, (6,)<i8, (3,)<f4", 1, 256)[0].item()
    return np.hstack(numbers), np.frombuffer(data, "<i8", offset=256 + 264)


def members(snapshot, catalog, kind, table):
    """Return the row in `table` of each particle's halo, in the source's order; -1 for none."""
    groups, subhalos = catalog["Group"], catalog["Subhalo"]
    ids = snapshot[f"PartType{kind}"]["ParticleIDs"]
    listed = catalog["IDs"]["ID"] if "IDs" in catalog else ids
    lengths, sublengths = groups["GroupLenType"][:, kind], subhalos["SubhaloLenType"][:, kind]
    owner = {}
    for group, start in enumerate(lengths.cumsum() - lengths):
        own = np.flatnonzero(subhalos["SubhaloGrNr"] == group)
        rows = [group] * lengths[group] if table == "Group" else own.repeat(sublengths[own])
        owner |= zip(listed[start:], rows, strict=False)
    return np.array([owner.get(number, -1) for number in ids])


def main_progenitors(nodes):
    """Return the row of each node's main progenitor, or -1 if it has none."""
    if "mmp?" in nodes:
        chosen = np.flatnonzero(nodes["mmp?"])
        rows, keys = dict(zip(nodes["desc_id"][chosen], chosen, strict=True)), nodes["id"]
    else:
        rows = {number: row for row, number in enumerate(nodes["SubhaloID"])}
        keys = nodes["FirstProgenitorID"]
    return np.array([rows.get(key, -1) for key in keys])
