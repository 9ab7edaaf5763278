"""The kinetic SZ field, aperture photometry through a beam, and stacks of one box."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import camels_lake as cl
from camels_lake.box.physics import transverse_distance
from camels_lake.errors import UsageError
from tests.helpers import halo_gas, moving_gas
from tests.helpers.handmade_snapshots import BOX, A
from tests.helpers.moving_gas import (
    CLOUD_AT,
    CLOUD_VELOCITY,
    LIGHT,
    arcminute,
    blurred_disc,
    cloud_tau,
    plain_stack,
)
from tests.helpers.reference_statistics import THOMSON
from tests.helpers.small_lakes import particle_reads, thread_limit

arepo, files, planted = halo_gas.arepo, halo_gas.files, moving_gas.planted

SLANT = Rotation.from_euler("zyx", [20, 50, 70], degrees=True).as_matrix()
SIGHTS = [*zip("xyz", np.eye(3), strict=True), (SLANT, SLANT[2]), (-SLANT, -SLANT[2])]
RADII = np.array([0.7, 1.5, 4])
SEVERAL = {"top": 4, "by": "Group_M_Crit200"}


@pytest.fixture
def cloud(planted):
    return planted.sel(run="CV_0").box()


@pytest.mark.parametrize("vacuum", [0.64, 0.2, 0.9])
@pytest.mark.parametrize("z", [0.02, 0.5, 6])
def test_distances_follow_the_cosmology(z, vacuum):
    expected = arcminute(z, 0.36, vacuum) * 60 * 180 / np.pi
    assert transverse_distance(z, 0.36, vacuum) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("kernel", ["cic", "sphere"])
def test_maps_and_stamps_of_a_moving_cloud_have_its_sign(cloud, kernel):
    maps = cl.stats.maps(cloud, ["kSZ", "tau"], 8, 1, kernel)
    totals = maps.sum(["slab", "u", "v"]) * (25 / 8) ** 2
    assert_allclose(totals.tau, cloud_tau(), 1e-5)
    assert_allclose(totals.kSZ, -cloud_tau() * CLOUD_VELOCITY / LIGHT, 1e-5)
    assert_array_equal(cl.stats.maps(cloud, "kSZ", 8, 1, kernel, axis="y").kSZ[0], maps.kSZ[1])
    assert "away from the observer" in maps.kSZ.sign
    for rotation in ("x", SLANT, -SLANT, "random"):
        view = {"width": 2, "pixels": 4, "kernel": kernel, "rotation": rotation}
        stamp = cl.stats.stamps(cloud, ["kSZ", "tau"], **view).isel(row=0)
        speed = stamp.rotation.values[2] @ CLOUD_VELOCITY
        assert_allclose(stamp.kSZ, -stamp.tau * speed / LIGHT, 1e-5)
        assert stamp.kSZ.sum() / 4 == pytest.approx(-cloud_tau() * speed / LIGHT, rel=1e-5)


@pytest.mark.parametrize(("rotation", "sight"), SIGHTS, ids=[*"xyz", "slant", "reversed"])
def test_a_moving_cloud_comes_back_with_its_sign(cloud, rotation, sight):
    table = cl.stats.aperture_photometry(cloud, radii=RADII, rotation=rotation, depth=10)
    # The cloud is so small that the beam alone gives its shape.
    disc = 1 - np.exp(-4 * np.log(2) * (RADII / 1.6) ** 2)
    tau = cloud_tau() / arcminute(1) ** 2 * (2 * disc - (1 - (1 - disc) ** 2))
    speed = sight @ CLOUD_VELOCITY
    assert_allclose(table.tau[0], tau, 1e-4)
    assert_allclose(table.kSZ[0], -tau * speed / LIGHT, 1e-4)
    assert table.velocity[0] == pytest.approx(speed)
    assert_allclose(table.center[0], CLOUD_AT / 1000)


def test_another_redshift_keeps_physical_sizes(cloud):
    options = {"radii": 2, "beam": 0, "compensated": False, "observed_z": 0.25}
    table = cl.stats.aperture_photometry(cloud, "tau", **options)
    length = arcminute(0.25) / 1.25 / A
    assert_allclose(table.arcminute, length)
    assert_allclose(table.tau, [[cloud_tau() / length**2], [0]], 1e-6)


@pytest.mark.parametrize("axis", "xyz")
def test_a_uniform_sheet_filters_to_zero(planted, axis):
    sheets = planted.sel(run="CV_1").box()
    options = {"radii": RADII, "rotation": axis, "fields": ["kSZ", "y"]}
    discs = cl.stats.aperture_photometry(sheets, compensated=False, **options)
    filtered = cl.stats.aperture_photometry(sheets, **options)
    level = cl.stats.maps(sheets, ["kSZ", "y"], 1, 1, "cic", axis=axis)
    for name in filtered:
        assert_allclose(discs[name] / (np.pi * RADII**2), level[name].item(), 2e-5)
        assert abs(filtered[name] / discs[name]).max() < 2e-5


def plain_photometry(files, table, row, beam):
    """Return y, tau and kSZ of one row, from all periodic images of all the Arepo run's gas."""
    center, sight = 1000 * table.center.values[row], table.sight.values[row]
    electrons = files.hydrogen * files["ElectronAbundance"] * THOMSON
    speeds = files["Velocities"] @ sight * np.sqrt(files.a)
    values = np.array([files.compton, electrons, -electrons * speeds / LIGHT])
    values *= files["StarFormationRate"] <= 0
    length, total = 1000 * arcminute(1 / files.a - 1, 0.36), 0
    for turns in itertools.product((-1, 0, 1), repeat=3):
        offsets = files.offsets(center) + files.size * np.array(turns)
        angles = np.linalg.norm(np.cross(offsets, sight), axis=1) / length
        near = (abs(offsets @ sight) < 500 * table.depth.values[row]) & (angles < 11)
        weights = [
            2 * blurred_disc(angles[near], r, beam) - blurred_disc(angles[near], r * 2**0.5, beam)
            for r in RADII
        ]
        total += values[:, near] @ np.transpose(weights)
    return total / (length * files.kiloparsec) ** 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotation": "x", "beam": 0, "depth": "6 * Group_R_Crit200"},
        {"rotation": "random", "seed": 3, "kind": "subhalos"},
        {"rotation": SLANT, "beam": 0.4, "depth": 7},
    ],
    ids=lambda options: "-".join(options),
)
def test_photometry_is_a_direct_sum_over_a_real_run(arepo, files, options):
    box = arepo.sel(snapshot=8).box()
    table = cl.stats.aperture_photometry(box, radii=RADII, **options, **SEVERAL)
    for row in (0, 3):
        expected = plain_photometry(files, table, row, options.get("beam", 1.6))
        for name, values in zip(["y", "tau", "kSZ"], expected, strict=True):
            assert_allclose(table[name][row], values, 0, 1e-4 * abs(values).max())
    vectors = (
        files["Subhalo/SubhaloVel"] if "kind" in options else files["Group/GroupVel"] / files.a
    )
    assert_allclose(table.velocity, (vectors[table.id] * table.sight).sum("xyz"), 1e-5)


