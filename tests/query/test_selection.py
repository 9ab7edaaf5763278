"""Opening a lake, its index, selections, twins and gaps."""

import msgspec
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Folder
from tests.helpers.call_log import CallLog
from tests.helpers.handmade_snapshots import (
    SNAPSHOT,
    A,
    H,
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)

TNG, TWINS = "IllustrisTNG", "IllustrisTNG_DM"
TIMES = {44: 1 / 3.002, SNAPSHOT: A, 90: 0.9999999999999999}
OMEGAS = {f"SB35_{n}": round(0.12 + 0.03 * n, 2) for n in (0, 1, 2, 3, 4, 5, 6, 7, 10, 11)}
ONE_PARAMETER = ["1P_p1_n1", "1P_p1_0", "1P_p3_n2", "1P_p3_n1", "1P_p3_1", "1P_p8_1", "1P_p10_1"]


def write(root, run, dm, *, suite=TNG, volume="L50n512", number=SNAPSHOT, a=None, **header):
    """Write a snapshot that can be recognised by `dm`, its number of dark-matter particles."""
    data = random_particles(dm=dm) if suite == TWINS else random_particles(dm=dm, gas=3, stars=5)
    folder = run_folder(root, run, suite=suite, volume=volume)
    write_snapshot(folder, data, number=number, a=a or TIMES[number], header=header)


def ingested(root, **options):
    """Ingest a source into its subfolder `lake`, and open that lake."""
    cl.ingest(root, root / "lake", progress=False)
    return cl.open_lake(root / "lake", **options)


def dm_count(box):
    return box.count("dm")


def names(lake):
    """Return the names of a selection's runs."""
    return lake.index.run.values.tolist()


def numbers(lake):
    """Return a selection's snapshot numbers."""
    return lake.index.snapshot.values.tolist()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Return an ingested source with SB35, CV and 1P runs, some twins, and gaps."""
    root = tmp_path_factory.mktemp("selection")
    for n, (run, omega) in enumerate(OMEGAS.items()):
        write(root, run, 10 + n, Omega0=omega)
    rows = {run: {"Omega0": v, "sigma8": 1 - v, "seed": 25_000} for run, v in OMEGAS.items()}
    write_parameter_table(root, rows, volume="L50n512")
    for number in TIMES:
        write(root, "CV_0", number, number=number)
    for number in (SNAPSHOT, 90):
        write(root, "CV_1", 100 + number, number=number)
    write(root, "CV_0", 7, suite=TWINS)
    write(root, "CV_0", 8, suite=TWINS, number=90)
    write(root, "CV_1", 9, suite=TWINS, number=44)
    for n, run in enumerate(ONE_PARAMETER):
        write(root, run, 20 + n)
    for run, dm in {"1P_p1_n1": 31, "1P_p1_0": 32, "1P_p8_1": 33}.items():
        write(root, run, dm, suite=TWINS, Time=A * 1.001, Redshift=1 / (A * 1.001) - 1)
    ingested(root)
    return root


@pytest.fixture(scope="module")
def lake(root):
    return cl.open_lake(root / "lake", cache=False)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Return the path of a lake with several suites and volumes."""
    root = tmp_path_factory.mktemp("mixed <b>")
    write(root, "CV_0", 1)
    write(root, "CV_0", 2, suite=TWINS)
    write(root, "CV_0", 3, suite="SIMBA", volume="L25n256")
    for n in range(3):
        write(root, f"EX_{n}", 4 + n, volume="L25n256")
    write(root, "EX_0", 7, suite=TWINS, volume="L25n256")
    for number, a in enumerate([0.25, 0.75, 1.0]):
        write(root, "CV_0", 8, volume="L5n8", number=number, a=a)
    write(root, "CV_0", 9, suite=TWINS, volume="L5n8", number=0, a=0.4)
    cl.ingest(root, root / "lake", progress=False)
    return root / "lake"


def test_an_ambiguous_lake_lists_the_choices(mixed):
    with pytest.raises(cl.UsageError, match="several") as caught:
        cl.open_lake(mixed)
    assert "suite='SIMBA', volume='L25n256'" in str(caught.value)
    assert "suite='IllustrisTNG', volume='L50n512'" in str(caught.value)
    with pytest.raises(cl.UsageError, match=r"no such suite.*SIMBA"):
        cl.open_lake(mixed, suite="Astrid")


