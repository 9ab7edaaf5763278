"""`Lake.apply`: applying a function of one box over runs and snapshots."""

import functools
import operator
import pickle
import subprocess
import sys

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.query import chunks
from tests.helpers.call_log import CallLog
from tests.helpers.handmade_snapshots import (
    SNAPSHOT,
    A,
    random_particles,
    run_folder,
    write_snapshot,
)

HOLES = {"CV_0": 2, "CV_1": 0, "LH_0": 5}
RUNS = list(HOLES)
DATA = {run: random_particles(gas=20, dm=27, bh=n, seed=n) for run, n in HOLES.items()}
GAS_MASS = [DATA[run]["PartType0"]["Masses"].sum(dtype=float) * 1e10 for run in RUNS]
HOLE_MASSES = [DATA[run]["PartType5"]["BH_Mass"] * 1e10 for run in ("CV_0", "LH_0")]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    root = tmp_path_factory.mktemp("apply")
    for run, data in DATA.items():
        for number, a in {SNAPSHOT: A, 90: 1.0}.items():
            write_snapshot(run_folder(root, run), data, number=number, a=a)
    cl.ingest(root, root / "lake", progress=False)
    return root / "lake"


@pytest.fixture
def lake(path, tmp_path):
    return cl.open_lake(path, cache=tmp_path / "cache")


@pytest.fixture
def one_snapshot(lake):
    return lake.sel(snapshot=61)


def gas_mass(box, times=1):
    return times * sum(float(block.Masses.sum()) for block in box.blocks("gas", "Masses"))


def holes(box):
    """Return a box's black holes as a table, in the source's order."""
    found = box.particles("bh", ["BH_Mass", "Coordinates"]).sortby("source_row")
    return found.rename(particle="row")


def profile(box):
    radius = ("radius", [1.0, 2.0], {"units": "Mpc"})
    values = [box.count("bh"), box.a]
    return xr.DataArray(values, {"radius": radius}, "radius", "profile", {"units": "K"})


def first_then(first, others):
    """Return a statistic that gives `first` for the first run, and `others` for the rest."""
    return lambda box: first if box.run == "CV_0" else others


def test_numbers_stack_with_their_labels_and_recipe(lake):
    result = lake.apply(gas_mass, times=2)
    assert result.chunks is not None
    assert (result.name, result.dims) == ("gas_mass", ("run", "snapshot"))
    np.testing.assert_allclose(result, np.outer(GAS_MASS, [2, 2]), rtol=1e-6)
    assert result.set.values.tolist() == ["CV", "CV", "LH"]
    assert result.Omega0.values.tolist() == [0.3] * 3
    assert result.redshift.values.tolist() == [[1, 0]] * 3
    assert result.attrs["recipe"] == "gas_mass(times=2)"
    assert lake.sel(run="LH_0", z=0).apply(gas_mass).dims == ()


def test_arrays_keep_their_dimensions_and_units(lake):
    result = lake.apply(profile)
    assert result.dims == ("run", "snapshot", "radius")
    assert result.sel(run="LH_0").values.tolist() == [[5, A], [5, 1]]
    assert (result.attrs["units"], result.radius.attrs["units"]) == ("K", "Mpc")


def test_a_dict_may_mix_numbers_text_and_arrays_of_different_lengths(one_snapshot):
    def summary(box):
        counts, edges = np.histogram([box.count("bh")], [0, 3, 6])
        return {"counts": counts, "edges": edges, "name": box.run * (1 + counts[1]), "a": box.a}

    result = one_snapshot.apply(summary).compute()
    assert result.counts.values.tolist() == [[1, 0], [1, 0], [0, 1]]
    assert result.edges.shape == (3, 3)
    assert result.name.values.tolist() == ["CV_0", "CV_1", "LH_0LH_0"]
    assert result.a.values.tolist() == [A] * 3


