"""Bispectra of boxes, against direct sums over triangles of modes and against Pylians."""

import itertools
import tracemalloc

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.kernels.bispectra import bispectrum as kernels
from camels_lake.kernels.bispectra import cpu_products, triangle_sums
from tests.helpers import reference_statistics as plain
from tests.helpers.handmade_snapshots import BOX, COSMOLOGY, A, run_folder, write_snapshot
from tests.helpers.reference_bispectra import (
    PYLIANS_CASE,
    closed_triangles,
    direct_bispectrum,
    shell_modes,
)
from tests.helpers.small_lakes import (
    dark_matter,
    ingest_and_open,
    memory_limit,
    particle_reads,
    peer_answers,
    single_box_lake,
    thread_limit,
    write_run,
)

DATA = plain.sample_box()
FUNDAMENTAL = 2 * np.pi / plain.SIZE
bispectrum = cl.stats.bispectrum


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("bispectra"), DATA, pieces=3)


@pytest.fixture(scope="module")
def box(lake):
    return lake.box()


def edges_of(result):
    """Return the edges of each triangle's shells in fundamental modes, over (triangle, side, 2)."""
    edges = [[result[f"k{n}_{end}"].values for end in ("low", "high")] for n in (1, 2, 3)]
    return np.round(np.transpose(edges, (2, 0, 1)) / FUNDAMENTAL, 9)


def assert_is_direct_sum(result, modes, edges):
    counts, b, q = np.transpose([direct_bispectrum(modes, shells) for shells in edges])
    assert_array_equal(result.triangles.values.ravel(), counts)
    assert_allclose(result.B.values.ravel(), b, rtol=2e-5, atol=1e-7 * np.nanmax(abs(b)))
    assert_allclose(result.Q.values.ravel(), q, rtol=2e-5, atol=1e-6 * np.nanmax(abs(q)))


@pytest.mark.parametrize(
    ("mesh", "edges", "options"),
    [
        (12, [1, 2, 3, 4, 5, 6], {}),  # up to the Nyquist frequency, where the mesh would alias
        (11, [0, 1.2, 1.3, 2.5, 5.5], {"window": "cic", "interlaced": True}),  # one shell is empty
        (30, [2, 3, 4.5], {"species": "gas", "window": "cic"}),
    ],
)
def test_all_triangles_are_the_direct_sums_over_closed_triangles(box, mesh, edges, options):
    result = bispectrum(box, mesh=mesh, bins=np.multiply(edges, FUNDAMENTAL), **options)
    assert_array_equal(result.B.isnull(), result.triangles == 0)
    result = result.sel(triangle=result.triangles > 0)
    points = plain.positions_and_masses(DATA, options.get("species", "matter"))
    order = 2 if options else 3
    modes = plain.contrast_modes(*points, mesh, order, options.get("interlaced", False))
    shells = list(itertools.pairwise(np.maximum(edges, 0.5)))
    triples = sorted(t[::-1] for t in itertools.combinations_with_replacement(shells, 3))
    expected = [triple for triple in triples if len(closed_triangles(triple)[0])]
    assert_array_equal(np.maximum(edges_of(result), 0.5), expected)
    assert_is_direct_sum(result, modes, expected)
    means = [np.linalg.norm(shell_modes(*triple[2]), axis=1).mean() for triple in expected]
    assert_allclose(result.k3, np.multiply(means, FUNDAMENTAL), rtol=1e-12)
    assert result.triangles.dtype == np.int64