@pytest.mark.parametrize(
    ("choice", "suite", "count"),
    [
        ({"volume": "L50n512"}, TNG, 1),
        ({"volume": "L50n512", "suite": TWINS}, TWINS, 2),
        ({"suite": "SIMBA"}, "SIMBA", 3),
    ],
)
def test_suite_and_volume_choose_and_hydro_wins_over_its_twin(mixed, choice, suite, count):
    index = cl.open_lake(mixed, **choice).index
    assert (index.attrs["suite"], index.n_dm.item()) == (suite, count)


def test_a_folder_without_a_lake_says_how_to_make_one(tmp_path):
    with pytest.raises(cl.MissingDataError, match="camels-lake ingest"):
        cl.open_lake(tmp_path)


def test_the_index_holds_presence_counts_and_labels(lake):
    index = lake.sel(set="CV").index
    assert index.present.dims == ("run", "snapshot")
    assert index.present.values.tolist() == [[True, True, True], [False, True, True]]
    assert index.nbody_present.values.tolist() == [[False, True, True], [True, False, False]]
    assert index.n_dm.values.tolist() == [[44, 61, 90], [0, 161, 190]]
    one = index.sel(run="CV_0", snapshot=SNAPSHOT)
    assert (one.n_gas, one.n_stars, one.n_wind, one.n_bh, one.box_size) == (3, 4, 1, 0, 25)
    assert one.bytes > 0
    np.testing.assert_allclose(index.redshift[0], [2.002, 1, 0], atol=0)


def test_parameters_come_from_the_table_then_the_header_else_nan(lake):
    tabled, untabled = (lake.index.sel(run=run) for run in ("SB35_2", "CV_0"))
    assert (tabled.Omega0, tabled.sigma8, tabled.seed) == pytest.approx((0.18, 0.82, 25_000))
    assert (untabled.set, untabled.Omega0, untabled.HubbleParam) == ("CV", 0.3, H)
    assert np.isnan([untabled.sigma8, untabled.seed, untabled.WindEnergyIn1e51erg]).all()


def test_runs_are_in_natural_order(lake):
    assert names(lake) == [*ONE_PARAMETER, "CV_0", "CV_1", *OMEGAS]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"set": "CV"}, ["CV_0", "CV_1"]),
        ({"set": ["SB35", "CV"]}, ["CV_0", "CV_1", *OMEGAS]),
        ({"run": ["SB35_10", "CV_0"]}, ["SB35_10", "CV_0"]),
        ({"run": np.array(["CV_1"])}, ["CV_1"]),
        ({"run": slice("SB35_6", "SB35_10")}, ["SB35_6", "SB35_7", "SB35_10"]),
        ({"run": slice("SB35_5", None, 2)}, ["SB35_5", "SB35_7", "SB35_11"]),
        ({"Omega0": slice(0.15, 0.21)}, ["SB35_1", "SB35_2", "SB35_3"]),
        ({"Omega_m": slice(0.4, None)}, ["SB35_10", "SB35_11"]),
        ({"Omega0": [0.12, 0.45]}, ["SB35_0", "SB35_11"]),
        ({"Omega0": slice(None, 0.2), "sigma8": slice(None, 0.86)}, ["SB35_1", "SB35_2"]),
        ({"set": ["CV", "SB35"], "Omega0": slice(0.44, 1)}, ["SB35_11"]),
        ({"run": ["CV_0", "SB35_0"], "Omega0": slice(0, 0.2)}, ["SB35_0"]),
    ],
)
def test_choosing_runs(lake, choice, expected):
    assert names(lake.sel(**choice)) == expected


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"snapshot": [90, 44]}, [90, 44]),
        ({"snapshot": slice(44, 61)}, [44, 61]),
        ({"snapshot": slice(None, None, 2)}, [44, 90]),
        ({"z": [0, 1.01]}, [90, 61]),
        ({"z": slice(1, 2)}, [44, 61]),
        ({"z": [0.5]}, [73]),  # never ingested, and still the nearest output
    ],
)
def test_choosing_snapshots(lake, choice, expected):
    assert numbers(lake.sel(**choice)) == expected


