"""The scripts and the notebook in queries/, on full lakes and on poor ones."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib.image
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import camels_lake as cl
from camels_lake.cli import figure_scripts
from camels_lake.plot.overlays import is_blank
from tests.helpers.paths import ROOT

SCRIPTS = sorted(path.stem for path in ROOT.glob("queries/*.py"))


class Outcome(NamedTuple):
    status: int
    complaints: str
    figure: object

    @property
    def drawn(self):
        """The visible panels that show data."""
        return [ax for ax in self.figure.axes if not is_blank(ax)] if self.figure else []

    def legend(self, panel=0):
        return [text.get_text() for text in self.figure.axes[panel].get_legend().texts]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script as the shell would. Figures are only rendered where `save` asks for it."""
    monkeypatch.chdir(tmp_path)
    save_figure = figure_scripts.save_figure

    def script(name, *words, save=False):
        made = [None]

        def keep(figure, *rest):
            made.append(figure)
            if save:
                save_figure(figure, *rest)

        path = str(ROOT / f"queries/{name}.py" if name in SCRIPTS else name)
        monkeypatch.setattr(figure_scripts, "save_figure", keep)
        monkeypatch.setattr(sys, "argv", [path, *map(str, words)])
        with pytest.raises(SystemExit) as end:
            runpy.run_path(path, run_name="__main__")
        return Outcome(end.value.code, capsys.readouterr().err, made[-1])

    return script


@pytest.fixture(scope="module")
def demo(demo_folder):
    return demo_folder / "lake"


@pytest.fixture(scope="module")
def poor(tmp_path_factory):
    """Lakes that each lack most inputs, by what they have."""
    folder = tmp_path_factory.mktemp("poor")
    wanted = {
        "catalogs": {"products": "subfind"},
        "masses": {"products": "snapshot", "fields": "Masses"},
        "early_gas": {"products": "snapshot", "snapshots": 44},
        "forests": {"products": ["rockstar", "consistent_trees"], "snapshots": [61, 90]},
        "logs": {"products": "sfr"},
    }
    for name, words in wanted.items():
        source = folder / f"{name}-archive"
        cl.synthetic.write_archive(source, particles=16, box_size=12, twins=False, **words)
        cl.ingest(source, folder / name, progress=False)
    for volume, size in {"L25n256": 25, "L50n512": 50}.items():
        shape = {"particles": 8, "box_size": size, "volume": volume}
        cl.synthetic.write_archive(folder / "archive", products="pk", **shape)
    cl.ingest(folder / "archive", folder / "spectra", progress=False)
    return folder


def test_there_are_enough_scripts_and_each_is_short_and_in_the_gallery():
    gallery = (ROOT / "docs/gallery.md").read_text()
    assert len(SCRIPTS) >= 10
    for name in SCRIPTS:
        assert len((ROOT / f"queries/{name}.py").read_text().splitlines()) <= 33
        assert f"python queries/{name}.py" in gallery
        assert f"(images/gallery/{name}." in gallery


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.slow
def test_the_demo_has_every_input(run, demo, name):
    done = run(name, demo, "--dpi", 40, save=True)
    assert done.status == 0
    # Boxes of 12^3 particles leave some panels without a halo in their bins.
    assert all("in these bins" in line for line in done.complaints.splitlines())
    assert "Synthetic" in done.figure.get_suptitle()
    assert all(ax.get_xlabel() and ax.get_ylabel() for ax in done.drawn)
    pixels = matplotlib.image.imread(f"{name}.png")
    assert (pixels[..., 0] != pixels[..., 2]).any()


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.slow
def test_a_second_lake_is_told_apart(run, demo, tmp_path, name):
    (tmp_path / "one").symlink_to(demo)
    (tmp_path / "$two").symlink_to(demo)
    done = run(name, "one", "--compare", "$two")
    assert done.drawn
    if name == "maps":
        assert [ax.get_title().split(",")[0] for ax in done.drawn] == 6 * ["one"] + 6 * [r"\$two"]
        return
    for ax in done.drawn:
        half = len(ax.lines) // 2
        for first, second in zip(ax.lines[:half], ax.lines[half:], strict=True):
            assert second.get_label() == first.get_label().replace("one, ", r"\$two, ") != ""
            assert_allclose(second.get_xydata(), first.get_xydata())
            styles = {(line.get_linestyle(), line.get_marker()) for line in (first, second)}
            assert len(styles) == 2


