"""Hand-made Subfind catalogs in the release's layout, written with plain h5py."""

import re
import shlex
from pathlib import Path

import h5py
import numpy as np
from click.testing import CliRunner

from camels_lake.cli.upkeep import drop
from tests.helpers.handmade_snapshots import BOX, COSMOLOGY, SNAPSHOT, A


def product_folder(root, top_folder, run="CV_0", *, suite="IllustrisTNG", volume="L25n256"):
    """Return a run's folder in one of the release's top-level folders, such as FOF_Subfind."""
    return Path(root, top_folder, suite, volume, run.partition("_")[0], run)


def random_halos(count=30, seed=0):
    """Return random groups by falling mass, as {"Group": {...}, "Subhalo": {...}}.

    Every fifth group has no subhalo.
    """
    rng = np.random.default_rng(seed)

    def uniform(low, high, *shape):
        return rng.uniform(low, high, shape).astype("f4")

    subhalos = np.where(np.arange(count) % 5 == 3, 0, rng.integers(1, 4, count)).astype("i4")
    first, total = np.cumsum(subhalos) - subhalos, int(subhalos.sum())
    mass = np.sort(10 ** uniform(0, 4, count))[::-1]
    return {
        "Group": {
            "GroupLen": (mass * 20).astype("i4"),
            "GroupMass": mass,
            "Group_M_Crit200": mass * uniform(0.6, 1, count),
            "Group_R_Crit200": uniform(10, 900, count),
            "GroupPos": uniform(0, BOX, count, 3),
            "GroupVel": uniform(-200, 200, count, 3),
            "GroupNsubs": subhalos,
            "GroupFirstSub": np.where(subhalos > 0, first, -1).astype("i4"),
        },
        "Subhalo": {
            "SubhaloGrNr": np.arange(count, dtype="i4").repeat(subhalos),
            "SubhaloLenType": rng.integers(0, 60, (total, 6), dtype="i4"),
            "SubhaloMass": 10 ** uniform(-1, 3, total),
            "SubhaloMassType": 10 ** uniform(-3, 2, total, 6),
            "SubhaloPos": uniform(0, BOX, total, 3),
            "SubhaloVel": uniform(-300, 300, total, 3),
            "SubhaloIDMostbound": rng.permutation(total).astype("u8") + np.uint64(2**56),
        },
    }


def write_catalog(
    folder, data=None, *, number=SNAPSHOT, a=A, pieces=1, prefix="groups", header=None
):
    """Write `data` (tables Group, Subhalo and IDs) into a run's folder, and return the files."""
    data = random_halos() if data is None else data
    count_names = {"Group": "Ngroups", "Subhalo": "Nsubgroups", "IDs": "Nids"}
    totals = {table: len(next(iter(data.get(table, {}).values()), ())) for table in count_names}
    stem = f"{prefix}_{number:03d}"
    paths = [Path(folder, f"groups_{number:03d}", f"{stem}.{n}.hdf5") for n in range(pieces)]
    paths = paths if pieces > 1 else [Path(folder, f"{stem}.hdf5")]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for piece, path in enumerate(paths):
        attributes = {"NumFiles": pieces, "Time": a, "Redshift": 1 / a - 1, "BoxSize": BOX}
        attributes |= {name: value for name, value in COSMOLOGY.items() if name != "OmegaBaryon"}
        with h5py.File(path, "w") as file:
            for table, count_name in count_names.items():
                start, stop = (n * totals[table] // pieces for n in (piece, piece + 1))
                attributes |= {
                    f"{count_name}_ThisFile": stop - start,
                    f"{count_name}_Total": totals[table],
                }
                group = file.create_group(table)
                for name, values in data[table].items() if stop > start else ():
                    group[name] = values[start:stop]
            file.create_group("Header").attrs.update(attributes | (header or {}))
    return paths


def run_advised_drop(error, lake):
    """Run the `camels-lake drop` command that an error's message advises."""
    arguments = shlex.split(re.search("`camels-lake drop LAKE (.+?)`", str(error))[1])
    result = CliRunner().invoke(drop, [str(lake), *arguments, "--yes"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
