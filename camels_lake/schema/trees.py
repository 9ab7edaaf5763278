"""The kinds of merger tree, and the one layout in which a lake holds them.

A node is one object at one output. A branch runs from its head back through main progenitors.
Nodes are stored branch by branch, each from its head: first the branches that merge into
nothing, then the others by the row that they merge into. So a main branch is one range of rows,
and so is everything that merges into a range of rows.
"""

from typing import NamedTuple

import msgspec

from camels_lake.schema import load_toml
from camels_lake.schema.fields import FieldSpec
from camels_lake.schema.halos import HALO_FIELDS

NODES = "Tree"  # the source's fields
STEPS = "steps"  # of each node: `output` (a row of OUTPUTS), `source_row`, and `phantom`
INDEX = "index"  # by output and then `id`: a node's `row`, and the row at which its branch `stop`s
BRANCHES = "branches"  # the row of each one's `head`, and that of the head's `descendant` or NONE
OUTPUTS = "outputs"  # `label` (SnapNum or scale factor), `nodes` and `highest_id` of each
EXTENDED = "extended"  # has no rows, and tells the log that NODES has the catalogs' fields too

NO_NODE = -1


class _OldNumbering(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    volume: str
    outputs: list[int]


class _SubLinkFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    old_numbering: _OldNumbering
    fields: dict[str, FieldSpec]


class TreeKind(NamedTuple):
    catalog: str  # the kind of catalog whose rows are its nodes
    id: str  # the field that holds their IDs there
    mass: str
    fields: dict[str, FieldSpec]
    check_fields: dict[
        str, str
    ]  # fields of the trees, and those of the catalog that must equal them


_SUBLINK = load_toml("sublink", _SubLinkFile)
_FIELDS = HALO_FIELDS | _SUBLINK.fields
_LENGTHS = {"SubhaloLen": "SubhaloLen"}

OLD_NUMBERING = _SUBLINK.old_numbering
SUBLINK_FIELDS = list(_SUBLINK.fields)
ROCKSTAR_ID = "Orig_halo_ID"
TREE_KINDS = {
    "sublink": TreeKind(
        "subhalos", "SubfindID", "Mass", _FIELDS, _LENGTHS | {"NumParticles": "SubhaloLenType[dm]"}
    ),
    "sublink_gal": TreeKind("subhalos", "SubfindID", "Mass", _FIELDS, _LENGTHS),
    "consistent_trees": TreeKind("rockstar", "id", "Mvir", HALO_FIELDS, {ROCKSTAR_ID: ROCKSTAR_ID}),
}
