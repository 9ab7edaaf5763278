"""One halo's gas, one sphere, and many spheres in one pass, from files to numbers."""

from collections.abc import Iterator

import numpy as np

import camels_lake as cl
from benchmarks.arena import Arena, Run, agreed, row

FIELDS = ["Coordinates", "Masses", "Velocities", "Density", "InternalEnergy"]
_BRIEF_REPEATS = 10


def _in_milliseconds(line: str, run: Run) -> str:
    return line.replace(f"| {run.seconds:.2f} s |", f"| {1000 * run.seconds:.1f} ms |")


def halos_and_spheres(arena: Arena) -> Iterator[str]:
    files = {"source": arena.source, "catalog": arena.synthetic("catalog", "subfind")}
    cl.ingest(files["catalog"], arena.lake, progress=False)
    columns = ["Group_M_Crit200", "Group_R_Crit200", "GroupPos"]
    halos = cl.open_lake(arena.lake).box().catalog("halos", columns, units="code")
    halo = int(np.abs(halos.Group_M_Crit200.values - 100).argmin())
    sphere = {"center": halos.GroupPos.values[halo].tolist(), "radius": 1000.0}
    for task, job, place in (
        ("a 1e12 halo's gas, 5 fields", "members", {"halo": halo}),
        ("gas within 1 Mpc/h of it, 5 fields", "sphere", sphere),
    ):
        options = {"fields": FIELDS, "repeats": _BRIEF_REPEATS * arena.repeats} | place
        ours = arena.run("cutout_ours", "one", lake=arena.lake, **options)
        peer = arena.run("cutout_h5py", job, **files, fields=FIELDS, **place)
        same = all(np.array_equal(ours.answer[name], peer.answer[name]) for name in FIELDS)
        cells = f"{len(ours.answer['Masses']):,} cells"
        yield _in_milliseconds(row(task, "camels_lake", ours, None, cells), ours)
        name = "h5py at known offsets" if job == "members" else "h5py and a mask, two processes"
        agreement = agreed(not same, 0, "values differing:")
        yield _in_milliseconds(row(task, name, peer, ours, agreement), peer)
    least = 1e13 if halos.Group_M_Crit200.max() > 1e3 else 1e12  # a small box has no groups
    large = halos.isel(row=halos.Group_M_Crit200.values > least / 1e10)
    spheres = {
        "centers": large.GroupPos.values.tolist(),
        "radii": (3 * large.Group_R_Crit200.values).tolist(),
    }
    task = f"gas profiles of {large.sizes['row']} halos above {least:.0e}, to 3 R200c"
    ours = arena.run("cutout_ours", "profiles", lake=arena.lake, **spheres)
    peer = arena.run("cutout_h5py", "profiles", source=arena.source, repeats=1, **spheres)
    error = np.abs(ours.answer["mass"] - peer.answer["mass"]) / np.maximum(
        peer.answer["mass"], 1e-30
    )
    yield row(task, "camels_lake", ours)
    yield row(task, "h5py and cKDTree", peer, ours, agreed(error.max(initial=0), 1e-9, "worst bin"))
