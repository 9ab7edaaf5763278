"""Correlation functions and pair counts of catalogs, against Corrfunc and brute force."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.stats.clustering.pair_statistic import PairStatistic
from tests.helpers.clustered_galaxies import (
    EDGES,
    PI_MAX,
    SIZE,
    all_pairs,
    clustered_catalog,
    positions_of,
)
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import BOX
from tests.helpers.small_lakes import VOLUME, ingest_and_open, memory_limit, peer_answers

CATALOG = clustered_catalog()
VMAX = CATALOG["Subhalo"]["SubhaloVmax"].astype(float)
CORRFUNC = peer_answers("corrfunc")
SHELLS = 4 / 3 * np.pi * np.diff(EDGES**3) / SIZE**3
STATISTICS = "correlation_function", "projected_correlation_function", "pair_counts"


def lake_of(root, catalogs, **options):
    """Return a lake whose runs CV_0, CV_1 and so on have these catalogs."""
    for number, catalog in enumerate(catalogs):
        folder = product_folder(root / "release", "FOF_Subfind", f"CV_{number}", volume=VOLUME)
        write_catalog(folder, catalog, **options)
    return ingest_and_open(root)


def with_subhalos(**fields):
    """Return a catalog of one group, whose subhalos have these fields."""
    return {"Group": {"GroupNsubs": np.ones(1, "i4")}, "Subhalo": fields}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Enough runs to share tasks. The third has no halos, and the fourth a single one."""
    sizes = [(1, 1)] + [(5, 20 + 9 * n) for n in range(20)]
    catalogs = [CATALOG, clustered_catalog(seed=4), {"Group": {}, "Subhalo": {}}]
    catalogs += [clustered_catalog(*size) for size in sizes]
    return lake_of(tmp_path_factory.mktemp("pairs"), catalogs)


@pytest.fixture(scope="module")
def box(lake):
    return lake.sel(run="CV_0").box()


def test_counts_equal_those_of_corrfunc(box):
    def counts(**options):
        return cl.stats.pair_counts(box, **{"bins": EDGES} | options).DD

    assert_array_equal(counts(), CORRFUNC["pairs"])
    assert_array_equal(counts(cross="halos"), CORRFUNC["cross"])
    assert_array_equal(counts(pi_max=PI_MAX, redshift_space=True), CORRFUNC["projected_pairs"])
    assert_allclose(counts(weight="SubhaloVmax"), CORRFUNC["weighted"], rtol=1e-12)
    # Corrfunc pairs each point with itself in a bin from 0.
    assert_array_equal(counts(bins=[0, 0.5, 1]) + np.array([len(VMAX), 0]), CORRFUNC["from_zero"])
    poles, monopole = counts(multipoles=True, redshift_space=True), CORRFUNC["multipoles"][0]
    assert_array_equal(poles.sel(ell=0), monopole)
    assert_allclose(poles / monopole, CORRFUNC["multipoles"] / monopole, atol=1e-3)  # its mu bins


def test_xi_and_wp_are_those_of_corrfunc(box):
    xi = cl.stats.correlation_function(box, bins=EDGES)
    assert_allclose(xi, CORRFUNC["xi"], rtol=1e-9)
    wp = cl.stats.projected_correlation_function(
        box, bins=EDGES, pi_max=PI_MAX, redshift_space=True
    )
    assert_allclose(wp, CORRFUNC["wp"], rtol=1e-9)
    assert (xi.dims, xi.units, xi.r.units) == (("r",), "1", "cMpc/h")
    assert (wp.dims, wp.units, wp.pi_max, wp.space) == (("r_p",), "cMpc/h", 4, "redshift, along z")
    assert_array_equal([*xi.r_low, xi.r_high[-1]], EDGES)
    assert_allclose(xi.r, np.sqrt(EDGES[1:] * EDGES[:-1]))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_overlapping_samples_pair_no_row_with_itself(box, is_weighted):
    edges = np.r_[0, EDGES]
    first, second = np.flatnonzero(VMAX > 150), np.argsort(VMAX)[:400]
    options = {"where": "SubhaloVmax > 150", "cross": "subhalos", "bins": edges}
    options |= {"cross_top": 400, "cross_by": "-SubhaloVmax"}
    products = 1.0 * (first[:, None] != second)
    if is_weighted:
        options |= {"weight": "SubhaloVmax", "cross_weight": "id + 1"}
        products *= np.outer(VMAX[first], second + 1)
    positions = positions_of(CATALOG)
    found = all_pairs(positions[first], positions[second], products, edges)
    expected = products.sum() * 4 / 3 * np.pi * np.diff(edges**3) / SIZE**3
    counts = cl.stats.pair_counts(box, **options)
    assert_allclose([counts.DD, counts.RR], [found, expected], rtol=1e-12)
    assert_allclose(cl.stats.correlation_function(box, **options), found / expected - 1, rtol=1e-9)


