"""The tables of `Lake.sql` and `Lake.scan`: their names, what they read, and mistakes."""

import pickle
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import camels_lake as cl
from camels_lake.query.sql import batches
from camels_lake.query.sql.names import column_names
from camels_lake.schema.halos import HALO_FIELDS
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.query.sql.conftest import SIZES

ROWS = 2 * sum(SIZES.values())


def test_names_need_no_quoting_and_differ_in_more_than_case():
    odd = ["T/|U|", "A[x]", "a_X", "mmp?", "desc", "left", "set", "2nd", "Gas", "gas", "é"]
    expected = "T_over_U A_x_2 a_X mmp desc_ left_ set _2nd Gas gas_2 _"
    assert list(column_names(odd).values()) == expected.split()
    names = list(column_names([*HALO_FIELDS, *odd]).values())
    quoted = ", ".join(f'{number} as "{name}"' for number, name in enumerate(names))
    found = duckdb.connect().sql(f"select {', '.join(names)} from (select {quoted})").fetchall()
    assert found == [tuple(range(len(names)))]


def test_runs_has_the_parameters_and_joins_the_catalogs(lake):
    runs = lake.sql("select * from runs order by run_order").df()
    assert runs.run.tolist() == list(SIZES)
    np.testing.assert_allclose(runs.Omega0, 0.2 + 0.02 * np.arange(len(SIZES)))
    assert lake.sql("select count(sigma8) from runs").fetchall() == [(0,)]
    assert lake.scan("runs").collect().equals(lake.sql("from runs").pl())
    counts = lake.sql(
        "select Omega0, count(id) from runs left join halos using (suite, volume, run) "
        "group by all order by Omega0"
    )
    assert counts.fetchall() == [
        (o, 2 * n) for o, n in zip(runs.Omega0, SIZES.values(), strict=True)
    ]


def test_a_relation_can_be_run_again_and_joined_with_others(lake):
    massive = lake.sql("select run, snapshot, id from halos where GroupMass > 1e13; -- and no more")
    count = lake.catalog("halos", [], "GroupMass > 1e13").sizes["row"]
    assert len(massive.fetchall()) == len(massive.df()) == count < ROWS
    keys = "run, snapshot, id"
    for joined in (
        massive.set_alias("a").join(massive.set_alias("b"), keys),
        massive.join(lake.sql("from halos"), keys),
        massive.join(lake.sel(set=["CV", "LH"]).sql("from runs"), "run"),
    ):
        assert len(joined.fetchall()) == count
    # Its own `halos` lacks the rows that it does not need, so nothing else may read that.
    with pytest.raises(duckdb.CatalogException):
        massive.filter("id < (select count(*) from halos)")


def test_a_query_can_name_what_catalog_derives_and_the_users_tables(lake):
    fields = ["GroupPos[z]", "Omega0"]
    expected = cl.to_pandas(lake.catalog("subhalos", fields, "is_central and id < 4"))
    query = "select s.grouppos_z, Omega0 from subhalos s join mine using (id) where is_central"
    found = lake.sql(query, tables={"mine": pd.DataFrame({"id": range(4)})}).fetchall()
    assert sorted(found) == sorted(expected[fields].itertuples(index=False, name=None)) != []


def test_threads_can_query_at_once_and_a_scan_can_be_pickled(lake):
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(lambda _: lake.sql("select count(GroupLen) from halos").fetchall(), "abc")
    assert list(counts) == [[(ROWS,)]] * 3
    assert pickle.loads(pickle.dumps(lake.scan("halos"))).collect().height == ROWS


def in_sql(condition):
    return lambda lake: lake.sql(f"select GroupLen from halos where {condition}").fetchall()


def in_polars(*conditions):
    return lambda lake: lake.scan("halos").filter(*conditions).select("GroupLen").collect()


