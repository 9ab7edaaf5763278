"""SubLink's tree files."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np

from camels_lake.synthetic.model.epoch import NO_ROW
from camels_lake.synthetic.model.group_catalog import SyntheticCatalog
from camels_lake.synthetic.model.merger_trees import SubhaloForest, linked_values

_IDS_PER_TREE = 10**8
_IDS_PER_SNAPSHOT = 10**12


def write_sublink(
    folder: Path, catalogs: Mapping[int, SyntheticCatalog], *, galaxies: bool
) -> None:
    """Follow the dark matter, or in `galaxies` the stars and star-forming gas."""

    def weight(catalog: SyntheticCatalog) -> np.ndarray:
        dark = catalog.subhalos["SubhaloMassType"][:, 1]
        return catalog.extras["galaxy mass"] if galaxies else dark

    basic, extended = folder / "tree.hdf5", folder / "tree_extended.hdf5"
    basic.unlink(missing_ok=True)
    extended.unlink(missing_ok=True)
    forest = SubhaloForest(catalogs, weight, by_history=True)
    if not forest.node_count:
        return
    columns, tree = forest.columns, forest.label_trees().astype(np.int64)
    place = forest.depth_first_index(tree)
    ids = tree * _IDS_PER_TREE + place - np.searchsorted(np.sort(tree), tree)
    neighbour = np.append(np.where(np.diff(forest.central), NO_ROW, ids[1:]), NO_ROW)
    lengths = columns["galaxy length"] if galaxies else columns["SubhaloLenType"][:, 1]
    links = {
        "SubhaloID": ids,
        "SubhaloIDRaw": forest.snapshot * _IDS_PER_SNAPSHOT + forest.row,
        "LastProgenitorID": ids + forest.subtree_size - 1,
        "MainLeafProgenitorID": ids[forest.main_leaf],
        "RootDescendantID": ids[forest.root],
        "TreeID": tree * _IDS_PER_TREE,
        "SnapNum": forest.snapshot,
        "FirstProgenitorID": linked_values(forest.first_progenitor, ids),
        "NextProgenitorID": linked_values(forest.next_progenitor, ids),
        "DescendantID": linked_values(forest.descendant, ids),
        "FirstSubhaloInFOFGroupID": ids[forest.central],
        "NextSubhaloInFOFGroupID": neighbour,
        "NumParticles": lengths.astype(np.uint32),
        "Mass": forest.mass.astype(np.float32),
        "MassHistory": forest.mass_history.astype(np.float32),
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