def test_a_sample_crossed_with_itself_gives_its_own_correlation(box):
    own = cl.stats.correlation_function(box, bins=[0, 1, 5])
    for where in (None, "id >= 0"):
        crossed = cl.stats.correlation_function(
            box, bins=[0, 1, 5], cross="subhalos", cross_where=where
        )
        assert_allclose(crossed, own, rtol=1e-14)


@pytest.mark.parametrize("weight", [None, "2"])
def test_a_halo_and_its_central_are_a_pair_at_no_distance(box, weight):
    counts = cl.stats.pair_counts(box, "halos", cross="subhalos", bins=[0, 1e-6], weight=weight)
    assert_array_equal(counts.DD, [60 * int(weight or 1)])
    assert_allclose(counts.RR, counts.DD * 700 * 4 / 3 * np.pi * (1e-6 / SIZE) ** 3)


def test_multipoles_between_kinds_in_redshift_space(box):
    options = {"cross": "halos", "redshift_space": True, "multipoles": True, "bins": EDGES}
    poles = cl.stats.correlation_function(box, weight="SubhaloVmax", **options)
    first, second = (positions_of(CATALOG, table, True) for table in ("Subhalo", "Group"))
    products = np.outer(VMAX, np.ones(60))
    for ell in (0, 2, 4):
        found = all_pairs(first, second, products, EDGES, ell=ell)
        expected = (2 * ell + 1) * found / (products.sum() * SHELLS) - (ell == 0)
        assert_allclose(poles.sel(ell=ell), expected, rtol=1e-9)
    assert poles.dims == ("ell", "r")


def test_wp_through_the_whole_box_ignores_velocities(box):
    real, moved = (
        cl.stats.projected_correlation_function(box, bins=EDGES, pi_max=12.5, redshift_space=flag)
        for flag in (False, True)
    )
    flat = positions_of(CATALOG) * [1, 1, 0]
    found = all_pairs(flat, flat, 1 - np.eye(700), EDGES)
    expected = 700 * 699 * np.pi * np.diff(EDGES**2) / SIZE**2
    assert_allclose([real, moved], [SIZE * (found / expected - 1)] * 2, rtol=1e-10)


@pytest.mark.slow
def test_poisson_points_have_no_correlation_out_to_half_the_box(tmp_path):
    rng = np.random.default_rng(0)
    fields = {"SubhaloPos": rng.uniform(0, BOX, (6000, 3)), "SubhaloVmax": rng.uniform(1, 2, 6000)}
    box = lake_of(tmp_path, [with_subhalos(**fields)]).box()
    bins = {"bins": np.logspace(np.log10(0.3), np.log10(SIZE / 2), 21)}
    errors = np.sqrt(2 / cl.stats.pair_counts(box, **bins).RR.values)
    ring_errors = np.sqrt(2 / cl.stats.pair_counts(box, pi_max=3, **bins).RR.values)
    poles = cl.stats.correlation_function(box, multipoles=True, **bins)
    for scores in (
        cl.stats.correlation_function(box, **bins) / errors,
        cl.stats.correlation_function(box, weight="SubhaloVmax", **bins) / errors,
        cl.stats.projected_correlation_function(box, pi_max=3, **bins) / 6 / ring_errors,
        poles / np.sqrt(2 * poles.ell + 1) / errors,
    ):
        assert 0.5 < float(np.sqrt((scores**2).mean())) < 1.5
    assert errors[-1] < 1e-3


@pytest.mark.parametrize("name", STATISTICS)
def test_a_sweep_gives_each_box_its_own_result(lake, name):
    statistic = getattr(cl.stats, name)
    options = {"where": "SubhaloVmax > 50", "redshift_space": True, "bins": 4}
    options |= {"cross": "halos", "cross_weight": "GroupMass"} if name == "pair_counts" else {}
    swept = lake.apply(statistic, **options).compute()
    for run in swept.run.values:
        alone = statistic(lake.sel(run=run).box(), **options)
        pairs = [(swept.DD, alone.DD)] if name == "pair_counts" else [(swept, alone)]
        for together, own in pairs:
            assert_array_equal(together.sel(run=run), own)


def test_samples_without_pairs_give_nan_and_no_counts(lake, box):
    few = lake.sel(run=["CV_2", "CV_3"])
    assert few.apply(cl.stats.correlation_function, multipoles=True).isnull().all()
    assert few.apply(cl.stats.projected_correlation_function).isnull().all()
    assert (few.apply(cl.stats.pair_counts).to_dataarray() == 0).all()
    assert cl.stats.correlation_function(box, cross="halos", cross_where="id < 0").isnull().all()


