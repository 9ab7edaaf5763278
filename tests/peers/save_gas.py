"""Save the CAMELS library's star-formation history and temperatures for data/arepo.

Run it with a Python that has Pylians, and give it the path of the library's camels_library.py:

    python tests/peers/save_gas.py ../shared/data PATH/camels_library.py

The library takes h to be 0.6711 whatever the run, and reads one piece of a snapshot at a time.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

RUN = "arepo/Sims/IllustrisTNG/L10n24/CV/CV_0"
SIZE, NUMBER, PIECES = 10.0, 4, 4
EVERY = 11  # of the 10,000 redshifts, which keeps the first and the last


def main(run, library):
    """Run the library on the folder of a run, and save its answers as `camels_gas.npz`."""
    with tempfile.TemporaryDirectory() as folder:
        log = str(run / "extra_files/sfr.txt")
        library["star_formation_rate_history"](log, 0.0, 10.0, 10_000, SIZE, folder)
        z, density = np.loadtxt(next(Path(folder).iterdir()))[::EVERY].T
    stem = run / f"snapdir_{NUMBER:03d}/snapshot_{NUMBER:03d}"
    kelvin = np.concatenate([library["temperature"](f"{stem}.{n}.hdf5") for n in range(PIECES)])
    path = Path(__file__).with_name("camels_gas.npz")
    np.savez_compressed(path, z=z, sfr_density=density, temperature=kelvin)


if __name__ == "__main__":
    main(Path(sys.argv[1]) / RUN, runpy.run_path(sys.argv[2]))
