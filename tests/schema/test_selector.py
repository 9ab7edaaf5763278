"""The one selector of runs and outputs, and the pairing of runs with their N-body twins."""

import pytest

import camels_lake as cl
from camels_lake.schema.selector import Selector, no_match_in
from camels_lake.schema.twins import can_be_twin, pair_twins, released_twin
from camels_lake.store.stored_products import Run

HYDRO, NBODY, VOLUME = "IllustrisTNG", "IllustrisTNG_DM", "L25n256"
NAMES = {
    HYDRO: ["1P_p1_1", "1P_p3_1", "CV_2", "CV_10", "EX_1"],
    NBODY: ["1P_p1_0", "1P_p1_1", "CV_2", "EX_0"],
    "SIMBA": ["CV_2"],
}
RUNS = [
    Run(suite, VOLUME, name, name.partition("_")[0], {})
    for suite, names in NAMES.items()
    for name in names
]
NO_MATCH = no_match_in("here", cl.MissingDataError)


def suites_and_names(runs):
    return [(run.suite, run.name) for run in runs]


def test_runs_come_in_the_order_of_the_list_and_with_its_repetitions():
    selector = Selector(suite="IllustrisTNG", run=iter(["EX_1", "CV_10", "EX_1"]))
    for _ in range(2):  # the iterator is not used up
        assert [run.name for run in selector.match_runs(RUNS, NO_MATCH)] == [
            "EX_1",
            "CV_10",
            "EX_1",
        ]


@pytest.mark.parametrize(
    ("run", "twin"), [("CV_2", "CV_2"), ("EX_1", "EX_0"), ("1P_p3_1", "1P_p1_0"), ("1P_p1_1",) * 2]
)
def test_every_way_of_pairing_gives_the_same_twin(run, twin):
    selected = Selector(suite=HYDRO, run=run).match_runs_with_twins(RUNS, NO_MATCH)
    assert suites_and_names(selected) == [(HYDRO, run), (NBODY, twin)]
    twins = pair_twins({each.key: each.set for each in RUNS})
    assert twins[HYDRO, VOLUME, run] == [(NBODY, VOLUME, twin)]
    assert released_twin(run, run.partition("_")[0]) == twin
    assert [name for name in NAMES[NBODY] if can_be_twin(name, run)] == [twin]


@pytest.mark.parametrize(
    "options",
    [
        {"suite": HYDRO, "run": "1P_p3_1"},
        {"suite": NBODY},
        {"set": slice("CV", "EX")},
        {"run": slice("CV_3", "EX_1")},
        {"run": ["EX_1", "CV_2"]},
    ],
)
def test_a_search_never_skips_a_run_that_is_selected(options):
    selector = Selector(**options)
    selected = selector.match_runs_with_twins(RUNS, NO_MATCH)
    assert selected
    for run in selected:
        assert selector.run_name_filter()(run.name)
        assert all(selector.may_match(key, getattr(run, key)) for key in ("suite", "volume", "set"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": "LH"}, "No set LH here. Found: 1P, CV, EX."),
        (
            {"set": "CV", "run": slice("CV_20", None)},
            "No run in that range here. Found: CV_2, CV_10.",
        ),
    ],
)
def test_an_absent_name_is_refused_with_the_names_that_exist(options, message):
    with pytest.raises(cl.MissingDataError, match=message):
        Selector(**options).match_runs(RUNS, NO_MATCH)


@pytest.mark.parametrize(
    "options",
    [{"run": 3}, {"set": []}, {"snapshot": "90"}, {"z": slice(0, 1, 2)}, {"snapshot": 90, "z": 0}],
)
def test_a_choice_of_the_wrong_type_is_refused_before_anything_is_matched(options):
    with pytest.raises(cl.UsageError):
        Selector(**options)
