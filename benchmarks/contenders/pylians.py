"""Pylians, with the CAMELS recipes."""

import HI_library
import MAS_library
import numpy as np
import Pk_library
import redshift_space_library
from clock import CORES, compete
from reading import MATTER, Snapshot, on_all_cores, shared_array
from scipy.spatial import cKDTree

TYPES = {"matter": MATTER, "gas": [0], "dm": [1]}


def _weights(snapshot: Snapshot, kind: int, weight: str, masses: np.ndarray) -> np.ndarray:
    if weight == "Masses":
        return masses
    if weight == "HIMass":
        return _atomic_hydrogen(snapshot, masses)
    fields = {"InternalEnergy": 1, "ElectronAbundance": 1, "StarFormationRate": 1}
    energy, electrons, forming = snapshot.read([kind], fields)
    return masses * electrons * (forming <= 0) * energy / (1.0789 + electrons)  # pressure x volume


def _atomic_hydrogen(snapshot: Snapshot, masses: np.ndarray) -> np.ndarray:
    names = "NeutralHydrogenAbundance", "Density", "StarFormationRate", "GFM_Metallicity"
    neutral, density, rate, metals = snapshot.read([0], dict.fromkeys(names, 1))
    forming, header = rate > 0, snapshot.header
    density = density[forming] * np.float32(1e19)
    radii = np.cbrt(masses[forming] * np.float32(1e10 * 3 / (4 * np.pi)) / density)
    arguments = metals[forming] / np.float32(0.0127), header["Redshift"], header["HubbleParam"]
    neutral[forming] = HI_library.Rahmati_HI_Illustris(
        density, radii, *arguments, None, Gamma=3.76e-14, correct_H2=True
    )
    return neutral * masses


def _contrast(
    snapshot: Snapshot, mesh: int, species: str, window: str, weight: str, redshift_space: bool
) -> np.ndarray:
    grid, header = np.zeros((mesh, mesh, mesh), np.float32), snapshot.header
    for kind in TYPES[species]:  # one at a time, or a full-size box would not fit
        positions, masses = snapshot.read([kind], {"Coordinates": 3, "Masses": 1})
        if not len(masses):
            continue
        if redshift_space:
            a, matter = header["Time"], header["Omega0"]
            velocities = snapshot.read([kind], {"Velocities": 3})[0] * np.float32(a**0.5)
            hubble = 100 * (matter / a**3 + 1 - matter) ** 0.5
            redshift_space_library.pos_redshift_space(
                positions, velocities, snapshot.size, hubble, 1 / a - 1, 2
            )
        # Its OpenMP painter needs atomics, and is slower than this one on two cores.
        weights = _weights(snapshot, kind, weight, masses)
        MAS_library.MA(positions, grid, snapshot.size, window, W=weights)
    grid /= np.mean(grid, dtype=np.float64)
    grid -= 1
    return grid


def spectrum(
    source: str,
    mesh: int,
    species: str = "matter",
    window: str = "cic",
    weight: str = "Masses",
    cross: str | None = None,
    redshift_space: bool = False,
    multipoles: bool = False,
) -> dict:
    # NGP is discontinuous: float32 alone would move some particles to the next node.
    snapshot, window = Snapshot(source, mesh if window == "ngp" else 0), window.upper()
    first = _contrast(snapshot, mesh, species, window, weight, redshift_space)
    if cross:
        second = _contrast(snapshot, mesh, cross, window, "Masses", redshift_space)
        result = Pk_library.XPk([first, second], snapshot.size, 2, [window] * 2, CORES)
        power = result.XPk[:, :, 0]
    else:
        result = Pk_library.Pk(first, snapshot.size, 2, window, CORES, False)
        power = result.Pk
    return {"power": power.T[: 3 if multipoles else 1], "modes": result.Nmodes3D, "k": result.k3D}


def _radii(positions: np.ndarray, size: float) -> np.ndarray:
    tree = cKDTree(positions, boxsize=size, leafsize=32, balanced_tree=False)
    return tree.query(positions, [32], workers=CORES)[0][:, 0]


def radii(source: str) -> dict:
    """In the file's own units and precision, so that the answers can be equal."""
    snapshot = Snapshot(source)
    positions = snapshot.read([1], {"Coordinates": 3}, as_stored=True)[0]
    size = snapshot.header["BoxSize"]
    return {"radii": _radii(positions % size, size).astype(np.float32)}


def mass_maps(source: str, pixels: int, slabs: int) -> dict:
    """Gas and dark matter are spheres of 1,000 tracers. Stars and black holes are points."""
    snapshot = Snapshot(source)
    size, maps = snapshot.size, shared_array((3, slabs, pixels, pixels), np.float64)
    for kind in MATTER:
        positions, masses = snapshot.read([kind], {"Coordinates": 3, "Masses": 1})
        if not len(masses):
            continue
        smoothed = kind < 2
        reach = _radii(positions, size * (1 + 1e-8)) if smoothed else np.zeros(len(masses))
        particles = positions, masses, reach.astype(np.float32)

        def project(place: tuple[int, int], particles: tuple = particles) -> None:
            axis, slab = place
            positions, masses, reach = particles
            inside = np.flatnonzero(positions[:, axis] // np.float32(size / slabs) % slabs == slab)
            flat = np.ascontiguousarray(positions[inside][:, [(axis + 1) % 3, (axis + 2) % 3]])
            MAS_library.projected_voronoi(
                maps[place], flat, masses[inside], reach[inside], 0, 0, size, 1000, 20, True, False
            )

        on_all_cores(project, list(np.ndindex(3, slabs)))
    return {"Mtot": maps * 1e10 / (size / pixels) ** 2}


compete(globals())