@pytest.mark.parametrize(
    "table",
    [
        holes,
        lambda box: pd.DataFrame({"BH_Mass": holes(box).BH_Mass.values}),
        lambda box: {"BH_Mass": ("row", holes(box).BH_Mass.values)},
    ],
)
def test_tables_are_concatenated_with_the_box_of_each_row(lake, table):
    result = lake.apply(table)
    assert result.BH_Mass.chunks is not None
    expected = np.concatenate([masses for masses in HOLE_MASSES for _ in range(2)])
    np.testing.assert_allclose(result.BH_Mass, expected, rtol=1e-6)
    assert result.run.values.tolist() == ["CV_0"] * 4 + ["LH_0"] * 10
    assert result.snapshot.values.tolist() == [61, 61, 90, 90] + [61] * 5 + [90] * 5
    assert not {"a", "run"} & set(result.attrs)


def test_a_table_may_be_empty_in_the_first_box_or_in_all(one_snapshot):
    assert one_snapshot.sel(run=["CV_1", "LH_0"]).apply(holes).Coordinates.values.shape == (5, 3)
    assert one_snapshot.sel(run="CV_1").apply(holes).Coordinates.values.shape == (0, 3)
    named = one_snapshot.apply(lambda box: {"name": ("row", [box.run] * box.count("bh"))})
    assert named.name.values.tolist() == ["CV_0"] * 2 + ["LH_0"] * 5


def test_a_table_has_no_rows_for_a_gap(lake):
    result = lake.sel(snapshot=[3, 90]).apply(holes, missing="nan")
    assert result.snapshot.values.tolist() == [90] * 7


@pytest.mark.parametrize("template", [None, 0.0])
def test_only_the_boxes_that_are_needed_are_computed_and_each_once(one_snapshot, template):
    calls = CallLog()

    def noted(box):
        calls.append(box.run)
        return 1.0

    result = one_snapshot.apply(noted, template)
    assert calls.all() == (["CV_0"] if template is None else [])
    result.sel(run=["CV_0", "LH_0"]).compute()
    assert sorted(calls.all()) == ["CV_0", "LH_0"]


def test_a_template_labels_bare_arrays(one_snapshot):
    template = xr.DataArray(np.zeros(2), {"bin": ["low", "high"]}, "bin", "counts", {"units": "1"})
    result = one_snapshot.apply(lambda box: np.array([box.count("bh"), 1]), template).compute()
    assert result.sel(bin="low").values.tolist() == [2, 0, 5]
    assert (result.name, result.dtype, result.attrs["units"]) == ("counts", float, "1")


@pytest.mark.parametrize("version", [None, 1])
def test_large_arrays_are_read_in_parts(one_snapshot, tmp_path, monkeypatch, version):
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 100_000)
    image = np.arange(60_000.0).reshape(300, 200)
    result = one_snapshot.apply(lambda box: image * box.count("bh"), version=version)
    assert result.chunks[1] == (62, 62, 62, 62, 52)
    np.testing.assert_array_equal(result[2, 70:130], 5 * image[70:130])
    stored = list(tmp_path.glob("cache/cache/large/*"))
    assert len(stored) == (2 if version else 0)
    np.testing.assert_array_equal(result, np.multiply.outer([2, 0, 5], image))


def test_a_sweep_made_in_a_loop_keeps_the_values_of_its_iteration(one_snapshot):
    results = [one_snapshot.apply(lambda box: n * box.a) for n in (2, 4)]  # noqa: B023
    assert [result.values.tolist() for result in results] == [[1, 1, 1], [2, 2, 2]]


def test_a_function_changes_only_its_own_copy_of_a_variable(one_snapshot):
    calls = 0

    def counted(box):
        nonlocal calls
        calls += 1
        return calls

    assert (one_snapshot.sel(run="CV_0").apply(counted).compute(), calls) == (1, 0)


def test_any_callable_and_any_option_name_are_accepted(one_snapshot):
    assert one_snapshot.apply(operator.attrgetter("a")).values.tolist() == [A] * 3
    tripled = one_snapshot.apply(functools.partial(gas_mass, times=3))
    np.testing.assert_allclose(tripled, np.multiply(GAS_MASS, 3), rtol=1e-6)
    assert one_snapshot.apply(lambda b, box: box, box=7).values.tolist() == [7] * 3


def labelled(dim, labels, **attrs):
    """Return two zeros along `dim`, with these labels if they are not None."""
    return xr.DataArray(np.zeros(2), None if labels is None else {dim: labels}, dim, attrs=attrs)