def test_blocks_and_threads_do_not_change_the_sums(arepo, monkeypatch):
    box, options = arepo.sel(snapshot=8).box(), {"fields": ["Mtot", "kSZ"], **SEVERAL}
    whole = cl.stats.aperture_photometry(box, **options)
    monkeypatch.setattr("camels_lake.stats.halos.filtered_cylinders._BLOCK_ROWS", 700)
    monkeypatch.setattr("camels_lake.box.particles.aperture_scan.BLOCK_ROWS", 2000)
    with thread_limit(3):
        for name, values in cl.stats.aperture_photometry(box, **options).items():
            assert_allclose(values, whole[name], 1e-9)


@pytest.mark.parametrize("v_rms", [None, 300])
def test_a_stack_is_weighted_by_velocity(arepo, files, v_rms):
    box, edges = arepo.sel(snapshot=8).box(), [0.01, 0.1, 0.15, 5, 6]
    table = cl.stats.aperture_photometry(box, radii=RADII)
    stacks = cl.stats.sz_stack(box, radii=RADII, x="Group_R_Crit200", bins=edges, v_rms=v_rms)
    for number, (low, high) in enumerate(itertools.pairwise(edges[:-1])):
        rows = table.isel(row=(table.R200c >= low) & (table.R200c < high))
        assert stacks.counts[number] == rows.sizes["row"] > 2
        for name, values in plain_stack(rows, rows.velocity.values, v_rms).items():
            assert_allclose(stacks[name][number], values, 1e-9)
    assert stacks.counts[-1] == 0
    assert stacks.kSZ[-1].isnull().all()


