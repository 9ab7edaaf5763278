"""Save what the CAMELS library makes of a hand-made catalog, so that the tests need no peer.

Run it with a Python that has Pylians, and give it the path of `camels_library.py` in a copy of
https://github.com/franciscovillaescusa/CAMELS:

    python tests/peers/save_camels_library.py PATH/camels_library.py

The catalog has the fiducial cosmology, which the library takes for granted.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.helpers.handmade_galaxies import FIDUCIAL, random_galaxies
from tests.helpers.handmade_halos import write_catalog
from tests.helpers.handmade_snapshots import BOX, A

library = runpy.run_path(sys.argv[1])
with tempfile.TemporaryDirectory() as folder:
    [catalog] = map(str, write_catalog(folder, random_galaxies(), header=FIDUCIAL))
    snapshot = f"{folder}/snapshot.hdf5"  # of which only the header is read
    with h5py.File(snapshot, "w") as file:
        counts = dict.fromkeys(("NumPart_ThisFile", "NumPart_Total"), np.full(6, 8, "u4"))
        zeros = {"NumPart_Total_HighWord": np.zeros(6, "u4"), "MassTable": np.zeros(6)}
        frame = {"Time": A, "Redshift": 1 / A - 1, "BoxSize": BOX, "NumFilesPerSnapshot": 1}
        file.create_group("Header").attrs.update(FIDUCIAL | counts | zeros | frame)
        file["Header"].attrs["Flag_Cooling"] = 1
    library["halo_mass_function"](1e10, 1e14, 30, catalog, snapshot, folder)
    library["baryon_fraction_FoF"](1e10, 1e14, 30, catalog, snapshot, folder)
    library["stellar_mass_function"](1e9, 5e11, 10, catalog, folder)
    library["properties_vs_SM"](1e9, 5e11, 10, catalog, folder, "suite", "run")
    beginnings = {
        "halo_mass_function": "mass_function",
        "baryon_fraction": "bf",
        "stellar_mass_function": "SMF",
        "galaxy_size": "R",
        "black_hole_mass": "BH",
        "star_formation_rate": "SFR",
        "circular_velocity": "Vmax",
    }
    answers = {n: np.loadtxt(*Path(folder).rglob(f"{b}_*.txt")).T for n, b in beginnings.items()}
np.savez_compressed(Path(__file__).with_name("camels_library.npz"), **answers)
