"""Projected profiles, enclosed masses and closure radii."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.optimize import brentq

import camels_lake as cl
from tests.helpers import halo_gas
from tests.helpers.halo_gas import CENTER, GAS_MASS, KELVIN, MEGAPARSECS, R200
from tests.helpers.handmade_snapshots import BOX, A, H
from tests.helpers.small_lakes import ingest_and_open

arepo, files = halo_gas.arepo, halo_gas.files

LARGE = "Group_M_Crit200 > 5e11"
FIRST = {"top": 1, "by": "Group_M_Crit200"}
CORE, EXTENT = 0.3, 12.0  # of the beta model, in R200c
COSMIC = 0.049 / 0.3
GALAXY = 8.0  # the mass of the stars at the centre


def gas_within(radius):
    """Return the mass of a beta model of beta = 2/3 within a radius in R200c."""
    inside, whole = (r / CORE - np.arctan(r / CORE) for r in (np.minimum(radius, EXTENT), EXTENT))
    return GAS_MASS * inside / whole


def dark_within(radius):
    """Return the mass of the dark halo within a radius in R200c."""
    return 4.9 * GAS_MASS * (radius / EXTENT) ** 0.8


def sphere(mass_within, count):
    """Return positions that are evenly spread over directions, and masses that fit a profile."""
    number, edges = np.arange(count) + 0.5, EXTENT * np.linspace(0, 1, count + 1) ** 2
    height, angle = 2 * (number * 0.7548776662 % 1) - 1, 2 * np.pi * (number * 0.5698402910 % 1)
    across = np.sqrt(1 - height**2)
    directions = np.stack([across * np.cos(angle), across * np.sin(angle), height], axis=1)
    positions = (CENTER + R200 * (edges[1:] + edges[:-1])[:, None] / 2 * directions) % BOX
    return {"Coordinates": positions, "Masses": np.diff(mass_within(edges)).astype("f4")}, edges


def beta_density(radius):
    """Return the density of the beta model, in 1e10 Msun/h per R200c^3."""
    total = 4 * np.pi * CORE**3 * (EXTENT / CORE - np.arctan(EXTENT / CORE))
    return GAS_MASS / total / (1 + (radius / CORE) ** 2)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A box with an isothermal beta model across two faces, its dark halo and a central galaxy."""
    cells, edges = sphere(gas_within, 150_000)
    gas = halo_gas.isothermal_gas(150_000)["PartType0"] | cells
    gas["Density"] = (beta_density((edges[1:] + edges[:-1]) / 2) / R200**3).astype("f4")
    stars = {"Coordinates": np.array([CENTER, CENTER]), "Masses": np.float32([GALAXY - 1, 1])}
    stars["GFM_StellarFormationTime"] = np.float32([0.3, -0.1])  # the second is a wind
    data = {"PartType0": gas, "PartType1": sphere(dark_within, 30_000)[0], "PartType4": stars}
    halo_gas.write_galaxy_cluster(root := tmp_path_factory.mktemp("beta"), data)
    return ingest_and_open(root).box()


def ring_means(edges, half_depth, power):
    """Return the mean over each ring of the integral of density**power along a cylinder."""

    def column(radius):
        core = np.hypot(CORE, radius)
        x = min(half_depth, np.sqrt(EXTENT**2 - radius**2)) / core
        shape = 2 * np.arctan(x) if power == 1 else np.arctan(x) + x / (1 + x * x)
        return beta_density(radius) ** power * core * shape

    sums = [quad(lambda r: 2 * r * column(r), *edges[n : n + 2])[0] for n in range(len(edges) - 1)]
    return sums / np.diff(edges**2)


@pytest.mark.parametrize(("depth", "axis"), [(None, "z"), (None, "x"), (BOX / 1000, "y")])
def test_a_beta_model_is_recovered_out_to_the_last_bin(planted, depth, axis):
    options = {"projected": True, "center": "position", "depth": depth, "axis": axis} | FIRST
    table = cl.stats.profiles(planted, bins=[0, *np.geomspace(0.3, 2.5, 9)], **options).isel(row=0)
    edges, half_depth = np.append(table.r_low, 2.5), 5 if depth is None else np.inf
    surface, squared = (ring_means(edges, half_depth, power) for power in (1, 2))
    assert_allclose(table.density, 1e10 * surface / (R200 / 1000) ** 2, 0.01)
    y_per_mass = halo_gas.planted_y() / GAS_MASS / (R200 * MEGAPARSECS) ** 2
    assert_allclose(table.y, y_per_mass * surface, 0.01)
    shape = table.bremsstrahlung / squared
    assert_allclose(shape, shape.mean(), 0.01)
    assert_allclose(table.temperature, KELVIN, 1e-6)
    assert table.density.units == "(Msun/h)/(cMpc/h)^2"
    assert table.density.depth == table.y.depth == (depth or "10 * Group_R_Crit200")