@pytest.mark.parametrize(
    ("choice", "dims"),
    [
        ({"set": "CV"}, ("run", "snapshot")),
        ({"run": "CV_0"}, ("snapshot",)),
        ({"z": 0}, ("run",)),
        ({"snapshot": np.int64(90), "run": xr.DataArray("CV_0")}, ()),
        ({"run": ["CV_0"], "z": [0]}, ("run", "snapshot")),
    ],
)
def test_a_scalar_drops_its_dimension(lake, choice, dims):
    assert lake.sel(**choice).index.present.dims == dims


def test_selections_chain_and_only_narrow(lake):
    late = lake.sel(set="CV").sel(z=slice(0, 1))
    assert late.sel(run="CV_1").sel(snapshot=90).index.n_dm == 190
    assert numbers(lake) == list(TIMES)
    with pytest.raises(cl.MissingDataError, match="61, 90"):
        late.sel(z=2)
    with pytest.raises(cl.MissingDataError, match="not in this selection"):
        late.sel(run="SB35_0")


def test_other_volumes_keep_their_numbers_and_refuse_a_distant_redshift(mixed):
    lake = cl.open_lake(mixed, volume="L5n8")
    assert numbers(lake.sel(z=[2.9, 0])) == [0, 2]
    assert numbers(lake.sel(z=slice(0.333, 3))) == [0, 1]
    with pytest.raises(cl.MissingDataError, match=r"5%.*3\.00, 0\.33, 0\.00"):
        lake.sel(z=2.7)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"run": "SB35_99"}, "SB35_99 was never ingested"),
        ({"set": "sb35"}, "Did you mean 'SB35'"),
        ({"run": 3}, "takes a name"),
        ({"run": []}, "takes a name"),
        ({"run": slice(0, 3)}, "slice of names"),
        ({"run": slice("X", None)}, "No run lies"),
        ({"run": slice(None, None, 0)}, "step"),
        ({"snapshot": slice(0, 90, 0.5)}, "step"),
        ({"snapshot": 91}, "0 to 90"),
        ({"snapshot": -1}, "0 to 90"),
        ({"snapshot": "90"}, "whole number"),
        ({"snapshot": True}, "whole number"),
        ({"snapshot": 90, "z": 0}, "not by both"),
        ({"z": float("nan")}, "not a redshift"),
        ({"z": 127}, "outside the release's outputs"),
        ({"z": slice(5, 6)}, "not among"),
        ({"Omega": 0.3}, "Did you mean 'Omega0'"),
        ({"self": 0.3}, "Unknown selection word"),
        ({"Omega0": slice(0.6, 0.7)}, "from 0.12 to 0.45"),
        ({"IMFslope": slice(-3, 0)}, "not known"),
        ({"Omega0": "high"}, "takes a number"),
    ],
)
def test_a_bad_selection_says_what_would_work(lake, choice, message):
    with pytest.raises(cl.LakeError, match=message):
        lake.sel(**choice)


def test_reprs_and_results_say_how_many_of_how_many(lake):
    chosen = lake.sel(set="SB35")
    assert "10 of 1,024" in repr(chosen)
    assert "<td>10 of 1,024</td>" in chosen._repr_html_()
    assert chosen.apply(dm_count).attrs["runs"] == "SB35: 10 of 1,024"
    assert "0 of 2" in repr(lake.sel(set="CV", snapshot=3))


def test_names_stay_text_in_html(mixed):
    page = cl.open_lake(mixed, suite="SIMBA")._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_only_cosmological_variations_have_their_own_twin_which_is_computed_once(lake):
    seen = CallLog()

    def count(box):
        seen.append(box.run)
        return dm_count(box)

    counts = lake.sel(set="1P", z=1).nbody.apply(count).compute()
    assert counts.run.values.tolist() == ONE_PARAMETER
    assert counts.values.tolist() == [31, 32, 32, 32, 32, 33, 32]
    assert sorted(seen.all()) == ["1P_p1_0", "1P_p1_n1", "1P_p8_1"]


def test_extreme_runs_share_one_twin(mixed):
    lake = cl.open_lake(mixed, suite=TNG, volume="L25n256").sel(snapshot=61)
    assert lake.nbody.index.n_dm.values.tolist() == [7, 7, 7]
    assert lake.apply(lambda box: dm_count(box.nbody)).values.tolist() == [7, 7, 7]


def test_a_twin_at_another_time_is_a_gap(mixed):
    with pytest.raises(cl.MissingDataError, match="at the same time"):
        cl.open_lake(mixed, volume="L5n8").sel(snapshot=0).nbody.box()


