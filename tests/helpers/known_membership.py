"""Small boxes whose halos' members are known, and a reference membership from plain h5py."""

import h5py
import numpy as np

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import BOX, random_particles, run_folder, write_snapshot

# 25 gas cells: groups of 10, 6 and 5, with subhalos of (5, 3), (4) and (5).
GROUP = np.repeat([0, 1, 2, -1], [10, 6, 5, 4])
SUBHALO = np.repeat([0, 1, -1, 2, -1, 3, -1], [5, 3, 2, 4, 2, 5, 4])
CENTERS = np.array([[5.0, BOX - 5, 9000], [12_000, 300, 4000], [20_000, 20_000, BOX]], "f4")


def _gas_only_lengths(lengths):
    """Return a `LenType` column, over (object, type), for objects that have only gas."""
    return np.outer(lengths, [1, 0, 0, 0, 0, 0]).astype("i4")


def small_box(*, shuffled=False):
    """Return the data of a snapshot and of its catalog. Cell n of GROUP has the ID 2**56 + n.

    With `shuffled`, the cells are in no order, and the catalog lists its members' IDs.
    """
    data, rng = random_particles(gas=25), np.random.default_rng(1)
    gas = data["PartType0"]
    gas["ParticleIDs"] = np.arange(25, dtype="u8") + np.uint64(2**56)
    gas["Coordinates"][:21] = (CENTERS[GROUP[:21]] + rng.normal(0, 60, (21, 3))) % BOX
    catalog = {
        "Group": {
            "GroupLen": np.array([10, 6, 5], "i4"),
            "GroupLenType": _gas_only_lengths([10, 6, 5]),
            "GroupPos": CENTERS.copy(),
            "Group_R_Crit200": np.array([100, 0, 80], "f4"),
            "GroupNsubs": np.array([2, 1, 1], "i4"),
            "GroupFirstSub": np.array([0, 2, 3], "i4"),
        },
        "Subhalo": {
            "SubhaloLen": np.array([5, 3, 4, 5], "i4"),
            "SubhaloLenType": _gas_only_lengths([5, 3, 4, 5]),
            "SubhaloGrNr": np.array([0, 0, 1, 2], "i4"),
            "SubhaloPos": CENTERS[[0, 0, 1, 2]] + np.float32(1),
        },
    }
    if shuffled:
        catalog["IDs"] = {"ID": gas["ParticleIDs"][:21].copy()}
        order = rng.permutation(25)
        data["PartType0"] = {name: values[order] for name, values in gas.items()}
    return data, catalog


def write_box(root, data=None, catalog=None, *, run="CV_0", suite="IllustrisTNG", pieces=1):
    """Write a snapshot, a Subfind catalog or both into a release at `root`."""
    if data:
        write_snapshot(run_folder(root, run, suite=suite), data)
    if catalog:
        write_catalog(product_folder(root, "FOF_Subfind", run, suite=suite), catalog, pieces=pieces)


def ingest_and_open(source, lake, **options):
    """Ingest a source into a lake, and return the opened lake."""
    cl.ingest(source, lake, progress=False, **options)
    return cl.open_lake(lake)


def read_pieces(folder, pattern):
    """Return every dataset of the matching HDF5 files, joined over the files, by its path."""
    parts = {}
    for path in sorted(folder.rglob(pattern)):
        with h5py.File(path) as file:
            for group, datasets in file.items():
                for name, values in datasets.items():
                    parts.setdefault(f"{group}/{name}", []).append(values[:])
    return {name: np.concatenate(values) for name, values in parts.items()}


def reference_members(snapshot, catalog, kind):
    """Return the source rows of particle type number `kind` in each "halo" and each "subhalo"."""
    joined = len(catalog.get("IDs/ID", ())) > 0
    groups, subhalos = (
        catalog[f"{t}/{t}Len"] if joined else catalog[f"{t}/{t}LenType"][:, kind]
        for t in ("Group", "Subhalo")
    )

    def rows(start, length):
        if not joined:
            return np.arange(start, start + length)
        listed = catalog["IDs/ID"][start : start + length]
        return np.flatnonzero(np.isin(snapshot[f"PartType{kind}/ParticleIDs"], listed))

    members = {"halo": [rows(groups[:g].sum(), n) for g, n in enumerate(groups)], "subhalo": []}
    for number, host in enumerate(catalog["Subhalo/SubhaloGrNr"]):
        before = subhalos[catalog["Group/GroupFirstSub"][host] : number].sum()
        members["subhalo"].append(rows(groups[:host].sum() + before, subhalos[number]))
    return members
