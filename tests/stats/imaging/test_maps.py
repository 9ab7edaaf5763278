"""Projected maps, against plain quadrature and against Pylians."""

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from tests.helpers import reference_statistics as plain
from tests.helpers.handmade_snapshots import BOX, DM_MASS, A, H
from tests.helpers.small_lakes import (
    dark_matter,
    memory_limit,
    particle_reads,
    peer_answers,
    real_boxes,
    single_box_lake,
    thread_limit,
)

DATA = plain.sample_box()
GAS, DM = DATA["PartType0"], DATA["PartType1"]
PYLIANS = peer_answers("pylians")
KERNELS = ["sphere", "tracers", "cic"]
DENSITY = "(Msun/h)/(cMpc/h)^2"
UNITS = dict.fromkeys(["Mgas", "Mcdm", "Mstar", "Mtot", "HI"], DENSITY) | {
    "ne": "a^-3 h^2 cm^-3 (cMpc/h)",
    "Vgas": "km/s",
    "Vcdm": "km/s",
    "T": "K",
    "P": "(Msun/h) (km/s)^2/(ckpc/h)^3",
    "Z": "1",
    "B": "G",
    "MgFe": "1",
    "y": "1",
    "tau": "1",
}
PIXELS, SLABS = 20, 2
PIXEL = plain.SIZE / PIXELS


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("maps"), DATA)


def projected(fields, smoothed=True, **carried):
    """Return the reference sums over (axis, slab, u, v) of each quantity that a type carries."""
    positions = fields["Coordinates"]
    values = np.stack(list(carried.values()), axis=1)
    sums = plain.project(positions, plain.radii(positions) * smoothed, values, PIXELS, SLABS)
    return dict(zip(carried, np.moveaxis(sums, -1, 0), strict=True))


@pytest.fixture(scope="module")
def expected(lake):
    """Every named map of the sample box, from its definition and plain quadrature."""
    mass = {kind: 1e10 * plain.masses_of(fields) for kind, fields in DATA.items()}
    m, kelvin, electrons = mass["PartType0"], plain.temperature(GAS), plain.electrons(GAS)
    atomic = lake.box().particles("gas", "HIMass").HIMass.sortby("source_row").values
    gas = projected(
        GAS,
        mass=m,
        atomic=atomic,
        electrons=electrons,
        thermal=electrons * plain.BOLTZMANN * kelvin,
        Vgas=m * plain.speed(GAS),
        T=m * kelvin,
        P=m * 2 / 3 * GAS["InternalEnergy"] * GAS["Density"] * 1e10,
        Z=m * GAS["GFM_Metallicity"],
        B=m * np.linalg.norm(GAS["MagneticField"], axis=1) * 2.6019e-6 * H / A**2,
        magnesium=m * GAS["GFM_Metals"][:, 6],
        iron=m * GAS["GFM_Metals"][:, 8],
        volume=GAS["Masses"] / GAS["Density"],
        volume_kelvin=GAS["Masses"] / GAS["Density"] * kelvin,
    )
    dm = projected(DM, mass=mass["PartType1"], speed=mass["PartType1"] * plain.speed(DM))
    stars, holes = (projected(DATA[k], False, mass=mass[k]) for k in ("PartType4", "PartType5"))
    megaparsec = 1000 * plain.KILOPARSEC
    square_cm = (PIXEL * A / H * megaparsec) ** 2  # physical
    return {name: gas[name] / gas["mass"] for name in ("Vgas", "T", "P", "Z", "B")} | {
        "Mgas": gas["mass"] / PIXEL**2,
        "Mcdm": dm["mass"] / PIXEL**2,
        "Mstar": stars["mass"] / PIXEL**2,
        "Mtot": sum(part["mass"] for part in (gas, dm, stars, holes)) / PIXEL**2,
        "HI": gas["atomic"] / PIXEL**2,
        "ne": gas["electrons"] * H / megaparsec**3 / PIXEL**2,
        "Vcdm": dm["speed"] / dm["mass"],
        "MgFe": gas["magnesium"] / gas["iron"],
        "y": plain.THOMSON / plain.ELECTRON_ENERGY * gas["thermal"] / square_cm,
        "tau": plain.THOMSON * gas["electrons"] / square_cm,
        "T by volume": gas["volume_kelvin"] / gas["volume"],
    }


@pytest.fixture(scope="module")
def every_map(lake):
    """Every named map of the sample box, as the package computes it."""
    return lake.maps(list(UNITS), PIXELS, SLABS).compute()


