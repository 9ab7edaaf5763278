"""Hand-made merger trees in the release's layout, and reference code that follows their links.

A tree is a list of `Node`, and the reference functions identify a node by its index in that list.
"""

from typing import NamedTuple

import h5py
import numpy as np

from camels_lake.schema.outputs import SCALE_FACTORS
from tests.helpers.handmade_halos import product_folder
from tests.helpers.handmade_snapshots import COSMOLOGY

FIRST_ID = 2**56 + 1  # no float holds the IDs that follow it
COLUMNS = [
    "scale",
    "id",
    "desc_id",
    "num_prog",
    "pid",
    "phantom",
    "Mvir",
    "Rvir",
    "mmp?",
    "x",
    "y",
    "z",
    "Orig_halo_ID",
]


class Node(NamedTuple):
    """One object at one output. A node's first progenitor in the list is its main one."""

    snapshot: int
    id: int
    descendant: int = -1  # an index in the list of nodes
    mass: float = 1.0


def progenitors(nodes, index):
    """Return the indices of a node's direct progenitors, the main one first."""
    return [other for other, node in enumerate(nodes) if node.descendant == index]


def main_branch(nodes, index):
    """Return the indices of a node and its main progenitors."""
    earlier = progenitors(nodes, index)
    return [index, *(main_branch(nodes, earlier[0]) if earlier else [])]


def descendants(nodes, index):
    """Return the indices of a node and its descendants."""
    return [] if index < 0 else [index, *descendants(nodes, nodes[index].descendant)]


def subtree(nodes, index):
    """Return the indices of a node and all its progenitors."""
    return [index, *(n for other in progenitors(nodes, index) for n in subtree(nodes, other))]


def mergers(nodes, among):
    """Return (descendant, primary, secondary) for each merger whose descendant is in `among`."""
    groups = ((index, progenitors(nodes, index)) for index in among)
    return [(index, group[0], other) for index, group in groups for other in group[1:]]


def sublink_fields(nodes):
    """Return the nodes as the fields of a SubLink file."""
    snapshots, ids, later, masses = np.array(nodes, float).reshape(-1, 4).T
    first = np.array([[*progenitors(nodes, index), -1][0] for index in range(len(nodes))], int)
    return {
        "SubhaloID": FIRST_ID + np.arange(len(nodes)),
        "DescendantID": np.where(later < 0, -1, FIRST_ID + later.astype(int)),
        "FirstProgenitorID": np.where(first < 0, -1, FIRST_ID + first),
        "SnapNum": snapshots.astype("i2"),
        "SubfindID": ids.astype("i4"),
        "Mass": masses.astype("f4"),
    }


def write_sublink(root, nodes, run="CV_0", *, name="tree_extended.hdf5", extra=None, **location):
    """Write a SubLink file from a list of nodes or a dict of fields, and return its path."""
    fields = (nodes if isinstance(nodes, dict) else sublink_fields(nodes)) | (extra or {})
    path = product_folder(root, "SubLink", run, **location) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        if "extended" in name:
            file.update(fields)
        else:
            file["Tree"] = np.rec.fromarrays(list(fields.values()), names=list(fields))
    return path


def write_consistent_trees(root, nodes, run="CV_0", *, side=1, changes=None, **location):
    """Write the nodes into `side`^3 files of Consistent-Trees, and return their folder.

    `changes` maps a node's index to other values for some of its columns.
    """

    def line(node_index):
        """Return one node's line of text."""
        node = nodes[node_index]
        later = nodes[node.descendant].id if node.descendant >= 0 else -1
        is_main = int(progenitors(nodes, node.descendant)[0] == node_index)
        values = [
            SCALE_FACTORS[node.snapshot],
            node.id,
            later,
            len(progenitors(nodes, node_index)),
            -1,
            0,
        ]
        row = dict(
            zip(
                COLUMNS, [*values, 1e10 * node.mass, 250, is_main, 1, 2, 3, node_index], strict=True
            )
        )
        return " ".join(map(str, (row | (changes or {}).get(node_index, {})).values())) + "\n"

    folder = product_folder(root, "Rockstar", run, **location) / "trees"
    folder.mkdir(parents=True)
    locations = ["#TreeRootID FileID Offset Filename\n"]
    for number, corner in enumerate(np.ndindex(side, side, side)):
        name, roots = "tree_{}_{}_{}.dat".format(*corner), progenitors(nodes, -1)[number :: side**3]
        text = (
            f"#{' '.join(COLUMNS)}\n#Omega_M = {COSMOLOGY['Omega0']}; Omega_L = 0.6; "
            f"h0 = {COSMOLOGY['HubbleParam']}\n#Full box size = 25.0 Mpc/h\n{len(roots):<18}\n"
        )
        for node_index in roots:
            text += f"#tree {nodes[node_index].id}\n"
            locations.append(f"{nodes[node_index].id} {number} {len(text)} {name}\n")
            text += "".join(
                map(line, sorted(subtree(nodes, node_index), key=lambda n: -nodes[n].snapshot))
            )
        (folder / name).write_text(text)
    (folder / "locations.dat").write_text("".join(locations))
    return folder