def test_the_default_depth_is_at_most_the_box(planted):
    options = {"bins": [1, 5, 9], "scale": 1, "units": "physical", "projected": True} | FIRST
    options["bins"] = np.array(options["bins"]) * A / H
    default, whole = (
        cl.stats.profiles(planted, "density", depth=depth, **options).density
        for depth in (None, BOX * MEGAPARSECS)
    )
    assert_allclose(default, whole, 1e-12)
    assert default.units == "Msun/Mpc^2"


def test_any_field_is_projected_like_a_plain_histogram(arepo, files):
    box, edges = arepo.sel(snapshot=8).box(), np.array([0, 0.4, 1, 2])
    options = {"where": LARGE, "bins": edges, "center": "position", "projected": True, "axis": "y"}
    mean = cl.stats.profiles(box, "Velocities[1]", weight="Masses", **options)["Velocities[1]"]
    dark = cl.stats.profiles(box, species="dm", depth=3, **options).density
    for row, number in enumerate(files.above(5e11)):
        center, r200 = files["Group/GroupPos"][number], files["Group/Group_R_Crit200"][number]

        def summed(offsets, half_depth, weights, bins=edges * r200):
            weights = weights * (abs(offsets[:, 1]) <= half_depth)
            return np.histogram(np.hypot(*offsets[:, ::2].T), bins, weights=weights)[0]

        momenta = files["Masses"] * files["Velocities"][:, 1] * files.a**0.5
        top, mass = (summed(files.offsets(center), 4 * r200, w) for w in (momenta, files["Masses"]))
        assert_allclose(mean[row], top / np.where(mass > 0, mass, np.nan), 1e-4)
        counts = summed(files.offsets(center, files["PartType1/Coordinates"]), 1500, 1.0)
        areas = np.pi * np.diff((edges * r200 / 1000) ** 2)
        assert_allclose(dark[row], 1e10 * box.header.mass_table[1] * counts / areas, 1e-6)


def test_enclosed_masses_of_the_planted_halo(planted):
    radii, names = np.array([0.2, 1, 6]), ["gas", "stars", "wind", "bh", "baryons", "matter"]
    table = cl.stats.enclosed_masses(planted, names, radii=radii, units="physical")
    assert table.isel(row=1).to_dataarray().isnull().all()  # its R200c is zero
    table, baryons = table.isel(row=0), gas_within(radii) + GALAXY
    expected = [gas_within(radii), GALAXY - 1, 1, 0, baryons, baryons + dark_within(radii)]
    for name, masses in zip(names, expected, strict=True):
        assert_allclose(table[name], 1e10 / H * masses, 3e-4, err_msg=name)
    assert_allclose(table.baryon_fraction, baryons / expected[-1], 3e-4)
    assert_allclose(table.baryon_fraction_over_cosmic, table.baryon_fraction / COSMIC)
    assert (table.gas.units, table.r.units) == ("Msun", "R200c")


def planted_closure(tolerance):
    """Return the closure radius of the planted halo in R200c, from its formulas."""

    def excess(radius):
        baryons = gas_within(radius) + GALAXY
        return baryons / (baryons + dark_within(radius)) - (1 - tolerance) * COSMIC

    assert excess(0.001) > 0  # the galaxy alone would close the halo
    return brentq(excess, 0.2, EXTENT)


@pytest.mark.parametrize("tolerance", [0.6, 0.3, 0.1, 0])  # inside R200c, and in two searches
def test_the_closure_radius_of_the_planted_halo(planted, tolerance):
    table = cl.stats.closure_radius(planted, tolerance=tolerance, units="physical")
    expected = planted_closure(tolerance) * R200 * MEGAPARSECS
    assert_allclose(table.closure_radius, [expected, np.nan], 1e-3)


