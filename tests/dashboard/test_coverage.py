"""What the dashboard counts as stored, and as expected."""

import camels_lake as cl
from camels_lake.dashboard.coverage import Cell, coverages
from camels_lake.dashboard.requested import SuiteRequests, output_bits
from tests.helpers.index_only_lakes import write_index

SUITE = "IllustrisTNG", "L25n256"


def rows_of(coverage):
    """Return the text of each row by set and product."""
    return {
        (group.name, row.label): ", ".join([row.stored, *row.remarks])
        for group in coverage.sets
        for row in group.rows
    }


def test_dropped_products_are_not_counted(release_root, lake_root):
    products = ["subfind", "sfr"]
    cl.synthetic.write_archive(
        release_root,
        runs=["CV_0", "CV_1"],
        snapshots=90,
        products=products,
        particles=8,
        twins=False,
        volume="L25n256",
    )
    cl.ingest(release_root, lake_root)
    cl.drop_particles(lake_root, run="CV_0", products=products, force=True)
    [coverage] = coverages([SuiteRequests(str(lake_root), *SUITE)], [])
    assert rows_of(coverage) == {("CV", product): "1 of 2, 1 freed" for product in products}


def test_each_state_is_told_apart_and_each_set_has_its_own_outputs(lake_root):
    runs = {
        "CV_0": {90: {}},
        "CV_1": {90: {"complete": False}},
        "CV_2": {90: {"complete": False, "bytes": 0}},
        "CV_3": {90: {"dropped": True}},
        "CV_4": {90: {}},
        "LH_0": {14: {}, 18: {}},
    }
    write_index(lake_root, *SUITE, runs)
    requests = SuiteRequests(str(lake_root), *SUITE)
    for run in ("CV_5", "CV_6", "CV_7"):
        requests.add(run, "", ["snapshot"], output_bits([90]))
    failures = [
        ("verify", "CV_4 snapshot 90"),  # damaged
        ("ingest", "CV_5"),  # before its files were listed
        ("power-spectrum", "CV_6 snapshot 90"),  # could not be fetched
        ("power-spectrum", "CV_0 snapshot 90"),  # which says nothing against its particles
    ]
    keys = [(str(lake_root), kind, " ".join([*SUITE, label])) for kind, label in failures]
    [coverage] = coverages([requests], keys)
    assert rows_of(coverage) == {
        ("CV", "particles"): "2 of 8, 1 in part, 1 freed, 1 header only, 3 failed",
        ("LH", "particles"): "2 of 2",
    }
    assert [(s.snapshots, s.failed_runs) for s in coverage.sets] == [([90], 3), ([14, 18], 0)]


def test_a_lake_that_is_empty_or_not_made_yet_is_no_problem(lake_root):
    [new] = coverages([SuiteRequests(str(lake_root), *SUITE, may_be_new=True)], [])
    [lost] = coverages([SuiteRequests(str(lake_root), *SUITE)], [])
    write_index(lake_root, *SUITE, {})
    [empty] = coverages([SuiteRequests(str(lake_root), *SUITE)], [])
    assert (new.problem, "no lake" in lost.problem, empty.problem) == ("", True, "")


def test_one_failure_in_a_thousand_runs_is_visible():
    assert Cell(90, [1023, 0, 0, 0, 1, 0]).edges(1024) == [87, 87, 87, 87, 100, 100]
