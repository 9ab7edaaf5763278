"""Write FoF and Subfind catalog files, as Arepo does."""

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
    """Write a catalog with one piece at each of `paths`.

    The pieces share the particles evenly, so a large group leaves the next piece empty. `ids` are
    the particle IDs of a twin's groups, which are needed because its snapshot is not in group
    order. None stands for a hydro run, whose catalog lists no IDs.
    """
    particle_offsets, subhalo_offsets = (
        np.append(0, np.cumsum(catalog.groups.get(name, []), dtype=np.int64))
        for name in ("GroupLen", "GroupNsubs")
    )
    group_edges = np.searchsorted(
        particle_offsets, np.linspace(0, particle_offsets[-1], len(paths) + 1)
    )
    tables = {
        "Group": ("Ngroups", catalog.groups, group_edges),
        "Subhalo": ("Nsubgroups", catalog.subhalos, subhalo_offsets[group_edges]),
        "IDs": ("Nids", {} if ids is None else {"ID": ids}, particle_offsets[group_edges]),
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
        with h5py.File(path, "w", locking=False) as file:
            for name, (count_prefix, columns, edges) in tables.items():
                start, stop = edges[piece : piece + 2]
                header[f"{count_prefix}_ThisFile"] = np.int32(stop - start)
                total_dtype = np.int64 if name == "IDs" else np.int32
                header[f"{count_prefix}_Total"] = total_dtype(edges[-1])
                group = file.create_group(name)
                if stop > start:
                    for field, column in columns.items():
                        group[field] = column[start:stop]
            file.create_group("Header").attrs.update(header)
            file.create_group("Parameters").attrs.update(parameters)
            file.create_group("Config")
