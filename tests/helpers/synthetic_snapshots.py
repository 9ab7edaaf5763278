"""Read a synthetic archive's snapshots with plain h5py and NumPy, independently of the package."""

import h5py
import hdf5plugin  # noqa: F401  (the twins are compressed with Blosc)
import numpy as np

BOX = 50_000.0
CRITICAL_DENSITY = 2.7754e-8


class PlainSnapshot:
    """All pieces of one snapshot in memory. Index it by (particle type, field)."""

    def __init__(self, root, run="CV_0", number=90, suite="IllustrisTNG"):
        folder = root / "Sims" / suite / "L50n512" / run.split("_")[0] / run
        self.paths = sorted(folder.rglob(f"snapshot_{number:03}.*"))
        self.headers, parts = [], {}
        for path in self.paths:
            with h5py.File(path) as file:
                self.headers.append(dict(file["Header"].attrs))
                for particle_type in range(6):
                    for name, dataset in file.get(f"PartType{particle_type}", {}).items():
                        parts.setdefault((particle_type, name), []).append(dataset[:])
        self.header = self.headers[0]
        self.columns = {key: np.concatenate(values) for key, values in parts.items()}

    def __getitem__(self, key):
        return self.columns[key]

    def matter(self):
        """Return the positions and the masses of all particles that have mass."""
        particle_types = [
            particle_type
            for particle_type in (0, 1, 4, 5)
            if self.header["NumPart_Total"][particle_type]
        ]
        dark = np.full(self.header["NumPart_Total"][1], self.header["MassTable"][1])
        masses = [
            dark if particle_type == 1 else self[particle_type, "Masses"]
            for particle_type in particle_types
        ]
        return np.concatenate(
            [self[particle_type, "Coordinates"] for particle_type in particle_types]
        ), np.concatenate(masses)

    def modes(self, mesh=48):
        """Return |k| in h/Mpc and the Fourier modes of the matter density, on a mesh."""
        positions, masses = self.matter()
        density = np.histogramdd(positions, mesh, [(0, BOX)] * 3, weights=masses)[0]
        n = np.fft.fftfreq(mesh, 1 / mesh)
        k = np.sqrt(sum(axis**2 for axis in np.ix_(n, n, n))) * 2 * np.pi / 50
        return k, np.fft.fftn(density / density.sum())

    def power(self, low, high):
        """Return the mean matter power between two wavenumbers in h/Mpc."""
        k, modes = self.modes()
        return np.mean(np.abs(modes[(k > low) & (k < high)]) ** 2) * 50**3
