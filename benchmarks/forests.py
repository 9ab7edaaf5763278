"""Synthetic merger trees of a realistic size, in the files of SubLink and of Consistent-Trees."""

from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv

from camels_lake.schema.halos import ROCKSTAR_FIELDS
from camels_lake.schema.outputs import SCALE_FACTORS

OUTPUTS = len(SCALE_FACTORS)
_LEAST_MASS = 0.02  # 1e10 Msun/h

Forest = dict[str, np.ndarray]


def grow(roots: int, skips: float) -> Forest:
    """Nodes in depth-first order, grown back from a power law of masses. Links are rows or -1.

    A share `skips` of the progenitors lie two outputs back.
    """
    rng = np.random.default_rng(0)
    mass = -np.sort(-2 * _LEAST_MASS / rng.uniform(1e-5, 1, roots) ** 1.1)
    steps = [(mass, np.full(roots, OUTPUTS - 1), np.full(roots, -1))]
    done = 0
    while len(steps[-1][0]):
        mass, output, _ = steps[-1]
        sides = rng.poisson(0.004 * (mass / _LEAST_MASS) ** 0.75)
        owner = np.arange(len(mass)).repeat(1 + sides)
        is_main = np.diff(owner, prepend=-1) != 0
        earlier = output[owner] - 1 - (rng.random(len(owner)) < skips)
        main = mass[owner] * np.exp(-rng.exponential(0.01 + 1.5 / (earlier + 10)))
        side = np.minimum(2 * _LEAST_MASS / rng.random(len(owner)), 0.3 * main)
        masses = np.where(is_main, main, side)
        kept = (masses > _LEAST_MASS) & (earlier >= 0)
        steps.append((masses[kept], earlier[kept], done + owner[kept]))
        done += len(mass)
    mass, output, descendant = map(np.concatenate, zip(*steps, strict=True))
    levels = np.split(np.arange(done), np.cumsum([len(step[0]) for step in steps[:-2]]))
    size, length, row = np.ones(done, int), np.ones(done, int), np.zeros(done, int)
    is_first = np.diff(descendant, prepend=-2) != 0
    for nodes in reversed(levels[1:]):
        np.add.at(size, descendant[nodes], size[nodes])
        length[descendant[nodes[is_first[nodes]]]] += length[nodes[is_first[nodes]]]
    root = np.arange(done)
    for nodes in levels:
        before = size[nodes].cumsum() - size[nodes]
        row[nodes] = before - np.maximum.accumulate(before * is_first[nodes])
        if nodes[0]:
            row[nodes] += row[descendant[nodes]] + 1
            root[nodes] = root[descendant[nodes]]
    by_mass, rank = np.lexsort((-mass, output)), np.empty(done, int)
    rank[by_mass] = np.arange(done) - output[by_mass].searchsorted(output[by_mass])
    columns = {"mass": mass, "output": output, "rank": rank, "size": size, "length": length}
    columns |= {"descendant": np.where(descendant < 0, -1, row[descendant]), "root": row[root]}
    order = row.argsort()
    return {name: values[order] for name, values in columns.items()}


def write_sublink(folder: Path, base: Path, forest: Forest) -> None:
    """The trees in `folder`, and what illustris_python wants around `base`, with offsets."""
    rows, mass = np.arange(len(forest["mass"])), forest["mass"].astype("f4")
    ids = 10**16 + rows
    fields = {
        "SubhaloID": ids,
        "DescendantID": np.where(forest["descendant"] < 0, -1, ids[forest["descendant"]]),
        "FirstProgenitorID": np.where(forest["length"] > 1, ids + 1, -1),
        "LastProgenitorID": ids + forest["size"] - 1,
        "MainLeafProgenitorID": ids + forest["length"] - 1,
        "RootDescendantID": ids[forest["root"]],
        "SnapNum": forest["output"].astype("i2"),
        "SubfindID": forest["rank"].astype("i4"),
        "Mass": 0.85 * mass,
        "SubhaloMass": mass,
    }
    extras = base.parent / "postprocessing"
    for made in (folder, base, extras / "offsets", extras / "trees" / "SubLink"):
        made.mkdir(parents=True)
    with h5py.File(folder / "tree_extended.hdf5", "w") as file:
        file.update(fields)
    (extras / "trees/SubLink/tree_extended.0.hdf5").symlink_to(folder / "tree_extended.hdf5")
    roots = rows[forest["descendant"] < 0]
    with h5py.File(extras / "offsets" / f"offsets_{OUTPUTS - 1:03d}.hdf5", "w") as file:
        file["FileOffsets/Subhalo"], file["Subhalo/SubLink/RowNum"] = [0], roots
        for name in ("SubhaloID", "LastProgenitorID"):
            file[f"Subhalo/SubLink/{name}"] = fields[name][roots]


def write_consistent_trees(folder: Path, forest: Forest) -> None:
    """Plain Rockstar's 60 columns. A root's ID is its rank by mass."""
    rows, later = np.arange(len(forest["mass"])), forest["descendant"]
    ids = (OUTPUTS - 1 - forest["output"]) * 10**6 + forest["rank"]
    scale, rng = np.array(SCALE_FACTORS)[forest["output"]], np.random.default_rng(1)
    links = [
        "scale",
        "id",
        "desc_scale",
        "desc_id",
        "num_prog",
        "pid",
        "upid",
        "desc_pid",
        "phantom",
        "sam_Mvir",
        "Mvir",
    ]
    others = [name for name in ROCKSTAR_FIELDS if name not in links][: 60 - len(links)]
    columns = {name: rng.integers(0, 10**6, len(rows)) for name in [*links, *others]}
    columns |= dict.fromkeys(("pid", "upid", "desc_pid"), np.full(len(rows), -1))
    columns |= {
        "scale": scale,
        "id": ids,
        "desc_scale": np.where(later < 0, 0, scale[later]),
        "desc_id": np.where(later < 0, -1, ids[later]),
        "num_prog": np.bincount(later[later >= 0], minlength=len(rows)),
        "phantom": np.zeros_like(rows),
        "Mvir": (1e10 * forest["mass"]).astype(int),
        "mmp?": (later == rows - 1).astype(int),
    }
    table = pa.table(columns).take(np.lexsort((-forest["output"], forest["root"])))
    options, roots = pa.csv.WriteOptions(include_header=False, delimiter=" "), rows[later < 0]
    locations = ["#TreeRootID FileID Offset Filename\n"]
    folder.mkdir(parents=True)
    with pa.OSFile(str(folder / "tree_0_0_0.dat"), "wb") as file:
        file.write(
            f"#{' '.join(f'{name}({index})' for index, name in enumerate(columns))}\n"
            "#Omega_M = 0.300000; Omega_L = 0.700000; h0 = 0.671100\n"
            "#Full box size = 50.000000 Mpc/h\n#Mvir: Halo mass (Msun/h).\n"
            f"#Consistent Trees Version 1.01\n{len(roots):<18}\n".encode()
        )
        for root in roots:
            file.write(f"#tree {ids[root]}\n".encode())
            locations.append(f"{ids[root]} 0 {file.tell()} tree_0_0_0.dat\n")
            pa.csv.write_csv(table.slice(root, forest["size"][root]), file, options)
    (folder / "locations.dat").write_text("".join(locations))