@pytest.mark.parametrize(
    ("lake", "panels"),
    [
        ("catalogs", {"concentrations": 1, "mass_functions": 2, "scaling_relations": 8}),
        ("masses", {"maps": 2, "spectra": 2}),
        (
            "early_gas",
            {"flux_power": 2, "igm_temperature": 3, "maps": 6, "spectra": 2, "star_formation": 1},
        ),
        ("forests", {"mass_growth": 2}),
        ("logs", {"star_formation": 1}),
        ("spectra", {"spectra": 3}),
    ],
)
@pytest.mark.slow
def test_a_poor_lake_gives_what_it_can_and_says_what_is_missing(run, poor, lake, panels):
    words = ["--volume", "L50n512"] * (lake == "spectra")
    outcomes = {name: run(name, poor / lake, *words) for name in SCRIPTS}
    assert {name: len(done.drawn) for name, done in outcomes.items() if done.drawn} == panels
    for done in outcomes.values():
        assert done.status == (0 if done.drawn else 1)
        if not done.drawn:
            assert "Missing from panel 1" in done.complaints
            assert "nothing to draw" in done.complaints
            continue
        blank = [ax for ax in done.figure.axes if is_blank(ax)]
        assert len(blank) == done.complaints.count("Missing from panel")
        assert all("Not drawn" in ax.texts[0].get_text() for ax in blank)


def test_only_the_snapshots_that_a_figure_needs_are_read(run, demo, tmp_path):
    copy = shutil.copytree(demo, tmp_path / "copy", ignore=shutil.ignore_patterns("cache"))
    cl.drop_particles(
        copy, run=["1P_p4_n2", "1P_p4_2"], force=True
    )  # beyond the fiducial run's neighbours
    assert run("responses", copy).complaints == ""
    cl.drop_particles(copy, run="1P_p4_1", force=True)
    cached = run("responses", copy)
    assert (cached.complaints, len(cached.drawn)) == ("", 3)
    cl.drop_particles(copy, force=True)
    bare = run("mass_functions", copy)
    assert "Missing from panel 3" in bare.complaints
    assert "Synthetic" in bare.figure.get_suptitle()


def test_the_curves_are_the_statistic(run, demo):
    done = run("spectra", demo, "--set", "SB35", "--z", "0")
    runs = cl.open_lake(demo).sel(set="SB35", z=0)
    ratio = (runs.power_spectrum() / runs.nbody.power_spectrum()).compute()
    [line] = done.figure.axes[2].lines
    assert_allclose(line.get_ydata(), np.median(ratio, axis=0)[~ratio.beyond_nyquist], rtol=1e-6)
    assert done.legend(2) == ["SB35 (4 runs)"]


@pytest.mark.parametrize("words", [[], ["--volume", "L50n512"]])
def test_two_volumes_of_one_lake_are_compared(run, poor, words):
    done = run("spectra", poor / "spectra", "--compare", "L25n256", *words)
    assert done.legend() == ["L50n512, CV (1 run)", "L25n256, CV (1 run)"]
    large, small = (line.get_xdata()[0] for line in done.figure.axes[0].lines)
    assert small == pytest.approx(2 * large, rel=1e-3)


def test_a_poor_second_lake_leaves_the_first_drawn(run, demo, poor):
    done = run("concentrations", demo, "--compare", poor / "catalogs")
    assert [len(ax.lines) for ax in done.drawn] == [3, 2, 2]
    assert done.complaints.count("L50n512: These N-body twins") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--z", "0,1"], "of one output"),
        (["--set", "LH"], "Set LH was never ingested"),
        (["--compare", "nowhere"], "nowhere"),
        (["--compare", "IllustrisTNG"], "with itself"),
        (["-o", "figure.txt"], "ends in .png"),
        (["-o", "kept.png"], "--overwrite"),
    ],
)
def test_bad_words_give_a_message(run, demo, words, message):
    Path("kept.png").write_text("mine")
    done = run("concentrations", demo, *words, save=True)
    assert done.status
    assert message in done.complaints
    assert Path("kept.png").read_text() == "mine"