@pytest.mark.parametrize("name", UNITS)
def test_each_field_matches_its_definition(every_map, expected, name):
    image = every_map[name]
    assert (image.dims, image.dtype) == (("axis", "slab", "u", "v"), np.float32)
    assert image.attrs["units"] == UNITS[name]
    assert_allclose(image, expected[name], rtol=2e-3)
    assert_allclose(image.values.sum(dtype=float), expected[name].sum(), rtol=2e-5)


def test_spheres_match_converged_quadrature(every_map, expected):
    assert plain.relative_rms(every_map.Mtot, expected["Mtot"]) < 5e-5


def test_spheres_match_converged_quadrature_with_a_pixel_to_each_particle_spacing(tmp_path):
    positions = plain.clustered_positions(np.random.default_rng(0), 20**3)
    image = single_box_lake(tmp_path, dark_matter(positions)).maps("Mcdm", axis="y").Mcdm
    assert image.shape == (1, 5, 20, 20)
    masses = np.full((20**3, 1), DM_MASS * 1e10 / PIXEL**2)
    expected = plain.project(positions, plain.radii(positions), masses, 20, 5, [1])
    assert plain.relative_rms(image, expected[..., 0]) < 5e-4


def lone_sphere(root, centre, radius):
    """Return a lake with one sphere of 1 Msun/h, whose radius is set by a massless neighbour."""
    positions = np.array([centre, np.add(centre, [0, 0, radius])], float)
    return single_box_lake(root, dark_matter(positions, Masses=np.array([1e-10, 0])))


@pytest.mark.parametrize("radius", [0.2, 0.5, 1, 1.7, 3.99, 4.01, 12, 50])
@pytest.mark.parametrize("centre", [(60.9, 70.15), (0.1, 127.7)])
def test_one_sphere_fills_its_pixels_and_no_others(tmp_path, radius, centre):
    pixel = BOX / 128
    lake = lone_sphere(tmp_path, np.array([*centre, 64]) * pixel, radius * pixel)
    image = lake.maps("Mcdm", 128, 1, axis="z").Mcdm.values[0, 0] * (pixel / 1000) ** 2
    shares = plain.deposit_spheres(
        np.array([centre]) * pixel, [radius * pixel], np.ones((1, 1)), 128
    )
    assert np.linalg.norm(image - shares[..., 0]) < 5e-4 * np.linalg.norm(shares)
    worst = 1e-3 if radius <= 12 else 1e-2  # of a few pixels on the rim
    assert_allclose(image, shares[..., 0], rtol=0, atol=worst * shares.max())
    apart = (np.indices(image.shape) + 0.5 - np.reshape(centre, (2, 1, 1)) + 64) % 128 - 64
    assert image.min() == 0 and not image[np.hypot(*apart) > radius + 0.8].any()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("pixels", "slabs"), [(1, 1), (2, 3), (7, 40), (96, 5)])
def test_mass_is_conserved_and_never_negative(lake, kernel, pixels, slabs):
    image = lake.maps("Mtot", pixels, slabs, kernel).Mtot.values
    totals = image.sum(axis=(1, 2, 3), dtype=float) * (plain.SIZE / pixels) ** 2
    assert_allclose(totals, 1e10 * plain.positions_and_masses(DATA, "matter")[1].sum(), rtol=1e-6)
    assert image.min() >= 0


@pytest.mark.parametrize("pixels", [1, 3, 16])
def test_spheres_wider_than_the_map_overlap_their_own_images(tmp_path, pixels):
    positions = np.array([[0.01, 0.99, 0.3], [0.5, 0.5, 0.8], [0.9, 0.1, 0.2]]) * BOX
    lake, reach = single_box_lake(tmp_path, dark_matter(positions)), plain.radii(positions)
    assert reach.max() > 0.85 * BOX
    masses = np.full((3, 1), DM_MASS * 1e10 * (pixels / plain.SIZE) ** 2)
    expected = plain.project(positions, reach, masses, pixels, 1)[..., 0]
    assert_allclose(lake.maps("Mcdm", pixels, 1).Mcdm, expected, rtol=1e-3)
    sampled = lake.maps("Mcdm", pixels, 1, "tracers").Mcdm.values
    assert_allclose(sampled.mean(dtype=float), masses.sum() / pixels**2, rtol=1e-6)
    assert plain.relative_rms(sampled, expected) < 0.015 * pixels


def test_the_tracers_kernel_matches_pylians(lake):
    image = lake.maps("Mtot", 24, 2, "tracers").Mtot
    assert plain.relative_rms(image, PYLIANS["sample/Mtot"]) < 1e-5


