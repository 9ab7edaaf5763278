"""The direction of the angular momentum of the particles around each of many halos."""

import numpy as np

from camels_lake.box import AperturePiece, ApertureScan, scan_bytes
from camels_lake.errors import UsageError
from camels_lake.stats.halos.samples import HaloSample, Length
from camels_lake.stats.species import open_components

# As a fraction of the radius times the sum of m |v|. Anything less is a rounding error.
_LEAST_ANGULAR_MOMENTUM = 1e-10


class SpinAxes:
    """The spheres in which halos' angular momenta are measured. Making it reads no particles."""

    def __init__(self, sample: HaloSample, species: str, radius: Length) -> None:
        """Check the species and the radius, and open the fields that will be read."""
        if sample.box.is_nbody and species not in ("dm", "matter"):
            raise UsageError(
                f"{sample.box.label} is N-body, and has no {species} to orient stamps by. Pass "
                'spin_species="dm", with a spin_radius such as "0.2 * Group_R_Crit200".'
            )
        self._sample, self._radii = sample, sample.lengths("spin_radius", radius, 0.5)
        self._fields = {}
        for particles in open_components(sample.box, species):
            particles.field("Coordinates", "code")  # which the scan will read
            self._fields[particles] = [
                particles.field(name, sample.units) for name in ("Masses", "Velocities")
            ]

    @property
    def bytes_needed(self) -> int:
        """The bytes of the particles that are read at once."""
        return max(scan_bytes(particles, 6) for particles in self._fields)

    def measure(self) -> tuple[np.ndarray, np.ndarray]:
        """Read the particles, and return each halo's unit vector and its number of particles.

        The vector is along the sum of m r x (v - V), where V is the mass-weighted mean velocity of
        those same particles. That sum is the same about any centre, and the Hubble flow adds
        nothing to it. The vector is NaN if the sum is zero, as it is for fewer than two particles.
        """
        sample = self._sample
        moments, counts = np.zeros((len(sample), 4, 5)), np.zeros(len(sample), np.int64)
        if len(halos := np.flatnonzero(self._radii > 0)):
            spheres = sample.box.apertures(
                center=sample.centers[halos], radius=self._radii[halos], units=sample.units
            )
            for particles, fields in self._fields.items():
                for number, (count, sums) in ApertureScan(particles, spheres, fields).map(_moments):
                    counts[halos[number]] += count
                    moments[halos[number]] += sums
        mass, momentum, speeds = moments[:, 0, :1], moments[:, 0, 1:4], moments[:, 0, 4]
        bulk_velocity = momentum / np.where(mass > 0, mass, np.nan)
        tensor = moments[:, 1:, 1:4] - moments[:, 1:, :1] * bulk_velocity[:, None]
        spins = (tensor - tensor.transpose(0, 2, 1))[:, [1, 2, 0], [2, 0, 1]]
        lengths = np.linalg.norm(spins, axis=1)
        is_defined = lengths > _LEAST_ANGULAR_MOMENTUM * self._radii * speeds
        return spins / np.where(is_defined, lengths, np.nan)[:, None], counts


def _moments(piece: AperturePiece) -> tuple[int, np.ndarray]:
    """Return the number of some particles, and their sums of (m, m r) times (1, v, |v|)."""
    assert piece.offsets is not None
    masses, velocities = piece.values
    weights, motions = np.empty((4, len(masses))), np.ones((5, len(masses)))
    weights[0], motions[1:4] = masses, velocities.T
    np.multiply(piece.offsets.T, weights[0], out=weights[1:])
    motions[4] = np.sqrt(np.einsum("in,in->n", motions[1:4], motions[1:4]))
    return len(masses), np.einsum("in,jn->ij", weights, motions)
