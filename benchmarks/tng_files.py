"""Synthetic snapshots and catalogs with all of IllustrisTNG's fields, in the order of Arepo's.

Only positions and masses mean anything. The other values are noise, of which about as much is
constant as in a real box, so that they compress alike.
"""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from camels_lake.schema.fields import FIELDS
from camels_lake.schema.halos import CATALOG_KINDS

BOX_SIZE, OMEGA_MATTER, OMEGA_BARYON, HUBBLE = 50_000.0, 0.3, 0.049, 0.6711
AREPO_FILTERS = {"shuffle": True, "compression": "gzip", "compression_opts": 1, "fletcher32": True}
_CRITICAL_DENSITY = 2.77536627e-8  # 1e10 Msun/h in (kpc/h)^3
_OF_ALL = "Coordinates Velocities ParticleIDs Potential SubfindHsml SubfindDensity "
_OF_ALL += "SubfindDMDensity SubfindVelDisp"
_METALS = "GFM_Metallicity GFM_Metals GFM_MetalsTagged"
_PARTICLE_FIELDS = {
    0: f"{_OF_ALL} Masses Density InternalEnergy ElectronAbundance NeutralHydrogenAbundance "
    "StarFormationRate Machnumber EnergyDissipation MagneticField MagneticFieldDivergence "
    f"GFM_CoolingRate GFM_AGNRadiation GFM_WindHostHaloMass GFM_WindDMVelDisp {_METALS}",
    1: _OF_ALL,
    4: f"{_OF_ALL} Masses BirthPos BirthVel GFM_InitialMass GFM_StellarFormationTime "
    f"GFM_StellarPhotometrics {_METALS}",
    5: f"{_OF_ALL} Masses {' '.join(name for name in FIELDS if name.startswith('BH_'))}",
}
# The fraction of a field's rows that are not constant.
_VARYING = {"StarFormationRate": 0.01, "Machnumber": 0.05, "EnergyDissipation": 0.05}
_VARYING |= {"GFM_WindHostHaloMass": 0.01, "GFM_WindDMVelDisp": 0.01, "GFM_AGNRadiation": 0.3}
_VARYING |= dict.fromkeys(_METALS.split(), 0.6)
_UNIT_ATTRIBUTES = [f"{name}_scaling" for name in ("a", "h", "length", "mass", "velocity")]


def _start_file(path: Path, header: dict[str, Any], a: float, **options: Any) -> h5py.File:
    """Create a file that starts, as Arepo's do, with its header and the run's settings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = h5py.File(path, "w", **options)
    cosmology = {"Omega0": OMEGA_MATTER, "OmegaLambda": 1 - OMEGA_MATTER, "HubbleParam": HUBBLE}
    time = {"Time": a, "Redshift": 1 / a - 1}
    file.create_group("Header").attrs.update(header | cosmology | time | {"BoxSize": BOX_SIZE})
    file.create_group("Parameters").attrs.update({f"Parameter{n}": n / 3 for n in range(200)})
    file.create_group("Config").attrs.update({f"OPTION_{n}": np.bytes_("") for n in range(60)})
    return file


def _write(group: h5py.Group, name: str, values: np.ndarray, storage: dict | None) -> h5py.Dataset:
    """With any storage options, a dataset is one chunk unless they say otherwise."""
    options = {"chunks": values.shape} | storage if storage else {}
    return group.create_dataset(name, data=values, **options)


def _paths(folder: Path, stem: str, subfolder: str, pieces: int) -> list[Path]:
    if pieces == 1:
        return [folder / f"{stem}.hdf5"]
    return [folder / subfolder / f"{stem}.{piece}.hdf5" for piece in range(pieces)]


def _noise(rng: np.random.Generator, rows: int, spec: Any, varying: float = 1) -> np.ndarray:
    values = rng.random((rows, spec.width), np.float32)
    values[round(varying * rows) :] = 0
    values = values if np.dtype(spec.dtype).kind == "f" else 1 + 1e4 * values
    return (values[:, 0] if spec.width == 1 else values).astype(spec.dtype)


def _positions(rng: np.random.Generator, start: int, stop: int, total: int) -> np.ndarray:
    """Rows `start` to `stop` of a displaced lattice. Neighbours in a file are near each other."""
    side = int(np.ceil(total ** (1 / 3)))
    cells = np.unravel_index(np.arange(start, stop) * side**3 // total, (side,) * 3)
    displaced = np.transpose(cells) + rng.normal(0, 2, (stop - start, 3))
    return (displaced / side % 1 * BOX_SIZE).astype("f4")


def write_snapshot(
    folder: Path,
    particles: int,
    *,
    pieces: int = 16,
    number: int = 90,
    a: float = 1.0,
    seed: int = 0,
    storage: dict | None = AREPO_FILTERS,
    **file_options: Any,
) -> list[Path]:
    """Write a hydro snapshot of 2 x `particles`³ into a run's folder. Pieces differ in size."""
    rng, count = np.random.default_rng(seed), particles**3
    totals = np.array([0.94 * count, count, 0, 0, 0.04 * count, max(count / 1e4, 4 * pieces)], "u4")
    shares = np.cumsum([[0] * 6, *rng.uniform(0.8, 1.2, (pieces, 6))], axis=0)
    edges = np.round(shares / shares[-1] * totals).astype("i4")
    mass = _CRITICAL_DENSITY * BOX_SIZE**3 / count
    header = {"NumPart_Total": totals, "NumFilesPerSnapshot": np.int32(pieces)}
    header |= {"MassTable": [0, (OMEGA_MATTER - OMEGA_BARYON) * mass, 0, 0, 0, 0]}
    names = {kind: fields.split() for kind, fields in _PARTICLE_FIELDS.items()}
    paths = _paths(folder, f"snapshot_{number:03d}", f"snapdir_{number:03d}", pieces)
    for path, starts, stops in zip(paths, edges[:-1], edges[1:], strict=True):
        counts = {"NumPart_ThisFile": stops - starts, "OmegaBaryon": OMEGA_BARYON}
        with _start_file(path, header | counts, a, **file_options) as file:
            groups = {kind: file.create_group(f"PartType{kind}") for kind in names}
            # Arepo writes one field of all types, and then the next.
            for name in dict.fromkeys(name for fields in names.values() for name in fields):
                for kind in (kind for kind in names if name in names[kind]):
                    start, stop = int(starts[kind]), int(stops[kind])
                    values = _noise(rng, stop - start, FIELDS[name], _VARYING.get(name, 1))
                    if name == "Coordinates":
                        values = _positions(rng, start, stop, int(totals[kind]))
                    elif name == "Masses":
                        values = (values + 0.5) * np.float32(OMEGA_BARYON * mass)
                    elif name == "ParticleIDs":
                        values = rng.permutation(np.arange(start, stop, dtype="u8")) + 2**32 * kind
                    dataset = _write(groups[kind], name, values, storage)
                    dataset.attrs.update(dict.fromkeys(_UNIT_ATTRIBUTES, 0.0))
    return paths