def test_camels_form_is_the_direct_sum_and_nan_past_the_nyquist_frequency(box):
    k1, k2, mu = np.array([0.31, 1.2]), np.array([1.2, 0.31, 0.8]), np.array([0.9, -1, -0.5, 0.1])
    result = bispectrum(box, mesh=12, k1=k1, k2=k2, mu=mu)
    assert result.B.dims == result.Q.dims == ("k1", "k2", "mu")
    first, second, cosine = np.meshgrid(k1, k2, mu, indexing="ij")
    third = np.sqrt(np.maximum(first**2 + second**2 + 2 * first * second * cosine, 0))
    assert_allclose(result.k3, third, atol=1e-7)
    edges = np.stack([first, second, third], axis=-1)[..., None] / FUNDAMENTAL + [-1, 1]
    beyond = edges[..., 2, 1] > 6
    assert 0 < beyond.sum() < beyond.size
    assert np.isnan(result.B.values[beyond]).all()
    assert not result.triangles.values[beyond].any()
    chosen = ~beyond & (third > 0.01)  # where k3 = 0, the shell has only the mode 0
    assert (edges[chosen][..., 1].sum(axis=1) > 13).any()  # which a mesh of 12 would alias
    flat = result.stack(all=["k1", "k2", "mu"]).isel(all=chosen.ravel())
    modes = plain.contrast_modes(*plain.positions_and_masses(DATA, "matter"), 12, 3)
    assert_is_direct_sum(flat, modes, edges[chosen])


def test_a_count_of_billions_is_exact(lake):
    """The pairs of modes that sum to each third are a convolution, and each is a small number."""
    length = np.linalg.norm(plain.wavevectors(72), axis=0)
    inside = (length >= 1) & (length < 24)
    pairs = np.fft.ifftn(np.fft.fftn(inside) ** 2).real.round().astype(np.int64)
    result = lake.apply(bispectrum, bins=[FUNDAMENTAL, 24 * FUNDAMENTAL])
    assert result.triangles.item() == pairs[inside].sum() > 1e9


def test_camels_form_is_that_of_pylians(box):
    """Some shells include k = 0, and some have modes on their edges."""
    result, peer = bispectrum(box, **PYLIANS_CASE), peer_answers("pylians_bispectra")
    assert_allclose(result.B, peer["B"], rtol=1e-4)
    assert_allclose(result.Q, peer["Q"], rtol=1e-4)
    assert_allclose(result.k3, peer["k3"], rtol=1e-12)


@pytest.mark.slow
def test_the_defaults_are_those_of_camels_and_reading_waits(lake):
    with particle_reads() as reads:
        by_angle = lake.apply(bispectrum, k1=1, k2=2)
        shells = lake.apply(bispectrum)
    assert not reads
    assert (by_angle.attrs["mesh"], by_angle.attrs["window"]) == (128, "tsc")
    assert_allclose(by_angle.mu, np.linspace(-0.9, 0.9, 10), atol=1e-15)
    assert (shells.B.units, shells.Q.units, shells.k1.units) == ("(Mpc/h)^6", "1", "h/Mpc")
    assert_array_equal(np.unique(edges_of(shells)), np.arange(1, 42, 2))


def test_weights_and_redshift_space_are_those_of_the_power_spectrum(box):
    gas = DATA["PartType0"]
    hubble = 100 * (COSMOLOGY["Omega0"] / A**3 + COSMOLOGY["OmegaLambda"]) ** 0.5
    moved = gas["Coordinates"].astype(float)
    moved[:, 2] += 1000 * gas["Velocities"][:, 2] * A**0.5 / (A * hubble)
    weights = gas["Masses"].astype(float) * gas["GFM_Metallicity"]
    options = {"weight": "Masses*GFM_Metallicity", "redshift_space": True}
    result = bispectrum(box, "gas", mesh=12, **options)
    assert_is_direct_sum(result, plain.contrast_modes(moved, weights, 12, 3), edges_of(result))


@pytest.mark.slow
def test_a_catalog_cut_has_the_bispectrum_of_its_rows(tmp_path):
    cl.synthetic.write_archive(tmp_path / "in", runs=["CV_0"], products="subfind", twins=False)
    cl.ingest(tmp_path / "in", tmp_path / "lake")
    lake = cl.open_lake(tmp_path / "lake").sel(run="CV_0", z=0)
    size, where = lake.box().size, "GroupMass > 1e12"
    halos = lake.catalog("halos", ["GroupPos", "GroupMass"], where)
    options = {"species": "halos", "mesh": 12, "weight": "GroupMass"}
    result = lake.apply(bispectrum, where=where, **options)
    modes = plain.contrast_modes(halos.GroupPos.values * BOX / size, halos.GroupMass.values, 12, 3)
    edges = np.round(edges_of(result) * size / plain.SIZE)
    assert_allclose(result.Q, [direct_bispectrum(modes, each)[2] for each in edges], rtol=1e-4)
    empty = lake.apply(bispectrum, where="GroupMass > 1e30", remove_shot_noise=True, **options)
    assert empty.B.isnull().all()


