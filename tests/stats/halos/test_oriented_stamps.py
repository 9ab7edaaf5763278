"""Face-on and edge-on stamps, of planted discs and of a real Arepo run."""

import numpy as np
import pytest

import camels_lake as cl
from tests.helpers.halo_gas import arepo, files  # noqa: F401
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import BOX, H
from tests.helpers.small_lakes import VOLUME, ingest_and_open, write_run

RADIUS = 40.0  # of each disc, in comoving kpc/h
# The first disc lies across three faces of the box. The last three halos have no stars, one star,
# and stars that do not rotate.
CENTERS = np.array([[24_990, 10, 24_995], *([4000 * n, 9000, 9000] for n in range(1, 6))], float)
AXES = np.array([[2, -3, 6], [-7, 0, 0], [0, 0, -7]]) / 7
GAS_AXIS = np.array([0.6, 0.8, 0])
VIEW = {"width": 0.1, "pixels": 25, "kernel": "cic"}


def disc(center, axis, rng, count=400, speed=200, radius=RADIUS):
    """Return the positions and velocities of a thin disc that moves faster than it rotates.

    It is lopsided, so a bulk velocity that was left in would tilt its angular momentum.
    """
    first = np.cross(axis, [0.3, 0.5, 0.1])
    first /= np.linalg.norm(first)
    angles, radii = rng.uniform(0, 4.5, (count, 1)), rng.uniform(0.1, 1, (count, 1)) * radius
    outward = np.cos(angles) * first + np.sin(angles) * np.cross(axis, first)
    return (center + radii * outward) % BOX, speed * np.cross(axis, outward) + [900, -700, 500]


def particles(parts, **constants):
    positions, velocities = map(np.concatenate, zip(*parts, strict=True))
    fields = {name: np.full(len(positions), value, "f4") for name, value in constants.items()}
    masses = np.full(len(positions), 1e-3, "f4")
    return fields | {"Coordinates": positions, "Velocities": velocities, "Masses": masses}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    parts = [disc(center, axis, rng) for center, axis in zip(CENTERS, AXES, strict=False)]
    parts += [disc(CENTERS[4], AXES[0], rng, count=1), disc(CENTERS[5], AXES[0], rng, speed=0)]
    # A companion beyond the radius, and winds within it, would each turn the first disc over.
    parts.append(disc(CENTERS[0] + [0, 300, 0], -AXES[0], rng, speed=5000))
    parts.append(disc(CENTERS[0], -AXES[0], rng, count=50, speed=9000))
    stars = particles(parts, GFM_StellarFormationTime=0.3)
    stars["GFM_StellarFormationTime"][-50:] = -1
    gas = particles([disc(CENTERS[0], GAS_AXIS, rng)])
    write_run(root, {"PartType0": gas, "PartType4": stars})
    count = len(CENTERS)
    groups = {
        "GroupPos": np.vstack([CENTERS, [[100, 5000, 100]]]).astype("f4"),
        "GroupFirstSub": np.array([*range(count), -1], "i4"),
        "GroupNsubs": np.array([1] * count + [0], "i4"),
    }
    subhalos = {
        "SubhaloPos": CENTERS.astype("f4"),
        "SubhaloGrNr": np.arange(count, dtype="i4"),
        "SubhaloHalfmassRadType": np.tile(np.array([900, 900, 0, 0, 25, 0], "f4"), (count, 1)),
    }
    folder = product_folder(root / "release", "FOF_Subfind", volume=VOLUME)
    write_catalog(folder, {"Group": groups, "Subhalo": subhalos})
    return ingest_and_open(root).sel(run="CV_0")


