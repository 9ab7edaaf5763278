"""Save a peer's answers beside this file, so that the tests need no peer.

Run it with the peer's own Python (Pylians 0.12 or abacusutils 2.1, with h5py and SciPy):

    python tests/peers/save.py pylians ../shared/data
    python tests/peers/save.py pylians_bispectra ../shared/data
    python tests/peers/save.py abacus ../shared/data
"""

import sys
from pathlib import Path

import h5py
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.helpers import reference_statistics
from tests.helpers.handmade_snapshots import BOX, COSMOLOGY, A, H
from tests.helpers.reference_bispectra import PYLIANS_CASE

MESH = 32
# log10(1 + z), and the photoionisation rate there in IllustrisTNG's background.
BACKGROUNDS = {0.0: 3.76e-14, 0.3: 3.02e-13, 0.55: 6.01e-13, 0.85: 2.75e-13}


def read_snapshot(paths):
    """Return the particles in the pieces of a snapshot, and the box's size in Mpc/h."""
    pieces = {}
    for path in sorted(paths):
        with h5py.File(path) as file:
            header = dict(file["Header"].attrs)
            for kind in (name for name in file if name.startswith("PartType")):
                fields = {name: values[:] for name, values in file[kind].items()}
                mass = header["MassTable"][int(kind[-1])]
                fields.setdefault("Masses", np.full(len(fields["Coordinates"]), mass))
                pieces.setdefault(kind, []).append(fields)
    data = {
        kind: {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        for kind, parts in pieces.items()
    }
    return data, header["BoxSize"] / 1000


def load_boxes(shared):
    """Return the particles and size of each box that the peers are run on, by name."""
    by_name = {"sample": (reference_statistics.sample_box(), BOX / 1000)}
    for number in (0, 4, 11):
        for suite, ending in (("IllustrisTNG", ""), ("IllustrisTNG_DM", "_twin")):
            paths = (shared / "arepo/Sims" / suite).rglob(f"snapshot_{number:03d}*.hdf5")
            by_name[f"arepo{number}{ending}"] = read_snapshot(paths)
    return by_name | {"gadget4": read_snapshot(shared.glob("gadget4/*.hdf5"))}


def float32_particles(data, species):
    """Return the positions in Mpc/h and the masses of a species, in float32 as the peers need."""
    positions, masses = reference_statistics.positions_and_masses(data, species)
    return (positions / 1000).astype("f4"), masses.astype("f4")


def pylians_spectra(by_name):
    """Yield the name and values of each spectrum that Pylians gives for the boxes."""
    import MAS_library
    import Pk_library
    import redshift_space_library

    def contrast(positions, weights, size, window="CIC"):
        """Return the density contrast of weighted particles on Pylians' mesh."""
        grid = np.zeros((MESH,) * 3, "f4")
        MAS_library.MA(positions, grid, size, window, W=weights)
        grid /= np.mean(grid, dtype="f8")
        return grid - 1

    def measure(positions, weights, size, window="CIC"):
        return Pk_library.Pk(contrast(positions, weights, size, window), size, 2, window, 1, False)

    for name, (data, size) in by_name.items():
        for species, kinds in reference_statistics.TYPES.items():
            if any(f"PartType{kind}" in data for kind in kinds):
                yield f"{name}/{species}", measure(*float32_particles(data, species), size).Pk[:, 0]
    data, size = by_name["sample"]
    positions, masses = float32_particles(data, "dm")
    result = measure(positions, masses, size)
    yield from {"k": result.k3D, "modes": result.Nmodes3D}.items()
    for window in ("NGP", "CIC", "TSC", "PCS"):
        yield window.lower(), measure(positions, masses, size, window).Pk[:, 0]
    pair = [contrast(*float32_particles(data, species), size) for species in ("gas", "dm")]
    yield "cross", Pk_library.XPk(pair, size, 2, ["CIC"] * 2, 1).XPk[:, :, 0].T
    hubble = 100 * (COSMOLOGY["Omega0"] / A**3 + COSMOLOGY["OmegaLambda"]) ** 0.5
    velocities = data["PartType1"]["Velocities"] * np.float32(A**0.5)
    redshift_space_library.pos_redshift_space(positions, velocities, size, hubble, 1 / A - 1, 2)
    yield "redshift_space", measure(positions, masses, size).Pk.T


def pylians_hydrogen(gas):
    """Yield the atomic fractions that Pylians gives for star-forming gas, at several redshifts."""
    import HI_library

    forming = gas["StarFormationRate"] > 0
    density, masses = (gas[name][forming].astype("f8") for name in ("Density", "Masses"))
    radii = np.cbrt(3 / (4 * np.pi) * masses / density) / 1000
    cells = [
        x.astype("f4") for x in (density * 1e19, radii, gas["GFM_Metallicity"][forming] / 0.0127)
    ]
    for expansion, rate in BACKGROUNDS.items():
        share = HI_library.Rahmati_HI_Illustris(
            *cells, 10**expansion - 1, H, None, Gamma=rate, correct_H2=True
        )
        yield f"atomic/{expansion}", np.asarray(share, "f4")


def pylians_maps(by_name):
    """Yield the name and values of each map that Pylians gives for the boxes."""
    import MAS_library

    def sums(fields, weights, size, smoothed, pixels=24, slabs=2):
        """Return the surface density of one particle type's weights, over (axis, slab, u, v)."""
        positions = (fields["Coordinates"] / 1000).astype("f4")
        reach = reference_statistics.radii(positions, size * (1 + 1e-8)).astype("f4") * smoothed
        maps = np.zeros((3, slabs, pixels, pixels))
        for axis, slab in np.ndindex(3, slabs):
            inside = positions[:, axis] // (size / slabs) == slab
            flat = np.ascontiguousarray(positions[inside][:, [(axis + 1) % 3, (axis + 2) % 3]])
            carried = weights[inside].astype("f4"), reach[inside]
            MAS_library.projected_voronoi(
                maps[axis, slab], flat, *carried, 0, 0, size, 1000, 20, True, False
            )
        return maps / (size / pixels) ** 2

    for name in ("sample", "arepo4", "arepo11", "arepo4_twin", "gadget4"):
        data, size = by_name[name]
        total = sum(
            sums(fields, reference_statistics.masses_of(fields), size, kind < "PartType2")
            for kind, fields in data.items()
        )
        yield f"{name}/Mtot", (total * 1e10).astype("f4")
    data, size = by_name["arepo4"]
    gas = data["PartType0"]
    heat, mass = (
        sums(gas, gas["Masses"] * x, size, True) for x in (reference_statistics.temperature(gas), 1)
    )
    yield "arepo4/T", (heat / mass).astype("f4")


def pylians(by_name):
    """Yield the name and values of all of Pylians' answers."""
    yield from pylians_spectra(by_name)
    yield from pylians_hydrogen(by_name["sample"][0]["PartType0"])
    yield from pylians_maps(by_name)


def pylians_bispectra(by_name):
    """Yield Pylians' B, Q and k3 of the sample box's matter, over (k1, k2, mu)."""
    import MAS_library
    import Pk_library

    data, size = by_name["sample"]
    positions, masses = float32_particles(data, "matter")
    grid, theta = np.zeros((PYLIANS_CASE["mesh"],) * 3, "f4"), np.arccos(PYLIANS_CASE["mu"])
    MAS_library.MA(positions, grid, size, "TSC", W=masses)
    grid /= np.mean(grid, dtype="f8")
    results = [
        [Pk_library.Bk(grid - 1, size, k1, k2, theta, "TSC", 1) for k2 in PYLIANS_CASE["k2"]]
        for k1 in PYLIANS_CASE["k1"]
    ]
    values = np.array([[(each.B, each.Q, each.k[2:]) for each in row] for row in results])
    yield from zip(("B", "Q", "k3"), np.moveaxis(values, 2, 0), strict=True)


def abacus(by_name):
    """Yield abacusutils' interlaced spectra up to Nyquist, past which its mode counts differ."""
    from abacusnbody.analysis import power_spectrum as peer

    for name in ("sample", "arepo4", "gadget4"):
        data, size = by_name[name]
        edges = np.sqrt(np.arange(1, MESH // 2 + 1) ** 2 - 0.5) * 2 * np.pi / size
        for window in ("CIC", "TSC"):
            positions, masses = float32_particles(data, "dm")
            sinc = peer.get_W_compensated(size, MESH, window, interlaced=True)
            weights = np.ones_like(masses)
            modes = peer.get_field_fft(positions, size, MESH, window, weights, sinc, True, True, 1)
            result = peer.calc_pk_from_deltak(modes, size, edges, np.array([0.0, 1.0]), nthread=1)
            yield f"{name}/{window.lower()}", result["power"].ravel()


if __name__ == "__main__":
    peer = {"pylians": pylians, "pylians_bispectra": pylians_bispectra, "abacus": abacus}[
        sys.argv[1]
    ]
    answers = dict(peer(load_boxes(Path(sys.argv[2]))))
    np.savez_compressed(Path(__file__).with_name(f"{sys.argv[1]}.npz"), **answers)