@pytest.mark.parametrize("choice", [{"set": "1P", "z": 1}, {"set": "CV"}])
def test_a_ratio_with_the_twins_stays_lazy_and_keeps_every_label(lake, choice):
    chosen = lake.sel(**choice)
    hydro, twins = (one.power_spectrum(mesh=8, missing="nan") for one in (chosen, chosen.nbody))
    ratio = hydro / twins
    assert ratio.chunks is not None
    assert {"set", "seed", "Omega0", "redshift", "modes"} <= set(ratio.coords)
    assert ratio.coords.equals(hydro.drop_vars("shot_noise").coords)  # which is not the twin's
    assert twins.attrs["suite"] == TWINS


def test_a_twin_without_its_hydro_box_still_has_a_redshift(lake):
    count = lake.sel(run="CV_1", snapshot=44).nbody.apply(dm_count).compute()
    assert (count, count.redshift) == (9, 2.002)


def test_a_gap_is_named(lake):
    with pytest.raises(cl.MissingDataError, match=r'CV_1 snapshot 44\. Pass missing="nan"'):
        lake.sel(set="CV").apply(dm_count)
    with pytest.raises(cl.MissingDataError, match="CV_1 snapshot 44"):
        lake.sel(run="CV_1", z=2).particles("gas")
    with pytest.raises(cl.MissingDataError, match=r"twins.*CV_1 snapshot 90"):
        lake.sel(set="CV", z=0).nbody.power_spectrum()


def test_gaps_become_nan_or_are_dropped(lake):
    chosen = lake.sel(set="CV", snapshot=[3, 44, 90])
    filled, dropped = (chosen.apply(dm_count, missing=way) for way in ("nan", "drop"))
    np.testing.assert_array_equal(filled, [[np.nan, 44, 90], [np.nan, np.nan, 190]])
    assert dropped.values.tolist() == [[44, 90]]
    assert dropped.attrs["runs"] == "CV: 1 of 27 (1 dropped for gaps)"


@pytest.mark.parametrize("way", ["nan", "drop"])
def test_nothing_but_gaps_is_an_error(lake, way):
    with pytest.raises(cl.MissingDataError, match="never ingested"):
        lake.sel(snapshot=3).apply(dm_count, missing=way)


def test_the_xarray_engine_gives_the_index(root, lake, mixed):
    xr.testing.assert_identical(xr.open_dataset(root / "lake", engine="camels_lake"), lake.index)
    index = xr.open_dataset(mixed, engine="camels_lake", suite="SIMBA", drop_variables="bytes")
    assert index.n_dm == 3
    assert "bytes" not in index


def test_the_index_saves_as_netcdf(lake, tmp_path):
    lake.index.to_netcdf(tmp_path / "index.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "index.nc"), lake.index)


def test_a_run_with_labels_but_no_snapshot_is_all_gaps(tmp_path):
    write(tmp_path, "CV_0", 5)
    run = ingested(tmp_path).box()._reader.run
    CommitLog.open(Folder(tmp_path / "lake")).commit(msgspec.structs.replace(run, name="CV_1"))
    assert cl.open_lake(tmp_path / "lake").index.present.values.tolist() == [[True], [False]]


def test_opening_and_building_read_a_few_files_and_tasks_follow_the_selection(root, monkeypatch):
    keys, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda s, key, *a: keys.append(key) or read(s, key, *a))
    monkeypatch.delattr(Folder, "entries")
    lake = cl.open_lake(root / "lake")
    assert lake.index.sizes["run"] == 19
    few, many = (lake.sel(set=name, z=1).power_spectrum(mesh=8) for name in ("CV", "SB35"))
    assert len(keys) <= 5
    assert len(many.data.dask) - len(few.data.dask) <= 3 * (10 - 2)


def test_a_range_of_outputs_lists_only_those_of_runs_that_are_selected_later(tmp_path):
    for run, outputs in (("LH_0", [90]), ("SB28_0", [61, 90])):
        for number in outputs:
            folder = run_folder(tmp_path / "release", run)
            write_snapshot(folder, random_particles(dm=8), number=number, a=TIMES[number])
    cl.ingest(tmp_path / "release", tmp_path / "lake")
    late = cl.open_lake(tmp_path / "lake").sel(z=slice(0, 1.01))
    assert numbers(late) == [61, 90]
    assert numbers(late.sel(set="LH")) == numbers(late.sel(run="LH_0")) == [90]