@pytest.mark.slow
def test_boxes_are_computed_together_only_as_far_as_memory_allows(lake, box, monkeypatch):
    batches, compute_many = [], PairStatistic.compute_many

    def recording(statistic, boxes):
        batches.append((len(boxes), sum(map(statistic.memory, boxes))))
        return compute_many(statistic, boxes)

    monkeypatch.setattr(PairStatistic, "compute_many", recording)
    monkeypatch.setattr("camels_lake.results.statistics.statistic.cores", lambda: 1)
    small = lake.sel(run=[f"CV_{n}" for n in range(4, 24)])
    expected = small.apply(cl.stats.correlation_function).values
    assert max(batches)[0] == 3 and max(size for _, size in batches) > 100_000
    batches.clear()
    with memory_limit(100_000):
        assert_array_equal(small.apply(cl.stats.correlation_function), expected)
        assert max(size for _, size in batches) < 100_000
        with pytest.raises(cl.ResourceError, match="correlation_function of"):
            cl.stats.correlation_function(box)


def test_a_position_that_is_not_finite_fails_only_its_own_box(tmp_path):
    positions = np.random.default_rng(0).uniform(0, BOX, (9, 20, 3))
    positions[3, 7, 1] = np.nan
    lake = lake_of(tmp_path, [with_subhalos(SubhaloPos=each) for each in positions])
    with pytest.raises(cl.SourceError, match=r"CV_3.*not finite"):
        lake.apply(cl.stats.correlation_function).compute()
    with pytest.warns(RuntimeWarning, match="CV_3"):
        xi = lake.apply(cl.stats.correlation_function, errors="nan").compute()
    assert xi.run[xi.isnull().any("r")].values.tolist() == ["CV_3"]


@pytest.mark.slow
def test_results_can_be_summarised_drawn_and_saved(lake, tmp_path):
    xi = lake.sel(run=["CV_0", "CV_1"]).apply(cl.stats.correlation_function, bins=EDGES[:7])
    ax = cl.plot.bands(cl.ensemble.bands(xi))
    assert (ax.get_xscale(), ax.get_ylabel()) == ("log", "correlation function")
    assert {"0.05", "0.1", "0.2"} <= {label.get_text() for label in ax.get_xticklabels()}
    ax.figure.clear()
    assert_allclose(cl.ensemble.ratio(xi, xi), 1)
    xi.to_netcdf(tmp_path / "xi.nc")
    assert_array_equal(xr.load_dataarray(tmp_path / "xi.nc"), xi)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "galaxies"}, "Unknown kind"),
        ({"cross": "halo"}, "Did you mean 'halos'"),
        ({"bins": [1, 12.6]}, "choose at most 12.5"),
        ({"bins": [-1, 0, 1]}, "like logarithms"),
        ({"bins": [0, 1e-200, 1]}, "0 or at least 1e-09"),
        ({"bins": [2, 1]}, "rising order"),
        ({"bins": 1001}, "1,000"),
        ({"bins": [1, 2], "limits": (1, 2)}, "limits= has no effect"),
        ({"bins": [1, 2], "log": False}, "log= has no effect"),
        ({"bins": xr.DataArray([1.0, 2.0], attrs={"units": "Mpc"})}, "is in Mpc"),
        ({"pi_max": xr.DataArray(2.0, attrs={"units": "Mpc"})}, "is in Mpc"),
        ({"pi_max": 40}, "pi_max is 40"),
        ({"pi_max": 0}, "above 0"),
        ({"pi_max": 2, "multipoles": True}, "multipoles= has no effect"),
        ({"cross_where": "id > 3"}, "without cross="),
        ({"top": 5}, "go together"),
        ({"redshift_space": "no"}, "True or False"),
        ({"where": "SubhaloVmx > 1"}, "SubhaloVmax"),
        ({"weight": "SubhaloVel[x]"}, "mostly cancels"),
        ({"weight": 2}, "text"),
    ],
)
def test_bad_options_are_refused(box, options, message):
    with pytest.raises(cl.UsageError, match=message):
        cl.stats.pair_counts(box, **options)


def test_each_variable_of_the_counts_says_which_pairs_it_has(box):
    counts = cl.stats.pair_counts(box, where="id < 9", pi_max=PI_MAX, redshift_space=True)
    for each in (counts.DD, counts.RR):
        assert (each.attrs["where"], each.pi_max, each.space) == ("id < 9", 4, "redshift, along z")
