"""Statistics from particles: against h5py and NumPy, planted answers and the CAMELS library."""

import itertools

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.kernels.reductions.histograms import add_weighted_pairs, make_bin_lookup
from camels_lake.synthetic.model.astrophysics import igm_state
from tests.helpers import known_membership
from tests.helpers.handmade_snapshots import (
    BOX,
    H,
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)
from tests.helpers.reference_statistics import temperature
from tests.helpers.small_lakes import (
    ingest_and_open,
    particle_reads,
    peer_answers,
    single_box_lake,
    thread_limit,
    write_run,
)

RUN = "IllustrisTNG/L10n24/CV/CV_0"
CRITICAL = 2.77536627e-8  # in code units
SFRD = cl.stats.star_formation_rate_density


@pytest.fixture(scope="module")
def arepo(shared_data, tmp_path_factory):
    """The shared Arepo run. With h = 0.72 and Omega_b = 0.055, no fiducial value can pass."""
    root = tmp_path_factory.mktemp("gas")
    products = ["snapshot", "subfind", "sfr"]
    cl.ingest(shared_data / "arepo", root, products=products, snapshot=[0, 4, 8], progress=False)
    return cl.open_lake(root, cache=False).sel(run="CV_0")


def plain_gas(shared_data, number=4):
    """Read a snapshot's gas with h5py, and add its temperature `T` and its overdensity `Delta`."""
    source = known_membership.read_pieces(
        shared_data / "arepo/Sims" / RUN, f"snapshot_{number:03d}*"
    )
    gas = {n[10:]: v.astype(float) for n, v in source.items() if n.startswith("PartType0/")}
    return gas | {"T": temperature(gas), "Delta": gas["Density"] / (CRITICAL * 0.055)}


def gas_at(overdensity, kelvin, baryons=0.049, **fields):
    """Return the particles of a box whose gas has these overdensities, temperatures and fields."""
    data = random_particles(gas=len(overdensity))
    gas = data["PartType0"]
    gas["Density"] = np.float32(np.asarray(overdensity) * CRITICAL * baryons)
    gas["InternalEnergy"] = np.ones(len(overdensity))
    gas["InternalEnergy"] = np.float32(kelvin / temperature(gas))
    gas |= {name: np.float32(values) for name, values in fields.items()}
    return data


def edges(result, dim):
    """Return all edges of a result's bins along a dimension."""
    return np.append(result[f"{dim}_low"], result[f"{dim}_high"][-1])


def write_log(root, a, rates, run="CV_0"):
    """Write a run's `sfr.txt` with these scale factors and star-formation rates."""
    path = run_folder(root, run) / "extra_files/sfr.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    zeros = np.zeros(len(a))
    np.savetxt(path, np.column_stack([a, zeros, rates, zeros + 7, zeros, zeros]))


def test_sfr_density_of_a_real_log_and_of_its_gas(arepo, shared_data):
    log = np.loadtxt(shared_data / "arepo/Sims" / RUN / "extra_files/sfr.txt")
    volume, curve = (10 / 0.72) ** 3, arepo.apply(SFRD)
    assert curve.dims == ("z",) and curve.source == "log" and curve.units == "Msun/yr/cMpc^3"
    expected = np.interp(np.linspace(0, 10, 10_000), 1 / log[::-1, 0] - 1, log[::-1, 2])
    np.testing.assert_allclose(curve, expected / volume, rtol=1e-12)
    points = arepo.sel(snapshot=[0, 4, 8]).apply(SFRD, source="gas")
    rates = [plain_gas(shared_data, n)["StarFormationRate"].sum() for n in (0, 4, 8)]
    np.testing.assert_allclose(points, np.array(rates) / volume, rtol=1e-12)
    logged = arepo.apply(SFRD, z=points.redshift.values[::-1])
    np.testing.assert_allclose(logged[::-1], points, rtol=0.05)  # its steps are at other times