def test_the_tracers_kernel_matches_pylians_on_real_snapshots(shared_data, tmp_path):
    boxes = real_boxes(shared_data, tmp_path)
    cases = [(name, "Mtot") for name in ("arepo4", "arepo11", "arepo4_twin", "gadget4")]
    for name, field in [*cases, ("arepo4", "T")]:
        image = boxes[name].maps(field, 24, 2, "tracers")[field]
        assert plain.relative_rms(image, PYLIANS[f"{name}/{field}"]) < 1e-4, name
    with pytest.raises(cl.MissingDataError, match=r"B needs MagneticField.*source has no"):
        boxes["arepo4"].maps("B")


def test_cic_shares_a_particle_among_the_nearest_pixel_centres(lake):
    positions, masses = plain.positions_and_masses(DATA, "matter")
    cube = plain.paint(positions, masses, PIXELS, shift=-0.5) * 1e10 / PIXEL**2
    image = lake.maps("Mtot", PIXELS, 1, "cic").Mtot[:, 0]
    assert_allclose(image, [cube.sum(0), cube.sum(1).T, cube.sum(2)], rtol=1e-6)


def stars_at(positions, **fields):
    """Return the particles of a box with stars of 1 Msun/h at these positions."""
    masses = np.full(len(positions), 1e-10)
    return {"PartType4": {"Coordinates": np.asarray(positions), "Masses": masses, **fields}}


@pytest.mark.parametrize("kernel", ["sphere", "tracers"])
def test_image_axes_follow_the_line_of_sight_cyclically(tmp_path, kernel):
    lake = single_box_lake(tmp_path, stars_at([[2500.0, 11_500, 23_500]]))
    image = lake.maps("Mstar", 25, kernel=kernel).Mstar.compute()
    assert np.argwhere(image.values).tolist() == [[0, 0, 11, 23], [1, 2, 23, 2], [2, 4, 2, 11]]
    assert image.axis.values.tolist() == ["x", "y", "z"]
    assert image.sel(axis="y", slab=2, u=23.5, v=2.5) == pytest.approx(1)
    chosen = lake.maps("Mstar", 25, kernel=kernel, axis=["z", "x"]).Mstar
    assert_array_equal(chosen, image.sel(axis=["z", "x"]))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("depth", "slab"), [(4999.99, 0), (5000, 1), (15_000, 3), (BOX, 0)])
def test_a_whole_sphere_goes_to_the_slab_of_its_centre(tmp_path, kernel, depth, slab):
    image = lone_sphere(tmp_path, [900, 900, depth], 3000).maps("Mcdm", 25, 5, kernel, axis="z")
    assert_allclose(image.Mcdm.sum(["u", "v"])[0], np.eye(5)[slab], rtol=1e-6)


@pytest.mark.parametrize(("size", "slabs"), [(25e3, 5), (50e3, 10), (7.3e3, 2), (1e3, 1)])
def test_slabs_are_as_near_as_possible_to_five_megaparsecs(tmp_path, size, slabs):
    image = single_box_lake(tmp_path, dark_matter(np.ones((27, 3))), header={"BoxSize": size}).maps(
        "Mtot"
    )
    assert image.Mtot.shape == (3, slabs, 3, 3)
    assert image.attrs["slab_thickness_Mpc_h"] == pytest.approx(size / 1000 / slabs)


@pytest.mark.parametrize("kernel", ["sphere", "tracers"])
def test_points_on_and_beyond_the_faces_are_floored_then_wrapped(tmp_path, kernel):
    coordinates = [-500, 50_000, 49_999.999, np.nextafter(np.float32(50_000), 0)]
    positions = np.array([[x, x, x] for x in coordinates], "f4")
    lake = single_box_lake(tmp_path, stars_at(positions), header={"BoxSize": 50e3})
    expected = np.zeros((3, 2, 50, 50))
    expected[:, 0, 0, 0] = expected[:, 1, 49, 49] = 2
    assert_allclose(lake.maps("Mstar", 50, 2, kernel).Mstar, expected, rtol=1e-6)


@pytest.mark.parametrize("position", [np.nan, np.inf])
def test_positions_that_are_not_finite_never_reach_a_map(tmp_path, position):
    with pytest.raises(cl.IngestError, match="Coordinates"):
        single_box_lake(tmp_path, stars_at([[1, position, 1]]))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("seed", range(4))
