"""What marks a zoom simulation, which resolves one region and fills its box with coarse matter."""

from collections.abc import Sequence

ZOOM_VOLUME = "zoom"  # in the release's layout, it stands where a volume such as L25n256 would
FINE, COARSE = 1, 2  # the particle types of high-resolution and low-resolution dark matter
COARSE_TYPE = f"PartType{COARSE}"
TARGET = "target"  # as the option `halo` or `subhalo`, it stands for the ID of a zoom's target
IS_TARGET, CONTAMINATION = "is_target", "contamination"  # columns of Subfind's catalogs

# The target is the first FoF halo with less contamination than this (Lee et al. 2024).
MAX_CONTAMINATION = 0.05
# Each level of a zoom has particles 8 times as heavy. Neutrinos, also of type 2, are lighter.
_MIN_MASS_RATIO = 2


def has_coarse_matter(rows: Sequence[float], particle_masses: Sequence[float]) -> bool:
    """Return whether a snapshot has dark matter of type 1, and heavier particles of type 2.

    The arguments have the number of particles of each type, and the mass of one of them. A mass of
    0 is unknown. Type 2 then counts as heavier, since it has masses of its own in most zooms.
    """
    if min(len(rows), len(particle_masses)) <= COARSE or not (rows[FINE] and rows[COARSE]):
        return False
    return not 0 < particle_masses[COARSE] < _MIN_MASS_RATIO * particle_masses[FINE]