def test_sfr_density_matches_the_camels_library_only_at_its_h(shared_data, release_root, lake_root):
    log = np.loadtxt(shared_data / "arepo/Sims" / RUN / "extra_files/sfr.txt")
    for run, h in (("SB35_0", 0.6711), ("SB35_1", 0.85)):
        write_log(release_root, log[:, 0], log[:, 2], run)
        write_snapshot(run_folder(release_root, run), header={"HubbleParam": h, "BoxSize": 1e4})
    actual = known_membership.ingest_and_open(release_root, lake_root).apply(SFRD)[:, ::11]
    library = peer_answers("camels_gas")
    np.testing.assert_allclose(actual.z, library["z"], rtol=1e-12)
    expected = np.outer([1, (0.85 / 0.6711) ** 3], library["sfr_density"])
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_sfr_density_of_a_lake_with_logs_alone(release_root, lake_root):
    z = np.array([6, 4, 3, 4, 3, 1.0])  # restarted once, and not run to the end
    write_log(release_root, 1 / (1 + z), [60, 99, 99, 40, 30, 10])
    write_parameter_table(release_root, {"CV_0": {"HubbleParam": 0.5, "seed": 1}})
    lake = known_membership.ingest_and_open(release_root, lake_root)
    actual = lake.apply(SFRD, z=[0.5, 1, 2.5, 3.5, 6, 7])
    np.testing.assert_allclose(actual * 50**3, [[np.nan, 10, 25, 35, 60, np.nan]], rtol=1e-12)
    assert lake.apply(SFRD).dims == ("run", "z") and lake.estimate(SFRD).bytes_to_read > 0
    with pytest.raises(cl.MissingDataError):
        lake.apply(SFRD, source="gas")


@pytest.mark.parametrize("products", ['"snapshot"', '["snapshot", "sfr"]'])
def test_a_job_keeps_the_sfr_density_that_a_query_asks_for(tmp_path, products):
    write_run(tmp_path, gas_at([1], 1e4, StarFormationRate=[2]))
    entry = f'[[statistics]]\nname = "{SFRD.id}"'
    job = f'source = "release"\nlake = "lake"\nproducts = {products}\nsettle_seconds = 0\n{entry}'
    (tmp_path / "job.toml").write_text(job)
    main(["ingest", "--job", str(tmp_path / "job.toml")], standalone_mode=False)
    assert cl.open_lake(tmp_path / "lake").estimate(SFRD).cached == 1


def test_sfr_density_without_any_h_is_refused(release_root, lake_root):
    write_log(release_root, [0.5, 1], [1, 2], "SB28_0")  # a set that varies h
    with pytest.raises(cl.MissingDataError, match="needs its size and h"):
        known_membership.ingest_and_open(release_root, lake_root).apply(SFRD).compute()


def test_sfr_density_of_a_lake_with_gas_alone(tmp_path):
    selection = single_box_lake(tmp_path, gas_at([1, 2, 3], 1e4, StarFormationRate=[0, 1.5, 2]))
    for actual in (selection.apply(SFRD), SFRD(selection.box())):
        assert actual.source == "gas" and float(actual) == pytest.approx(3.5 / (25 / H) ** 3)
    with pytest.raises(cl.MissingDataError, match="sfr"):
        selection.apply(SFRD, z=[1])
    with pytest.raises(cl.UsageError, match="one number a snapshot"):
        selection.apply(SFRD, source="gas", z=[1])


@pytest.mark.parametrize("number", [0, 4])
def test_ionisation_of_real_gas(arepo, shared_data, number):
    gas, actual = plain_gas(shared_data, number), arepo.apply(cl.stats.ionisation_history)
    lit, mass = gas["StarFormationRate"] == 0, gas["Masses"]
    ionised = (1 - gas["NeutralHydrogenAbundance"]) * lit
    expected = [
        np.average(ionised, weights=mass),
        np.average(ionised, weights=mass / gas["Density"]),
        np.average(gas["ElectronAbundance"] * lit, weights=mass),
    ]
    means = actual.sel(snapshot=number).to_dataarray()
    np.testing.assert_allclose(means, expected, rtol=1e-6)


def test_ionisation_worked_by_hand(tmp_path):
    fields = {
        "Masses": [1, 3, 4],
        "NeutralHydrogenAbundance": [0, 0.5, 0.25],
        "ElectronAbundance": [1.2, 0.4, 1],
        "StarFormationRate": [0, 0, 2],
    }
    selection = single_box_lake(
        tmp_path, gas_at([0.5, 3, 4], 1e4, **fields)
    )  # volumes of 2, 1 and 1
    for star_forming, expected in {
        "neutral": [2.5 / 8, 2.5 / 4, 2.4 / 8],
        "excluded": [2.5 / 4, 2.5 / 3, 2.4 / 4],
        "stored": [5.5 / 8, 3.25 / 4, 6.4 / 8],
    }.items():
        actual = selection.apply(cl.stats.ionisation_history, star_forming=star_forming)
        np.testing.assert_allclose(actual.to_dataarray(), expected, rtol=1e-6)