@pytest.mark.slow
@pytest.mark.parametrize("species", ["gas", "dm"])
@pytest.mark.parametrize(
    "form", [{"bins": [0.2, 0.4, 0.7]}, {"k1": [0.3, 0.4], "k2": 0.4}], ids=str
)
def test_without_shot_noise_only_triples_of_different_particles_count(tmp_path, species, form):
    """The gas has unequal weights. The sums are over particles, with no mesh."""
    data = plain.sample_box(gas=12, dm=12, stars=0, bh=0)
    data["PartType0"]["Masses"] *= np.geomspace(1, 30, 12, dtype="f4")
    options = {"mesh": 48, "window": "pcs", "interlaced": True, "remove_shot_noise": True}
    result = bispectrum(single_box_lake(tmp_path, data).box(), species, **form, **options)
    if "bins" in form:
        edges = edges_of(result)
    else:
        result = result.isel(mu=[0, 6]).stack(all=["k1", "k2", "mu"])
        edges = np.transpose([result.k1, result.k2, result.k3])[..., None] / FUNDAMENTAL + [-1, 1]
    positions, masses = plain.positions_and_masses(data, species)
    a, b, c = np.ogrid[:12, :12, :12]
    different = (a != b) & (b != c) & (a != c)

    def terms(n):
        waves = np.exp(-2j * np.pi * n @ positions.T / BOX) * n.any(axis=1)[:, None]
        return waves * masses / masses.sum()

    def power(shell):
        each = terms(shell_modes(*shell))
        return np.einsum("ma,mb,ab->m", each, each.conj(), 1 - np.eye(12)).real.mean()

    for shells, found_b, found_q in zip(edges, result.B.values, result.Q.values, strict=True):
        first, second, third = map(terms, closed_triangles(shells))
        triples = np.einsum("ta,tb,tc->abc", first, second, third, optimize=True)
        expected, (p1, p2, p3) = triples[different].sum().real / len(first), map(power, shells)
        assert found_b == pytest.approx(expected * plain.SIZE**6, rel=1e-3)
        assert found_q == pytest.approx(expected / (p1 * p2 + p2 * p3 + p3 * p1), rel=2e-3)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_without_shot_noise_a_bispectrum_needs_three_points(tmp_path, count):
    box = single_box_lake(tmp_path, plain.sample_box(gas=count, dm=count, stars=0, bh=0)).box()
    result = bispectrum(box, ["gas", "dm"], mesh=12, remove_shot_noise=True)
    assert (result.to_dataarray().isnull() == (count < 3)).all()


def lattice_with_density(root, contrast):
    """Return a box with a particle at each node of a mesh, whose mass is 1 + `contrast`."""
    nodes = np.indices(contrast.shape).reshape(3, -1).T * BOX / len(contrast)
    data = {"PartType0": {"Coordinates": nodes, "Masses": 1 + contrast.ravel()}}
    return single_box_lake(root, data | dark_matter(nodes[:1])).box()


def planted(root, quadratic, sign=1):
    """Return the bispectrum of g + `quadratic` g^2, and the power of the white Gaussian field g."""
    mesh, deviation = 32, 0.05
    gaussian = sign * np.random.default_rng(5).normal(0, deviation, (mesh,) * 3)
    field = gaussian + quadratic * (gaussian**2 - deviation**2)
    # The lattice has no window, so the one that will be divided out is put in.
    window = np.sinc(plain.wavevectors(mesh) / mesh).prod(axis=0) ** 2
    box = lattice_with_density(root, np.fft.ifftn(np.fft.fftn(field) * window).real)
    result = bispectrum(box, "gas", mesh=mesh, window="cic", bins=np.arange(3, 17) * FUNDAMENTAL)
    return result, deviation**2 * (plain.SIZE / mesh) ** 3


