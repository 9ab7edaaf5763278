"""Aperture sums, Y and radial profiles."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.errors import MissingDataError, UsageError
from tests.helpers import halo_gas
from tests.helpers.halo_gas import (
    CENTER,
    EDGE,
    ELECTRONS,
    GAS_MASS,
    KELVIN,
    MEGAPARSECS,
    R200,
    isothermal_gas,
    planted_y,
    write_galaxy_cluster,
)
from tests.helpers.handmade_snapshots import H
from tests.helpers.reference_statistics import BOLTZMANN, KILOPARSEC, PROTON, SUN
from tests.helpers.small_lakes import ingest_and_open, particle_reads, peer_answers, thread_limit

arepo, files = halo_gas.arepo, halo_gas.files

LARGE = "Group_M_Crit200 > 5e11"
FIRST = {"top": 1, "by": "Group_M_Crit200"}
BINS = np.array([0.1, 0.2, 0.5, 1, 1.7, 2.5])


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A lake with one isothermal cluster, which straddles two faces of the box."""
    root = tmp_path_factory.mktemp("planted")
    write_galaxy_cluster(root, isothermal_gas())
    return ingest_and_open(root)


def spheres(files, ids, radius="Group/Group_R_Crit200"):
    """Yield, for each halo, a mask of the gas within its radius."""
    for number in ids:
        yield (
            np.linalg.norm(files.offsets(files["Group/GroupPos"][number]), axis=1)
            <= files[radius][number]
        )


@pytest.mark.parametrize("star_forming", ["neutral", "excluded", "stored"])
def test_y_equals_a_plain_sum(arepo, files, star_forming):
    table = arepo.sel(snapshot=8).apply(cl.stats.compton_y, where=LARGE, star_forming=star_forming)
    ids, forming = files.above(5e11), files["StarFormationRate"] > 0
    terms = files.compton * (~forming | (star_forming == "stored")) / (1000 * KILOPARSEC) ** 2
    assert len(ids) > 3 and forming[next(spheres(files, ids))].any()
    assert_array_equal(table.id, ids)
    assert_allclose(table.Y, [terms[inside].sum() for inside in spheres(files, ids)], 1e-6)
    assert_allclose(table.M200c, 1e10 * files["Group/Group_M_Crit200"][ids], 1e-6)
    assert_allclose(table.R200c, files["Group/Group_R_Crit200"][ids] / 1000, 1e-6)
    assert table.Y.star_forming == star_forming and table.Y.units == "Mpc^2"
    physical = cl.stats.compton_y(
        arepo.sel(snapshot=8).box(), catalog=table, star_forming=star_forming, units="physical"
    )
    assert_allclose(physical.Y, table.Y, 1e-6)
    assert_allclose(physical.M200c, table.M200c / files.h, 1e-6)


def test_all_matter_within_r200c_is_subfinds_m200c(arepo):
    table = arepo.sel(snapshot=8).apply(cl.stats.aperture_sum, species="matter", where=LARGE)
    assert_allclose(table.total, table.M200c, 0.03)


def test_sums_match_the_camels_library(arepo):
    box, peer = arepo.sel(snapshot=8).box(), peer_answers("camels_spheres")
    halos = box.catalog("halos", "GroupPos", "Group_R_TopHat200 > 0")
    halos = halos.isel(row=abs(halos.GroupPos.values[:, 0] - peer["x"][:, None]).argmin(axis=1))

    def total(*arguments, **options):
        options |= {"catalog": halos, "radius": "Group_R_TopHat200"}
        return cl.stats.aperture_sum(box, *arguments, **options).total

    for species in ("gas", "dm", "stars"):
        assert_allclose(total("Masses", species), peer[species], 1e-5)
    heat, mass = (total(f, only="StarFormationRate <= 0") for f in ("Masses*Temperature", "Masses"))
    assert_allclose((heat / mass).fillna(0), peer["temperature"], 1e-5)


def test_products_conditions_cylinders_and_members(arepo, files):
    box, ids = arepo.sel(snapshot=8).box(), files.above(5e11)
    options = {"where": LARGE, "radius": 0.5, "depth": box.size, "axis": "y"}
    table = cl.stats.aperture_sum(box, "Masses*Velocities[2]", only="Temperature > 1e5", **options)
    terms = 1e10 * files["Masses"] * files["Velocities"][:, 2] * files.a**0.5 * (files.kelvin > 1e5)
    across = (files.offsets(center)[:, [0, 2]] for center in files["Group/GroupPos"][ids])
    assert_allclose(table.total, [terms[np.hypot(*xz.T) <= 500].sum() for xz in across], 1e-5)
    own = cl.stats.aperture_sum(box, kind="subhalos", radius=4, members=True)
    assert_allclose(own.total, 1e10 * files["Subhalo/SubhaloMassType"][:, 0], 1e-5)