def test_the_stack_of_one_cloud_is_positive_whichever_way_it_moves(cloud):
    for axis, speed in zip("xyz", CLOUD_VELOCITY, strict=True):
        stack = cl.stats.sz_stack(cloud, rotation=axis, bins=[1e13, 1e15]).isel(mass=0)
        assert_allclose(stack.kSZ, stack.tau * abs(speed) / LIGHT, 1e-6)
        assert stack.tau.min() > 0
        assert stack.kSZ_error.isnull().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radii": 12}, "would meet itself in this box of 25"),
        ({"beam": 6}, "the beam's wings"),
        ({"beam": 0.001}, "under 1/200"),
        ({"beam": -1}, "full width at half maximum"),
        ({"radii": [2, 1]}, "rising order"),
        ({"radii": [0, 1]}, "positive"),
        ({"observed_z": 0}, "observed_z is a redshift"),
        ({"fields": "T"}, "Unknown field for aperture photometry"),
        ({"seed": 1}, "no effect"),
        ({"depth": BOX}, "depth is from 0 to 25"),
        ({"fields": "y", "v_rms": 300}, "no effect"),
        ({"v_rms": -3}, "positive number of km/s"),
        ({"bins": [12, 13]}, "like logarithms"),
        ({"limits": (1e12, 1e13)}, "no effect"),
    ],
    ids=str,
)
def test_bad_options_are_refused_before_reading(planted, options, message):
    with particle_reads() as reads, pytest.raises(UsageError, match=message):
        planted.apply(cl.stats.sz_stack, **options)
    assert not reads


def test_a_box_of_today_needs_a_distance_and_a_grid_has_no_line_of_sight(demo_folder):
    today = cl.open_lake(demo_folder / "lake").sel(run="CV_0", z=0)
    with pytest.raises(UsageError, match=r"CV_0.* is at z = 0\.000.*observed_z=0\.5"):
        today.apply(cl.stats.aperture_photometry)
    with pytest.raises(UsageError, match="needs a line of sight"):
        today.grids("kSZ")


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["SIMBA", "Astrid", "Swift-EAGLE"])
def test_every_code_gives_the_flow_of_its_electrons(release_root, lake_root, suite):
    shape = {"particles": 12, "box_size": 25, "snapshots": 60, "twins": False}
    cl.synthetic.write_archive(release_root, suite=suite, products=["snapshot", "subfind"], **shape)
    cl.ingest(release_root, lake_root, progress=False)
    box = cl.open_lake(lake_root, cache=False).box()
    options = {"radii": 6, "beam": 0, "compensated": False, "top": 1, "by": "GroupMass"}
    halo = cl.stats.aperture_photometry(box, "kSZ", **options).isel(row=0)
    gas = box.particles("gas", ["ElectronDensity", "Volume", "Velocities"], units="physical")
    offsets = (box.particles("gas", "Coordinates").Coordinates - halo.center.values + 12.5) % 25
    length = arcminute(box.redshift, box.cosmology("Omega0"))
    inside = np.hypot(*(offsets.values[:, :2] - 12.5).T) < 6 * length
    flow = (
        gas.ElectronDensity.values * gas.Volume.values.astype(float) * gas.Velocities.values[:, 2]
    )
    expected = -THOMSON * 3.085678e24 * flow[inside].sum() / LIGHT / (length * box.a / box.h) ** 2
    assert expected != 0
    assert halo.kSZ.item() == pytest.approx(expected, rel=1e-4)
