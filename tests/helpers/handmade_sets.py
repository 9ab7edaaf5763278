"""Published maps whose pixels and labels are known, for tests of training sets and loaders."""

import json

import numpy as np

import camels_lake as cl


def write_cmd(root, fields, *, set_name="LH", suite="IllustrisTNG", volume="L25n256"):
    """Write CMD's files of `fields` under `root`, and return each run's Omega0 and sigma8.

    Each field is an array over (run, axis, slab, u, v).
    """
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


def cmd_lake(root, fields, **options):
    """Write and ingest CMD's files of `fields`, and return the lake and the runs' labels."""
    theta = write_cmd(root / "release", fields, **options)
    cl.ingest(root / "release", root / "lake", products="cmd", progress=False)
    return cl.open_lake(root / "lake"), theta


def random_maps(runs, *, slabs=5, side=8, seed=0):
    """Return log-normal maps over (run, axis, slab, u, v), each with its own mean level."""
    rng = np.random.default_rng(seed)
    levels = rng.normal(10, 0.5, (runs, 3, slabs, 1, 1))
    return (10 ** rng.normal(levels, 1, (runs, 3, slabs, side, side))).astype("f4")


def source_pixels(data, maps):
    """Return the raw pixels of each sample, cut from `maps` where the set's columns say."""
    samples = []
    for run, axis, slab, quadrant in zip(
        *(data.columns[name] for name in ("run", "axis", "slab", "quadrant")), strict=True
    ):
        image = maps[int(run.rpartition("_")[2]), "xyz".index(axis), slab]
        quarters = [part for half in np.vsplit(image, 2) for part in np.hsplit(half, 2)]
        samples.append(image if quadrant < 0 else quarters[quadrant])
    return np.array(samples, float)
