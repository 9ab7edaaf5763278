"""Baryonic suppression: a run's spectrum over its twin's."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import camels_lake as cl
from tests.helpers.reference_statistics import positions_and_masses, sample_box, spectrum
from tests.helpers.small_lakes import ingest_and_open, particle_reads, write_run

MESH = 9
HYDRO = {f"CV_{n}": sample_box(gas=200, dm=216, stars=40, bh=0, seed=n) for n in range(3)}
TWINS = {f"CV_{n}": {"PartType1": sample_box(dm=216, seed=9 + n)["PartType1"]} for n in (0, 2)}


def expected(run, species="matter", **options):
    terms = (HYDRO[run], species), (TWINS[run], "matter")
    above, below = (spectrum(*positions_and_masses(*term), MESH, **options) for term in terms)
    return above / below


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("suppression")
    for suite, runs in {"IllustrisTNG": HYDRO, "IllustrisTNG_DM": TWINS}.items():
        for run, data in runs.items():
            write_run(root, data, run, suite)
    ingest_and_open(root)
    return root


@pytest.fixture
def lake(root, tmp_path):
    return cl.open_lake(root / "lake", cache=tmp_path / "cache").sel(snapshot=61)


@pytest.fixture
def paired(lake):
    return lake.sel(run=list(TWINS))


@pytest.mark.parametrize("species", ["matter", "dm"])
def test_it_is_the_ratio_of_the_reference_spectra(paired, species):
    options = {"window": "tsc", "interlaced": True}
    with particle_reads() as reads:
        ratio = paired.suppression(species, MESH, **options)
    assert not reads and ratio.dims == ("run", "k")
    for run in TWINS:
        reference = expected(run, species, order=3, interlaced=True)
        assert_allclose(ratio.sel(run=run), reference, rtol=1e-4)
        direct = cl.stats.suppression(paired.sel(run=run).box(), species, MESH, **options)
        assert_allclose(direct, reference, rtol=1e-4)
        assert (direct.name, direct.units) == ("suppression", "1")


def test_it_is_labelled_as_a_ratio_of_the_hydro_runs(paired, tmp_path):
    ratio = paired.suppression(mesh=MESH)
    assert (ratio.name, ratio.long_name) == ("suppression", "baryonic suppression")
    assert (ratio.units, ratio.attrs["suite"]) == ("1", "IllustrisTNG")
    assert ratio.recipe.startswith("suppression(") and "shot_noise" not in ratio.coords
    ax = cl.plot.spectra(ratio)
    assert ax.get_yscale() == "linear" and "baryonic suppression" in ax.get_ylabel()
    ax.figure.savefig(tmp_path / "suppression.png")  # which typesets the label
    assert cl.ensemble.rebin(ratio, bins=2).units == "1"
    ratio.to_netcdf(tmp_path / "saved.nc")
    assert cl.is_current(xr.load_dataarray(tmp_path / "saved.nc"), paired)


def test_it_shares_the_cache_of_spectra(paired):
    cost = paired.estimate(cl.stats.suppression, mesh=MESH)
    assert (cost.statistic, cost.boxes, cost.cached) == ("suppression", 4, 0)
    for side in (paired, paired.nbody):
        side.power_spectrum(mesh=MESH).compute()
    with particle_reads() as reads:
        assert np.isfinite(paired.apply(cl.stats.suppression, mesh=MESH)).all()
    assert not reads and paired.estimate(cl.stats.suppression, mesh=MESH).cached == 4


def test_a_run_without_a_twin_is_a_gap(lake):
    with pytest.raises(cl.MissingDataError, match="CV_1"):
        lake.suppression(mesh=MESH)
    with_gaps = lake.suppression(mesh=MESH, missing="nan")
    assert with_gaps.notnull().any("k").values.tolist() == [True, False, True]
    dropped = lake.suppression(mesh=MESH, missing="drop")
    assert dropped.run.values.tolist() == list(TWINS) and "1 dropped" in dropped.runs
    assert_allclose(dropped, [expected(run) for run in TWINS], rtol=1e-4)
    with particle_reads() as reads, pytest.raises(cl.MissingDataError, match="twin"):
        cl.stats.suppression(lake.sel(run="CV_1").box())
    assert not reads


def test_n_body_runs_are_refused(root, paired):
    twins = cl.open_lake(root / "lake", suite="IllustrisTNG_DM")
    for query in (
        paired.nbody.suppression,
        twins.suppression,
        lambda: cl.stats.suppression(paired.sel(run="CV_0").box().nbody),
    ):
        with pytest.raises(cl.UsageError, match="is itself N-body"):
            query()


def test_a_twin_of_another_resolution_needs_a_mesh(tmp_path):
    write_run(tmp_path, HYDRO["CV_0"])
    write_run(tmp_path, {"PartType1": sample_box(dm=64)["PartType1"]}, suite="IllustrisTNG_DM")
    lake = ingest_and_open(tmp_path)
    with pytest.raises(cl.UsageError, match="same mesh="):
        lake.suppression()
    assert np.isfinite(lake.suppression(mesh=MESH)).all()


def test_a_job_keeps_it_without_particles(root, tmp_path):
    job = tmp_path / "job.toml"
    settings = f"source = '{root}/release'\nlake = 'kept'\nrun = ['CV_0', 'CV_2']\n"
    settings += "settle_seconds = 0\nkeep_particles = false\n"
    settings += f"[[statistics]]\nname = 'suppression'\nmesh = {MESH}\n"
    job.write_text(settings + "of = 'nbody'")
    with pytest.raises(cl.UsageError, match="is itself N-body"):
        cl.run_job(job)
    job.write_text(settings)
    assert not cl.run_job(job).failed
    with particle_reads() as reads:
        ratio = cl.open_lake(tmp_path / "kept").sel(snapshot=61).suppression(mesh=MESH).compute()
    assert not reads
    assert_allclose(ratio, [expected(run) for run in TWINS], rtol=1e-4)


def test_max_fetch_counts_runs_and_twins_together(root, tmp_path):
    def filling(**limit):
        lake = cl.open_lake(tmp_path / "filling", source=root / "release", **limit)
        return lake.sel(run=list(TWINS), snapshot=61)

    both = filling().estimate(cl.stats.suppression, mesh=MESH).bytes_to_fetch
    hydro = filling().estimate(cl.stats.power_spectrum, mesh=MESH).bytes_to_fetch
    assert both / 2 < hydro < both
    with pytest.raises(cl.ResourceError, match="max_fetch"):
        filling(max_fetch=(hydro + both) / 2).suppression(mesh=MESH).compute()
    ratio = filling(max_fetch=1.1 * both).suppression(mesh=MESH)
    assert_allclose(ratio, [expected(run) for run in TWINS], rtol=1e-4)
