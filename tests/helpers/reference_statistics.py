"""Slow, plain versions of the statistics, written from their definitions alone.

Lengths are in the source's kpc/h unless a name says otherwise. Nothing here imports the package.
"""

import functools
import itertools

import numpy as np
from scipy.spatial import cKDTree
from scipy.special import eval_legendre

from tests.helpers.handmade_snapshots import BOX, DM_MASS, A, H, random_particles

SIZE = BOX / 1000  # Mpc/h
TYPES = {"matter": (0, 1, 4, 5), "gas": (0,), "dm": (1,), "stars": (4,), "bh": (5,)}

# In cgs units.
PROTON, BOLTZMANN, SUN, KILOPARSEC = 1.67262178e-24, 1.38065e-16, 1.989e33, 3.085678e21
THOMSON, ELECTRON_ENERGY = 6.6524587e-25, 8.1871058e-7


def clustered_positions(rng, rows, box=BOX):
    """Return positions, half of them in eight halos, one of which straddles a corner of the box."""
    centres = np.random.default_rng(1).uniform(0, box, (8, 3))
    centres[0] = 0
    positions = rng.uniform(0, box, (rows, 3))
    in_halos = rows // 2
    widths = box * 10 ** rng.uniform(-2.7, -1.3, (in_halos, 1))
    positions[:in_halos] = centres[rng.integers(0, 8, in_halos)] + widths * rng.normal(
        size=(in_halos, 3)
    )
    return positions % box


def sample_box(gas=1500, dm=1728, stars=400, bh=40, seed=0):
    """Return the particles of a clustered box, with every field that a map needs."""
    rng, data = np.random.default_rng(seed), random_particles(gas=gas, dm=dm, stars=stars, bh=bh)
    for fields in data.values():
        fields["Coordinates"] = clustered_positions(rng, len(fields["Coordinates"]))
    gas_fields = {
        "StarFormationRate": rng.uniform(0, 1, gas) * (rng.random(gas) < 0.2),
        "NeutralHydrogenAbundance": rng.uniform(0, 1, gas),
        "GFM_Metallicity": 10 ** rng.uniform(-4, -1.3, gas),
        "MagneticField": rng.normal(0, 0.1, (gas, 3)),
        "Density": 10 ** rng.uniform(-7, -2, gas),
    }
    data["PartType0"] |= {name: values.astype("f4") for name, values in gas_fields.items()}
    return data


def masses_of(fields):
    """Return the masses of one particle type. Without the field, each is the dark matter's."""
    return fields.get("Masses", np.full(len(fields["Coordinates"]), DM_MASS)).astype(float)


def positions_and_masses(data, species):
    """Return the positions and the masses of all particles of a species, in float64."""
    parts = [data[f"PartType{kind}"] for kind in TYPES[species] if f"PartType{kind}" in data]
    positions = np.concatenate([part["Coordinates"] for part in parts]).astype(float)
    return positions, np.concatenate([masses_of(part) for part in parts])


def spline(order, distance):
    """Return a particle's share at a node `distance` cells away, for a window of this order."""
    s = abs(distance)
    if order == 1:
        return 1.0 * ((distance >= -0.5) & (distance < 0.5))
    if order == 2:
        return np.maximum(1 - s, 0)
    if order == 3:
        return np.where(s < 0.5, 0.75 - s**2, np.maximum(1.5 - s, 0) ** 2 / 2)
    return np.where(s < 1, 4 - 6 * s**2 + 3 * s**3, np.maximum(2 - s, 0) ** 3) / 6


def paint(positions, weights, mesh, order=2, shift=0.0):
    """Assign weighted particles to a periodic mesh with a window of this order, and return it."""
    in_cells = np.asarray(positions, float) * mesh / BOX + shift
    below = np.floor(in_cells).astype(int)
    grid = np.zeros((mesh,) * 3)
    for step in itertools.product(range(2) if order <= 2 else range(-1, 3), repeat=3):
        node = below + step
        np.add.at(grid, tuple(node.T % mesh), weights * spline(order, in_cells - node).prod(axis=1))
    return grid