@pytest.mark.parametrize(
    ("center", "depth", "star_forming"),
    [
        ("peak", None, "neutral"),
        ("peak", "sphere", "neutral"),
        ("position", 6.0, "excluded"),
        ("peak", 0.2, "stored"),
    ],
)
def test_profiles_equal_plain_histograms(arepo, files, center, depth, star_forming):
    options = {"center": center, "depth": depth, "star_forming": star_forming}
    options |= {"peak_within": 0.4} if center == "peak" else {}
    table = (
        arepo.sel(snapshot=8).apply(cl.stats.profiles, where=LARGE, axis="x", **options).compute()
    )
    assert list(table) == ["density", "temperature", "pressure", "y", "bremsstrahlung"]
    assert "GFM_Metallicity" in table.left_out
    idle, kelvin = files["StarFormationRate"] <= 0, files.kelvin
    mass, shining = (
        files["Masses"] * (idle | (star_forming != "excluded")),
        idle | (star_forming == "stored"),
    )
    volume, kev = files["Masses"] / files["Density"], kelvin * BOLTZMANN / 1.602176634e-9
    rate = 1.426e-27 * 1.2 * 1.3156 * kelvin**0.5 * (np.exp(-0.5 / kev) - np.exp(-2 / kev))
    power = rate * files["ElectronAbundance"] * files.hydrogen**2 / (volume * files.kiloparsec**3)
    for row, number in enumerate(files.above(5e11)):
        middle, r200 = files["Group/GroupPos"][number], files["Group/Group_R_Crit200"][number]
        near = np.flatnonzero(np.linalg.norm(files.offsets(middle), axis=1) <= 0.4 * r200)
        if center == "peak" and len(near):
            middle = files["Coordinates"][near[files["Density"][near].argmax()]]
        offsets, edges = files.offsets(middle), r200 * np.geomspace(0.01, 2.5, 41)
        r, flat = np.linalg.norm(offsets, axis=1), np.hypot(*offsets[:, 1:].T)
        if depth == "sphere":
            seen = shining & (r <= edges[-1])
        else:
            seen = shining & (abs(offsets[:, 0]) <= (5 * r200 if depth is None else 500 * depth))

        def summed(radii, terms, edges=edges):
            return np.bincount(np.digitize(radii, edges), terms, 42)[1:-1]

        areas = np.pi * np.diff(edges**2) * files.kiloparsec**2
        with np.errstate(invalid="ignore"):
            thermal = summed(r, 2 / 3 * mass * files["InternalEnergy"])
            expected = {
                "density": 1e19 * summed(r, mass) / (4 / 3 * np.pi * np.diff(edges**3)),
                "temperature": summed(r, mass * kelvin) / summed(r, mass),
                "pressure": 1e19 * thermal / summed(r, volume * (mass > 0)),
                "y": summed(flat, files.compton * seen) / areas,
                "bremsstrahlung": summed(flat, power * seen) / areas * KILOPARSEC**2,
            }
        assert_allclose(table.center[row], middle / 1000, 1e-6)
        for name, values in expected.items():
            assert_allclose(table[name][row], values, 3e-5, 1e-12 * np.nanmax(values), err_msg=name)
    assert_array_equal(table.density == 0, table.temperature.isnull())
    assert (table.density == 0).any()


def test_y_of_an_isothermal_sphere(planted):
    table = planted.apply(cl.stats.compton_y)
    assert_allclose(table.Y, [planted_y() * R200 / EDGE, np.nan], 1e-5)


def test_profiles_of_an_isothermal_sphere(planted):
    table = planted.apply(cl.stats.profiles, bins=BINS, units="physical").compute()
    assert table.isel(row=1).to_dataarray().isnull().all()
    table, edges = table.isel(row=0), BINS * R200 * MEGAPARSECS
    shells = 1e10 * GAS_MASS / H * np.diff(BINS) / 2.5
    assert_allclose(table.density, shells / (4 / 3 * np.pi * np.diff(edges**3)), 1e-3)
    assert_allclose(table.temperature, KELVIN, 1e-6)
    assert_allclose(table.metallicity, 0.004, 1e-6)
    x = BINS / 2.5
    in_cylinder = 1 - np.sqrt(1 - x**2) + x * np.arccos(x)
    assert_allclose(table.y, planted_y() * np.diff(in_cylinder) / (np.pi * np.diff(edges**2)), 5e-3)
    assert table.density.units == "Msun/Mpc^3" and table.r.units == "R200c"


