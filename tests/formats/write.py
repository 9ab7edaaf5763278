"""Writes the tiny lake of the current format, as `N.tar.xz` beside this file.

The archive also holds the lake's synthetic sources, so that later tests depend on no synthetic
model, and what each stored query returned at the time.
"""

import os
import shutil
import struct
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import camels_lake as cl
from camels_lake.schema.products import PRODUCTS
from camels_lake.store.marker import FORMAT
from tests.formats.stored_queries import DROPPED, FETCHED, HELD_BACK, QUERIES, TAG, VOLUME, answer

SOURCE, LAKE, FILLED = Path("source"), Path("lake"), Path("filled")
SIMS = SOURCE / "Sims/IllustrisTNG" / VOLUME
JOB = f"""
source = "{SOURCE}"
lake = "{LAKE}"
suite = "IllustrisTNG"
volume = "{VOLUME}"
run = "{FETCHED}"
keep_particles = false
statistics = [{{ name = "power_spectrum" }}]
"""

ingest = partial(cl.ingest, SOURCE, LAKE, progress=False)


def write_sources():
    """Write the synthetic release from which the lake is ingested."""
    write = partial(cl.synthetic.write_archive, SOURCE, particles=8, box_size=25, volume=VOLUME)
    write(runs="CV_0", snapshots=[61, 90], products=PRODUCTS, pieces=2)
    small = partial(write, snapshots=61, pieces=1, tracers=False)
    thermal = ["Masses", "Density", "InternalEnergy", "ElectronAbundance", "StarFormationRate"]
    small(runs=DROPPED, products=["snapshot", "subfind"], fields=[*thermal, "ParticleIDs"])
    plain = ["1P_p1_0", FETCHED, HELD_BACK]
    small(runs=plain, products="snapshot", fields="Masses", twins=False, particles=4)
    (SIMS / "1P/1P_p2_0").symlink_to("1P_p1_0")
    write_other_rockstar_files(SOURCE / f"Rockstar/IllustrisTNG/{VOLUME}/CV/CV_0")
    write_long_tables()
    for path in SOURCE.rglob("*"):
        os.utime(path, (1e9, 1e9))  # whole seconds, which any tar keeps


def write_other_rockstar_files(folder):
    """Write Rockstar's `out` list and binary file, since the synthetic release has only hlists."""
    (folder / "out_90.list").write_text(
        "#ID DescID Mvir X Y Z\n#a = 1.000000\n#Om = 0.300000; Ol = 0.700000; h = 0.671100\n"
        "#Box size: 25.000000 Mpc/h\n0 -1 1.5e+12 10 11 12\n1 -1 2e+10 1.25 2 3\n"
    )
    frame = 1, 0.3, 0.7, 0.6711, 0, 0, 0, 25, 25, 25
    header = struct.pack("<Qqq10fqqffqi", 0xFADEDACEC0C0D0D0, 90, 0, *frame, 1, 2, 25, 1e9, 1, 2)
    halo = struct.pack("<q48f6q3f4x", 7, *range(1, 49), 2, 2, 0, 0, 0, 1, 0.25, 0.5, 0.75)
    particle_ids = struct.pack("<2q", 2**62 + 1, 5)
    (folder / "halos_90.0.bin").write_bytes(header.ljust(256, b"\0") + halo + particle_ids)


def write_long_tables():
    """Write particles and a text table of more than one chunk, regular enough to compress well."""
    folder = SOURCE / f"Sims/IllustrisTNG_DM/{VOLUME}/CV/CV_1"
    (folder / "extra_files").mkdir(parents=True)
    path = shutil.copy(folder / "../CV_0/snapshot_061.hdf5", folder)
    lattice = np.indices((26, 26, 26), "float32").reshape(3, -1).T[::-1] * 960
    with h5py.File(path, "r+") as file:
        del file["PartType1"]
        file.create_dataset("PartType1/Coordinates", data=lattice, shuffle=True, compression=9)
        for name in ("NumPart_ThisFile", "NumPart_Total"):
            file["Header"].attrs.modify(name, [0, len(lattice), 0, 0, 0, 0])
    steps = np.arange(5000)
    np.savetxt(
        folder / "extra_files/sfr.txt", np.c_[steps // 50 / 100 + 0.01, steps % 7, steps % 3], "%g"
    )


def correct_a_source(time):
    """Change one snapshot, set its modification time to `time`, and ingest it again."""
    path = SIMS / "1P/1P_p1_0/snapshot_061.hdf5"
    with h5py.File(path, "r+") as file:
        file["PartType0/Masses"][0] *= 2
    os.utime(path, (time, time))
    ingest(set="1P")


def write_lake():
    """Build a lake that uses every feature of the format, and save its queries' answers."""
    ingest(run="CV_0", snapshot=90, products="snapshot", fields="mass")
    ingest(set=["CV", "1P"])
    ingest(run=DROPPED)
    early_checkpoint = (LAKE / "checkpoint.msgpack").read_bytes()
    correct_a_source(1.1e9)
    cl.gc(LAKE, grace=0)  # condemns the first version
    cl.tag(LAKE, TAG)  # of the second
    cl.untag(LAKE, cl.tag(LAKE, "removed").name)
    correct_a_source(1.15e9)
    correct_a_source(1.2e9)  # and the third stays until a later gc
    Path("job.toml").write_text(JOB)
    cl.run_job("job.toml")
    answers = {name: answer(name, LAKE) for name in QUERIES}
    np.savez("answers.npz", **answers)
    cl.drop_particles(LAKE, run=DROPPED)
    (LAKE / "checkpoint.msgpack").write_bytes(early_checkpoint)


def write_filled_lake():
    """Build a lake by queries alone, with a partial catalog and with fetched and freed columns."""
    box = cl.open_lake(FILLED, source=SOURCE, max_size=0).sel(run="CV_0", snapshot=90)
    np.save("filled.npy", box.power_spectrum("dm"))
    box.catalog("halos", "GroupMass")
    cl.open_lake(FILLED, source=SOURCE).sel(run="CV_0", snapshot=90).particles("gas", "Density")


def anonymous(member):
    """Return a tar member without its owner's name or ID."""
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def main():
    """Write the archive of the current format."""
    target = Path(__file__).resolve().with_name(f"{FORMAT}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_sources()
        write_lake()
        write_filled_lake()
        with tarfile.open(target, "w:xz", preset=9) as archive:
            for name in (SOURCE, LAKE, FILLED, "answers.npz", "filled.npy"):
                archive.add(name, filter=anonymous)
    print(f"Wrote {target}: {target.stat().st_size:,} bytes.")


if __name__ == "__main__":
    main()