def random_forest(seed, count=120):
    """Return random nodes in no order, with skipped outputs and trees that end early.

    Their IDs are unique over the whole run.
    """
    rng = np.random.default_rng(seed)
    snapshots, ids = rng.integers(80, 91, count), rng.permutation(2 * count)
    nodes = []
    for snapshot, own in zip(snapshots.tolist(), ids.tolist(), strict=False):
        later = np.flatnonzero((snapshots > snapshot) & (snapshots <= snapshot + 2))
        descendant = int(rng.choice(later)) if len(later) and rng.random() < 0.9 else -1
        nodes.append(Node(snapshot, own, descendant, float(rng.integers(1, 1000))))
    return nodes


def nodes_in(result, row):
    """Return the (snapshot, id) of each node in one row of a result, earliest first."""
    pairs = zip(result.snapshot.values.tolist(), result.id.values[row].tolist(), strict=True)
    return [pair for pair in pairs if pair[1] >= 0]


def named(nodes, indices):
    """Return the sorted (snapshot, id) of the nodes at some indices."""
    return sorted(nodes[index][:2] for index in indices)


def assert_follows_links(trees, nodes, snapshot, mass_unit=1e10):
    """Assert that every walk from every node of one output agrees with the reference code."""
    starts = [index for index, node in enumerate(nodes) if node.snapshot == snapshot]
    ids = [nodes[index].id for index in starts]
    for result, walk in (
        (trees.main_branch(ids), main_branch),
        (trees.descendants(ids), descendants),
    ):
        [masses] = result.values()
        for row, start in enumerate(starts):
            indices = sorted(walk(nodes, start), key=nodes.__getitem__)
            assert nodes_in(result, row) == named(nodes, indices)
            found = masses.values[row][result.id.values[row] >= 0]
            np.testing.assert_allclose(found, [mass_unit * nodes[p].mass for p in indices], 1e-6)

    def rows(table, names):
        return sorted(zip(*(table[name].values.tolist() for name in names.split()), strict=True))

    links = "start snapshot id descendant_snapshot descendant_id"
    assert rows(trees.subtree(ids), links) == sorted(
        (row, *nodes[at][:2], *((-1, -1) if at == start else nodes[nodes[at].descendant][:2]))
        for row, start in enumerate(starts)
        for at in subtree(nodes, start)
    )
    names = "start snapshot id primary_snapshot primary_id secondary_snapshot secondary_id"
    for scope, among in (("main_branch", main_branch), ("tree", subtree)):
        for at in ("own_peak", "secondary_peak"):
            expected = sorted(
                (
                    row,
                    *(x for index in trio for x in nodes[index][:2]),
                    _mass_ratio(nodes, *trio[1:], at),
                )
                for row, start in enumerate(starts)
                for trio in mergers(nodes, among(nodes, start))
            )
            found = rows(trees.mergers(ids, scope=scope, at=at), names + " mass_ratio")
            np.testing.assert_allclose(found, expected, 1e-6)


def _mass_ratio(nodes, primary, secondary, at):
    """Return the secondary's mass over the primary's, by the rule that `at` names."""
    small, large = ([nodes[n] for n in main_branch(nodes, index)] for index in (secondary, primary))
    peak = max(small, key=lambda node: node.mass)
    if at == "own_peak":
        return peak.mass / max(node.mass for node in large)
    return peak.mass / next((n.mass for n in large if n.snapshot <= peak.snapshot), np.nan)
