"""Labels, responses and splits with each suite's own parameters, and with the zooms' pairs."""

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.learn.sets.labelled_boxes import label_boxes
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import (
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)

SIX = {"Omega_m": 0.3, "sigma_8": 0.8, "A_SN1": 1, "A_AGN1": 1, "A_SN2": 1, "A_AGN2": 1, "seed": 67}


def lake_of(root, suite, changes):
    """Return a lake of a suite's runs, given how each one's row differs from the fiducial one."""
    for run in changes:
        folder = run_folder(root / "release", run, suite=suite)
        write_snapshot(folder, random_particles(dm=8), header={"OmegaBaryon": None})
    rows = {run: SIX | change for run, change in changes.items()}
    write_parameter_table(root / "release", rows, suite=suite)
    cl.ingest(root / "release", root / "lake", progress=False)
    return cl.open_lake(root / "lake", suite=suite, cache=False)


def set_of_arrays(suite, parameters, runs=("SB7_0", "SB7_1"), **options):
    """Return a training set of made-up spectra with the given parameters."""
    power = np.random.default_rng(0).uniform(1, 2, (len(runs), 3))
    return cl.learn.spectra_set_of_arrays(
        [1, 2, 3], power, parameters, runs=runs, suite=suite, labels=list(parameters), **options
    )


def test_a_set_has_the_cosmology_that_its_table_leaves_out(tmp_path):
    lake = lake_of(tmp_path, "SIMBA", {"LH_0": {"A_AGN2": 0.5}})
    found = lake.box().parameters
    assert (found["OmegaBaryon"], found["n_s"], found["BH_QUENCH_JET"]) == (0.049, 0.9624, 3500)
    assert found["HubbleParam"] == 0.7  # A header overrules the set.
    assert lake.box().cosmology("OmegaBaryon") == 0.049
    assert np.isnan(lake_of(tmp_path, "Mine", {"LH_0": {}}).index.n_s).all()


@pytest.mark.parametrize(
    ("suite", "name", "span"),
    [("Astrid", "A_AGN2", 16), ("Swift-EAGLE", "A_AGN2", 4), ("SIMBA", "BH_QUENCH_JET", 4)],
)
def test_a_response_is_over_the_suites_own_range(tmp_path, suite, name, span):
    changes = {"1P_p6_n1": {"A_AGN2": 0.5}, "1P_p1_0": {}, "1P_p6_1": {"A_AGN2": 2}}
    lake = lake_of(tmp_path, suite, changes)
    for spelling in ("p6", "a_agn2", name):
        assert lake.vary(spelling).index.A_AGN2.values.tolist() == [0.5, 1, 2]
    with pytest.raises(cl.UsageError, match="WindEnergyIn1e51erg"):
        lake.vary("WindEnergyIn1e51erg")
    index = lake.sel(snapshot=61).index
    result = xr.ones_like(index.box_size) * index.A_AGN2**3  # It has no attribute `suite`.
    slope = cl.ensemble.response(result, relative=True).sel(parameter=name)
    assert (slope.item(), slope.log, slope.span) == (
        pytest.approx(3),
        True,
        pytest.approx(np.log(span)),
    )


def test_labels_are_scaled_over_the_suites_own_ranges():
    parameters = {"OmegaBaryon": [0.01, 0.07], "A_AGN2": [0.25, 2]}
    everything = cl.learn.Split(fractions=(1, 0, 0), by="name")
    astrid = set_of_arrays("Astrid", parameters, split=everything)
    np.testing.assert_allclose(astrid.y, [[0, 0], [0.75, 0.75]], atol=1e-6)
    with pytest.raises(cl.UsageError, match="A_AGN2 of Astrid is no label of SIMBA"):
        set_of_arrays("SIMBA", parameters, like=astrid)
    # A model of one suite is tested on another with the ranges that it was trained with.
    baryons = {"OmegaBaryon": [0.029, 0.089]}
    tng = set_of_arrays("IllustrisTNG", baryons, split=everything)
    np.testing.assert_allclose(
        set_of_arrays("Astrid", baryons, like=tng).y, [[0], [1.5]], atol=1e-6
    )


def test_a_split_by_name_keeps_each_pair_of_zooms_together():
    runs = np.array([f"GZ28_{number}" for number in range(768)])
    sides = cl.learn.Split(by="name").sides(runs, np.full(768, np.nan))
    for start, size in [(0, 128), (256, 128), (512, 64), (640, 64)]:
        bases, surrogates = sides[start : start + 2 * size].reshape(2, size)
        assert bases.tolist() == surrogates.tolist() and len(set(bases)) == 3


def test_zooms_and_their_twins_carry_their_mass_and_pair(release_root, lake_root):
    for suite in ("IllustrisTNG", "IllustrisTNG_DM"):
        for run in ("GZ28_0", "GZ28_1", "GZ28_2"):
            write_catalog(
                product_folder(release_root, "FOF_Subfind", run, suite=suite, volume="zoom")
            )
    (table := release_root / "Sims/IllustrisTNG/zoom/GZ28/GZ28_params.csv").parent.mkdir(
        parents=True
    )
    table.write_text(
        ",Omega0,sigma8,MASS,surrogate\n0,0.3,0.7,13.5,\n1,0.3,0.8,14.25,\n2,0.3,0.9,14.25,1.0"
    )
    cl.ingest(release_root, lake_root, progress=False)
    for suite in ("IllustrisTNG", "IllustrisTNG_DM"):
        lake = cl.open_lake(lake_root, suite=suite).sel(z=1)
        assert lake.index.Mass.values.tolist() == [13.5, 14.25, 14.25]
        np.testing.assert_array_equal(lake.index.Surrogate, [np.nan, np.nan, 1])
        assert lake.index.base_run.values.tolist() == ["GZ28_0", "GZ28_1", "GZ28_1"]
    assert lake.sel(Mass=slice(14, 15)).index.sigma8.values.tolist() == [0.8, 0.9]
    for by, seed in [(by, seed) for by in ("seed", "name") for seed in range(8)]:
        _, boxes = label_boxes(lake, ("subfind",), "raise", None, cl.learn.Split(seed, by=by), None)
        assert boxes.columns["side"][1] == boxes.columns["side"][2]