def in_relation(condition):
    return lambda lake: lake.sql("from halos").filter(condition).select("GroupLen").fetchall()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (in_sql("true"), ROWS),
        (in_sql("run = 'CV_2'"), 2 * 23),
        (in_sql("run in ('CV_0', 'LH_3') and snapshot = 61"), 40 + 31),
        (in_sql("set like 'L%' and redshift > 0.5"), 31),
        (in_sql("run like '%_10' and set != 'LH'"), 2 * 64),
        (in_sql("Omega0 > 0.27"), 2 * 31),
        (in_sql("suite = 'SIMBA'"), 0),
        (in_sql("GroupMass > 1e15"), 0),
        (in_sql("GroupLen between 1e6::int and 1e7::int"), 0),
        (in_relation("run = 'LH_3' or (run = 'CV_2' and snapshot = 90)"), 2 * 31 + 23),
        (in_polars(pl.col("run").str.starts_with("L"), pl.col("snapshot") == 90), 31),
        (in_polars(pl.col("GroupMass") > 1e15, pl.col("id") % 2 == 0), 0),
        (in_polars(pl.col("GroupMass").is_between(1e15, 1e16)), 0),
    ],
)
def test_only_the_needed_columns_boxes_and_chunks_are_read(lake, reads, query, expected):
    query(lake)
    assert reads["values"] == expected


def test_a_cut_in_a_subquery_reads_only_the_chunks_that_can_pass(lake, reads):
    query = "with h as (select GroupMass m from halos) select count(*) from h where m > 10 ** 13.5"
    [(count,)] = lake.sql(query).fetchall()
    assert 0 < count <= reads["values"] < ROWS / 2


def test_rows_are_read_a_batch_at_a_time(lake, reads, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", 10)
    relation, scan = lake.sql("select sum(GroupLen) from halos"), lake.scan("halos")
    assert not reads["values"]
    assert relation.fetchall() == [(scan.select(pl.sum("GroupLen")).collect().item(),)]
    assert (reads["values"], reads["most"]) == (2 * ROWS, 10)


def test_gaps_matter_only_in_the_tables_that_are_named(root, lake, tmp_path):
    query = "with rockstar as (from runs) select count(*) as subhalos from rockstar -- rockstar"
    assert lake.sql(query).fetchall() == [(len(SIZES),)]
    with pytest.raises(cl.MissingDataError, match="rockstar"):
        lake.sql("from rockstar")
    shutil.copytree(root / "lake", tmp_path / "lake")
    write_catalog(product_folder(tmp_path / "more", "FOF_Subfind", "CV_5"), number=90, a=1.0)
    cl.ingest(tmp_path / "more", tmp_path / "lake", progress=False)
    gappy = cl.open_lake(tmp_path / "lake")
    for query in (lambda: gappy.sql("from halos"), lambda: gappy.scan("halos")):
        with pytest.raises(cl.MissingDataError, match="CV_5 snapshot 61"):
            query()
    for missing, rows in {"nan": ROWS + 30, "drop": ROWS}.items():
        assert gappy.sql("select count(*) from halos", missing=missing).fetchall() == [(rows,)]
        assert gappy.scan("halos", missing=missing).collect().height == rows


def test_boxes_in_other_code_units_are_refused(release_root, lake_root):
    for run, header in {"CV_0": {}, "CV_1": {"UnitMass_in_g": 1.989e33}}.items():
        write_catalog(
            product_folder(release_root, "FOF_Subfind", run), random_halos(), header=header
        )
    cl.ingest(release_root, lake_root, progress=False)
    halos = cl.open_lake(lake_root).scan("halos", units="code")
    with pytest.raises(cl.UsageError, match=r"CV_1.* stores GroupMass in"):
        halos.filter(pl.col("GroupMass") > 1).select("id").collect()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select * from haloes", "'halos'"),
        ("select GroupMas from halos", "GroupMass"),
        ("select GroupPos[0] from halos", "GroupPos_x"),
        ("select * from main.halos", "without a schema"),
        ("selct 1", "syntax error"),
        ("select 1); select (2", "syntax error"),
        (" -- nothing", "no statement"),
        ("create table t as from runs", "one SELECT statement, but this has CREATE"),
        ("select 1; select 2", "one SELECT statement"),
        (None, "A query is text"),
    ],
)
def test_a_mistake_is_explained(lake, query, message):
    with pytest.raises(cl.UsageError, match=message):
        lake.sql(query)


def test_no_extension_is_installed_or_loaded_unasked(lake):
    settings = "select value from duckdb_settings() where name like 'auto%_known_extensions'"
    assert lake.sql(settings).fetchall() == [("false",)] * 2


def test_without_the_extra_the_error_names_it(lake, monkeypatch):
    monkeypatch.setattr("camels_lake.errors.find_spec", lambda name: None)
    for query in (lambda: lake.sql("from runs"), lambda: lake.scan("halos")):
        with pytest.raises(ImportError, match=re.escape('pip install ".[sql]"')):
            query()
