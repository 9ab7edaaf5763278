"""Write FoF and Subfind catalog files, as Arepo does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from camels_lake.synthetic.codes.gadget import GADGET_UNITS, common_header
from camels_lake.synthetic.codes.simulation_code import OutputHeader
from camels_lake.synthetic.model.group_catalog import ColumnArrays, SyntheticCatalog

_BARYON_COLUMNS = ("SFR", "BHMass", "BHMdot", "WindMass", "GasMetallicity", "StarMetallicity")


def write_subfind(
    paths: Sequence[Path],
    output: OutputHeader,
    catalog: SyntheticCatalog,
    ids: np.ndarray | None,
    *,
    is_hydro: bool,
) -> None:
    """Write a catalog with one piece at each of `paths`.

    The pieces share the particles evenly, so a large group leaves the next piece empty. `ids` are
    the particle IDs of the groups, or None if the snapshot is in group order and needs none.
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
    common = common_header(output)
    parameters = {
        name: common[name] for name in ("Omega0", "OmegaLambda", "HubbleParam", "BoxSize")
    }
    parameters |= {
        "OmegaBaryon": output.cosmology.omega_baryon if is_hydro else 0.0,
        **GADGET_UNITS,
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


def with_element_columns(
    catalog: SyntheticCatalog, convert: Callable[[np.ndarray], np.ndarray]
) -> SyntheticCatalog:
    """Return the catalog with each of its tables of ten element fractions passed to `convert`."""

    def edit(_: str, table: ColumnArrays) -> ColumnArrays:
        """Return the converted element fractions."""
        names = [name for name in table if "MetalFractions" in name]
        return {name: convert(table[name]).astype(np.float32) for name in names}

    return _with_columns(catalog, edit)


def with_tracers_counted(catalog: SyntheticCatalog) -> SyntheticCatalog:
    """Return the catalog with one tracer for each baryon particle added to its lengths."""

    def edit(prefix: str, table: ColumnArrays) -> ColumnArrays:
        """Return the new lengths."""
        lengths = table[f"{prefix}LenType"].copy()
        lengths[:, 3] = lengths[:, [0, 4, 5]].sum(axis=1)
        return {f"{prefix}LenType": lengths, f"{prefix}Len": lengths.sum(axis=1, dtype=np.int32)}

    return _with_columns(catalog, edit)


def with_zero_baryon_columns(catalog: SyntheticCatalog) -> SyntheticCatalog:
    """Return an N-body catalog with the baryons' columns, which those of L25n256 fill with 0."""

    def edit(prefix: str, table: ColumnArrays) -> ColumnArrays:
        """Return the columns of zeros."""
        return {prefix + name: np.zeros_like(table[f"{prefix}Mass"]) for name in _BARYON_COLUMNS}

    return _with_columns(catalog, edit)


def _with_columns(
    catalog: SyntheticCatalog, edit: Callable[[str, ColumnArrays], ColumnArrays]
) -> SyntheticCatalog:
    """Return the catalog with the columns that `edit` makes from each table's prefix and columns.

    A table without rows has no columns, and gets none.
    """
    groups, subhalos = catalog.groups, catalog.subhalos
    return replace(
        catalog,
        groups=groups and groups | edit("Group", groups),
        subhalos=subhalos and subhalos | edit("Subhalo", subhalos),
    )