def test_phase_diagram_of_real_gas(arepo, shared_data):
    gas, actual = plain_gas(shared_data), arepo.sel(snapshot=4).apply(cl.stats.phase_diagram)
    bins = np.logspace(-3, 9, 241), np.logspace(0, 9, 181)
    assert actual.dims == ("Overdensity", "Temperature") and actual.units == "Msun/h"
    np.testing.assert_allclose(actual.Temperature, 10 ** np.arange(0.025, 9, 0.05))
    for kelvin in (gas["T"], peer_answers("camels_gas")["temperature"]):
        expected, *_ = np.histogram2d(gas["Delta"], kelvin, bins, weights=gas["Masses"] * 1e10)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert float(actual.sum()) == pytest.approx(gas["Masses"].sum() * 1e10)


def test_phase_diagram_of_other_fields_species_and_units(tmp_path):
    data = random_particles(gas=5, stars=500)
    selection, stars = single_box_lake(tmp_path, data), data["PartType4"]
    bins = np.linspace(-150, 150, 7), [0, 3, 10, 30]
    options = {"x": "Velocities[2]", "y": "Coordinates[0]", "x_bins": bins[0], "y_bins": bins[1]}
    options |= {"species": "stars", "units": "physical", "where": "Velocities[0] > 0"}
    actual = selection.apply(cl.stats.phase_diagram, **options)
    kept = (stars["GFM_StellarFormationTime"] > 0) & (stars["Velocities"][:, 0] > 0)
    values = stars["Velocities"][kept, 2] * 0.5**0.5, stars["Coordinates"][kept, 0] * 0.5e-3 / H
    expected, *_ = np.histogram2d(*values, bins, weights=stars["Masses"][kept] * (1e10 / H))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert actual.units == "Msun" and actual["Velocities[2]"].values[0] == -125
    counts = selection.apply(cl.stats.phase_diagram, weight=None, outside="nearest", **options)
    assert counts.sum() == kept.sum()
    actual.to_netcdf(tmp_path / "diagram.nc")
    xr.testing.assert_equal(xr.load_dataarray(tmp_path / "diagram.nc"), actual)


def test_values_outside_the_bins_are_dropped_or_go_to_the_nearest(tmp_path):
    data = gas_at([0, 0.5, 5, 50, 500, 5, 5], np.array([5, 50, 5, 1e3, 1e3, np.inf, np.nan]))
    selection = single_box_lake(tmp_path, data)
    options = {"x_bins": [1, 10, 100], "y_bins": [1, 10, 100], "weight": None}
    dropped = selection.apply(cl.stats.phase_diagram, **options)
    nearest = selection.apply(cl.stats.phase_diagram, outside="nearest", **options)
    assert dropped.values.tolist() == [[1, 0], [0, 0]]
    assert nearest.values.tolist() == [[2, 2], [0, 2]]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "bins",
    [np.logspace(-3, 9, 241), np.linspace(-1, 1, 65), np.linspace(24.9, 25, 99), [-1e60, 0, 1e-60]],
)
def test_binning_is_exact_at_every_edge(bins, dtype):
    with np.errstate(over="ignore"):
        on = np.array([*bins, 0, -0.0, np.inf, -np.inf], dtype)
    spread = np.random.default_rng(0).uniform(bins[0] if bins[0] > -9 else -9, bins[-1], 999)
    x = np.concatenate(
        [on, np.nextafter(on, np.inf), np.nextafter(on, -np.inf), spread], dtype=dtype
    )
    x, ruler = np.append(x, np.array([np.nan, -np.nan], dtype)), make_bin_lookup(np.asarray(bins))
    sums, weights = np.zeros([len(ruler.ends)] * 2), np.arange(len(x), dtype=dtype)
    add_weighted_pairs(sums, x, x, weights, ruler, ruler)
    x = x.astype(float)
    inside = [weights[(x >= a) & (x < b)].sum() for a, b in itertools.pairwise(bins)]
    inside[-1] += weights[x == bins[-1]].sum()
    outside = [weights[chosen].sum() for chosen in (x < bins[0], x > bins[-1], np.isnan(x))]
    np.testing.assert_array_equal(sums, np.diag([outside[0], *inside, *outside[1:]]))