def test_a_gaussian_field_has_no_bispectrum_within_its_errors(tmp_path):
    result, power = planted(tmp_path, 0)
    symmetry = np.choose(1 * (result.k1 == result.k2) + (result.k2 == result.k3), [1, 2, 6])
    pulls = result.B / np.sqrt(symmetry * plain.SIZE**3 * power**3 / result.triangles)
    assert pulls.size > 300
    assert abs(pulls.mean()) < 3 / pulls.size**0.5
    assert pulls.std() == pytest.approx(1, abs=0.12)
    assert abs(pulls).max() < 4.5


def test_a_local_quadratic_term_gives_its_known_bispectrum(tmp_path):
    """B = 2 f (P1 P2 + P2 P3 + P3 P1). Opposite fields g cancel most of the scatter."""
    (one, power), (other, _) = (planted(tmp_path / str(sign), 0.5, sign) for sign in (1, -1))
    mean = ((one + other) / 2).weighted(one.triangles).mean()
    assert float(mean.B) == pytest.approx(2 * 0.5 * 3 * power**2, rel=0.06)
    assert float(mean.Q) == pytest.approx(2 * 0.5, rel=0.03)


@pytest.mark.parametrize("form", [{"bins": 5}, {"k1": [0.5, 1.5], "k2": 1.5}], ids=str)
def test_threads_and_blocks_change_nothing(box, monkeypatch, form):
    options = {"mesh": 36, "remove_shot_noise": True} | form
    with thread_limit(1):
        expected = bispectrum(box, **options)
    with thread_limit(5):
        xr.testing.assert_identical(bispectrum(box, **options), expected)
        monkeypatch.setattr(triangle_sums, "_PLANES_AT_ONCE", 12)
        monkeypatch.setattr(triangle_sums, "_LARGEST_FOR_ONE_THREAD", 16)
        monkeypatch.setattr(cpu_products, "BLOCK_NODES", 700)
        kernels._count_triangles.cache_clear()
        xr.testing.assert_allclose(bispectrum(box, **options), expected, rtol=2e-5)


@pytest.mark.slow
def test_a_sweep_counts_once_caches_and_works_with_ensembles_and_files(tmp_path):
    for seed in range(3):
        write_run(tmp_path, plain.sample_box(200, 216, 0, 0, seed), run=f"CV_{seed}")
    lake = ingest_and_open(tmp_path, cache=True)
    options = {"species": ["gas", "stars"], "mesh": 16, "k1": [0.5, 0.8], "k2": 0.6}
    kernels._count_triangles.cache_clear()
    result = lake.apply(bispectrum, **options).compute()
    assert kernels._count_triangles.cache_info().misses == 1
    assert result.B.dims == ("run", "species", "k1", "k2", "mu")
    assert result.Q.sel(species="stars").isnull().all()
    with particle_reads() as reads:
        assert_array_equal(lake.apply(bispectrum, **options).B, result.B)
    assert not reads
    one = result.sel(species="gas", k1=0.5, k2=0.6)
    ax = cl.plot.bands(cl.ensemble.bands(one.Q))
    assert_allclose(ax.lines[0].get_ydata(), one.Q.median("run"))
    assert_array_equal(cl.ensemble.ratio(one, one).B, np.ones((3, 10)))
    result.to_netcdf(tmp_path / "saved.nc")
    with xr.open_dataset(tmp_path / "saved.nc") as saved:
        xr.testing.assert_equal(saved.triangles, result.triangles)


def test_the_triangles_of_boxes_of_two_sizes_are_not_divided(box, tmp_path):
    larger = single_box_lake(tmp_path, DATA, header={"BoxSize": 2 * BOX}).box()
    with pytest.raises(cl.UsageError, match="differ along triangle"):
        cl.ensemble.ratio(bispectrum(box, mesh=12), bispectrum(larger, mesh=12))