def wavevectors(mesh):
    """Return the integer wavevector of each mode of a full FFT, over (xyz, x, y, z)."""
    return np.array(np.meshgrid(*[np.fft.fftfreq(mesh, 1 / mesh).round()] * 3, indexing="ij"))


def contrast_modes(positions, weights, mesh, order=2, interlaced=False):
    """Return the full complex FFT of the density contrast, with the window divided out."""
    n, shifts = wavevectors(mesh), (0, 0.5) if interlaced else (0,)
    modes = 0
    for shift in shifts:
        grid = paint(positions, weights, mesh, order, shift)
        phase = np.exp(2j * np.pi * shift * n.sum(axis=0) / mesh)
        modes = modes + np.fft.fftn(grid / grid.mean() - 1) * phase / len(shifts)
    return modes / np.sinc(n / mesh).prod(axis=0) ** order


def binned_power(first, second=None):
    """Return k, the mode counts and the multipoles 0, 2 and 4 about z, from full complex FFTs."""
    mesh = len(first)
    n = wavevectors(mesh).reshape(3, -1)
    length = np.sqrt((n**2).sum(axis=0))
    # Each mode is here with its conjugate, except for those that are their own.
    count = np.where((2 * n % mesh == 0).all(axis=0), 1, 0.5)
    modes = np.bincount(length.astype(int), count)[1:]

    def mean(values):
        return np.bincount(length.astype(int), count * values)[1:] / modes

    power = (first * np.conj(first if second is None else second)).real.ravel() * SIZE**3 / mesh**6
    mu = n[2] / np.maximum(length, 1)
    poles = [(2 * ell + 1) * mean(power * eval_legendre(ell, mu)) for ell in (0, 2, 4)]
    return mean(length) * 2 * np.pi / SIZE, modes, np.array(poles)


def spectrum(positions, weights, mesh, **options):
    """Return the monopole of the power spectrum of weighted particles, in (Mpc/h)^3."""
    return binned_power(contrast_modes(positions, weights, mesh, **options))[2][0]


def radii(positions, box=BOX):
    """Return each particle's periodic distance to its 32nd nearest neighbour, counting itself."""
    inside = np.asarray(positions, float) % box % box  # the first modulo can round up to the box
    tree = cKDTree(inside, boxsize=box)
    return tree.query(inside, [min(32, len(inside))])[0][:, 0]


def temperature(gas):
    """Return the temperature of each gas cell, in K."""
    weight = (1 + 4 * 0.0789) / (1 + 0.0789 + gas["ElectronAbundance"].astype(float))
    return 2 / 3 * gas["InternalEnergy"].astype(float) * 1e10 * weight * PROTON / BOLTZMANN


def electrons(gas):
    """Return the number of free electrons in each gas cell. Star-forming cells have none."""
    hydrogen = 0.76 * masses_of(gas) * 1e10 * SUN / H / PROTON
    return np.where(gas["StarFormationRate"] > 0, 0, hydrogen * gas["ElectronAbundance"])


def speed(fields):
    """Return the peculiar speed of each particle, in km/s."""
    return np.linalg.norm(fields["Velocities"].astype(float), axis=1) * A**0.5


def _nodes(centre, radius, count):
    """Return the pixels that a sphere crosses along one axis, and a quadrature rule for each.

    The result is the pixels, their edges, and their Gauss-Legendre nodes and weights. The last
    three are in units of the radius, from the centre.
    """
    pixels = np.arange(np.floor(centre - radius), np.floor(centre + radius) + 1)
    edges = np.clip((np.append(pixels, pixels[-1] + 1) - centre) / radius, -1, 1)
    half = np.diff(edges)[:, None] / 2
    nodes, weights = _GAUSS[count]
    return pixels.astype(int), edges, edges[:-1, None] + half * (nodes + 1), half * weights


_GAUSS = {count: np.polynomial.legendre.leggauss(count) for count in (4, 12, 24, 48)}