def test_sums_over_many_blocks_do_not_depend_on_threads(tmp_path):
    rng, rows = np.random.default_rng(0), 1_200_000
    fields = {"Masses": rng.random(rows, "f4"), "Potential": rng.random(rows, "f4")}
    data = {"PartType0": {"Coordinates": rng.random((rows, 3), "f4") * 1e4} | fields}
    box, bins = single_box_lake(tmp_path, data).box(), np.linspace(0, 1, 9)
    actual = []
    for count in (1, 3):
        with thread_limit(count):
            options = {"x_bins": bins, "y_bins": bins, "units": "code"}
            actual.append(cl.stats.phase_diagram(box, *fields, **options).values)
    np.testing.assert_array_equal(*actual)
    expected, *_ = np.histogram2d(*fields.values(), bins, weights=fields["Masses"])
    np.testing.assert_allclose(actual[0], expected, rtol=1e-12)


@pytest.mark.parametrize(("window", "weight"), [((0, 100), None), ((1, 10), "Masses")])
def test_igm_of_real_gas(arepo, shared_data, window, weight):
    gas, options = plain_gas(shared_data), {"overdensity": window} if weight else {}
    kept = (gas["Delta"] > window[0]) & (gas["Delta"] < window[1]) & (gas["T"] < 1e5)
    x, y = np.log10(gas["Delta"][kept]), np.log10(gas["T"][kept])
    weights = gas[weight][kept] if weight else np.ones(len(x))
    slope, level = np.polyfit(x, y, 1, w=np.sqrt(weights))
    scatter = np.sqrt(np.average((y - level - slope * x) ** 2, weights=weights))
    actual = arepo.sel(snapshot=4).apply(cl.stats.igm_temperature, weight=weight, **options)
    expected = [10**level, 1 + slope, scatter, kept.sum()]
    np.testing.assert_allclose(actual.to_dataarray(), expected, rtol=1e-5)


def test_igm_recovers_a_planted_law_with_each_runs_baryons(tmp_path):
    density = np.r_[np.geomspace(0.05, 99, 200), 101, 1e4, 3]
    kelvin = np.r_[8e3 * density[:200] ** 0.5, 1e3, 1e4, 1.01e5]
    for run, baryons in (("SB35_0", 0.03), ("SB35_1", 0.068)):
        write_run(tmp_path, gas_at(density, kelvin, baryons), run, header={"OmegaBaryon": baryons})
    actual = ingest_and_open(tmp_path).apply(cl.stats.igm_temperature).compute()
    np.testing.assert_allclose([actual.T0, actual.gamma], [[8e3] * 2, [1.5] * 2], rtol=1e-5)
    assert (actual.cells == 200).all() and (actual.scatter < 1e-5).all()


def test_igm_recovers_the_law_of_a_synthetic_box(release_root, lake_root):
    fields = ["Masses", "Density", "InternalEnergy", "ElectronAbundance"]
    options = {"particles": 24, "products": "snapshot", "twins": False, "tracers": False}
    cl.synthetic.write_archive(release_root, runs="SB35_3", snapshots=32, fields=fields, **options)
    selection = known_membership.ingest_and_open(release_root, lake_root).sel(
        run="SB35_3", snapshot=32
    )
    actual, box = selection.apply(cl.stats.igm_temperature), selection.box()
    expected = igm_state(box.parameters, box.redshift)
    np.testing.assert_allclose([actual.T0, actual.gamma], expected, rtol=0.01)


@pytest.mark.parametrize(("density", "cells"), [([500, 600], 0), ([3, 600], 1), ([3] * 50, 50)])
def test_igm_is_nan_without_cells_of_different_densities(tmp_path, density, cells):
    selection = single_box_lake(tmp_path, gas_at(density, np.linspace(1e3, 1e4, len(density))))
    actual = selection.apply(cl.stats.igm_temperature).to_dataarray()
    np.testing.assert_array_equal(actual, [np.nan, np.nan, np.nan, cells])


