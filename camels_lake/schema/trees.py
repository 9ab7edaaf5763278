"""The kinds of merger tree, and the one layout in which a lake stores them all.

A node is one object at one output. A branch runs from its head, which is its latest node, back
through main progenitors. Nodes are stored branch by branch, each from its head: first the branches
that merge into nothing, then the others in the order of the row that they merge into. So a main
branch is one range of rows, and so is everything that merges into a range of rows.
"""

from typing import NamedTuple

import msgspec

from camels_lake.schema import load_toml
from camels_lake.schema.fields import FieldSpec
from camels_lake.schema.halos import HALO_FIELDS

# The tables of a stored tree product. NODES has a row for each node, with the source's fields.
NODES = "Tree"
# A row for each node: its `output` (a row of OUTPUTS), its `source_row`, and `phantom` if known.
STEPS = "steps"
# The nodes sorted by output and then by `id`: each one's `row`, and the `stop` row of its branch.
INDEX = "index"
# A row for each branch: the row of its `head`, and that of the head's `descendant` or NO_NODE.
BRANCHES = "branches"
# A row for each output: its `label` (SnapNum or scale factor), count of `nodes` and `highest_id`.
OUTPUTS = "outputs"
# An empty table, whose presence tells the commit log that NODES has the catalogs' fields too.
EXTENDED = "extended"

NO_NODE = -1  # the link of a node that has no descendant, or no progenitor


class _SubLinkFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/sublink.toml`."""

    fields: dict[str, FieldSpec]


class TreeKind(NamedTuple):
    """A kind of merger tree, and how its nodes relate to the rows of a halo catalog."""

    catalog: str  # the kind of catalog whose rows are its nodes
    id: str  # the tree field that gives a node's ID in that catalog
    mass: str  # the tree field that gives a node's mass
    fields: dict[str, FieldSpec]
    # Tree fields, each with the catalog field that must equal it if both are of the same run.
    check_fields: dict[str, str]


_SUBLINK = load_toml("sublink", _SubLinkFile)
_FIELDS = HALO_FIELDS | _SUBLINK.fields
_LENGTHS = {"SubhaloLen": "SubhaloLen"}

SUBLINK_FIELDS = list(_SUBLINK.fields)
ROCKSTAR_ID = "Orig_halo_ID"
TREE_KINDS = {
    "sublink": TreeKind(
        "subhalos", "SubfindID", "Mass", _FIELDS, _LENGTHS | {"NumParticles": "SubhaloLenType[dm]"}
    ),
    "sublink_gal": TreeKind("subhalos", "SubfindID", "Mass", _FIELDS, _LENGTHS),
    "consistent_trees": TreeKind("rockstar", "id", "Mvir", HALO_FIELDS, {ROCKSTAR_ID: ROCKSTAR_ID}),
}
