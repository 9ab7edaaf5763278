"""SQL and Polars on a lake with a source fetch what they read, and give the same rows."""

import duckdb
import numpy as np
import polars as pl
import pytest

import camels_lake as cl
from camels_lake.query.sql.names import column_names
from tests.query.fetching.test_offers import open_filling


def stored_fields(lake_root):
    """Return the names of the halos' fields that a lake stores, by run and snapshot."""
    lake = cl.open_lake(lake_root)
    catalogs = {(box.run, box.snapshot): box.catalog_columns("halos") for box in lake}
    return {box: list(filter(c.stores, c.field_names())) for box, c in catalogs.items()}


def test_a_query_fetches_only_its_columns_and_boxes(source, whole, lake_root):
    query = "select run, redshift, GroupPos_x from halos where snapshot = 61 and GroupMass > 1e12"
    relation = open_filling(lake_root, source).sql(f"{query} and run != 'SB35_1'")
    assert stored_fields(lake_root) == {("SB35_0", 90): []}
    assert relation.fetchall() == whole.sql(f"{query} and run != 'SB35_1'").fetchall() != []
    assert {box: set(fields) for box, fields in stored_fields(lake_root).items() if fields} == {
        (run, 61): {"GroupMass", "GroupPos"} for run in ("SB35_0", "SB35_2")
    }
    assert relation.fetchall() == whole.sql(f"{query} and run != 'SB35_1'").fetchall()


@pytest.mark.server
def test_a_box_whose_redshift_is_unknown_is_not_skipped(server, whole, lake_root):
    lakes = open_filling(lake_root, server.url).sel(snapshot=[61, 90]), whole
    found, expected = (
        lake.scan("subhalos", extra_fields=["is_central", "GroupMass"])
        .filter(pl.col("redshift") > 0.1, "is_central")
        .select("run", "snapshot", "GroupMass", "SubhaloGasMetalFractions_other")
        .collect()
        for lake in lakes
    )
    assert found.equals(expected) and found["run"].n_unique() == 3


@pytest.mark.parametrize("kind", ["halos", "rockstar"])
def test_all_columns_equal_those_of_an_ingested_lake(source, whole, lake_root, kind):
    lakes = open_filling(lake_root, source), whole
    found, expected = (lake.sel(run="SB35_1", z=0).sql(f"from {kind}").pl() for lake in lakes)
    assert found.select(expected.columns).equals(expected)
    # Until a field is fetched, nothing shows that it lacks the elements which only SIMBA lists.
    for name in set(found.columns) - set(expected.columns):
        assert name.endswith(("_S", "_Ca")) and found[name].null_count() == found.height


def test_rockstars_odd_names_are_those_of_its_catalog(whole):
    expected = cl.to_pandas(whole.catalog("rockstar", where="`T/|U|` > 0.4 and pid == -1"))
    found = whole.sql("select * from rockstar where T_over_U > 0.4 and pid = -1").df()
    assert len(found) > 3
    assert all(name.isidentifier() for name in found)
    for field, name in column_names(expected).items():
        np.testing.assert_array_equal(found[name], expected[field])


def test_max_fetch_stops_a_query(source, lake_root):
    open_filling(lake_root, source).sel(run="SB35_0", z=0).sql("from halos").fetchall()
    lake = open_filling(lake_root, source, max_fetch=1000)
    assert lake.sql("from halos where run = 'SB35_0' and snapshot = 90").fetchall()
    with pytest.raises(duckdb.Error, match=r"ResourceError.*max_fetch"):
        lake.sql("from halos where snapshot = 90").fetchall()
    with pytest.raises(cl.ResourceError, match="max_fetch"):
        lake.scan("halos").filter(snapshot=90).collect()
    assert list(stored_fields(lake_root)) == [("SB35_0", 90)]
