"""A hand-made lake of two suites, whose runs differ in number, parameters and seeds."""

import numpy as np

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import (
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)

TNG, SIMBA = SUITES = ["IllustrisTNG", "SIMBA"]
RUNS = {
    TNG: ["CV_0", "CV_1", "CV_2", "LH_1", "LH_2", "LH_10"],
    SIMBA: ["CV_0", "CV_1", "EX_0", "LH_2", "LH_10"],
}
OUTPUTS = {44: 1 / 3, 60: 0.49}  # the scale factor of each snapshot
H = 0.6711


def row_of(suite, run):
    """Return a run's seed and parameters. Only CV is the same in both suites."""
    number = int(run.partition("_")[2])
    shift = 0 if run.startswith("CV") else 0.01 * number + 0.05 * SUITES.index(suite) + 0.01
    return {"Omega0": round(0.3 + shift, 5), "sigma8": 0.8, "seed": 1 + number + round(1e4 * shift)}


def halos_of(suite, run, snapshot):
    """Return the catalog of a box. LH_2 has no halos."""
    seed = [SUITES.index(suite), RUNS[suite].index(run), snapshot]
    return random_halos(0 if run == "LH_2" else 8 + sum(seed[:2]), seed)


def masses_of(suite, run, snapshot):
    """Return the `GroupMass` of a box in Msun/h."""
    return halos_of(suite, run, snapshot)["Group"]["GroupMass"].astype(float) * 1e10


def write_lake(root):
    """Write catalogs at two outputs and particles at the later one, and return the lake's path."""
    for suite, runs in RUNS.items():
        for run in runs:
            header = {"Omega0": row_of(suite, run)["Omega0"], "HubbleParam": H}
            header["OmegaLambda"] = 1 - header["Omega0"]
            for number, a in OUTPUTS.items():
                folder = product_folder(root / "release", "FOF_Subfind", run, suite=suite)
                write_catalog(
                    folder, halos_of(suite, run, number), number=number, a=a, header=header
                )
            particles = random_particles(dm=200, seed=[SUITES.index(suite), runs.index(run)])
            folder = run_folder(root / "release", run, suite=suite)
            write_snapshot(folder, particles, number=number, a=a, header=header)
        for set_name in np.unique([run.partition("_")[0] for run in runs]):
            rows = {run: row_of(suite, run) for run in runs if run.startswith(set_name)}
            write_parameter_table(root / "release", rows, suite=suite)
    cl.ingest(root / "release", root / "lake")
    return root / "lake"
