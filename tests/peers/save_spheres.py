"""Save the CAMELS library's masses and temperatures in spheres about the halos of data/arepo.

Run it with a Python that has Pylians, and give it the path of the library's camels_library.py:

    python tests/peers/save_spheres.py ../shared/data PATH/camels_library.py

The library reads single files and needs black holes, so the pieces are joined, and a massless
black hole is added.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

RUN = "IllustrisTNG/L10n24/CV/CV_0"
CELL = 1.0  # Mpc/h, of the grid that it sorts particles into


def join(pieces, path):
    """Join the pieces of a snapshot or catalog into one file at `path`, with one black hole."""
    parts = {"PartType5/Coordinates": [np.ones((1, 3))], "PartType5/Masses": [np.zeros(1, "f4")]}
    for piece in sorted(pieces):
        with h5py.File(piece) as file:
            header = dict(file["Header"].attrs)
            for group, datasets in file.items():
                for name, values in datasets.items():
                    parts.setdefault(f"{group}/{name}", []).append(values[:])
    with h5py.File(path, "w") as file:
        file.create_group("Header").attrs.update(header)
        for name, values in parts.items():
            file[name] = np.concatenate(values)
    return path


def main(root, library):
    """Run the library on the run in `root`, and save its answers as `camels_spheres.npz`."""
    with tempfile.TemporaryDirectory() as folder:
        snapshot = join((root / "Sims" / RUN).rglob("snapshot_008.*"), f"{folder}/snapshot")
        groups = join((root / "FOF_Subfind" / RUN).rglob("groups_008.*"), f"{folder}/groups")
        library["SO_properties"](snapshot, groups, CELL, folder)
        columns = np.loadtxt(next(Path(folder).glob("SO_*"))).T
    names = {"x": 2, "gas": 5, "dm": 6, "stars": 7, "temperature": 9}
    path = Path(__file__).with_name("camels_spheres.npz")
    np.savez_compressed(path, **{name: columns[number] for name, number in names.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "arepo", runpy.run_path(sys.argv[2]))
