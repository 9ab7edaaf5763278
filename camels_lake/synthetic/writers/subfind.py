"""Group catalog files, as Arepo writes them."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from camels_lake.schema.fields import CODE_UNITS
from camels_lake.synthetic.model.epoch import Epoch
from camels_lake.synthetic.model.group_catalog import SyntheticCatalog
from camels_lake.synthetic.writers.snapshot import common_header


def write_subfind(
    paths: Sequence[Path], epoch: Epoch, catalog: SyntheticCatalog, ids: np.ndarray | None = None
) -> None:
    """Pieces share the particles evenly, so a large group leaves the next piece empty.

    `ids` are the members of a twin's groups, whose snapshot is not in their order.
    """
    lengths, subhalos = (
        np.append(0, np.cumsum(catalog.groups.get(name, []), dtype=np.int64))
        for name in ("GroupLen", "GroupNsubs")
    )
    groups = np.searchsorted(lengths, np.linspace(0, lengths[-1], len(paths) + 1))
    tables = {
        "Group": ("Ngroups", catalog.groups, groups),
        "Subhalo": ("Nsubgroups", catalog.subhalos, subhalos[groups]),
        "IDs": ("Nids", {} if ids is None else {"ID": ids}, lengths[groups]),
    }
    common = common_header(epoch)
    parameters = {
        name: common[name] for name in ("Omega0", "OmegaLambda", "HubbleParam", "BoxSize")
    }
    parameters |= {
        "OmegaBaryon": epoch.cosmology.omega_baryon if ids is None else 0.0,
        **CODE_UNITS,
    }
    for piece, path in enumerate(paths):
        header = common | {"NumFiles": np.int32(len(paths)), "FlagDoubleprecision": np.int32(0)}
        with h5py.File(path, "w") as file:
            for name, (counter, columns, edges) in tables.items():
                start, stop = edges[piece : piece + 2]
                header[f"{counter}_ThisFile"] = np.int32(stop - start)
                header[f"{counter}_Total"] = (np.int64 if name == "IDs" else np.int32)(edges[-1])
                group = file.create_group(name)
                for field, column in columns.items() if stop > start else ():
                    group[field] = column[start:stop]
            file.create_group("Header").attrs.update(header)
            file.create_group("Parameters").attrs.update(parameters)
            file.create_group("Config")
