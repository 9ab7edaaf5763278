"""One halo's gas and one sphere, from files to numbers."""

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