def write_catalog(
    folder: Path,
    halos: int,
    *,
    pieces: int = 16,
    number: int = 90,
    a: float = 1.0,
    seed: int = 0,
    storage: dict | None = None,
    **file_options: Any,
) -> list[Path]:
    """Write a Subfind catalog of about so many halos, and as many subhalos, into a run's folder.

    As in Arepo's, the first pieces have the massive halos, and so few of them.
    """
    rng, tables, edges = np.random.default_rng(seed), {}, {}
    for kind, growth in (("halos", 2), ("subhalos", 0)):
        rows, table = round(halos * rng.uniform(0.8, 1.2)), CATALOG_KINDS[kind].tables[0]
        specs = CATALOG_KINDS[kind].fields.items()
        tables[table] = {name: _noise(rng, rows, spec) for name, spec in specs}
        shares = np.cumsum([0, *rng.uniform(0.5, 1.5, pieces) * np.arange(1, pieces + 1) ** growth])
        edges[table] = np.ceil(shares / shares[-1] * rows).astype("i4")
    groups = tables["Group"]
    masses = np.sort(0.17 * rng.random(len(groups["GroupMass"])) ** (-1 / 0.9))[::-1].clip(max=1e5)
    groups["GroupMass"], groups["GroupPos"] = masses.astype("f4"), groups["GroupPos"] * BOX_SIZE
    groups["Group_M_Crit200"] = (masses * rng.lognormal(-0.2, 0.15, len(masses))).astype("f4")
    groups["GroupLenType"][:, 2] = groups["GroupMassType"][:, 2] = 0  # or it would be a zoom
    paths = _paths(folder, f"groups_{number:03d}", f"groups_{number:03d}", pieces)
    for piece, path in enumerate(paths):
        header = {"NumFiles": np.int32(pieces)}
        for table, prefix in (("Group", "Ngroups"), ("Subhalo", "Nsubgroups")):
            header[f"{prefix}_ThisFile"] = np.diff(edges[table])[piece]
            header[f"{prefix}_Total"] = edges[table][-1]
        with _start_file(path, header, a, **file_options) as file:
            made = {table: file.create_group(table) for table in (*tables, "IDs")}
            for table, fields in tables.items():
                start, stop = edges[table][piece : piece + 2]
                for name in fields if stop > start else ():
                    _write(made[table], name, fields[name][start:stop], storage)
    return paths
