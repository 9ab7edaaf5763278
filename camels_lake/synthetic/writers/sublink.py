"""Write merger trees in SubLink's format."""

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
    """Write `tree.hdf5` and `tree_extended.hdf5` from a run's catalogs, given by snapshot.

    The trees follow the dark matter or, with `galaxies`, the stars and the star-forming gas.
    Earlier files are deleted, and none are written if there is no subhalo.
    """

    def tracked_mass(catalog: SyntheticCatalog) -> np.ndarray:
        """Return each subhalo's mass in the particles that the trees follow."""
        dark_mass = catalog.subhalos["SubhaloMassType"][:, 1]
        return catalog.extras["galaxy mass"] if galaxies else dark_mass

    plain_path, extended_path = folder / "tree.hdf5", folder / "tree_extended.hdf5"
    plain_path.unlink(missing_ok=True)
    extended_path.unlink(missing_ok=True)
    forest = SubhaloForest(catalogs, tracked_mass, by_history=True)
    if not forest.node_count:
        return
    columns, tree = forest.columns, forest.label_trees().astype(np.int64)
    depth_first = forest.depth_first_index(tree)
    ids = tree * _IDS_PER_TREE + depth_first - np.searchsorted(np.sort(tree), tree)
    next_in_group = np.append(np.where(np.diff(forest.central), NO_ROW, ids[1:]), NO_ROW)
    lengths = columns["galaxy length"] if galaxies else columns["SubhaloLenType"][:, 1]
    fields = {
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
        "NextSubhaloInFOFGroupID": next_in_group,
        "NumParticles": lengths.astype(np.uint32),
        "Mass": forest.mass.astype(np.float32),
        "MassHistory": forest.mass_history.astype(np.float32),
        "SubfindID": forest.row.astype(np.int32),
    }
    order = np.argsort(depth_first)
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(plain_path, "w", locking=False) as file:
        record = [(name, column.dtype) for name, column in fields.items()]
        file["Tree"] = np.rec.fromarrays(list(fields.values()), record)[order]
    fields["SnapNum"] = forest.snapshot.astype(np.int16)
    fields |= {name: columns[name] for name in columns if name.startswith(("Group", "Subhalo"))}
    with h5py.File(extended_path, "w", locking=False) as file:
        for name, column in fields.items():
            file[name] = column[order]
