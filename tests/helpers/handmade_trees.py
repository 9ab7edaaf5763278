"""Hand-made merger trees in the release's layout, and plain code that follows their links."""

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
    """Of the nodes in a list that share a descendant, the first is the main progenitor."""

    snapshot: int
    id: int
    descendant: int = -1  # a place in the list
    mass: float = 1.0


def progenitors(nodes, place):
    return [other for other, node in enumerate(nodes) if node.descendant == place]


def main_branch(nodes, place):
    earlier = progenitors(nodes, place)
    return [place, *(main_branch(nodes, earlier[0]) if earlier else [])]


def descendants(nodes, place):
    return [] if place < 0 else [place, *descendants(nodes, nodes[place].descendant)]


def subtree(nodes, place):
    return [place, *(n for other in progenitors(nodes, place) for n in subtree(nodes, other))]


def mergers(nodes, among):
    """Each as (descendant, primary, secondary)."""
    groups = ((place, progenitors(nodes, place)) for place in among)
    return [(place, group[0], other) for place, group in groups for other in group[1:]]


def sublink_fields(nodes):
    snapshots, ids, later, masses = np.array(nodes, float).reshape(-1, 4).T
    first = np.array([[*progenitors(nodes, place), -1][0] for place in range(len(nodes))], int)
    return {
        "SubhaloID": FIRST_ID + np.arange(len(nodes)),
        "DescendantID": np.where(later < 0, -1, FIRST_ID + later.astype(int)),
        "FirstProgenitorID": np.where(first < 0, -1, FIRST_ID + first),
        "SnapNum": snapshots.astype("i2"),
        "SubfindID": ids.astype("i4"),
        "Mass": masses.astype("f4"),
    }


def write_sublink(root, nodes, run="CV_0", *, name="tree_extended.hdf5", extra=None, **place):
    """`nodes` may also be the fields themselves."""
    fields = (nodes if isinstance(nodes, dict) else sublink_fields(nodes)) | (extra or {})
    path = product_folder(root, "SubLink", run, **place) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        if "extended" in name:
            file.update(fields)
        else:
            file["Tree"] = np.rec.fromarrays(list(fields.values()), names=list(fields))
    return path


def write_consistent_trees(root, nodes, run="CV_0", *, side=1, changes=None, **place):
    """Trees are dealt out to `side`^3 files. `changes` has other values for some nodes."""

    def line(at):
        node = nodes[at]
        later = nodes[node.descendant].id if node.descendant >= 0 else -1
        is_main = int(progenitors(nodes, node.descendant)[0] == at)
        values = [SCALE_FACTORS[node.snapshot], node.id, later, len(progenitors(nodes, at)), -1, 0]
        row = dict(
            zip(COLUMNS, [*values, 1e10 * node.mass, 250, is_main, 1, 2, 3, at], strict=True)
        )
        return " ".join(map(str, (row | (changes or {}).get(at, {})).values())) + "\n"

    folder = product_folder(root, "Rockstar", run, **place) / "trees"
    folder.mkdir(parents=True)
    locations = ["#TreeRootID FileID Offset Filename\n"]
    for number, corner in enumerate(np.ndindex(side, side, side)):
        name, roots = "tree_{}_{}_{}.dat".format(*corner), progenitors(nodes, -1)[number :: side**3]
        text = (
            f"#{' '.join(COLUMNS)}\n#Omega_M = {COSMOLOGY['Omega0']}; Omega_L = 0.6; "
            f"h0 = {COSMOLOGY['HubbleParam']}\n#Full box size = 25.0 Mpc/h\n{len(roots):<18}\n"
        )
        for at in roots:
            text += f"#tree {nodes[at].id}\n"
            locations.append(f"{nodes[at].id} {number} {len(text)} {name}\n")
            text += "".join(map(line, sorted(subtree(nodes, at), key=lambda n: -nodes[n].snapshot)))
        (folder / name).write_text(text)
    (folder / "locations.dat").write_text("".join(locations))
    return folder


def random_forest(seed, count=120):
    """In no order; with skipped outputs, trees that end early, and IDs unique over the run."""
    rng = np.random.default_rng(seed)
    snapshots, ids = rng.integers(80, 91, count), rng.permutation(2 * count)
    nodes = []
    for snapshot, own in zip(snapshots.tolist(), ids.tolist(), strict=False):
        later = np.flatnonzero((snapshots > snapshot) & (snapshots <= snapshot + 2))
        descendant = int(rng.choice(later)) if len(later) and rng.random() < 0.9 else -1
        nodes.append(Node(snapshot, own, descendant, float(rng.integers(1, 1000))))
    return nodes


def nodes_in(result, row):
    """The (snapshot, id) of a branch's nodes, earliest first."""
    pairs = zip(result.snapshot.values.tolist(), result.id.values[row].tolist(), strict=True)
    return [pair for pair in pairs if pair[1] >= 0]


def named(nodes, places):
    return sorted(nodes[place][:2] for place in places)


def assert_follows_links(trees, nodes, snapshot, mass_unit=1e10):
    """Every walk from every node of one output, against the plain code."""
    starts = [place for place, node in enumerate(nodes) if node.snapshot == snapshot]
    ids = [nodes[place].id for place in starts]
    for result, walk in (
        (trees.main_branch(ids), main_branch),
        (trees.descendants(ids), descendants),
    ):
        [masses] = result.values()
        for row, start in enumerate(starts):
            places = sorted(walk(nodes, start), key=nodes.__getitem__)
            assert nodes_in(result, row) == named(nodes, places)
            found = masses.values[row][result.id.values[row] >= 0]
            np.testing.assert_allclose(found, [mass_unit * nodes[p].mass for p in places], 1e-6)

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
                    *(x for place in trio for x in nodes[place][:2]),
                    _ratio(nodes, *trio[1:], at),
                )
                for row, start in enumerate(starts)
                for trio in mergers(nodes, among(nodes, start))
            )
            found = rows(trees.mergers(ids, scope=scope, at=at), names + " mass_ratio")
            np.testing.assert_allclose(found, expected, 1e-6)


def _ratio(nodes, primary, secondary, at):
    small, large = ([nodes[n] for n in main_branch(nodes, place)] for place in (secondary, primary))
    peak = max(small, key=lambda node: node.mass)
    if at == "own_peak":
        return peak.mass / max(node.mass for node in large)
    return peak.mass / next((n.mass for n in large if n.snapshot <= peak.snapshot), np.nan)