def test_having_and_thin_narrow_a_selection(demo):
    def shape(lake):
        return lake.index.run.values.tolist(), lake.index.snapshot.values.tolist()

    lake, followed = cl.open_lake(demo), ["CV_0", "CV_1", "CV_2"]
    assert (lake.has("sublink"), lake.sel(set="SB35").has("sublink")) == (True, False)
    assert shape(lake.having("sublink")) == (followed, [24, 32, 44, 61, 90])
    assert shape(lake.sel(snapshot=[18, 44]).having("snapshot", "subfind")) == (followed, [44])
    assert shape(lake.sel(set="CV").having("snapshot", twins=True)) == (followed, [90])
    assert shape(lake.thin(runs=1, snapshots=3)) == (["1P_p1_n2", "CV_0", "SB35_0"], [24, 44, 90])
    assert shape(lake.thin(snapshots=1))[1] == [90]
    with pytest.raises(cl.MissingDataError, match="twins"):
        lake.sel(z=2).having("snapshot", twins=True)
    with pytest.raises(cl.UsageError, match="Unknown product"):
        lake.having("snapshots")
    with pytest.raises(cl.UsageError, match="runs is a whole number"):
        lake.thin(runs=0)


def test_bands_of_a_table_are_over_the_rows_of_each_set(demo):
    runs = cl.open_lake(demo).sel(set=["CV", "SB35"], z=0)
    masses = runs.catalog("halos", "GroupMass", top=5, by="GroupMass").GroupMass.compute()
    summary = cl.ensemble.bands(masses).sel(set="SB35")
    assert_allclose(summary, np.percentile(masses.values[15:], [16, 50, 84]), rtol=1e-6)
    assert (summary.n_rows, summary.n_runs) == (20, 4)


def test_the_manual_s_statistic_is_one_file_that_draws_its_figure(run, demo):
    page = (ROOT / "docs/writing-a-statistic.md").read_text()
    blocks = re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.S | re.M)
    Path("warmth.py").write_text(f"{blocks[0]}\n\n{blocks[-1]}")
    done = run(Path("warmth.py"), demo, "--run", "CV_0")
    [line] = done.figure.axes[0].lines
    gas = cl.open_lake(demo).sel(run="CV_0", z=0).particles("gas", ["Masses", "Temperature"])
    exponents, masses = np.log10(gas.Temperature.values), gas.Masses.values.astype(float)
    expected = np.histogram(exponents, 28, (2, 9), weights=masses)[0] / masses.sum() * 4
    assert_allclose(np.nan_to_num(line.get_ydata()), expected, rtol=1e-6)


@pytest.mark.parametrize("folder", [".", "queries"])
def test_the_notebook_runs_and_stores_no_output(demo_folder, tmp_path, monkeypatch, folder):
    cells = json.loads((ROOT / "queries/tutorial.ipynb").read_text())["cells"]
    (tmp_path / "demo").symlink_to(demo_folder)
    (tmp_path / "queries").mkdir()
    monkeypatch.chdir(tmp_path / folder)
    plt.switch_backend("agg")
    names = {"__name__": "__main__"}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        assert (cell["outputs"], cell["execution_count"]) == ([], None)
        exec("".join(cell["source"]), names)
    drawn = [not is_blank(plt.figure(number).axes[0]) for number in plt.get_fignums()]
    assert drawn == 6 * [True]


def test_each_suite_of_a_list_is_drawn(run, two_suites_path):
    done = run("spectra", two_suites_path, "--suite", "IllustrisTNG,SIMBA", "--set", "CV")
    assert done.legend() == ["IllustrisTNG, CV (3 runs)", "SIMBA, CV (2 runs)"]
    assert [line.get_linestyle() for line in done.drawn[0].lines] == ["-", "--"]