def test_a_region_is_a_cut_from_the_whole_periodic_map(lake, kernel, seed):
    rng = np.random.default_rng(seed)
    corner, width, depth = rng.integers(-5, 20, 3), 2 * rng.integers(1, 12), 2 * rng.integers(1, 12)
    center, full_map = corner + width // 2, lake.maps("Mtot", 25, 25, kernel).Mtot.values
    for axis, name in enumerate("xyz"):
        options = {"center": center, "width": width, "depth": depth, "axis": name}
        image = lake.maps("Mtot", width, depth, kernel, **options).Mtot[0]
        across = (corner[(axis + n) % 3] + np.arange(width) for n in (1, 2))
        rows = center[axis] - depth // 2 + np.arange(depth), *across
        cut = full_map[axis][np.ix_(*(row % 25 for row in rows))]
        assert_allclose(image, cut, rtol=1e-5, atol=1e-7 * full_map.max())


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_region_keeps_what_lies_across_the_periodic_edge(tmp_path, kernel):
    images = []
    for shift in (0, 9.3):
        lake = lone_sphere(tmp_path / str(shift), np.full(3, 100 + 1000 * shift), 1234)
        center = [(22 + shift) % 25] * 3
        images.append(lake.maps("Mcdm", 23, 1, kernel, center=center, width=23).Mcdm.values)
    assert_allclose(images[0].sum(axis=(1, 2, 3)), 1, rtol=1e-6)
    assert_allclose(*images, atol=1e-7)


def test_a_region_inside_one_sphere_sees_its_column(tmp_path):
    lake = lone_sphere(tmp_path, [9000, 9000, 9000], 5000)
    options = {"center": [12, 9, 9], "width": 0.1, "depth": 1, "axis": "z"}
    assert_allclose(lake.maps("Mcdm", 2, **options).Mcdm, 8 / (4 / 3 * np.pi * 125), rtol=1e-2)


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_empty_pixel_of_a_mean_is_nan(tmp_path, kernel):
    positions = np.random.default_rng(0).normal(9000, 900, (200, 3))
    velocities = np.tile(np.array([0, 30, 40], "f4"), (200, 1))
    lake = single_box_lake(tmp_path, dark_matter(positions, Velocities=velocities))
    maps = lake.maps(["Vcdm", "Mcdm", "T", "Mgas"], 40, kernel=kernel).compute()
    assert 0.5 < (maps.Mcdm == 0).mean() < 1
    assert_allclose(maps.Vcdm, np.where(maps.Mcdm > 0, 50 * A**0.5, np.nan), rtol=1e-6)
    assert np.isnan(maps["T"]).all() and not maps.Mgas.any()


def test_winds_are_in_mstar_by_default_and_always_in_mtot(tmp_path):
    born = np.array([0.2, -0.2, 0.3, 0.4], "f4")
    lake = single_box_lake(tmp_path, stars_at(np.ones((4, 3)), GFM_StellarFormationTime=born))

    def total(name, **options):
        return lake.maps(name, 1, 1, axis="x", **options)[name].values.item() * plain.SIZE**2

    assert_allclose([total("Mstar"), total("Mstar", wind=False)], [4, 3], rtol=1e-6)
    assert_allclose([total("Mtot"), total("Mtot", wind=False)], 4, rtol=1e-6)
    assert_allclose(total("Masses", species="stars", weight="sum"), 3, rtol=1e-6)
    ages = lake.particles("stars", "StellarAge").StellarAge.values
    mean = total("StellarAge", species="stars", weight="Masses") / plain.SIZE**2
    assert len(ages) == 3 and mean == pytest.approx(ages.mean())


def test_any_field_is_mapped_with_a_stated_weighting(lake, expected):
    mean = lake.maps("Temperature", PIXELS, SLABS, weight="Volume").Temperature
    assert_allclose(mean, expected["T by volume"], rtol=2e-3)
    summed = lake.maps("Masses", PIXELS, SLABS, weight="sum", species="dm").Masses
    assert_allclose(summed, expected["Mcdm"], rtol=2e-3)
    assert (mean.attrs["units"], summed.attrs["units"]) == ("K", DENSITY)


def test_parts_of_a_species_keep_their_radii_and_add_up(lake, every_map):
    @cl.derived_field(units="Msun/h")
    def Parts(Masses, ParticleIDs):
        first = ParticleIDs == GAS["ParticleIDs"][0]
        return np.stack([Masses * first, Masses * ~first], axis=1)

    maps = lake.maps(["Parts[0]", "Parts[1]"], PIXELS, SLABS, weight="sum").compute()
    assert_allclose(maps["Parts[0]"] + maps["Parts[1]"], every_map.Mgas, rtol=1e-6)
    positions, mass = GAS["Coordinates"], 1e10 * GAS["Masses"][:1, None] / PIXEL**2
    alone = plain.project(positions[:1], plain.radii(positions)[:1], mass, PIXELS, SLABS)[..., 0]
    assert_allclose(maps["Parts[0]"], alone, atol=1e-3 * alone.max())


