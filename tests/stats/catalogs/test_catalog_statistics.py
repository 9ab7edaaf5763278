"""Mass functions and relations: against plain NumPy, the CAMELS library and planted answers."""

import pickle
from pathlib import Path

import dask
import h5py
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.stats import binned_statistic

import camels_lake as cl
from camels_lake import stats
from camels_lake.kernels.reductions.histograms import add_counts
from camels_lake.store.tables.table_stack import FieldReader
from tests.helpers.handmade_galaxies import FIDUCIAL, random_galaxies
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import BOX, A, write_parameter_table
from tests.helpers.small_lakes import ingest_and_open, peer_answers

SIZE = BOX / 1000
RUN = "L10n24/CV/CV_0"
STELLAR_EDGES, REDUCED_EDGES = np.geomspace(1e9, 5e11, 11), np.geomspace(1e10, 1e14, 31)
OTHER = {"Omega0": 0.42, "OmegaLambda": 0.58, "HubbleParam": 0.81}


def lake_with(root, data, cosmology=FIDUCIAL, baryons=0.049, **open_options):
    """Write and ingest one run with this catalog and cosmology, and return its selection."""
    folder = product_folder(root / "release", "FOF_Subfind", "SB35_0")
    write_catalog(folder, data, header=cosmology)
    row = {n: cosmology[n] for n in ("Omega0", "HubbleParam")} | {"OmegaBaryon": baryons, "seed": 1}
    write_parameter_table(root / "release", {"SB35_0": row})
    return ingest_and_open(root, **open_options).sel(run="SB35_0")


