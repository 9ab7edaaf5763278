"""SubLink's tree files."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np

from camels_lake.synthetic.catalog import Catalog
from camels_lake.synthetic.forest import Forest, through
from camels_lake.synthetic.membership import NO_ROW

_IDS_PER_TREE = 10**8
_IDS_PER_SNAPSHOT = 10**12


def write_sublink(folder: Path, catalogs: Mapping[int, Catalog], *, galaxies: bool) -> None:
    """Follow the dark matter, or in `galaxies` the stars and star-forming gas."""

    def weight(catalog: Catalog) -> np.ndarray:
        dark = catalog.subhalos["SubhaloMassType"][:, 1]
        return catalog.extras["galaxy mass"] if galaxies else dark

    basic, extended = folder / "tree.hdf5", folder / "tree_extended.hdf5"
    basic.unlink(missing_ok=True)
    extended.unlink(missing_ok=True)
    forest = Forest(catalogs, weight, by_history=True)
    if not forest.count:
        return
    columns, tree = forest.columns, forest.trees().astype(np.int64)
    place = forest.depth_first(tree)
    ids = tree * _IDS_PER_TREE + place - np.searchsorted(np.sort(tree), tree)
    neighbour = np.append(np.where(np.diff(forest.group), NO_ROW, ids[1:]), NO_ROW)
    lengths = columns["galaxy length"] if galaxies else columns["SubhaloLenType"][:, 1]
    links = {
        "SubhaloID": ids,
        "SubhaloIDRaw": forest.snapshot * _IDS_PER_SNAPSHOT + forest.row,
        "LastProgenitorID": ids + forest.size - 1,
        "MainLeafProgenitorID": ids[forest.main_leaf],
        "RootDescendantID": ids[forest.root],
        "TreeID": tree * _IDS_PER_TREE,
        "SnapNum": forest.snapshot,
        "FirstProgenitorID": through(forest.first_progenitor, ids),
        "NextProgenitorID": through(forest.next_progenitor, ids),
        "DescendantID": through(forest.descendant, ids),
        "FirstSubhaloInFOFGroupID": ids[forest.group],
        "NextSubhaloInFOFGroupID": neighbour,
        "NumParticles": lengths.astype(np.uint32),
        "Mass": forest.mass.astype(np.float32),
        "MassHistory": forest.history.astype(np.float32),
        "SubfindID": forest.row.astype(np.int32),
    }
    order = np.argsort(place)
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(basic, "w") as file:
        record = [(name, column.dtype) for name, column in links.items()]
        file["Tree"] = np.rec.fromarrays(list(links.values()), record)[order]
    links["SnapNum"] = forest.snapshot.astype(np.int16)
    links |= {name: columns[name] for name in columns if name.startswith(("Group", "Subhalo"))}
    with h5py.File(extended, "w") as file:
        for name, column in links.items():
            file[name] = column[order]
