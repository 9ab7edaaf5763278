"""The `zarr.json` files that let any Zarr library open a set of columns."""

import json
from typing import Any

from camels_lake.store.records import digest
from camels_lake.store.storage import Storage

ZarrNode = dict[str, Any]


def group_metadata(children: dict[str, ZarrNode], attributes: dict[str, Any]) -> ZarrNode:
    """Return a Zarr group's metadata, with that of all its descendants consolidated into it."""
    descendants: dict[str, ZarrNode] = {}
    for name, child in children.items():
        nested = child.get("consolidated_metadata", {}).get("metadata", {})
        descendants[name] = group_metadata({}, child["attributes"]) if nested else child
        descendants |= {f"{name}/{path}": node for path, node in nested.items()}
    return {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": attributes,
        "consolidated_metadata": {
            "kind": "inline",
            "must_understand": False,
            "metadata": descendants,
        },
    }


def write_zarr_metadata(storage: Storage, nodes: dict[str, ZarrNode]) -> dict[str, str]:
    """Write `zarr.json` into the folder of each node, and return each file's digest by its key."""
    digests = {}
    for path, node in nodes.items():
        data = json.dumps(node, separators=(",", ":"), allow_nan=False).encode()
        storage.write(f"{path}/zarr.json", [data])
        digests[f"{path}/zarr.json"] = digest(data)
    return digests
