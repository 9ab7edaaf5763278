"""Which results stay current when an ingestion adds the parameters that a run's set implies."""

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.box.reader import FORMAT_1_PARAMETERS
from camels_lake.box.tracing import dependencies_of, with_empty_trace
from camels_lake.store.records import fingerprint
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import COSMOLOGY, write_parameter_table, write_snapshot

ROW = {"Omega0": COSMOLOGY["Omega0"], "sigma8": 0.8, "A_SN1": 2.0}


def tilted_mass(box):
    return box.catalog_columns("halos").read("GroupMass").sum() * box.parameters["n_s"]


def test_a_box_of_another_volume_gets_no_fixed_values(release_root, lake_root):
    write_snapshot(release_root, header={"BoxSize": 50000.0})
    cl.ingest(release_root, lake_root, suite="SIMBA", set="LH", run="LH_0")
    assert np.isnan(cl.open_lake(lake_root).index.n_s.item())


@pytest.fixture
def ingest_again(release_root, lake_root, monkeypatch):
    """Ingest a run as format 1 did, and return a function that adds its parameters."""
    write_catalog(product_folder(release_root, "FOF_Subfind", suite="SIMBA"))
    table = write_parameter_table(release_root, {"CV_0": ROW}, suite="SIMBA")
    tables = {"parameters": table}
    with monkeypatch.context() as earlier:
        earlier.setattr("camels_lake.ingestion.planning.plan.fixed_parameters", lambda *_: {})
        earlier.setattr(
            "camels_lake.sources.parameter_tables.apply_suite_corrections", lambda row, *_: row
        )
        cl.ingest(release_root, lake_root, **tables)

    def ingest_again():
        cl.ingest(release_root, lake_root, restore=False, **tables)
        lake = cl.open_lake(lake_root)
        assert lake.index.n_s == 0.9624 and lake.index.GALSF_SUBGRID_DAA_LOADFACTOR > 0
        return lake

    return ingest_again


def test_a_kept_result_outlives_parameters_that_it_did_not_read(ingest_again, lake_root):
    lake, options = cl.open_lake(lake_root), {"where": "GroupMass > sigma8"}
    before = lake.apply(cl.stats.halo_mass_function, **options).compute()
    lake.apply(tilted_mass, version=1).compute()
    cl.drop_particles(lake_root, set="CV", products="subfind")
    lake = ingest_again()
    after = lake.apply(cl.stats.halo_mass_function, **options).compute()
    xr.testing.assert_equal(after.variable, before.variable)
    with pytest.raises(cl.MissingDataError, match="dropped"):
        lake.apply(tilted_mass, version=1).compute()


def test_the_fingerprint_of_format_1_ignores_only_added_parameters(ingest_again, lake_root):
    def recorded(lake):
        box = with_empty_trace(lake.box())
        box._reader.record_dependency(FORMAT_1_PARAMETERS)
        return dependencies_of(box)[FORMAT_1_PARAMETERS]

    earlier = cl.open_lake(lake_root)
    assert recorded(earlier) == fingerprint(earlier.box()._reader.run.parameters)
    assert recorded(ingest_again()) == recorded(earlier)
