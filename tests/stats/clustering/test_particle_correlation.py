"""The correlation function of particles, against direct sums, counts of pairs, and Pylians."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import eval_legendre, spherical_jn

import camels_lake as cl
from camels_lake.kernels.spectra.correlation import correlation_layout
from camels_lake.runtime.memory import BUDGET_SHARE
from tests.helpers.clumpy_particles import clumpy_particles
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import A, random_particles
from tests.helpers.small_lakes import (
    VOLUME,
    dark_matter,
    ingest_and_open,
    memory_limit,
    particle_reads,
    peer_answers,
    single_box_lake,
    thread_limit,
    write_run,
)

SIZE, POLES = 25.0, np.array([0, 2, 4])
DATA, CATALOG = clumpy_particles(), random_halos(200)
CATALOG["Group"]["GroupPos"] = DATA["PartType1"]["Coordinates"][:200].astype("f4")
EDGES = np.array([1.5, 2.2, 3.2, 4.5, 6.5, 9, 12.5])
xi_of = cl.stats.correlation_function


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("correlation")
    write_run(root, DATA)
    write_catalog(product_folder(root / "release", "FOF_Subfind", volume=VOLUME), CATALOG)
    write_run(root, random_particles(gas=4000, dm=50), "CV_1")
    return ingest_and_open(root)


@pytest.fixture(scope="module")
def box(lake):
    return lake.sel(run="CV_0").box()


def points(species, weight="Masses", redshift_space=False):
    """Return positions in Mpc/h and weights that sum to 1."""
    fields = DATA[{"gas": "PartType0", "dm": "PartType1"}[species]]
    positions = fields["Coordinates"] / 1000
    if redshift_space:
        positions[:, 2] += (
            fields["Velocities"][:, 2] * A**0.5 / (A * 100 * (0.3 / A**3 + 0.7) ** 0.5)
        )
    weights = fields.get(weight, np.ones(len(positions))).astype(float)
    return positions, weights / weights.sum()


def from_pairs(first, second, edges):
    """Return xi over (pole, bin) from every pair of distinct points."""
    offsets = (first[0][:, None] - second[0] + SIZE / 2) % SIZE - SIZE / 2
    r, products = np.linalg.norm(offsets, axis=2), np.outer(first[1], second[1])
    if first[0] is second[0]:
        np.fill_diagonal(products, 0)
    mu = offsets[..., 2] / np.maximum(r, 1e-99)
    found = [np.histogram(r, edges, weights=products * eval_legendre(n, mu))[0] for n in POLES]
    expected = products.sum() * 4 / 3 * np.pi * np.diff(edges**3) / SIZE**3
    return (2 * POLES[:, None] + 1) * found / expected - (POLES[:, None] == 0)


def from_shifted_meshes(positions, weights, mesh, edges):
    """Return the documented estimator over (pole, bin), in float64 and without any transform."""
    apart = (positions[..., None] * mesh / SIZE - np.arange(mesh) + mesh / 2) % mesh - mesh / 2
    shares = np.maximum(1 - abs(apart), 0).swapaxes(0, 1)
    grid = np.einsum("p,px,py,pz->xyz", weights, *shares, optimize=True)
    curvature = sum(np.roll(grid, step, axis) - grid for step in (1, -1) for axis in range(3))
    sharpened = grid - (1 / 3 + 1.5**2 / 20) / 2 * curvature
    lags = np.indices((17,) * 3).reshape(3, -1).T - 8
    pairs = np.array([np.vdot(grid, np.roll(sharpened, lag, (0, 1, 2))) for lag in lags])
    lengths, radii = np.linalg.norm(lags, axis=1), np.maximum(edges[:, None] * mesh / SIZE, 1e-9)
    pairs[lengths == 0] -= weights @ weights
    rise = np.clip((radii - 1.5**2 / 20 / radii - lengths) / 1.5 + 0.5, 0, 1)
    shells = np.diff(3 * rise**2 - 2 * rise**3, axis=0)
    excess = (pairs - (POLES[:, None] > 0) / mesh**3) * mesh**3 / (1 - weights @ weights)
    mu = lags[:, 2] / np.maximum(lengths, 1)
    sums = (excess * eval_legendre(POLES[:, None], mu)) @ shells.T / shells.sum(axis=1)
    return (2 * POLES[:, None] + 1) * sums - (POLES[:, None] == 0)


@pytest.mark.parametrize("mesh", [12, 13])
def test_the_estimator_equals_direct_sums_over_the_mesh(box, mesh):
    edges = np.array([0, 8.5, 10, 12.5])
    found = xi_of(box, "gas", bins=edges, mesh=mesh, multipoles=True, redshift_space=True)
    expected = from_shifted_meshes(*points("gas", redshift_space=True), mesh, edges)
    assert abs(expected).min() > 2e-4
    expected[1:, 0] = np.nan
    assert_allclose(found, expected, atol=2e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "dm"},
        {"kind": "gas", "weight": "InternalEnergy", "redshift_space": True},
        {"kind": "gas", "cross": "dm"},
    ],
)
def test_it_agrees_with_counts_of_the_same_pairs(box, options):
    first = points(options["kind"], options.get("weight", "Masses"), "redshift_space" in options)
    expected = from_pairs(first, points("dm") if "cross" in options else first, EDGES)
    found = xi_of(box, bins=EDGES, mesh=96, multipoles=True, **options)
    assert expected[0, 0] > 1
    assert_allclose(1 + found[0], 1 + expected[0], rtol=0.01)
    assert_allclose(found[1:] / (1 + found[0]).values, expected[1:] / (1 + expected[0]), 0.02, 0.01)


def test_particles_are_crossed_with_a_cut_of_a_catalog_in_either_order(box):
    halos = CATALOG["Group"]["GroupPos"][10:110].astype(float) / 1000, np.ones(100)
    expected = from_pairs(halos, points("gas"), EDGES)[0]
    cut = {"where": "id >= 10", "top": 100, "by": "GroupMass"}
    found = xi_of(box, "halos", cross="gas", bins=EDGES, mesh=96, **cut)
    assert_allclose(1 + found, 1 + expected, rtol=0.02)
    cut = {f"cross_{name}": value for name, value in cut.items()}
    assert_allclose(xi_of(box, "gas", cross="halos", bins=EDGES, mesh=96, **cut), found)


def test_it_agrees_with_pylians_in_bins_of_many_cells(box):
    peer, cells = peer_answers("pylians_correlation"), np.array([8, 12, 18, 26, 36, 48])
    sums = np.add.reduceat(peer["xi"] * peer["nodes"][:, None], cells - 1)[:-1]
    expected = sums.T / np.add.reduceat(peer["nodes"], cells - 1)[:-1]
    mesh = int(peer["mesh"])
    found = xi_of(box, "dm", bins=cells * SIZE / mesh, mesh=mesh, multipoles=True)
    assert_allclose(1 + found[0], 1 + expected[0], rtol=0.02)
    assert_allclose(found[1:], expected[1:], rtol=0.05, atol=0.05)
    # Ours is the closer to the pairs, since Pylians' shells are sharp and its window rings.
    exact = from_pairs(*[points("dm")] * 2, cells * SIZE / mesh)
    assert (abs(found.values - exact).sum(axis=1) < abs(expected - exact).sum(axis=1)).all()


def test_poisson_particles_have_no_correlation_even_in_a_bin_from_zero(lake):
    edges = np.array([0, 1.6, 3, 6, 12])
    found = xi_of(lake.sel(run="CV_1").box(), "gas", bins=edges, mesh=64)
    pairs = 4000**2 / 2 * 4 / 3 * np.pi * np.diff(edges**3) / SIZE**3
    assert (abs(found) < 3 / np.sqrt(pairs)).all()  # shot noise would add 0.24 to the first bin


def test_the_close_pairs_of_compact_galaxies_stay_out_of_wider_bins(tmp_path):
    centres = np.array([[1, 2, 3], [10.1, 2.3, 3.7], [15, 14, 17.2]]) * 1000
    box = single_box_lake(tmp_path, dark_matter(centres.repeat(100, axis=0))).box()
    found = xi_of(box, "dm", bins=[0, 2, 2.2, 3, 5, 7], mesh=50)
    assert_allclose(1 + found[0], 99 / 299 * SIZE**3 / (4 / 3 * np.pi * 2**3), rtol=0.01)
    assert_allclose(found[1:], -1, atol=1e-4)


def test_a_plane_wave_gives_its_known_correlation(tmp_path):
    lattice = np.indices((32,) * 3).reshape(3, -1).T / 32
    data = {"PartType0": {"Coordinates": 1000 * SIZE * lattice}}
    data["PartType0"]["Masses"] = (1 + 0.8 * np.cos(2 * np.pi * lattice[:, 2])).astype("f4")
    edges = np.array([7, 10])
    found = xi_of(
        single_box_lake(tmp_path, data).box(), "gas", bins=edges, mesh=32, multipoles=True
    )
    r = np.linspace(*edges, 1001)
    bessel = np.average(spherical_jn(POLES[:, None], 2 * np.pi * r / SIZE), axis=1, weights=r**2)
    assert_allclose(found[:, 0], 0.8**2 / 2 * np.array([1, -5, 9]) * bessel, rtol=0.01, atol=1e-3)


def test_bins_within_four_cells_are_nan(box):
    found = xi_of(box, "dm", bins=[0, 1, 3.9, 4, 5, 6], mesh=25)
    assert found.notnull().values.tolist() == [False, False, False, True, True]
    assert (found.mesh, found.r_resolved, found.kind, found.weight) == (25, 4, "dm", "Masses")


@pytest.mark.parametrize("species", ["stars", "bh"])
def test_a_species_without_a_pair_is_nan(tmp_path, species):
    box = single_box_lake(tmp_path, random_particles(dm=20, bh=1)).box()
    assert xi_of(box, species, mesh=16).isnull().all()


def test_passes_and_threads_do_not_change_the_result(box):
    options = {"cross": "gas", "bins": EDGES, "mesh": 96, "multipoles": True}
    expected = xi_of(box, "matter", **options)
    budget = correlation_layout(96, 2, box.slab_count, 0).bytes + (2 << 20)
    assert correlation_layout(96, 2, box.slab_count, budget).band < 24
    for limit in (memory_limit(budget / BUDGET_SHARE), thread_limit(5)):
        with limit:
            assert_allclose(xi_of(box, "matter", **options), expected, atol=1e-6)


def test_a_sweep_is_lazy_has_a_task_for_each_box_and_shares_its_bins_with_catalogs(lake, box):
    with particle_reads() as reads:
        lazy = lake.apply(xi_of, kind="gas", mesh=32)
    assert not reads
    assert lazy.chunksizes["run"] == (1, 1)
    assert_array_equal(lazy.sel(run="CV_0"), xi_of(box, "gas", mesh=32))
    xr.align(lazy, xi_of(box, "halos"), join="exact")
    with memory_limit(200e6), pytest.raises(cl.ResourceError):
        xi_of(box, "gas", mesh=2048)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "mater"}, "Did you mean 'matter'"),
        ({"kind": ["gas", "dm"]}, "Unknown catalog or species"),
        ({"kind": "gas", "where": "Masses > 0"}, "no effect on particles"),
        ({"kind": "halos", "cross": "gas", "cross_top": 3}, "no effect on particles"),
        ({"kind": "halos", "cross": "gas", "top": 3}, "go together"),
        ({"kind": "halos", "mesh": 32}, "no effect on catalogs"),
        ({"kind": "gas", "wind": False}, "no effect unless"),
        ({"kind": "gas", "weight": "Density"}, "is a density"),
        ({"kind": "gas", "mesh": 10**6}, "from 2 to 4,096"),
        ({"kind": "gas", "mesh": 32, "bins": [0.1, 1, 3]}, "3.12 Mpc/h, but no bin"),
        ({"kind": "gas", "mesh": 32, "bins": [5, 13]}, "at most 12.5"),
    ],
)
def test_bad_options_are_refused_at_the_call(lake, options, message):
    with pytest.raises(cl.UsageError, match=message):
        lake.sel(run="CV_0").apply(xi_of, **options)
