"""Save the members that illustris_python reads from data/arepo, so that the tests need no peer.

Run it with a Python that has illustris_python and h5py:

    python tests/peers/save_members.py ../shared/data

illustris_python needs TNG's file names and a file of offsets, which CAMELS lacks. So the files are
linked under those names, and the offsets are written here as TNG's documentation defines them.
It cannot read the members of the N-body twins, which are not in group order.
"""

import sys
import tempfile
from pathlib import Path

import h5py
import illustris_python as il
import numpy as np

RUN = "IllustrisTNG/L10n24/CV/CV_0"
NUMBER, PIECES = 8, 4


def starts(lengths):
    """Return where each of some consecutive ranges starts, given their lengths."""
    return np.cumsum(lengths, axis=0) - lengths


def link(shared, base):
    """Link the files under TNG's names, and yield the snapshot's headers and then the catalog's."""
    for tree, folder, theirs, ours in (
        ("Sims", "snapdir", "snap", "snapshot"),
        ("FOF_Subfind", "groups", "fof_subhalo_tab", "groups"),
    ):
        folder, headers = f"{folder}_{NUMBER:03d}", []
        (base / folder).mkdir(parents=True)
        for piece in range(PIECES):
            ending = f"_{NUMBER:03d}.{piece}.hdf5"
            source = shared / "arepo" / tree / RUN / folder / (ours + ending)
            (base / folder / (theirs + ending)).symlink_to(source)
            with h5py.File(source) as file:
                headers.append(dict(file["Header"].attrs))
        yield headers


def write_offsets(base, snapshot, catalog):
    """Write TNG's file of offsets, and return the numbers of halos and of subhalos."""
    groups = il.groupcat.loadHalos(str(base), NUMBER, ["GroupLenType", "GroupFirstSub"])
    subhalos = il.groupcat.loadSubhalos(str(base), NUMBER, ["SubhaloLenType", "SubhaloGrNr"])
    of_groups, packed = starts(groups["GroupLenType"]), starts(subhalos["SubhaloLenType"])
    hosts = subhalos["SubhaloGrNr"]
    path = base.parent / f"postprocessing/offsets/offsets_{NUMBER:03d}.hdf5"
    path.parent.mkdir(parents=True)
    with h5py.File(path, "w") as file:
        file["FileOffsets/SnapByType"] = starts([h["NumPart_ThisFile"] for h in snapshot])
        file["FileOffsets/Group"] = starts([h["Ngroups_ThisFile"] for h in catalog])
        file["FileOffsets/Subhalo"] = starts([h["Nsubgroups_ThisFile"] for h in catalog])
        file["Group/SnapByType"] = of_groups
        inner = packed - packed[groups["GroupFirstSub"][hosts]]
        file["Subhalo/SnapByType"] = of_groups[hosts] + inner
    return len(of_groups), len(hosts)


def main(shared):
    """Read the members of every halo and subhalo, and save their IDs as `illustris_members.npz`."""
    answers = {}
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "output")
        groups, subhalos = write_offsets(base, *link(shared, base))
        for kind, count, load in (
            ("halo", groups, il.snapshot.loadHalo),
            ("subhalo", subhalos, il.snapshot.loadSubhalo),
        ):
            for species in ("gas", "dm", "stars"):
                loaded = [load(str(base), NUMBER, n, species, "ParticleIDs") for n in range(count)]
                ids = [
                    np.empty(0, "u8") if isinstance(members, dict) else members
                    for members in loaded
                ]
                answers[f"{kind}/{species}/counts"] = [len(members) for members in ids]
                answers[f"{kind}/{species}/ids"] = np.concatenate(ids)
    np.savez_compressed(Path(__file__).with_name("illustris_members.npz"), **answers)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