@pytest.mark.parametrize("kind", ["halos", "subhalos"])
def test_planted_discs_are_seen_face_on_and_edge_on(lake, kind):
    options = VIEW | {"fields": "Mstar", "wind": False, "kind": kind}
    face = lake.apply(cl.stats.stamps, rotation="face-on", **options).compute()
    edge = lake.apply(cl.stats.stamps, rotation="edge-on", **options).compute()
    np.testing.assert_allclose(face.rotation.sel(direction="sight")[:3], AXES, atol=1e-6)
    np.testing.assert_allclose(edge.rotation.sel(direction="v")[:3], AXES, atol=1e-6)
    np.testing.assert_array_equal(*(each.rotation.sel(direction="u") for each in (face, edge)))
    for stamps in (face, edge):
        matrices = stamps.rotation.values[:3]
        np.testing.assert_allclose(np.linalg.det(matrices), 1)
        np.testing.assert_allclose(
            matrices @ matrices.transpose(0, 2, 1), [np.eye(3)] * 3, atol=1e-9
        )
        masses = stamps.Mstar[:3].sum(["u", "v"]) * (0.1 / 25) ** 2
        np.testing.assert_allclose(masses, 400 * 1e7, rtol=1e-5)
    in_plane = [
        each.Mstar[:3, :, 12].sum("u") / each.Mstar[:3].sum(["u", "v"]) for each in (face, edge)
    ]
    assert (in_plane[0] < 0.3).all() and (in_plane[1] > 0.999).all()


def test_a_halo_without_angular_momentum_gets_nan(lake):
    stamps = cl.stats.stamps(lake.box(), "Mstar", rotation="face-on", **VIEW)
    assert stamps.spin_particles.values.tolist() == [400, 400, 400, 0, 1, 400, 0]
    assert stamps.Mstar[3:].isnull().all() and stamps.rotation[3:].isnull().all()
    assert stamps.Mstar[:3].notnull().all()


def test_the_species_and_the_radius_are_those_stated(lake):
    def sight(**options):
        stamps = cl.stats.stamps(lake.box(), "Mgas", rotation="face-on", **VIEW, **options)
        return stamps.rotation.values[0, 2]

    np.testing.assert_allclose(sight(spin_species="gas"), GAS_AXIS, atol=1e-6)
    assert sight(spin_radius=0.5) @ AXES[0] < 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spin_species": "gas"}, "spin_species= has no effect"),
        ({"rotation": "random", "spin_radius": 1}, "spin_radius= has no effect"),
        ({"rotation": "edge-on", "seed": 1}, "seed= has no effect"),
        ({"rotation": "face_on"}, "'face-on'"),
        ({"rotation": "face-on", "spin_species": "star"}, "stars"),
        ({"rotation": "face-on", "spin_radius": 13}, "spin_radius is from 0 to 12.5"),
    ],
)
def test_bad_options_are_refused(lake, options, message):
    with pytest.raises(cl.UsageError, match=message):
        lake.apply(cl.stats.stamps, fields="Mstar", **VIEW, **options)


def test_spins_of_a_real_run_equal_a_direct_sum(arepo, files):  # noqa: F811
    assert files.h not in (1, H) and files.a != 1
    lake = arepo.sel(run="CV_0", snapshot=8)
    view = {"top": 5, "by": "Group_M_Crit200", "pixels": 4, "kernel": "cic", "rotation": "face-on"}
    view |= {"fields": "Mtot", "spin_radius": "0.8 * Group_R_Crit200"}
    stamps = cl.stats.stamps(lake.box(), spin_species="gas", **view)
    for halo, sight in zip(stamps.id.values, stamps.rotation.values[:, 2], strict=True):
        offsets = files.offsets(files["Group/GroupPos"][halo])
        inside = np.linalg.norm(offsets, axis=1) <= 0.8 * files["Group/Group_R_Crit200"][halo]
        masses, velocities = files["Masses"][inside], files["Velocities"][inside]
        velocities -= np.average(velocities, 0, masses)
        spin = masses @ np.cross(offsets[inside], velocities)
        np.testing.assert_allclose(sight, spin / np.linalg.norm(spin), atol=1e-5)
    twin = cl.stats.stamps(lake.box(), spin_species="gas", twin=True, **view)
    np.testing.assert_array_equal(twin.rotation, stamps.rotation)
    with pytest.raises(cl.UsageError, match='spin_species="dm"'):
        lake.nbody.apply(cl.stats.stamps, **view)
    assert lake.nbody.apply(cl.stats.stamps, spin_species="dm", **view).Mtot.notnull().all()
