"""Which objects along some main branches `Trees.follow` measures."""

from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.catalogs.columns import ID, NO_ID
from camels_lake.errors import check_choice
from camels_lake.schema.trees import TREE_KINDS

_HOST_ID, _IS_CENTRAL = HOST_FIELDS = "SubhaloGrNr", "is_central"


def followed_kind(trees: str, start: Any, kind: str | None) -> str:
    """Return the kind of catalog whose objects are measured: `kind`, or else that of the start."""
    own = TREE_KINDS[trees].catalog
    kinds = ("halos", own) if own == "subhalos" else (own,)
    if kind is None:
        stated = start.attrs.get("kind") if isinstance(start, xr.Dataset) else None
        return str(stated) if stated in kinds else own
    check_choice(f"kind of catalog for {trees}", kind, kinds)
    return kind


def with_host_ids(branches: xr.Dataset) -> xr.Dataset:
    """Return branches that have the HOST_FIELDS, with each host's ID in place of its subhalo's.

    The subhalo's becomes `subhalo_id`. The host's is NO_ID where no catalog gives it.
    """
    subhalos = branches[ID].variable
    hosts = np.nan_to_num(branches[_HOST_ID].values, nan=NO_ID).astype(np.int64)
    is_central = branches[_IS_CENTRAL].values == 1
    coords = {
        "subhalo_id": subhalos,
        ID: (subhalos.dims, hosts, {"long_name": "ID of the host halo in its catalog"}),
        _IS_CENTRAL: (subhalos.dims, is_central, {"long_name": "is its host's central"}),
    }
    return branches.drop_vars(HOST_FIELDS).assign_coords(coords)