def test_all_fields_and_axes_come_from_one_read(tmp_path):
    lake = single_box_lake(tmp_path, DATA, cache=True)
    lake.box().radii("gas"), lake.box().radii("dm")
    with particle_reads() as reads:
        maps = lake.maps(list(UNITS))
        assert not reads and dask.is_dask_collection(maps)
        maps.compute()
    assert "PartType0/Coordinates" in reads and len(reads) == len(set(reads))


def test_maps_are_cached_field_by_field(tmp_path, every_map):
    lake = single_box_lake(tmp_path, DATA, cache=True)
    lake.maps(["T", "Mstar"], PIXELS, SLABS).compute()
    with particle_reads() as reads:
        maps = lake.maps(["Mcdm", "T"], PIXELS, SLABS).compute()
    assert set(reads) == {"PartType1/Coordinates"}
    for name in maps:
        assert_allclose(maps[name], every_map[name], rtol=1e-6)
        assert maps[name].attrs["units"] == UNITS[name]


def test_a_named_map_keeps_its_weighting_beside_a_cached_particle_field(tmp_path, every_map):
    lake = single_box_lake(tmp_path, DATA, cache=True)
    lake.maps("Masses", PIXELS, SLABS, weight="sum", species="dm").compute()
    maps = lake.maps(["Masses", "T"], PIXELS, SLABS, weight="sum", species="dm")
    assert_allclose(maps["T"], every_map["T"], rtol=1e-6)


def test_the_number_of_threads_changes_no_pixel(tmp_path):
    lake = single_box_lake(
        tmp_path, dark_matter(plain.clustered_positions(np.random.default_rng(0), 300_000))
    )
    images = []
    for count in (1, 3):
        with thread_limit(count):
            images.append(lake.maps("Mtot", 16, kernel="cic").Mtot.values)
    assert_array_equal(*images)
    assert_allclose(images[0].mean(dtype=float) * 5 * 25**2, 300_000 * DM_MASS * 1e10, rtol=1e-6)


def test_maps_that_cannot_fit_are_refused_before_reading(lake):
    refusal = pytest.raises(cl.ResourceError, match="memory")
    with memory_limit(1e9), particle_reads() as reads, refusal:
        lake.maps("Mtot", 4096).compute()
    assert not reads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "Mtotal"}, "Did you mean 'Mtot'"),
        ({"fields": []}, "fields"),
        ({"fields": "Temperature"}, "state its weighting"),
        ({"fields": "Velocities", "weight": "sum"}, "components"),
        ({"fields": "Temperature", "weight": "Mass"}, "Did you mean 'Masses'"),
        ({"fields": "Temperature", "weight": 1}, "field"),
        ({"fields": "source_row", "weight": "sum"}, "source_row"),
        ({"fields": "Speed", "weight": "sum", "species": "tracers"}, "species"),
        ({"fields": "T", "weight": "Volume"}, "weight=.*particle field"),
        ({"fields": "Z", "species": "stars"}, "species=.*particle field"),
        ({"pixels": 0}, "pixels"),
        ({"pixels": 2.5}, "pixels"),
        ({"slabs": 0}, "slabs"),
        ({"kernel": "sph"}, "kernel"),
        ({"axis": 2}, "axis"),
        ({"axis": "xy"}, "axis"),
        ({"wind": "no"}, "wind"),
        ({"width": 5}, "center"),
        ({"depth": 5}, "center"),
        ({"center": [1, 2]}, "center"),
        ({"center": [1, 2, np.nan]}, "center"),
        ({"center": [5000, 5000, 5000], "width": 5}, "center is.*Mpc/h"),
        ({"center": [1, 2, 3], "width": 5000}, "width is.*Mpc/h"),
        ({"center": [1, 2, 3], "width": True}, "width"),
        ({"center": [1, 2, 3], "depth": 0}, "depth"),
    ],
)
def test_bad_options_are_refused_at_once(lake, options, message):
    with pytest.raises(cl.LakeError, match=message):
        lake.maps(**{"fields": "Mtot"} | options)


def test_lengths_may_come_straight_from_xarray(lake):
    hole = lake.particles("bh").Coordinates[0].compute()
    width = lake.box().radii("bh")[0]
    image = lake.maps("Mtot", 4, center=hole, width=width).Mtot
    assert_array_equal(
        image, lake.maps("Mtot", 4, center=list(hole.values), width=float(width)).Mtot
    )