def test_two_volumes_have_the_same_triangles_or_are_not_joined(tmp_path):
    for volume, size in (("L25n256", BOX), ("L50n512", 2 * BOX)):
        folder = run_folder(tmp_path / "release", "CV_0", volume=volume)
        write_snapshot(folder, DATA, header={"BoxSize": size})
    cl.ingest(tmp_path / "release", tmp_path / "lake")
    both = cl.open_lake(tmp_path / "lake", volume=["L25n256", "L50n512"]).sel(snapshot=61)
    with pytest.raises(cl.UsageError, match="different shells"):
        both.apply(bispectrum, mesh=12)

    edges = np.array([0.4, 0.9, 1.2, 2, 3]) * FUNDAMENTAL  # the smaller box's first shell is empty
    result = both.apply(bispectrum, mesh=12, bins=edges).sel(run="CV_0").compute()
    assert result.k1_low.dims == ("triangle",)
    small, large = (result.isel(volume=n) for n in (0, 1))
    assert_array_equal(small.B.isnull(), small.triangles == 0)
    assert ((small.triangles == 0) & (large.triangles > 0)).any()
    modes = plain.contrast_modes(*plain.positions_and_masses(DATA, "matter"), 12, 3)
    small = small.sel(triangle=small.triangles > 0)
    assert_is_direct_sum(small, modes, edges_of(small))
    ratio = cl.ensemble.ratio(*(result.Q.isel(volume=n) for n in (0, 1)))
    assert np.isfinite(cl.plot.triangles(ratio).get_xlim()).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", [{"bins": 12}, {"k1": [3, 13], "k2": 14, "mu": [-0.9, -0.2]}], ids=str
)
def test_the_declared_memory_is_enough(box, form):
    options = {"mesh": 192, "remove_shot_noise": True, "device": "cpu"} | form
    bispectrum(box, mesh=12, remove_shot_noise=True)  # compiles
    with thread_limit(1):
        declared = bispectrum.definition(**options).memory(box)
        tracemalloc.start()
        try:
            bispectrum(box, **options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert declared / 4 < peak < declared


def test_a_job_that_does_not_fit_is_refused_before_reading(lake):
    lazy = lake.apply(bispectrum, mesh=2048, bins=[0.3, 1])
    with memory_limit(3e8), particle_reads() as reads:
        with pytest.raises(cl.ResourceError, match="bispectrum of"):
            lazy.compute()
        with pytest.raises(cl.ResourceError, match="Counting triangles"):
            lake.apply(bispectrum, mesh=1024)
    assert not reads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k1": 1}, "both k1= and k2="),
        ({"mu": 0.5}, "both k1= and k2="),
        ({"k1": 1, "k2": 1, "bins": 3}, "bins= has no effect"),
        ({"k1": [1, 1], "k2": 1}, "different ones"),
        ({"k1": [], "k2": 1}, "k1 is a finite number"),
        ({"k1": "1", "k2": 1}, "k1 is a finite number"),
        ({"k1": 1, "k2": np.nan}, "k2 is a finite number"),
        ({"k1": 0, "k2": 1}, "above 0"),
        ({"k1": 1, "k2": 1, "mu": [0, 3.14]}, "cosine"),
        ({"k1": xr.DataArray([1.0], attrs={"units": "1/Mpc"}), "k2": 1}, "takes h/Mpc"),
        ({"k1": range(1, 1001), "k2": range(1, 1001)}, "100,000"),
        ({"k1": 17, "k2": 1}, "Nyquist frequency of mesh=128.*mesh=138"),
        ({"k1": 1e300, "k2": 1}, "limit of 512"),
        ({"k1": 10, "k2": 10, "mu": 0.9}, "all third sides"),
        ({"bins": [1, 17]}, "Nyquist"),
        ({"bins": 64}, "Nyquist"),
        ({"bins": 129, "mesh": 1024}, "from 1 to 128"),
        ({"bins": [-1, 0, 1]}, "cannot be -1"),
        ({"bins": [2, 1]}, "rising order"),
        ({"bins": [0.01, 0.1]}, "No modes form a triangle"),
        ({"mesh": 2}, "Nyquist"),
        ({"where": "GroupMass > 1"}, "not particles"),
        ({"species": "gas", "weight": "Density"}, "Volume"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused_at_the_call(lake, options, message):
    with pytest.raises(cl.UsageError, match=message):
        lake.apply(bispectrum, **options)