@pytest.mark.parametrize(
    "options",
    [{}, {"members": False}, {"star_forming": "stored", "radius": "2 * SubhaloHalfmassRadType[4]"}],
)
def test_temperatures_of_real_subhalos(arepo, shared_data, options):
    gas = plain_gas(shared_data, 8)
    catalog = known_membership.read_pieces(shared_data / "arepo/FOF_Subfind" / RUN, "groups_008.*")
    radii, usable = catalog["Subhalo/SubhaloHalfmassRad"], gas["StarFormationRate"] == 0
    if "radius" in options:
        radii, usable = 2 * catalog["Subhalo/SubhaloHalfmassRadType"][:, 4], gas["Masses"] > 0
    expected = []
    for number, rows in enumerate(known_membership.reference_members({}, catalog, 0)["subhalo"]):
        rows = rows if options.get("members", True) else np.arange(len(usable))
        offsets = (gas["Coordinates"][rows] - catalog["Subhalo/SubhaloPos"][number] + 5e3) % 1e4
        rows = rows[(np.linalg.norm(offsets - 5e3, axis=1) <= radii[number]) & usable[rows]]
        mass = gas["Masses"][rows]
        mean = np.average(gas["T"][rows], weights=mass) if len(rows) else np.nan
        expected.append([mean, mass.sum() * 1e10, len(rows)])
    selection, (kelvin, _, cells) = arepo.sel(snapshot=8), np.transpose(expected)
    table = selection.apply(cl.stats.subhalo_temperatures, **options)
    np.testing.assert_allclose(table.to_dataarray().T, expected, rtol=1e-6)
    actual = selection.apply(cl.stats.subhalo_temperature_function, least_cells=2, **options)
    counts, _ = np.histogram(kelvin[cells >= 2], edges(actual, "Temperature"))
    np.testing.assert_allclose(actual, counts / 0.25 / 10**3)
    assert counts.sum() > 5


@pytest.mark.parametrize("shuffled", [False, True])
def test_planted_subhalo_temperatures(release_root, lake_root, shuffled):
    data, catalog = known_membership.small_box(shuffled=shuffled)
    gas, subhalos = data["PartType0"], catalog["Subhalo"]
    cell = (gas["ParticleIDs"] - np.uint64(2**56)).astype(int)
    owner = known_membership.SUBHALO[cell]
    # Cell 0 is too far out, and cell 1 forms stars. Both are hot, as is all gas of no subhalo.
    offsets = np.where(cell == 0, 31, 29)[:, None] * np.array([-0.6, 0.8, 0])
    gas["Coordinates"][owner >= 0] = ((subhalos["SubhaloPos"][owner] + offsets) % BOX)[owner >= 0]
    kelvin = np.where(cell < 2, 1e8, np.array([2e4, 2e4, 3e6, 5e5, 1e8])[owner])
    gas["InternalEnergy"] = np.float32(gas["InternalEnergy"] * kelvin / temperature(gas))
    gas["StarFormationRate"] = np.float32(cell == 1)
    subhalos["SubhaloHalfmassRad"] = np.float32([30, 30, 30, 28])
    known_membership.write_box(release_root, data, catalog)
    lake = known_membership.ingest_and_open(release_root, lake_root)
    table = lake.apply(cl.stats.subhalo_temperatures)
    np.testing.assert_allclose(table.Temperature, [2e4, 2e4, 3e6, np.nan], rtol=1e-6)
    assert table.cells.values.tolist() == [3, 3, 4, 0]
    some = lake.apply(cl.stats.subhalo_temperatures, where="SubhaloGrNr == 1")
    assert some.id.values.tolist() == [2] and some.Temperature.values == pytest.approx([3e6])
    actual = lake.apply(cl.stats.subhalo_temperature_function, bins=[1e4, 1e5, 1e7])
    np.testing.assert_allclose(actual.squeeze() * 25**3, [2, 0.5])


