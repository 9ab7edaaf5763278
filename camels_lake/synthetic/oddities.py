"""Add the real release's irregularities to the miniature, such as broken links and signed IDs."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np

from camels_lake.synthetic.parameters import run_parameters
from camels_lake.synthetic.run_sets import ASTRID, EAGLE, SAM, SIMBA, TNG
from camels_lake.synthetic.writers.parameter_tables import write_sam_parameters

_TNG_RUN = "IllustrisTNG/L25n256/CV/CV_0"
# One file of each kind that is not ingested. Only its name is like the release's.
_UNREAD_FILES = (
    "AHF/IllustrisTNG/CV/CV_0/AHF/snap033.z0.000.AHF_halos",
    "Bk/IllustrisTNG/LH/LH_0/Bk_m_lowk_z=0.00.txt",
    "Caesar/SIMBA/L25n256/CV/CV_0/caesar_newsnaps_090.hdf5",
    "Group_matching/IllustrisTNG/CV/CV_0_snap_033.hdf5",
    "Lya/IllustrisTNG/CV/CV_0/SPECTRA_033/Lya-spectra.hdf5",
    "PDF/hist_Grids_Mgas_IllustrisTNG_LH_128_z=0.0.npy",
    "Profiles/IllustrisTNG/CV/CV_0/IllustrisTNG_CV_0_033.hdf5",
    "SCSAM/LH/LH_0/sc-sam/0_0_0/galprop_0-99.dat",
    "Spread_metric/SIMBA/CV/CV_0/Spread_Output_CV_0_snap090.hdf5",
    "VIDE_Voids/IllustrisTNG/Illustris_LH_0_ss1.0/sample_Illustris_LH_0_ss1.0_z0.00_d00/"
    "centers_central_Illustris_LH_0_ss1.0_z0.00_d00.out",
    "X-rays/CAMELS.Xray.hdf5",
    "Pk/Number_of_modes.txt",
    f"Pk/{_TNG_RUN}/Pk_m_allk_z=0.00.txt",
    f"Sims/{_TNG_RUN}/ICs/Pk_m_z=0.000.txt",
)


def add_oddities(root: Path, seed: int) -> None:
    """Change the miniature at `root`, which has just been written with this `seed`."""
    for name in _UNREAD_FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("A synthetic placeholder.\n")
    write_sam_parameters(root / "SCSAM/LH/LH_0", run_parameters("LH_0", seed, suite=SAM))
    (root / "Sims" / TNG / "L100n1024").mkdir()
    _add_initial_spectra(root)
    _make_ids_signed(root, f"{SIMBA}/L25n256/LH/LH_1")
    _add_catalogs_to_sims(root)
    # Step 0 of every parameter is the same fiducial run.
    (root / "Sims" / EAGLE / "L25n256/1P/1P_p6_0").symlink_to("1P_p1_0")
    for top in ("Sims", "FOF_Subfind"):
        _link_volume_to_parent(root / top / SIMBA / "L25n256")


def _add_initial_spectra(root: Path) -> None:
    """Add the spectrum of the initial conditions to each folder of spectra. No output has its z."""
    for path in list(root.glob("Pk/*/*/*/*/Pk_m_z=0.00.txt")):
        np.savetxt(path.with_name("Pk_m_z=127.00.txt"), np.loadtxt(path) * [1, 128.0**-2])


def _make_ids_signed(root: Path, run: str) -> None:
    """Raise a run's 32-bit IDs above 2^31 and store them as int32, in which they are negative."""
    for top in ("Sims", "FOF_Subfind"):
        for path in (root / top / run).glob("*.hdf5"):
            with h5py.File(path, "r+", locking=False) as file:
                names = [f"{group}/ParticleIDs" for group in file]
                for name in [*names, "IDs/ID", "Subhalo/SubhaloIDMostbound"]:
                    if name in file:
                        ids = file.pop(name)[:].astype(np.uint32)
                        file[name] = (ids + np.uint32(2**31)).view(np.int32)


def _add_catalogs_to_sims(root: Path) -> None:
    """Put links to the catalogs beside the snapshots, then break one and outdate another."""
    for suite in (TNG, ASTRID):
        for catalog in root.glob(f"FOF_Subfind/{suite}/L25n256/*/*/groups_*.hdf5"):
            link = root / "Sims" / catalog.relative_to(root / "FOF_Subfind")
            link.symlink_to(os.path.relpath(catalog, link.parent))
    broken = root / "Sims" / _TNG_RUN / "groups_090.hdf5"
    broken.unlink()
    broken.symlink_to("fof_subhalo_tab_033.hdf5")

    name = f"{SIMBA}/L25n256/CV/CV_0/groups_090.hdf5"
    outdated = shutil.copy(root / "FOF_Subfind" / name, root / "Sims" / name)
    with h5py.File(outdated, "r+", locking=False) as file:
        if "GroupMass" in file["Group"]:
            file["Group/GroupMass"][:] /= 2


def _link_volume_to_parent(volume: Path) -> None:
    """Move a volume's sets into the suite's folder, and make the volume a link to that folder."""
    for folder in list(volume.iterdir()):
        folder.rename(volume.parent / folder.name)
    volume.rmdir()
    volume.symlink_to(".")