def test_the_search_for_closure_has_two_ends(planted):
    def found(**options):
        return cl.stats.closure_radius(planted, **options | FIRST).closure_radius.item()

    radius = planted_closure(0.2) * R200 / 1000
    assert np.isnan(found(tolerance=0.2, max_radius=0.995 * radius))
    assert found(tolerance=0.2, max_radius=1.005 * radius) == pytest.approx(radius, 1e-3)
    assert found(tolerance=0.9) == pytest.approx(R200 / 10_000)


def test_a_limit_inside_the_scale_does_not_count_the_galaxy_as_closure(planted):
    def found(tolerance, limit):
        options = {"tolerance": tolerance, "max_radius": limit * R200 / 1000} | FIRST
        return cl.stats.closure_radius(planted, **options).closure_radius.item() * 1000 / R200

    assert np.isnan(found(0.2, 0.001))
    inside = planted_closure(0.6)
    assert np.isnan(found(0.6, 0.99 * inside))
    assert found(0.6, 1.01 * inside) == pytest.approx(inside, 1e-3)


def test_masses_and_closure_radii_of_a_real_run_equal_plain_sums(arepo, files):
    lake, radii = arepo.sel(snapshot=8), [0.5, 1, 3]
    masses = lake.apply(cl.stats.enclosed_masses, where=LARGE, radii=radii).compute()
    closure = lake.apply(cl.stats.closure_radius, where=LARGE).closure_radius.values
    box, kinds = lake.box(), {"gas": 0, "dm": 1, "stars": 4}
    wanted = 0.95 * box.cosmology("OmegaBaryon") / box.cosmology("Omega0")

    def within(name, center, radii):
        prefix = f"PartType{kinds[name]}/"
        distances = np.linalg.norm(files.offsets(center, files[prefix + "Coordinates"]), axis=1)
        mass = box.header.mass_table[1] if name == "dm" else files[prefix + "Masses"]
        return 1e10 * ((distances <= np.c_[radii]) * mass).sum(axis=1)

    for row, number in enumerate(files.above(5e11)):
        center, r200 = files["Group/GroupPos"][number], files["Group/Group_R_Crit200"][number]
        for name in kinds:
            assert_allclose(masses[name][row], within(name, center, r200 * np.array(radii)), 1e-6)
        steps = r200 * 10 ** (np.arange(-50, 100) / 50)
        gas, dark, stars = (within(name, center, steps) for name in kinds)
        is_closed = (gas + stars) >= wanted * (gas + stars + dark)
        first = 50 + is_closed[50:].argmax()
        while first and is_closed[first - 1]:
            first -= 1
        assert 0.99999 * steps[max(first - 1, 0)] <= 1000 * closure[row] <= 1.00001 * steps[first]
    assert_allclose(masses.matter.sel(r=1), masses.M200c, 0.03)
    assert len(cl.plot.profiles(masses, figure=Figure()).axes) == len(masses)


def test_a_twin_has_masses_but_no_closure_radius(tmp_path):
    shape = {"particles": 10, "box_size": 25, "products": ["snapshot", "subfind"], "pieces": 1}
    cl.synthetic.write_archive(tmp_path / "release", **shape)
    cl.ingest(tmp_path / "release", tmp_path / "lake", fields="mass")
    twins = cl.open_lake(tmp_path / "lake", cache=False).sel(z=0).nbody
    table = twins.apply(cl.stats.enclosed_masses, **FIRST).compute()
    assert_array_equal(table.matter, table.dm)
    assert table.dm.all() and not table.baryons.any()
    assert table.baryon_fraction_over_cosmic.isnull().all()
    assert np.isnan(twins.apply(cl.stats.closure_radius, **FIRST).closure_radius.values.item())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("enclosed_masses", {"species": "star"}, "Did you mean 'stars'"),
        ("enclosed_masses", {"radii": [2, 1]}, "rising order"),
        ("enclosed_masses", {"radii": 0}, "positive"),
        ("enclosed_masses", {"radii": 20}, "scale is from 0 to"),
        ("profiles", {"fields": "Temperature", "weight": "y*Masses"}, "part of a product"),
        ("profiles", {"fields": "Masses*bremsstrahlung", "weight": "sum"}, "part of a product"),
        ("closure_radius", {"tolerance": 5}, "such as 0.05"),
        ("closure_radius", {"max_radius": 13}, "max_radius is from 0 to 12.5"),
    ],
)
def test_bad_options_are_refused(planted, name, options, message):
    with pytest.raises(cl.UsageError, match=message):
        getattr(cl.stats, name)(planted, **options)
