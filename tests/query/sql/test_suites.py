"""The tables of a list of suites, and of N-body twins."""

from functools import partial

import numpy as np
import polars as pl
import pytest

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog

SUITES = ["IllustrisTNG", "SIMBA"]
WIDTHS = {"IllustrisTNG": 10, "SIMBA": 11}
RUNS = {"IllustrisTNG": ["CV_0", "CV_1"], "SIMBA": ["CV_0"], "IllustrisTNG_DM": ["CV_0", "CV_1"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A source and its lake. The suites list other elements, and only SIMBA has `GroupSFR`."""
    root = tmp_path_factory.mktemp("suites")
    for seed, (suite, run) in enumerate((s, run) for s, runs in RUNS.items() for run in runs):
        data, rng = random_halos(10 + seed, seed), np.random.default_rng(seed)
        if suite in WIDTHS:
            fractions = rng.random((10 + seed, WIDTHS[suite]), "f4")
            data["Group"]["GroupGasMetalFractions"] = fractions
        if suite == "SIMBA":
            data["Group"]["GroupSFR"] = rng.random(10 + seed)
        write_catalog(product_folder(root / "source", "FOF_Subfind", run, suite=suite), data)
    cl.ingest(root / "source", root / "lake", progress=False)
    return root


@pytest.fixture(params=["ingested", "with a source"])
def both(request, site, lake_root):
    if request.param == "ingested":
        return cl.open_lake(site / "lake", suite=SUITES, cache=False)
    return cl.open_lake(lake_root, source=site / "source", suite=SUITES, cache=False)


def test_a_list_has_the_rows_of_each_suite_and_null_where_one_lacks_a_column(site, both):
    fields = ["GroupMass", "GroupGasMetalFractions[Fe]", "GroupGasMetalFractions[Ca]", "GroupSFR"]
    listed = cl.open_lake(site / "lake", suite=SUITES)
    expected = cl.to_pandas(listed.catalog("halos", fields, "GroupMass > 1e11", missing="nan"))
    assert 0 < expected.GroupSFR.count() < len(expected)
    for found in (
        both.sql("from halos where GroupMass > 1e11", missing="nan").pl(),
        both.scan("halos", missing="nan").filter(pl.col("GroupMass") > 1e11).collect(),
    ):
        for field in expected:
            name = field.replace("[", "_").rstrip("]")
            np.testing.assert_array_equal(found[name], expected[field].to_numpy(), field)
    query = "select distinct suite from halos where GroupGasMetalFractions_Ca >= 0"
    assert both.sql(query, missing="nan").fetchall() == [("SIMBA",)]


def test_a_run_that_a_suite_lacks_is_a_gap(both):
    with pytest.raises(cl.MissingDataError, match="CV_1"):
        both.sql("from halos")
    query = "select suite, run, count(*) from halos group by all order by all"
    expected = [("IllustrisTNG", "CV_0", 10), ("SIMBA", "CV_0", 12)]
    assert both.sql(query, missing="drop").fetchall() == expected
    runs = both.sql("select suite, run from runs order by run_order").fetchall()
    assert runs == [(suite, run) for suite in SUITES for run in RUNS[suite]]


def test_a_filter_on_the_suite_skips_the_other(site, reads):
    both = cl.open_lake(site / "lake", suite=SUITES).sel(run="CV_0")
    assert len(both.sql("select GroupLen from halos where suite = 'SIMBA'").fetchall()) == 12
    assert reads["values"] == 12


def test_twins_have_the_labels_of_their_hydro_runs(site):
    twins = cl.open_lake(site / "lake", suite="IllustrisTNG").nbody
    expected = cl.to_pandas(twins.catalog("halos", "GroupMass"))
    found = twins.sql(f"select {', '.join(expected)} from halos").fetchall()
    assert found == list(expected.itertuples(index=False, name=None))
    assert len(found) == 13 + 14


@pytest.mark.parametrize("how", ["sum", "count", lambda rows: rows.sum("row")])
def test_what_a_suite_lacks_is_not_reduced_to_zero(both, how):
    table = both.sel(run="CV_0", snapshot=both.index.snapshot.item()).catalog(
        "halos", ["GroupSFR", "GroupGasMetalFractions"]
    )
    reduced = cl.ensemble.per_run(table, how)
    calcium = cl.ensemble.per_run(table.GroupGasMetalFractions.sel(element="Ca"), how)
    for lacking in (reduced.GroupSFR, reduced.GroupGasMetalFractions.sel(element="Ca"), calcium):
        assert lacking.isnull().values.tolist() == [True, False]
    assert (reduced.GroupGasMetalFractions.sel(element="Fe") > 0).all()
    of_frame = cl.ensemble.per_run(cl.to_pandas(table), "sum")
    assert of_frame["GroupGasMetalFractions[Ca]"].isnull().values.tolist() == [True, False]


def test_a_box_without_the_catalog_is_a_gap_in_a_result_of_sql(tmp_path):
    options = {"particles": 8, "twins": False, "pieces": 1}
    write = partial(cl.synthetic.write_archive, tmp_path / "source", **options)
    write(runs=["CV_0", "CV_1"], products="subfind")
    write(runs="CV_2", products="snapshot")
    cl.ingest(tmp_path / "source", tmp_path / "lake", progress=False)
    lake = cl.open_lake(tmp_path / "lake").sel(z=0)
    for name in ("GroupMass", "mass"):
        query = f"select run, GroupMass as {name} from halos where run = 'CV_0' limit 3"
        rows = lake.sql(query, missing="nan")
        counts = cl.ensemble.per_run(rows.df(), lake=lake)[name]
        np.testing.assert_array_equal(counts, [3, 0, np.nan])
    with pytest.raises(cl.UsageError, match=r"Pass its df\(\)"):
        cl.ensemble.per_run(rows, lake=lake)


def test_rows_of_twins_are_not_given_to_hydro_runs(site):
    hydro = cl.open_lake(site / "lake", suite="IllustrisTNG")
    twins = hydro.nbody.catalog("halos", "GroupMass")
    assert cl.ensemble.per_run(twins, lake=hydro.nbody).attrs["suite"] == "IllustrisTNG_DM"
    with pytest.raises(cl.UsageError, match="is of IllustrisTNG_DM"):
        cl.ensemble.per_run(twins, lake=hydro)


def test_a_dropped_run_is_not_counted_as_empty(both):
    query = "select suite, run, count(id) from runs left join halos using (suite, run) group by all"
    counts = sorted(both.sql(query, missing="drop").fetchall())
    assert counts == [("IllustrisTNG", "CV_0", 10), ("SIMBA", "CV_0", 12)]