@pytest.fixture(scope="module")
def fiducial(tmp_path_factory):
    """A run of synthetic galaxies in the cosmology that the CAMELS library assumes."""
    return lake_with(tmp_path_factory.mktemp("fiducial"), random_galaxies())


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The same galaxies in a run with another Omega0, OmegaBaryon and h."""
    return lake_with(tmp_path_factory.mktemp("other"), random_galaxies(), OTHER, 0.061)


@pytest.fixture(scope="module")
def arepo(shared_data, tmp_path_factory):
    """The catalogs and trees of the shared Arepo run."""
    root = tmp_path_factory.mktemp("arepo")
    products = ["subfind", "rockstar", "sublink", "consistent_trees"]
    cl.ingest(shared_data / "arepo", root, products=products)
    return cl.open_lake(root, cache=False).sel(run="CV_0")


def plain_catalog(shared_data, number, suite="IllustrisTNG"):
    """Read a Subfind catalog with h5py, and return every field in float64, and the header."""
    folder, fields = shared_data / "arepo/FOF_Subfind" / suite / RUN, {}
    for path in sorted(folder.rglob(f"groups_{number:03d}*.hdf5")):
        with h5py.File(path) as file:
            header = dict(file["Header"].attrs)
            for name, values in (*file["Group"].items(), *file["Subhalo"].items()):
                fields.setdefault(name, []).append(values[:])
    return {name: np.concatenate(parts).astype(float) for name, parts in fields.items()}, header


def assert_relation(result, x, y, edges, summary="median", rtol=1e-5):
    """Assert that a relation has the counts and values that SciPy finds for `y` in bins of `x`."""
    counts = np.histogram(x, edges)[0]
    assert counts.sum() > 2
    assert_array_equal(result.counts, counts)
    assert_allclose(
        result.value, binned_statistic(x, y, summary, edges).statistic, rtol, 1e-10 * np.max(y)
    )


def concentration_from(ratio):
    """Return the NFW concentration for a ratio (Vmax / V200)^2, by finding a root."""

    def shape(c):
        return c / (np.log(1 + c) - c / (1 + c))

    return (
        brentq(lambda c: shape(c) / shape(2.16258) - ratio, 2.16258, 1e5) if ratio > 1 else 2.16258
    )


def overdensity(positions, size, rank, reference=np.median):
    """Return 1 + delta of each position, from the periodic distances between all pairs."""
    offsets = (positions[:, None] - positions + size / 2) % size - size / 2
    density = rank / (4 / 3 * np.pi * np.sort(np.linalg.norm(offsets, axis=2))[:, rank] ** 3)
    return density / reference(density)


@pytest.mark.parametrize("name", ["halo_mass_function", "stellar_mass_function"])
def test_mass_functions_match_the_camels_library(fiducial, name):
    *_, centres, expected = peer_answers("camels_library")[name]
    result = fiducial.apply(getattr(stats, name))
    assert_allclose(result[result.dims[0]], centres, 1e-12)
    assert_allclose(result, expected, 1e-12)


@pytest.mark.parametrize(
    "name",
    [
        "baryon_fraction",
        "galaxy_size",
        "black_hole_mass",
        "star_formation_rate",
        "circular_velocity",
    ],
)
def test_means_match_the_camels_library_except_that_an_empty_bin_is_nan(fiducial, name):
    centres, expected, *counts = peer_answers("camels_library")[name]
    result = fiducial.apply(getattr(stats, name), summary="mean").compute()
    assert_allclose(result[result.value.dims[0]], centres, 1e-12)
    assert_allclose(result.value.fillna(0) * (1000 if name == "galaxy_size" else 1), expected, 1e-4)
    assert_array_equal(result.value.isnull(), expected == 0)
    assert all(np.array_equal(result.counts, count) for count in counts)


def test_the_runs_own_cosmology_is_used_and_not_the_librarys_constants(other):
    groups, subhalos = random_galaxies().values()
    groups = {n: v[groups["GroupLenType"][:, 1] > 50].astype(float) for n, v in groups.items()}
    share = groups["GroupMassType"][:, [0, 4, 5]].sum(axis=1) / groups["GroupMass"] / (0.061 / 0.42)
    reduced = groups["GroupMass"] * 1e10 / 0.42
    assert_relation(other.apply(stats.baryon_fraction), reduced, share, REDUCED_EDGES)
    counts = np.histogram(reduced, REDUCED_EDGES)[0]
    assert_allclose(
        other.apply(stats.halo_mass_function), counts / np.diff(REDUCED_EDGES) / 0.42 / SIZE**3
    )

    stars = subhalos["SubhaloMassType"][:, 4].astype(float) * 1e10 / 0.81
    result = other.apply(stats.stellar_mass_function, units="physical", per_dex=True)
    expected = np.histogram(stars, STELLAR_EDGES)[0] / (np.log10(500) / 10) / (SIZE / 0.81) ** 3
    assert_allclose(result, expected)
    assert (result.units, result.mass.units) == ("cMpc^-3 dex^-1", "Msun")
    sizes = subhalos["SubhaloHalfmassRadType"][:, 4] / 1000 * A / 0.81
    assert_relation(other.apply(stats.galaxy_size, units="physical"), stars, sizes, STELLAR_EDGES)


def test_metallicity_leaves_out_galaxies_without_gas(other):
    subhalos = random_galaxies()["Subhalo"]
    metals, stars = subhalos["SubhaloGasMetallicity"], subhalos["SubhaloMassType"][:, 4] * 1e10
    result = other.apply(stats.gas_metallicity)
    assert_relation(result, stars[metals > 0], metals[metals > 0], STELLAR_EDGES)


def test_percentiles_of_an_expression_in_linear_bins(other):
    subhalos = {name: values.astype(float) for name, values in random_galaxies()["Subhalo"].items()}
    x, y = np.log10(subhalos["SubhaloVmax"]), subhalos["SubhaloSFR"] / subhalos["SubhaloVmax"]
    options = {"kind": "subhalos", "x": "log10(SubhaloVmax)", "y": "SubhaloSFR / SubhaloVmax"}
    options |= {"bins": 6, "limits": [-0.5, 2.5], "log": False, "where": "is_central"}
    result = other.apply(stats.relation, **options, summary=[40, 84]).compute()
    assert result.value.dims == ("x", "percentile")
    for rank in (40, 84):
        one, edges = result.sel(percentile=rank, drop=True), np.linspace(-0.5, 2.5, 7)
        assert_relation(
            one, x[::2], y[::2], edges, lambda v, r=rank: np.percentile(v, r) if len(v) else np.nan
        )
    assert_array_equal(other.apply(stats.relation, **options, summary=84).value, one.value)


def test_an_infinite_vmax_is_left_out_but_the_logarithm_of_zero_counts(tmp_path):
    data = random_galaxies()
    subhalos = data["Subhalo"]
    subhalos["SubhaloVmax"][::3] = np.inf
    lake, finite = lake_with(tmp_path, data), np.isfinite(subhalos["SubhaloVmax"])
    stars, speeds = subhalos["SubhaloMassType"][finite, 4] * 1e10, subhalos["SubhaloVmax"][finite]
    result = lake.apply(stats.circular_velocity, summary="mean")
    assert_relation(result, stars, speeds, STELLAR_EDGES, "mean")
    rates = lake.apply(stats.star_formation_rate)
    logarithms = lake.apply(stats.star_formation_rate, y="log10(SubhaloSFR)")
    assert_array_equal(logarithms.counts, rates.counts)
    assert_allclose(10**logarithms.value, rates.value, 0.02)


@pytest.mark.parametrize("suite", ["IllustrisTNG", "IllustrisTNG_DM"])
def test_halos_of_real_files(arepo, shared_data, suite):
    fields, header = plain_catalog(shared_data, 8, suite)
    lake = (arepo if suite == "IllustrisTNG" else arepo.nbody).sel(snapshot=8)
    assert header["Time"] < 0.9
    edges = REDUCED_EDGES * header["Omega0"]
    counts = np.histogram(fields["GroupMass"][fields["GroupLenType"][:, 1] > 50] * 1e10, edges)[0]
    assert counts.any()
    assert_allclose(lake.apply(stats.halo_mass_function), counts / np.diff(edges) / 10**3)

    hosts = (fields["GroupFirstSub"] >= 0) & (fields["Group_M_Crit200"] > 0)
    centrals, edges = fields["GroupFirstSub"][hosts].astype(int), np.geomspace(1e11, 1e15, 17)
    mass, radius = fields["Group_M_Crit200"][hosts] * 1e10, fields["Group_R_Crit200"][hosts]
    ratios = fields["SubhaloVmax"][centrals] ** 2 / (4.30091e-6 * mass / (radius * header["Time"]))
    expected = list(map(concentration_from, ratios))
    assert_relation(lake.apply(stats.concentration_mass), mass, expected, edges, rtol=2e-3)
    expected = 2.16258 * radius / fields["SubhaloVmaxRad"][centrals]
    assert_relation(lake.apply(stats.concentration_mass, estimator="radius"), mass, expected, edges)


def test_galaxies_of_real_files(arepo, shared_data):
    (fields, header), lake = plain_catalog(shared_data, 8), arepo.sel(snapshot=8)
    stars = fields["SubhaloMassType"][:, 4] * 1e10
    expected = np.histogram(stars, STELLAR_EDGES)[0] / np.diff(STELLAR_EDGES) / 10**3
    assert_allclose(lake.apply(stats.stellar_mass_function), expected)
    for statistic, y in (
        (stats.circular_velocity, fields["SubhaloVmax"]),
        (stats.star_formation_rate, fields["SubhaloSFR"]),
        (stats.galaxy_size, fields["SubhaloHalfmassRadType"][:, 4] / 1000),
    ):
        assert_relation(lake.apply(statistic), stars, y, STELLAR_EDGES)

    sample = stars / header["HubbleParam"] > 1e8
    expected = overdensity(fields["SubhaloPos"][sample], header["BoxSize"], 3)
    result = lake.apply(stats.galaxy_overdensity, rank=3)
    assert_relation(result, stars[sample], expected, STELLAR_EDGES)

    hosts = (fields["GroupFirstSub"] >= 0) & (fields["Group_M_Crit200"] > 0)
    mass = fields["Group_M_Crit200"][hosts] * 1e10
    ratios = stars[fields["GroupFirstSub"][hosts].astype(int)] / mass
    assert_relation(
        lake.apply(stats.stellar_to_halo_ratio), mass, ratios, np.geomspace(1e10, 1e14, 17)
    )

    resolved = fields["GroupLenType"][:, 1] > 50
    mass, by_type = fields["GroupMass"][resolved], fields["GroupMassType"][resolved]
    shares = by_type[:, [0, 4, 5]].sum(axis=1) / mass / (0.055 / 0.36)
    assert_relation(lake.apply(stats.baryon_fraction), mass * 1e10 / 0.36, shares, REDUCED_EDGES)


@pytest.mark.parametrize(("estimator", "column"), [("rockstar", "rs"), ("klypin", "rs_klypin")])
def test_rockstars_concentrations_are_of_hosts(arepo, shared_data, estimator, column):
    lake = arepo.nbody.sel(snapshot=8)
    paths = (shared_data / "arepo/Rockstar/IllustrisTNG_DM" / RUN).rglob("hlist_*.list")
    path = min(paths, key=lambda path: abs(float(path.stem[6:]) - lake.box().a))
    names = [
        token.partition("(")[0].lower() for token in Path(path).read_text().split("\n")[0].split()
    ]
    table = dict(zip(names, np.loadtxt(path).T, strict=True))
    hosts, edges = table["pid"] == -1, np.geomspace(1e11, 1e15, 17)
    result = lake.apply(stats.concentration_mass, estimator=estimator, where="Mvir > 0")
    assert_relation(result, table["mvir"][hosts], (table["rvir"] / table[column])[hosts], edges)
    assert result.estimator == result.value.estimator == estimator


def test_growth_follows_the_main_branches_of_a_real_tree(arepo, shared_data):
    with h5py.File(shared_data / "arepo/SubLink/IllustrisTNG" / RUN / "tree_extended.hdf5") as file:
        tree = {name: values[:] for name, values in file.items()}
    row_of = {node: row for row, node in enumerate(tree["SubhaloID"])}
    numbers = [n for n in range(8, -1, -1) if n >= tree["SnapNum"].min()]
    z = np.array([plain_catalog(shared_data, n)[1]["Redshift"] for n in numbers])
    histories = []
    is_central = tree["SubhaloID"] == tree["FirstSubhaloInFOFGroupID"]
    for row in np.flatnonzero((tree["SnapNum"] == 8) & is_central):
        mass_at = {}
        while row is not None:
            mass_at[tree["SnapNum"][row]] = float(tree["Group_M_Crit200"][row]) * 1e10
            row = row_of.get(tree["FirstProgenitorID"][row])
        known = [at for at, n in enumerate(numbers) if n in mass_at or n < min(mass_at)]
        masses = [mass_at.get(numbers[at], 0) for at in known]
        histories.append(np.interp(np.log1p(z), np.log1p(z[known]), masses))
    histories, edges, lake = np.array(histories), [1e11, 1e12, 1e15], arepo.sel(snapshot=8)
    histories = histories[histories[:, 0] > 0]
    growth = lake.apply(stats.mass_growth, bins=edges, z=[0, *z, 99], summary="mean").compute()
    relative = lake.apply(stats.mass_growth, bins=edges, z=z, relative=True).compute()
    assert growth.value.dims == ("mass", "z")
    assert growth.value.sel(z=[0, 99]).isnull().all()
    assert (histories == 0).any()
    nothing = stats.mass_growth(lake.box(), y="0 * Group_M_Crit200", bins=edges, relative=True)
    assert not nothing.counts.any()
    for at, column in enumerate(histories.T):
        assert_relation(growth.isel(z=at + 1), histories[:, 0], column, edges, "mean", 1e-4)
        assert_relation(
            relative.isel(z=at), histories[:, 0], column / histories[:, 0], edges, rtol=1e-4
        )


def test_growth_through_consistent_trees_ends_at_the_catalogs_masses(arepo):
    lake = arepo.nbody.sel(z=0)
    growth = lake.apply(stats.mass_growth, trees="consistent_trees", bins=[1e11, 1e15]).compute()
    hosts = lake.catalog("rockstar", "Mvir", "is_central and Mvir >= 1e11").Mvir.values
    assert_relation(growth.sel(z=0), hosts, hosts, [1e11, 1e15], rtol=1e-3)
    assert growth.value.sel(z=1, method="nearest") < growth.value.sel(z=0)


def test_a_planted_power_law_over_many_chunks(tmp_path):
    ranks = np.arange(30_000) + 0.5
    mass = (3e3 * ranks ** (-1 / 0.9)).astype("f4")  # so N(>M) = (M / 3e13)^-0.9
    lengths = (mass * np.random.default_rng(0).uniform(100, 700, len(mass))).astype("i4")
    lake = lake_with(
        tmp_path,
        {"Group": {"GroupMass": mass, "GroupLen": lengths}, "Subhalo": {"SubhaloMass": mass[:1]}},
    )
    result = lake.apply(stats.mass_function, x="GroupMass", bins=10, limits=(1e9, 1e11))
    assert_allclose(result, 0.9 / 3e13 * (result.mass / 3e13) ** -1.9 / SIZE**3, 0.02)

    edges = np.geomspace(1e8, 1e14, 41)
    for where, passes in {
        "GroupLen > 12": lengths > 12,
        "25 >= GroupLen": lengths <= 25,
        "5 < GroupLen < 400": (lengths > 5) & (lengths < 400),
        "GroupLen > 5 and id % 2 == 0": (lengths > 5) & (ranks % 2 < 1),
        "GroupMass > 2e9 or GroupLen == 7": (mass * 1e10 > 2e9) | (lengths == 7),
        "Omega0 > 0.4": lengths < 0,
    }.items():
        result = stats.mass_function(lake.box(), x="GroupMass", bins=edges, where=where)
        expected = np.histogram(mass[passes] * np.float32(1e10), edges)[0]
        assert_allclose(result * np.diff(edges) * SIZE**3, expected, err_msg=where)
    result = stats.mass_function(lake.box(), x="GroupLen", bins=[0, 9, 50], log=False)
    assert_allclose(result * [9, 41] * SIZE**3, np.histogram(lengths, [0, 9, 50])[0])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_kernel_counts_as_numpy_does_even_on_the_edges(dtype):
    rng, edges = np.random.default_rng(0), np.array([-2, 0.1, 0.3, 0.5, 0.7, 4])
    near = edges.astype(dtype)
    near = [near, np.nextafter(near, 9), np.nextafter(near, -9), [np.nan, np.inf, -np.inf]]
    values = rng.choice(np.concatenate(near).astype(dtype), 5000)
    for arranged in (values, np.sort(values)):
        counts = np.zeros(5)
        add_counts(arranged, edges, counts)
        assert_array_equal(counts, np.histogram(values.astype(float), edges)[0])


@pytest.mark.parametrize("units", ["comoving", "physical"])
def test_planted_nfw_concentrations(tmp_path, units):
    planted = np.array([2.3, 4, 9, 30, 5, 5, 5])
    mass, radius = (
        np.array([3e4, 3e3, 300, 30, 3, 3, 3]),
        np.array([900, 700, 400, 200, 90, 90, 90]),
    )
    shells = np.geomspace(1e-2, 1, 20_001)[:, None]  # in units of R200
    enclosed = np.log1p(planted * shells) - planted * shells / (1 + planted * shells)
    speeds = np.sqrt(43009.1 * mass * enclosed / enclosed[-1] / (shells * radius * A))
    groups = {"Group_M_Crit200": mass, "Group_R_Crit200": radius, "GroupFirstSub": np.arange(7)}
    peaks = shells[speeds.argmax(axis=0), 0] * radius
    slowed = speeds.max(axis=0) * [1, 1, 1, 1, 1, 0.5, 0.5]
    data = {"Group": groups, "Subhalo": {"SubhaloVmax": slowed, "SubhaloVmaxRad": peaks}}
    box = lake_with(tmp_path, data, OTHER).box()
    options = {"bins": np.geomspace(1e10, 1e15, 6), "units": units}
    for chosen, lightest, count in (
        ({}, 2.1626, 3),
        ({"unsolved": "drop"}, 5, 1),
        ({"estimator": "radius"}, 5, 3),
    ):
        result = stats.concentration_mass(box, **options, **chosen)
        assert_allclose(result.value, [lightest, 30, 9, 4, 2.3], 2e-3)
        assert result.counts[0] == count


def test_overdensity_is_periodic_and_its_cut_has_no_h(other):
    subhalos = random_galaxies()["Subhalo"]
    stars = subhalos["SubhaloMassType"][:, 4] * 1e10
    sample = np.flatnonzero(stars / 0.81 > 2e10)
    expected = overdensity(subhalos["SubhaloPos"][sample].astype(float), BOX, 10, np.mean)
    options = {"least_mass": 2e10, "reference": "mean", "where": "is_central"}
    result, central = other.apply(stats.galaxy_overdensity, **options), sample % 2 == 0
    assert_relation(result, stars[sample][central], expected[central], STELLAR_EDGES)


def test_overdensity_refuses_galaxies_without_a_position(tmp_path):
    data = random_galaxies()
    positions = data["Subhalo"]["SubhaloPos"].copy()
    positions[data["Subhalo"]["SubhaloMassType"][:, 4].argmax()] = np.nan
    lake = lake_with(tmp_path, data | {"Subhalo": data["Subhalo"] | {"SubhaloPos": positions}})
    with pytest.raises(cl.LakeError, match="SubhaloPos are not finite"):
        stats.galaxy_overdensity(lake.box())


PRESETS = [
    "mass_function",
    "halo_mass_function",
    "stellar_mass_function",
    "stellar_to_halo_ratio",
    "baryon_fraction",
    "black_hole_mass",
    "gas_metallicity",
    "galaxy_overdensity",
]


@pytest.mark.parametrize("name", PRESETS)
def test_a_direct_call_matches_a_sweep_whose_labels_are_not_lazy(other, name, tmp_path):
    statistic = getattr(stats, name)
    swept, direct = other.apply(statistic), statistic(other.box())
    assert dask.is_dask_collection(swept)
    assert not any(coordinate.chunks for coordinate in swept.coords.values())
    xr.testing.assert_equal(swept.drop_vars(set(swept.coords) - set(direct.coords)), direct)
    arrays = direct.values() if isinstance(direct, xr.Dataset) else [direct]
    for array in (*arrays, *direct.coords.values()):
        assert array.long_name
        assert array.units != "unknown"
    assert {"kind", "x", "where", "recipe"} <= swept.attrs.keys()
    assert pickle.loads(pickle.dumps(statistic)) is statistic
    swept.to_netcdf(tmp_path / "result.nc")


def test_a_missing_run_parameter_is_named(tmp_path):
    write_catalog(product_folder(tmp_path / "release", "FOF_Subfind", "SB35_0"), random_galaxies())
    box = ingest_and_open(tmp_path).box()
    with pytest.raises(cl.MissingDataError, match="SB35_0 states no OmegaBaryon"):
        stats.baryon_fraction(box)
    with pytest.raises(cl.MissingDataError, match="no sigma8"):
        stats.mass_function(box, where="sigma8 > 0.8")


def test_edges_may_come_from_a_result_and_the_kind_must_be_a_halo_catalog(other):
    first = stats.mass_function(other.box())
    assert_allclose(stats.mass_function(other.box(), bins=first.mass_low), first[:-1])
    with pytest.raises(cl.UsageError, match="kind of catalog"):
        other.apply(stats.mass_function, kind="rockstar_particles")


def test_an_empty_catalog_gives_zero_counts_and_no_error(tmp_path):
    box = lake_with(tmp_path, {"Group": {}, "Subhalo": {}}).box()
    for name in [*PRESETS, "concentration_mass"]:
        result = getattr(stats, name)(box)
        if isinstance(result, xr.Dataset):
            assert result.value.isnull().all()
            result = result.counts
        assert (result == 0).all()


def test_results_are_cached_until_the_cosmology_changes(tmp_path, monkeypatch):
    lake = lake_with(tmp_path, random_galaxies(), cache=True)
    first = [lake.apply(s).compute() for s in (stats.baryon_fraction, stats.halo_mass_function)]
    with monkeypatch.context() as patch:
        patch.delattr(FieldReader, "read")
        xr.testing.assert_identical(lake.apply(stats.baryon_fraction).compute(), first[0])
        xr.testing.assert_identical(lake.apply(stats.halo_mass_function).compute(), first[1])
    write_parameter_table(
        tmp_path / "release", {"SB35_0": {"Omega0": 0.3, "OmegaBaryon": 0.098, "seed": 1}}
    )
    changed = ingest_and_open(tmp_path, cache=True).sel(run="SB35_0").apply(stats.baryon_fraction)
    assert_allclose(changed.value, first[0].value / 2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mass_function", {"x": "GroupMas"}, "Did you mean 'GroupMass'"),
        ("mass_function", {"where": "GroupLenn > 3"}, "Unknown field"),
        ("mass_function", {"bins": [3, 2]}, "rising order"),
        ("mass_function", {"bins": 10**9}, "from 1 to 1,000"),
        ("mass_function", {"limits": (0, 1)}, "log=False"),
        ("mass_function", {"limits": (0, 1), "log": False, "per_dex": True}, "no width in dex"),
        ("mass_function", {"per_dex": "no"}, "True or False"),
        ("mass_function", {"units": "code"}, "Unknown units"),
        ("relation", {"kind": "halos", "x": "GroupMass"}, "missing a required"),
        ("relation", {"kind": "halos", "x": "GroupMass", "y": "GroupMass"}, "limits are 2"),
        ("galaxy_size", {"summary": "mode"}, "Unknown summary"),
        ("galaxy_size", {"summary": 101}, "between 0 and 100"),
        ("concentration_mass", {"estimator": "fit"}, "Unknown estimator"),
        ("galaxy_overdensity", {"rank": 0}, "rank is a whole number"),
        ("mass_growth", {"z": [1, 0]}, "rising order"),
    ],
)
def test_bad_options_are_refused_before_anything_is_computed(other, name, options, message):
    with pytest.raises(cl.UsageError, match=message):
        other.apply(getattr(stats, name), **options)
