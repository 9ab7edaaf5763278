"""Every built-in statistic of a list of suites equals those of the suites alone."""

import pytest

import camels_lake as cl
from tests.helpers.built_in_statistics import BUILT_IN, OPTIONS
from tests.query.joining.conftest import SIMBA, SMALL, TNG, assert_part_equals
from tests.query.joining.test_tables_of_lists import assert_rows_equal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("every")
    products = ["snapshot", "subfind", "sublink", "sfr", "pk", "cmd", "cmd_grids"]
    for suite, runs in {TNG: ["LH_0", "LH_1"], SIMBA: ["LH_0"]}.items():
        options = {"runs": runs, "snapshots": [60, 90], "particles": 12, "products": products}
        cl.synthetic.write_archive(root / "source", suite=suite, volume=SMALL, **options)
    cl.ingest(root / "source", root / "lake", progress=False)
    return cl.open_lake(root / "lake", suite=[TNG, SIMBA], cache=False).sel(z=0)


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"contamination"}))  # which is of zooms
def test_a_statistic(lake, name):
    statistic, options = getattr(cl.stats, name), OPTIONS.get(name, {})
    joined = lake.apply(statistic, missing="nan", **options).compute()
    for part in lake.split():
        alone = part.apply(statistic, **options).compute()
        if "row" in alone.dims:
            as_table = (x if hasattr(x, "data_vars") else x.to_dataset() for x in (joined, alone))
            assert_rows_equal(*as_table)
        else:
            assert_part_equals(joined, alone)