def test_boxes_without_gas_or_subhalos(arepo):
    twin, early = arepo.nbody.sel(snapshot=4), arepo.sel(snapshot=0)
    assert twin.apply(SFRD) == 0 and not twin.apply(cl.stats.phase_diagram).any()
    assert twin.apply(cl.stats.ionisation_history).to_dataarray().isnull().all()
    assert twin.apply(cl.stats.igm_temperature).T0.isnull()
    assert twin.apply(cl.stats.subhalo_temperatures).Temperature.isnull().all()
    assert early.apply(cl.stats.subhalo_temperatures).sizes["row"] == 0
    assert not early.apply(cl.stats.subhalo_temperature_function).any()


@pytest.mark.parametrize(
    "name", ["phase_diagram", "igm_temperature", "ionisation_history", SFRD.id]
)
def test_gas_statistics_are_lazy_cached_and_labelled(tmp_path, name):
    fields = {"NeutralHydrogenAbundance": [0, 1], "StarFormationRate": [0, 1]}
    selection, statistic = (
        single_box_lake(tmp_path, gas_at([1, 2], 1e4, **fields), cache=True),
        getattr(cl.stats, name),
    )
    with particle_reads() as reads:
        assert selection.estimate(statistic).bytes_to_read > 0
        result = selection.apply(statistic)
        combined = result - selection.apply(statistic)
        assert not reads and not any(coord.chunks for coord in combined.coords.values())
        first = result.compute()
        assert reads
        reads.clear()
        xr.testing.assert_identical(selection.apply(statistic).compute(), first)
        assert not reads
    arrays = first.values() if isinstance(first, xr.Dataset) else [first]
    assert all(array.units and array.long_name for array in arrays)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("phase_diagram", {"x": "Density"}, "no usual bins"),
        ("phase_diagram", {"x": "Temperature"}, "two different"),
        ("phase_diagram", {"x": "Temprature"}, "Did you mean 'Temperature'"),
        ("phase_diagram", {"x": "Velocities", "x_bins": [0, 1]}, "several components"),
        ("phase_diagram", {"x_bins": 0}, "x_bins"),
        ("phase_diagram", {"x": "Density", "x_bins": 100}, "no usual bins"),
        ("phase_diagram", {"y_bins": [2, 1]}, "rising order"),
        ("phase_diagram", {"where": "Masses"}, "condition"),
        ("phase_diagram", {"outside": "clip"}, "Unknown outside"),
        ("igm_temperature", {"overdensity": (-1, 1)}, "not logarithms"),
        ("igm_temperature", {"weight": "Velocities[0]"}, "negative"),
        ("ionisation_history", {"star_forming": False}, "Unknown treatment"),
        (SFRD.id, {"source": "stars"}, "Unknown source"),
        ("subhalo_temperature_function", {"bins": [0, 1]}, "in K"),
        ("subhalo_temperatures", {"radius": "SubhaloMass"}, "one length"),
    ],
)
def test_bad_options_are_refused(arepo, name, options, message):
    with pytest.raises(cl.UsageError, match=message):
        arepo.sel(snapshot=4).apply(getattr(cl.stats, name), **options).compute()


def test_picture_of_a_phase_diagram(arepo):
    diagrams = arepo.apply(cl.stats.phase_diagram)
    diagram, (ax, other) = diagrams.sel(snapshot=[4]).compute(), cl.plot.new_figure(2).axes
    cl.plot.phase_diagram(diagram, ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_array().filled(0), diagram[0].T)
    assert (ax.get_xscale(), ax.get_ylabel()) == ("log", "gas temperature [K]")
    filled = diagram.Overdensity[diagram.any(["snapshot", "Temperature"])]
    assert 1e-3 < ax.get_xlim()[0] < filled.min() < filled.max() < ax.get_xlim()[1] < 1e9
    assert cl.plot.phase_diagram(0 * diagram, ax=other).get_ylim() == pytest.approx((1, 1e9))
    for wrong, message in (
        (diagrams, "3 along snapshot"),
        (diagram.sum("Temperature"), "two fields"),
    ):
        with pytest.raises(cl.UsageError, match=message):
            cl.plot.phase_diagram(wrong)


def test_a_number_of_bins_divides_the_usual_range(arepo):
    box = arepo.sel(snapshot=8).box()
    fine, coarse = (cl.stats.phase_diagram(box, y_bins=bins) for bins in (None, 9))
    np.testing.assert_allclose(coarse.Temperature_low, 10.0 ** np.arange(9))
    np.testing.assert_allclose(coarse, fine.coarsen(Temperature=20).sum())
