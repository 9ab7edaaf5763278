"""Published maps whose pixels and labels are known, for training sets and their loaders."""

import json

import numpy as np

import camels_lake as cl


def write_cmd(root, fields, *, set_name="LH", suite="IllustrisTNG", volume="L25n256"):
    """`fields` are over (run, axis, slab, u, v). Returns each run's Omega0 and sigma8."""
    count = len(next(iter(fields.values())))
    folder = root / "2D_maps" / "data" / suite
    folder.mkdir(parents=True, exist_ok=True)
    theta = np.random.default_rng(count).uniform((0.1, 0.6), (0.5, 1), (count, 2))
    np.savetxt(folder / f"params_{set_name}_{suite}.txt", theta)
    runs = [f"{set_name}_{n}" for n in range(count)]
    sidecar = {"volume": volume, "columns": ["Omega0", "sigma8"], "runs": runs}
    (folder / f"params_{set_name}_{suite}.json").write_text(json.dumps(sidecar))
    for name, maps in fields.items():
        path = folder / f"Maps_{name}_{suite}_{set_name}_z=0.00.npy"
        np.save(path, maps.reshape(-1, *maps.shape[-2:]).astype("f4"))
    return theta


def cmd_lake(root, fields, **where):
    theta = write_cmd(root / "release", fields, **where)
    cl.ingest(root / "release", root / "lake", products="cmd", progress=False)
    return cl.open_lake(root / "lake"), theta


def random_maps(runs, *, slabs=5, side=8, seed=0):
    """Log-normal, with a level of its own for each map."""
    rng = np.random.default_rng(seed)
    levels = rng.normal(10, 0.5, (runs, 3, slabs, 1, 1))
    return (10 ** rng.normal(levels, 1, (runs, 3, slabs, side, side))).astype("f4")


def source_pixels(data, maps):
    """The pixels of each sample, picked by the labels that the set gives it."""
    found = []
    for run, axis, slab, quadrant in zip(
        *(data.columns[name] for name in ("run", "axis", "slab", "quadrant")), strict=True
    ):
        image = maps[int(run.rpartition("_")[2]), "xyz".index(axis), slab]
        quarters = [part for half in np.vsplit(image, 2) for part in np.hsplit(half, 2)]
        found.append(image if quadrant < 0 else quarters[quadrant])
    return np.array(found, float)