def test_the_peak_is_found_beside_the_catalogs_position(tmp_path):
    write_galaxy_cluster(tmp_path, isothermal_gas(2000), center=CENTER + 30)
    box = ingest_and_open(tmp_path).box()
    assert_allclose(cl.stats.profiles(box, "density", **FIRST).center[0], CENTER / 1000, atol=1e-3)


def test_a_subhalo_is_not_centred_on_another_galaxy(arepo, files):
    table = cl.stats.profiles(
        arepo.sel(snapshot=8).box(), "density", kind="subhalos", peak_within=1, bins=1
    )
    moved = np.linalg.norm(files.offsets(files["Subhalo/SubhaloPos"], 1000 * table.center), axis=1)
    assert moved.max() > 1 and (moved <= files["Subhalo/SubhaloHalfmassRad"] + 0.01).all()
    assert_allclose([table.r_low, table.r_high], [[0.01], [2.5]])


@pytest.mark.parametrize("poorer", ["CV_0", "CV_1"])
def test_boxes_that_allow_different_profiles_are_refused_together(tmp_path, poorer):
    for run in ("CV_0", "CV_1"):
        data = isothermal_gas(500)
        if run == poorer:
            del data["PartType0"]["GFM_Metallicity"]
        write_galaxy_cluster(tmp_path, data, run)
    lake = ingest_and_open(tmp_path)
    with pytest.raises(UsageError, match="alike in metallicity"):
        lake.apply(cl.stats.profiles, errors="nan")
    assert lake.apply(cl.stats.profiles, fields="y").sizes["row"] == 4


def test_a_catalog_of_runs_that_share_a_twin_gives_its_rows(tmp_path):
    runs = ["1P_p1_0", "1P_p1_1", "1P_p3_1"]
    products = ["snapshot", "subfind"]
    cl.synthetic.write_archive(
        tmp_path / "release", runs=runs, particles=12, box_size=25, products=products, pieces=1
    )
    cl.ingest(tmp_path / "release", tmp_path / "lake", fields="mass")
    twins = cl.open_lake(tmp_path / "lake", cache=False).sel(z=0).nbody
    halos = twins.catalog("halos", "Group_M_Crit200", "1 <= id <= 2").isel(row=[1, 0, 3, 5, 4])
    table = twins.apply(cl.stats.aperture_sum, species="dm", catalog=halos)
    assert table.run.values.tolist() == [runs[n] for n in (0, 0, 1, 2, 2)]
    assert table.id.values.tolist() == [2, 1, 2, 2, 1]
    assert_allclose(table.total, halos.Group_M_Crit200, 0.1)
    sharer, own = twins.sel(run="1P_p3_1"), halos.isel(row=[3, 4])
    direct = cl.stats.aperture_sum(sharer.box(), species="dm", catalog=own)
    assert_array_equal(direct.total, table.total[3:])
    dark = sharer.apply(cl.stats.profiles, species="dm", catalog=own)
    assert dark.id.values.tolist() == [2, 1] and dark.centered_on == "the catalog's position"
    with pytest.raises(UsageError, match="1P_p1_0 and 1P_p3_1 share an N-body twin"):
        twins.apply(cl.stats.aperture_sum, species="dm", catalog=halos.isel(row=slice(3)))


def test_any_field_with_a_stated_weighting(planted):
    options = {"bins": [0.5, 1], "scale": 1, "center": "position"} | FIRST
    mean = cl.stats.profiles(planted.box(), "Density", weight="Volume", **options)
    both = cl.stats.profiles(planted.box(), ["density", "Masses"], weight="sum", **options)
    assert_allclose(mean.Density, both.density, 1e-3)
    assert_array_equal(both.Masses, both.density)
    assert mean.r.units == "cMpc/h" and mean.Density.attrs["weight"] == "Volume"


def emissivity(values, **coords):
    """Return a table of emissivities, from values in units of 1e-23 erg cm^3/s."""
    return xr.DataArray(np.array(values) * 1e-23, coords, list(coords))


@pytest.mark.parametrize(
    ("table", "rate"),
    [
        (emissivity([3, 1], temperature=[2e8, 2e6]), 2),
        (emissivity([[1, 3], [6, 8]], metallicity=[0, 0.01], temperature=[2e6, 2e8]), 4),
        (emissivity([[1, 3], [6, 8]], temperature=[1e5, 1e6], metallicity=[0, 0.001]), 8),
        (emissivity([1, 3], temperature=[1e8, 1e9]), 0),
    ],
)
def test_a_table_of_emissivities_is_interpolated_and_clamped(planted, table, rate):
    options = {"bins": [0, 2.5], "center": "position"} | FIRST
    result = cl.stats.profiles(planted.box(), "xray", emissivity=table, **options)
    gas, centimetres = isothermal_gas()["PartType0"], MEGAPARSECS * 1000 * KILOPARSEC
    atoms = 0.76 * 1e10 * SUN / H / PROTON
    measure = ELECTRONS * atoms**2 * gas["Masses"].astype(float) @ gas["Density"] / centimetres**3
    area = np.pi * (EDGE * MEGAPARSECS * 1000) ** 2
    assert_allclose(result.xray, rate * 1e-23 * measure / area, 1e-5)
    assert (
        result.xray.emissivity.startswith("table") and "bremsstrahlung" not in result.xray.long_name
    )


