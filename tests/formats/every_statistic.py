"""Writes `1-every-statistic.tar.xz`. Run it with release 0.1.0, commit 35aeaa5, on the path.

That lake of format 1 has dropped all its data of CV_0, and kept a result of every built-in
statistic and two of a user's. Its N-body run LH_0 has columns of two shards.
"""

import os
import tarfile
import tempfile
from pathlib import Path

import h5py
import numpy as np
import xarray as xr

import camels_lake as cl

ARCHIVE = Path(__file__).resolve().with_name("1-every-statistic.tar.xz")
PRODUCTS = ["snapshot", "subfind", "sublink", "rockstar", "sfr"]
LONG_ROWS = 2**24 + 2**14 + 5
WIDE_SHAPE = 1030, 2**18  # a chunk to each row

_BIG = {"where": "Group_M_Crit200 > 1e13"}
_TABLE = xr.DataArray([1e-24, 3e-23], {"temperature": [1e4, 1e9]})
_OPTIONS = {
    "aperture_sum": _BIG,
    "compton_y": _BIG,
    "galaxy_overdensity": {"rank": 2},
    "grids": {"fields": "Mgas", "pixels": 4},
    "maps": {"fields": ["Mtot", "T"], "pixels": 4},
    "profiles": _BIG,
    "relation": {"kind": "halos", "x": "GroupMass", "y": "GroupSFR", "bins": [1e10, 1e13, 1e16]},
    "stamps": {"fields": "Mgas", "pixels": 4} | _BIG,
}
_NOT_STORED = "mesh_spectrum", "published_grids", "published_maps", "published_spectrum"
_OTHER_SPELLINGS = {
    "NumPy's number": ("power_spectrum", {"mesh": np.int64(6)}),
    "an array": ("mass_function", {"bins": np.geomspace(1e11, 1e16, 4)}),
    "a table": ("profiles", {"fields": "xray", "emissivity": _TABLE} | _BIG),
    "the gas": ("star_formation_rate_density", {"source": "gas"}),
    "halos and matter": ("power_spectrum", {"cross": "halos", "redshift_space": True, "mesh": 4}),
}


def queries():
    """Return the statistic and the options of each stored query, by name."""
    names = (name for name in cl.stats.__all__ if name not in _NOT_STORED)
    return {name: (name, _OPTIONS.get(name, {})) for name in names} | _OTHER_SPELLINGS


def answer(lake, statistic, options):
    """Return all the numbers of one query, end to end."""
    result = opened(lake).apply(getattr(cl.stats, statistic), **options).compute()
    arrays = result.values() if isinstance(result, xr.Dataset) else [result]
    return np.concatenate([array.values.ravel().astype(float) for array in arrays])


def opened(lake):
    """Return the selection of the one box whose results are kept."""
    return cl.open_lake(lake, suite="IllustrisTNG").sel(run="CV_0", z=0)


def long_positions(rows):
    """Return x in kpc/h. It rises in steps, so that the columns are sorted and stay small."""
    return (rows // 2**16 * 90).astype("f4")


def wide_rows():
    """Return the value that fills each row of the result of `wide`."""
    return (np.arange(WIDE_SHAPE[0]) % 251).astype("u1")


def wide(box):
    """Return a result so large that it is stored in several shards."""
    box.particles("gas", "Masses")
    return np.broadcast_to(wide_rows()[:, None], WIDE_SHAPE).copy()


def gas_mass(box):
    return float(box.particles("gas", "Masses").Masses.sum())


def _write_long_box(source):
    """Write an N-body snapshot with enough particles for two shards."""
    folder = source / "Sims/IllustrisTNG_DM/L25n256/LH/LH_0"
    folder.mkdir(parents=True)
    small = next(source.glob("Sims/IllustrisTNG_DM/*/CV/CV_0/snapshot_090.hdf5"))
    (path := folder / small.name).write_bytes(small.read_bytes())
    with h5py.File(path, "r+") as file:
        del file["PartType1"]
        positions = np.zeros((LONG_ROWS, 3), "f4")
        positions[:, 0] = long_positions(np.arange(LONG_ROWS))
        file["PartType1/Coordinates"] = positions
        for name in ("NumPart_ThisFile", "NumPart_Total"):
            file["Header"].attrs.modify(name, [0, LONG_ROWS, 0, 0, 0, 0])


def anonymous(member):
    """Return a tar member without its owner's name or ID."""
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def main():
    """Write the archive, with the answer that each query gave."""
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        box = {"particles": 8, "box_size": 25, "volume": "L25n256", "pieces": 1, "tracers": False}
        cl.synthetic.write_archive(
            "source", runs="CV_0", snapshots=[61, 90], products=PRODUCTS, **box
        )
        _write_long_box(Path("source"))
        cl.ingest("source", "lake", progress=False)
        answers = {name: answer("lake", *query) for name, query in queries().items()}
        answers["gas_mass"] = opened("lake").apply(gas_mass, version=1).values
        opened("lake").apply(wide, version=1)
        opened("lake").power_spectrum("halos", 4, redshift_space=True).compute()
        np.savez_compressed("answers.npz", **answers)
        cl.drop_particles("lake", run="CV_0", products=PRODUCTS)
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            for name in ("lake", "answers.npz"):
                archive.add(name, filter=anonymous)
    print(f"Wrote {ARCHIVE}: {ARCHIVE.stat().st_size:,} bytes.")


if __name__ == "__main__":
    main()
