"""Save the main branches that illustris_python 1.1 and ytree 3.3 read, as `trees.npz` beside this.

Run it with a Python that has both:

    python tests/peers/save_trees.py ../shared/data
"""

import sys
import tempfile
from pathlib import Path

import h5py
import illustris_python as il
import numpy as np
import ytree

RUN, LAST = "L10n24/CV/CV_0", 11


def sublink(source, name):
    """Return illustris_python's main branches and merger counts of one kind of SubLink tree.

    A branch has rows of (start, snapshot, ID, mass), and the counts are rows of (start, mergers
    above 1:10).
    """
    path, root = source / name / "IllustrisTNG" / RUN / "tree_extended.hdf5", tempfile.mkdtemp()
    extras, base = Path(root, "postprocessing"), f"{root}/output"
    (extras / "offsets").mkdir(parents=True)
    (extras / "trees" / name).mkdir(parents=True)
    (extras / "trees" / name / "tree_extended.0.hdf5").symlink_to(path)
    Path(base).mkdir()
    with (
        h5py.File(path) as tree,
        h5py.File(extras / f"offsets/offsets_{LAST:03d}.hdf5", "w") as file,
    ):
        rows = np.flatnonzero(tree["SnapNum"][:] == LAST)
        ids = tree["SubfindID"][:][rows]
        columns = {key: tree[key][:][rows] for key in ("SubhaloID", "LastProgenitorID")}
        file["FileOffsets/Subhalo"] = [0]
        for key, values in (columns | {"RowNum": rows}).items():
            file.create_dataset(f"Subhalo/{name}/{key}", (ids.max() + 1,), "i8")[np.sort(ids)] = (
                values[ids.argsort()]
            )
    nodes, mergers = [], []
    for start in np.sort(ids):
        branch = il.sublink.loadTree(base, LAST, start, onlyMPB=True, treeName=name)
        steps = zip(branch["SnapNum"], branch["SubfindID"], branch["SubhaloMass"], strict=True)
        nodes += [(start, *step) for step in steps]
        full_tree = il.sublink.loadTree(base, LAST, start, treeName=name)
        mergers.append((start, il.sublink.numMergers(full_tree, 0.1, "dm")))
    return {f"{name.lower()}": np.array(nodes, float), f"{name.lower()}_mergers": np.array(mergers)}


def consistent_trees(source, suite):
    """Return ytree's main branches, as rows of (start, ID, mass, virial radius)."""
    arbor = ytree.load(str(source / "Rockstar" / suite / RUN / "trees" / "tree_0_0_0.dat"))
    arbor.set_selector("min_field_value", "Depth_first_ID")  # Consistent-Trees' own main branch
    return np.array(
        [
            (tree["uid"], node["uid"], node["Mvir"].to("Msun"), node["Rvir"].to("Mpc/h"))
            for tree in arbor
            for node in tree["prog"]
        ],
        float,
    )


if __name__ == "__main__":
    source = Path(sys.argv[1], "arepo").resolve()
    answers = sublink(source, "SubLink") | sublink(source, "SubLink_gal")
    answers |= {
        suite: consistent_trees(source, suite) for suite in ("IllustrisTNG", "IllustrisTNG_DM")
    }
    np.savez_compressed(Path(__file__).with_name("trees.npz"), **answers)
