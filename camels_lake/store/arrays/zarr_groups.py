"""The `zarr.json` files that let any Zarr library open a set of columns."""

import json
from typing import Any

from camels_lake.store.records import digest
from camels_lake.store.storage import Storage

ZarrNode = dict[str, Any]


def group_metadata(children: dict[str, ZarrNode], attributes: dict[str, Any]) -> ZarrNode:
    """A group's metadata, with that of everything below it consolidated into it."""
    below: dict[str, ZarrNode] = {}
    for name, child in children.items():
        nested = child.get("consolidated_metadata", {}).get("metadata", {})
        below[name] = group_metadata({}, child["attributes"]) if nested else child
        below |= {f"{name}/{path}": node for path, node in nested.items()}
    return {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": attributes,
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": below},
    }


def write_zarr_metadata(storage: Storage, nodes: dict[str, ZarrNode]) -> dict[str, str]:
    """Write each node's metadata into its folder, and return the digest of each file."""
    digests = {}
    for path, node in nodes.items():
        data = json.dumps(node, separators=(",", ":"), allow_nan=False).encode()
        storage.write(f"{path}/zarr.json", [data])
        digests[f"{path}/zarr.json"] = digest(data)
    return digests