def sphere_shares(centre, radius):
    """Return the pixels along each axis and their shares of a uniform sphere, in 2 or 3 dimensions.

    Lengths are in pixels. The last axis is integrated exactly, and the others by quadrature.
    """
    if radius == 0:
        return [np.array([int(np.floor(at))]) for at in centre], np.ones((1,) * len(centre))
    flat = len(centre) == 2
    pixels, edges, nodes, weights = zip(
        *(_nodes(at, radius, 48 if flat else 24) for at in centre), strict=True
    )
    if flat:
        chord = np.sqrt(np.maximum(1 - nodes[0] ** 2, 1e-30))[..., None]
        sine = np.clip(edges[1] / chord, -1, 1)
        area = chord**2 * (sine * np.sqrt(1 - sine**2) + np.arcsin(sine))
        volume = np.einsum("ui,uiv->uv", weights[0], np.diff(area))
    else:
        squared = np.add.outer(nodes[0] ** 2, nodes[1] ** 2)
        chord = np.sqrt(np.maximum(1 - squared, 0))[..., None]
        lengths = np.diff(np.clip(edges[2], -chord, chord))
        volume = np.einsum("xi,yj,xiyjz->xyz", weights[0], weights[1], lengths)
    return pixels, volume / (4 / 3 * np.pi)


def _spline_density(squared_radius):
    """Return the density of the cubic spline of unit mass and unit radius."""
    q = np.sqrt(squared_radius)
    return 8 / np.pi * np.where(q < 0.5, 1 - 6 * q**2 + 6 * q**3, 2 * np.maximum(1 - q, 0) ** 3)


@functools.cache
def _spline_columns():
    """Return projected radii, and the spline's integral along the line of sight at each."""
    (nodes, weights), radii = _GAUSS[48], np.linspace(0, 1, 2000)
    return radii, _spline_density(np.add.outer(radii**2, ((nodes + 1) / 2) ** 2)) @ weights


def spline_shares(centre, radius):
    """Return what `sphere_shares` does for the cubic spline, by quadrature along every axis."""
    count = 24 if radius < 2 else 12 if radius < 4 else 4
    pixels, _, nodes, weights = zip(*(_nodes(at, radius, count) for at in centre), strict=True)
    across = np.add.outer(nodes[0] ** 2, nodes[1] ** 2)
    if len(centre) == 2:
        surface = np.interp(np.sqrt(across), *_spline_columns())
        return pixels, np.einsum("ui,vj,uivj->uv", *weights, surface, optimize=True)
    values = _spline_density(np.add.outer(across, nodes[2] ** 2))
    return pixels, np.einsum("xi,yj,zk,xiyjzk->xyz", *weights, values, optimize=True)


def deposit_spheres(centres, reach, values, pixels, shares_of=sphere_shares):
    """Return the sums of `values` (particle, channel) on a periodic whole-box image or grid."""
    sums = np.zeros((*[pixels] * centres.shape[1], values.shape[1]))
    for centre, radius, value in zip(centres, reach, values, strict=True):
        indices, shares = shares_of(centre * pixels / BOX, radius * pixels / BOX)
        np.add.at(sums, np.ix_(*(index % pixels for index in indices)), shares[..., None] * value)
    return sums


def project(positions, reach, values, pixels, slabs, axes=(0, 1, 2), shares_of=sphere_shares):
    """Project smoothed particles in slabs, and return the sums over (axis, slab, u, v, channel)."""
    positions = np.asarray(positions, float)
    sums = np.zeros((len(axes), slabs, pixels, pixels, values.shape[1]))
    for (view, axis), slab in itertools.product(enumerate(axes), range(slabs)):
        inside = np.floor(positions[:, axis] * slabs / BOX) % slabs == slab
        flat = positions[inside][:, [(axis + 1) % 3, (axis + 2) % 3]]
        sums[view, slab] = deposit_spheres(flat, reach[inside], values[inside], pixels, shares_of)
    return sums


def relative_rms(values, expected):
    """Return the root mean square of the relative errors of `values`."""
    return np.sqrt(np.mean((np.asarray(values, float) / expected - 1) ** 2))
