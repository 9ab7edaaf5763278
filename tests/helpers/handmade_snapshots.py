"""Hand-made snapshots in the release's layout, written with plain h5py."""

from pathlib import Path

import h5py
import numpy as np

# Nothing here is 1, so a forgotten factor of a or h shows.
A = 0.5  # the release's output 61
SNAPSHOT = 61
H = 0.7
BOX = 25_000.0  # comoving kpc/h
DM_MASS = 0.0065  # 1e10 solar masses / h
COSMOLOGY = {"Omega0": 0.3, "OmegaLambda": 0.7, "OmegaBaryon": 0.049, "HubbleParam": H}


def random_particles(*, gas=0, dm=0, tracers=0, stars=0, bh=0, seed=0, box=BOX):
    """Return random particles' fields, by particle type and name. Every fifth star is a wind."""
    rng = np.random.default_rng(seed)

    def uniform(low, high, *shape):
        return rng.uniform(low, high, shape).astype("f4")

    def common(kind, rows):
        """Return the fields that every particle type with positions has."""
        return {
            "Coordinates": rng.uniform(0, box, (rows, 3)),
            "Velocities": uniform(-300, 300, rows, 3),
            "ParticleIDs": rng.permutation(rows).astype("u8") + np.uint64(2**56 + (kind << 40)),
            **({} if kind == 1 else {"Masses": uniform(1e-3, 2e-3, rows)}),
        }

    winds = np.where(np.arange(stars) % 5 == 4, -1, 1).astype("f4")
    by_type = {
        "PartType0": common(0, gas)
        | {
            "Density": uniform(1e-9, 1e-5, gas),
            "InternalEnergy": uniform(1e2, 1e5, gas),
            "ElectronAbundance": uniform(0, 1.2, gas),
            "GFM_Metals": uniform(0, 0.1, gas, 10),
        },
        "PartType1": common(1, dm),
        "PartType3": {
            "TracerID": rng.permutation(tracers).astype("u8"),
            "ParentID": rng.integers(0, 2**63, tracers, dtype="u8"),
        },
        "PartType4": common(4, stars)
        | {"GFM_StellarFormationTime": winds * uniform(0.1, A, stars)},
        "PartType5": common(5, bh) | {"BH_Mass": uniform(1e-4, 1e-3, bh)},
    }
    return {kind: fields for kind, fields in by_type.items() if _row_count(fields)}


def run_folder(root, run="CV_0", *, suite="IllustrisTNG", volume="L25n256"):
    """Return the folder in which the release keeps a run's snapshots."""
    return Path(root, "Sims", suite, volume, run.partition("_")[0], run)


def write_snapshot(
    folder,
    data=None,
    *,
    number=SNAPSHOT,
    a=A,
    pieces=1,
    prefix="snapshot",
    header=None,
    storage=None,
):
    """Write `data` (default: a little of each type) into a run's folder, and return the files.

    `header` overrides attributes, and None removes one. `storage` holds the keywords of
    `create_dataset`, or is a function from a piece's array to them.
    """
    data = random_particles(gas=60, dm=80, tracers=30, stars=20, bh=2) if data is None else data
    totals = [_row_count(data.get(f"PartType{kind}", {})) for kind in range(6)]
    edges = np.outer(np.arange(pieces + 1), totals) // pieces
    stem = f"{prefix}_{number:03d}"
    paths = [Path(folder, f"snapdir_{number:03d}", f"{stem}.{n}.hdf5") for n in range(pieces)]
    paths = paths if pieces > 1 else [Path(folder, f"{stem}.hdf5")]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for path, starts, stops in zip(paths, edges[:-1], edges[1:], strict=True):
        attributes = {
            "NumPart_ThisFile": (stops - starts).astype("i4"),
            "NumPart_Total": np.array(totals, "u4"),
            "NumPart_Total_HighWord": np.zeros(6, "u4"),
            "MassTable": np.array([0, DM_MASS, 0, 0, 0, 0]),
            "NumFilesPerSnapshot": np.int32(pieces),
            "Time": a,
            "Redshift": 1 / a - 1,
            "BoxSize": BOX,
            "UnitLength_in_cm": 3.085678e21,
            "UnitMass_in_g": 1.989e43,
            "UnitVelocity_in_cm_per_s": 1e5,
            **COSMOLOGY,
            **(header or {}),
        }
        with h5py.File(path, "w") as file:
            present = {name: value for name, value in attributes.items() if value is not None}
            file.create_group("Header").attrs.update(present)
            for kind in np.flatnonzero(stops - starts):
                for name, values in data[f"PartType{kind}"].items():
                    rows = values[starts[kind] : stops[kind]]
                    options = storage(rows) if callable(storage) else storage or {}
                    file.create_dataset(f"PartType{kind}/{name}", data=rows, **options)
    return paths


def write_parameter_table(root, rows, *, suite="IllustrisTNG", volume="L25n256"):
    """Write the parameter table of one set from {run: {column: value}}, and return its path."""
    first = next(iter(rows))
    folder = run_folder(root, first, suite=suite, volume=volume).parent
    folder.mkdir(parents=True, exist_ok=True)
    lines = [["#Name", *rows[first]], *([run, *row.values()] for run, row in rows.items())]
    path = folder / f"CosmoAstroSeed_{suite}_{volume}_{folder.name}.txt"
    path.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    return path


def _row_count(fields):
    """Return the number of particles in the fields of one type."""
    return len(next(iter(fields.values()), ()))