@pytest.mark.parametrize(
    ("first", "others", "message"),
    [
        (0, 0.5, "does not fit the expected int64"),
        (0, np.nan, "does not fit"),
        (True, 2, "does not fit"),
        (0.5, 2**60 + 1, "does not fit"),
        (np.uint8(1), -1, "does not fit"),
        (np.float32(1), 1e40, "does not fit"),
        (0.5, 1j, "does not fit"),
        (0.5, "1", "does not fit"),
        (np.zeros(2), np.zeros(3), r"shape \(3,\), but \(2,\)"),
        ({"x": 1}, {"y": 1}, r"has \['y'\], but \['x'\]"),
        (labelled("m", [1.0, 2.0]), labelled("m", [1.0, 3.0]), "other values of m"),
        (labelled("m", [1, 2]), labelled("r", [1, 2]), "is expected"),
        (labelled("m", [1, 2]), labelled("m", None), "is expected"),
        (labelled("m", None), labelled("m", [2, 1]), "is expected"),
        (labelled("m", None), labelled("r", None), "not over"),
        (labelled("m", None, units="kpc"), labelled("m", None, units="Mpc"), "in Mpc, but kpc"),
        ({"x": ("row", [1])}, {"x": 1}, "shape"),
        ({"x": ("row", [1]), "y": ("row", [1])}, {"x": [1], "y": [1, 2]}, "different lengths"),
    ],
)
def test_results_that_do_not_stack_are_refused_naming_the_box(one_snapshot, first, others, message):
    with pytest.raises(cl.UsageError, match=message) as caught:
        one_snapshot.sel(set="CV").apply(first_then(first, others)).compute()
    assert "CV_1 snapshot 61" in str(caught.value)


def test_results_that_differ_harmlessly_do_stack(one_snapshot):
    assert one_snapshot.apply(first_then(0.5, 2)).values.tolist() == [0.5, 2, 2]
    grid = xr.DataArray([[1, 2], [3, 4]], dims=("u", "v"))
    assert one_snapshot.apply(first_then(grid, grid.T)).values.tolist() == [[[1, 2], [3, 4]]] * 3
    moved = one_snapshot.apply(lambda box: profile(box).assign_coords(n=box.count("bh")))
    assert moved.n.values.tolist() == [2, 0, 5]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("gas_mass", {}, "function of one Box"),
        (None, {}, "function of one Box"),
        (gas_mass, {"time": 2}, r"gas_mass has no option 'time'. Did you mean 'times'"),
        (gas_mass, {"missing": "skip"}, "raise, nan, drop"),
        (gas_mass, {"version": [1]}, "number or text"),
        (lambda box: None, {}, "returned NoneType"),
        (lambda box: {"x": object()}, {}, "not numbers or text"),
        (lambda box: np.histogram([1, 2]), {}, "in a dict"),
        (lambda box: {"run": 1}, {}, "labels boxes"),
        (lambda box: {"x": ("row", [1]), "total": 1}, {}, "total must have `row` first"),
    ],
)
def test_a_bad_function_says_what_would_work(one_snapshot, function, options, message):
    with pytest.raises(cl.UsageError, match=message):
        one_snapshot.apply(function, **options)


def test_an_error_in_the_function_names_the_box(one_snapshot):
    with pytest.raises(ZeroDivisionError) as caught:
        one_snapshot.apply(lambda box: 1 / box.count("bh")).compute()
    assert "CV_1 snapshot 61" in caught.value.__notes__[0]


def test_a_declared_statistic_needs_no_trial_and_is_still_a_function(lake):
    calls = CallLog()

    def sizes(boxes, times):
        return {"n": xr.DataArray([box.row_counts()[5] for box in boxes])}

    @cl.statistic(template=lambda box, times: 0.0, labels=sizes)
    def scaled(box, times=2):
        calls.append(box.run)
        return times * box.a

    result = lake.sel(snapshot=[3, SNAPSHOT]).apply(scaled, times=6, missing="nan")
    np.testing.assert_array_equal(result.n, [[np.nan, 2], [np.nan, 0], [np.nan, 5]])
    assert not calls.all()
    np.testing.assert_array_equal(result, [[np.nan, 3]] * 3)
    assert scaled(lake.sel(run="CV_0", snapshot=61).box(), 4) == 2