def test_results_are_cached_by_the_tables_values(tmp_path):
    write_galaxy_cluster(tmp_path, isothermal_gas(500))
    lake = ingest_and_open(tmp_path, cache=None)

    def brightness(level):
        table = emissivity([level, level], temperature=[1e5, 1e9])
        return lake.apply(cl.stats.profiles, fields="xray", emissivity=table, **FIRST).xray.values

    first = brightness(1)
    with particle_reads() as reads:
        assert_array_equal(brightness(1), first)
    assert not reads and first.any()
    assert_allclose(brightness(2), 2 * first)


def test_threads_change_no_digit(planted):
    with thread_limit(1):
        alone = cl.stats.profiles(planted.box())
    xr.testing.assert_identical(alone, cl.stats.profiles(planted.box()))


@pytest.mark.parametrize(
    "name", ["aperture_sum", "compton_y", "profiles", "enclosed_masses", "closure_radius"]
)
def test_boxes_without_such_halos_give_no_rows(arepo, files, name, tmp_path):
    statistic = getattr(cl.stats, name)
    table = arepo.apply(statistic, where=LARGE)
    assert table.snapshot.values.tolist() == [8] * len(files.above(5e11))
    assert not arepo.apply(statistic, where="Group_M_Crit200 > 1e16").compute().sizes["row"]
    table.to_netcdf(tmp_path / "table.nc")


def test_a_missing_input_is_named(tmp_path):
    write_galaxy_cluster(tmp_path, isothermal_gas(500))
    box = ingest_and_open(tmp_path, "mass").box()
    with pytest.raises(MissingDataError, match=r'--fields Density.*center="position"'):
        cl.stats.profiles(box)
    with pytest.raises(MissingDataError, match="InternalEnergy"):
        cl.stats.profiles(box, "temperature", center="position")
    with pytest.raises(MissingDataError, match="ElectronAbundance"):
        cl.stats.compton_y(box)
    assert list(cl.stats.profiles(box, center="position")) == ["density"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "temprature"}, "Did you mean 'temperature'"),
        ({"fields": "density", "weight": "Volume"}, "its own weighting"),
        ({"fields": "y", "species": "dm"}, "profile of dm"),
        ({"scale": 800}, "from 0 to 5 cMpc/h"),
        ({"scale": "Group_M_Crit200"}, "one length"),
        ({"depth": -1}, "positive number"),
        ({"bins": [-1, 1]}, "0 or above"),
        ({"kind": "rockstar"}, "halos, subhalos"),
        ({"emissivity": "apec"}, "DataArray"),
        ({"fields": "xray"}, 'needs a table.*ask for "bremsstrahlung"'),
        ({"fields": "Temperature", "weight": "xray"}, "needs a table"),
        ({"fields": "Speed", "weight": "y", "species": "dm"}, "for the gas"),
        ({"fields": "bremsstrahlung", "emissivity": "apec.h5"}, "emissivity= has no effect"),
        ({"solar_metallicity": 0.02}, "solar_metallicity= has no effect"),
        ({"projected": "yes"}, "projected"),
        ({"emissivity": emissivity([1, 2], temperature=[0.1, 10])}, "not in keV"),
        ({"emissivity": emissivity([1, np.nan], temperature=[1e5, 1e9])}, "finite"),
        ({"emissivity": emissivity(np.eye(2), temperature=[1, 1e9], metallicity=[0, 1])}, "Sun"),
        ({"emissivity": emissivity([1, 2], temperature=[1e5, 1e9]), "band": (1, 2)}, "its own"),
    ],
)
def test_bad_options_are_refused(planted, options, message):
    with pytest.raises(UsageError, match=message):
        planted.apply(cl.stats.profiles, **options)


def test_the_picture_shows_each_profiles_median(arepo):
    table = arepo.apply(cl.stats.profiles, fields=["density", "y"], where=LARGE).compute()
    tables = table, table.isel(row=[])
    figure = cl.plot.profiles(*tables, names=["all", "none"], figure=Figure())
    for ax, name in zip(figure.axes, table, strict=True):
        [line] = ax.lines
        assert_allclose(line.get_ydata(), np.median(table[name], axis=0))