def test_a_statistic_that_could_never_fit_is_refused_before_it_runs(one_snapshot):
    greedy = cl.statistic(memory=lambda box: 10**18)(lambda box: pytest.fail("it ran"))
    with pytest.raises(cl.ResourceError, match="CV_0"):
        one_snapshot.apply(greedy)


def test_a_built_in_statistic_can_be_given_to_apply(one_snapshot):
    built_in = cl.stats.power_spectrum
    assert pickle.loads(pickle.dumps(built_in)) is built_in
    xr.testing.assert_identical(
        one_snapshot.apply(built_in, mesh=8), one_snapshot.power_spectrum(mesh=8)
    )


RESULTS = {
    "spectra": lambda lake: lake.power_spectrum(["matter", "bh"], mesh=8),
    "one spectrum": lambda lake: lake.sel(run="CV_0", z=0).power_spectrum(mesh=8),
    "gaps": lambda lake: lake.sel(snapshot=[3, 90]).apply(profile, version=1, missing="nan"),
    "table": lambda lake: lake.apply(holes),
    "empty table": lambda lake: lake.sel(run="CV_1").apply(holes),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_results_save_as_zarr_and_netcdf(lake, tmp_path, kind):
    result = RESULTS[kind](lake)
    result.to_zarr(tmp_path / "result.zarr", consolidated=False)
    result.to_netcdf(tmp_path / "result.nc")
    load = xr.load_dataarray if isinstance(result, xr.DataArray) else xr.load_dataset
    from_zarr = load(tmp_path / "result.zarr", engine="zarr", consolidated=False)
    for saved in (from_zarr, load(tmp_path / "result.nc")):
        xr.testing.assert_identical(saved, result.compute())


def test_results_group_by_set(one_snapshot):
    means = one_snapshot.apply(gas_mass).groupby("set").mean()
    np.testing.assert_allclose(means, [np.mean(GAS_MASS[:2]), GAS_MASS[2]], rtol=1e-6)
    assert one_snapshot.apply(holes).BH_Mass.groupby("set").count().values.tolist() == [2, 5]


def test_results_plot(one_snapshot):
    power, (one, lines, mesh, runs) = one_snapshot.power_spectrum(mesh=8), _axes(4)
    power.sel(run="CV_0").plot(ax=one)
    power.plot.line(x="k", ax=lines)
    power.plot(ax=mesh)
    one_snapshot.apply(gas_mass).plot(ax=runs)
    assert "h/Mpc" in one.get_xlabel()
    assert "(Mpc/h)^3" in one.get_ylabel()
    assert len(lines.lines) == 3
    assert [label.get_text() for label in mesh.get_yticklabels()] == RUNS
    assert [label.get_text() for label in runs.get_xticklabels()] == RUNS


def _axes(count):
    return matplotlib.figure.Figure().subplots(count)


SCRIPT = """
import os, sys
import numpy as np
import camels_lake as cl

TIMES = 2

def count(box):
    return TIMES * box.count("bh")

def summary(box):
    return {"count": count(box), "process": os.getpid(), "image": np.full((300, 200), box.a)}

@cl.statistic(version=1)
def holes(box):
    return box.particles("bh", "BH_Mass").rename(particle="row")

lake = cl.open_lake(sys.argv[1], cache=sys.argv[2]).sel(snapshot=61)
with cl.cluster(workers=1, threads=1, memory="1GB"):
    remote = lake.apply(summary, version=1).compute()
    print(remote["count"].values.tolist(), remote.image.values.mean())
    print(os.getpid() in remote.process.values)
    print(lake.apply(holes).BH_Mass.values.size)
    print(lake.sel(run="LH_0").particles("bh").BH_Mass.values.size)
    try:
        lake.apply(lambda box: box.nbody.a)
    except cl.MissingDataError:
        print("no twin")
print("cached:", lake.apply(summary, version=1).process.equals(remote.process))
"""


@pytest.mark.server
@pytest.mark.slow
def test_functions_of_a_script_run_on_worker_processes_and_share_their_cache(path, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", path, tmp_path / "cache"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    expected = ["[4, 0, 10] 0.5", "False", "7", "5", "no twin", "cached: True"]
    assert done.stdout.splitlines() == expected, done.stderr
