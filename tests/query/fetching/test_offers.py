"""Selections over a source: what is listed, presumed, remembered and found to be absent."""

import shutil

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.cli.demo import is_synthetic
from camels_lake.schema.outputs import SCALE_FACTORS
from tests.helpers.results import assert_identical
from tests.helpers.web_server import serve_folder, use_fake_clock

SIMS = "Sims/IllustrisTNG/L50n512/SB35"


def open_filling(lake_root, source, **options):
    return cl.open_lake(lake_root, source=source, volume="L50n512", **options)


def go_offline(server):
    """Make the server fail every request, and forget those so far."""
    server.meddle = lambda handler, seen: handler.answer(503) or True
    server.seen.clear()


@pytest.fixture
def holed(source, tmp_path, monkeypatch):
    """A web server of a copy of the source, in which SB35_1 lacks its last snapshot."""
    use_fake_clock(monkeypatch)
    root = shutil.copytree(source, tmp_path / "copy")
    shutil.rmtree(root / SIMS / "SB35_1/snapdir_090")
    with serve_folder(root) as running:
        yield running


def test_index_presumes_outputs_and_says_what_is_local(server, whole, lake_root):
    lake = open_filling(lake_root, server.url)
    index = lake.index
    assert dict(index.sizes) == {"run": 3, "snapshot": 91}
    assert index.in_source.all()
    assert not index.present.any()
    assert index.n_gas.isnull().all()
    assert index.redshift.isnull().all()
    np.testing.assert_allclose(index.nominal_redshift, 1 / np.array(SCALE_FACTORS) - 1, atol=1e-9)
    xr.testing.assert_equal(index.sigma8, whole.index.sigma8)
    assert not [seen for seen in server.seen if f"{SIMS}/SB35_" in seen.path]

    lake.sel(run="SB35_1", z=1).power_spectrum(mesh=8).compute()
    fetched = lake.index.sel(run="SB35_1", snapshot=61)
    expected = whole.index.sel(run="SB35_1", snapshot=61)
    assert lake.index.present.sum() == fetched.present == 1
    assert (fetched.n_stars, fetched.redshift) == (expected.n_stars, expected.redshift)


def test_a_disk_is_listed_at_once_and_anew(source, lake_root, tmp_path):
    root = shutil.copytree(source, tmp_path / "copy")
    assert open_filling(lake_root, root).index.snapshot.values.tolist() == [61, 90]
    shutil.copytree(root / SIMS / "SB35_2", root / SIMS / "SB35_7")
    assert "SB35_7" in open_filling(lake_root, root).index.run


def test_building_a_sweep_fetches_no_particles_and_is_remembered(server, lake_root):
    def build():
        return open_filling(lake_root, server.url).sel(z=0).maps(["Mgas", "T"], pixels=4)

    build()
    assert not (lake_root / "data").exists()
    go_offline(server)
    assert build().T.chunks
    assert not server.seen


def test_only_the_computed_boxes_and_their_columns_are_fetched(source, lake_root):
    lake = open_filling(lake_root, source)
    lake.power_spectrum("dm", mesh=8).isel(run=2, snapshot=0).compute()
    arrays = {path.parent.relative_to(lake_root).parts[3:] for path in lake_root.rglob("c.0*")}
    assert {(run, *rest) for run, _, *rest in arrays} == {
        ("SB35_2", "PartType1", name) for name in ("Coordinates", "cell_offsets", "source_row")
    }


def test_a_sweep_converts_each_box_once(source, lake_root):
    lake = open_filling(lake_root, source)
    lake.maps(["T", "Mstar"], pixels=4).compute()
    assert lake._selection.log.entries == 6


def test_cached_results_and_local_data_need_no_source(server, lake_root):
    def ask(lake):
        today = lake.sel(z=0)
        halos = today.catalog("halos", "GroupMass").compute()
        return today.power_spectrum(mesh=8).compute(), halos

    before = ask(open_filling(lake_root, server.url, max_size=0))
    go_offline(server)
    for lake in (open_filling(lake_root, server.url), cl.open_lake(lake_root)):
        for found, expected in zip(ask(lake), before, strict=True):
            assert_identical(found, expected)
    assert not server.seen
    with pytest.raises(cl.LakeError, match="503") as failure:
        open_filling(lake_root, server.url).sel(z=0).power_spectrum(mesh=16).compute()
    assert failure.value.outlook == "passing"


def test_a_disk_that_has_gone_is_remembered(source, lake_root, tmp_path):
    root = shutil.copytree(source, tmp_path / "copy")
    before = open_filling(lake_root, root).power_spectrum(mesh=8).compute()
    shutil.rmtree(root)
    with pytest.warns(RuntimeWarning, match="remembers"):
        after = open_filling(lake_root, root).power_spectrum(mesh=8).compute()
    assert_identical(after, before)


def test_an_absent_output_is_a_gap(holed, whole, lake_root, tmp_path):
    expected = whole.sel(z=0).power_spectrum(mesh=8).compute()

    def spectra(root, **options):
        return open_filling(root, holed.url).sel(z=0).power_spectrum(mesh=8, **options)

    lazy = spectra(lake_root)
    with pytest.raises(cl.MissingDataError, match="SB35_1 snapshot 90: the source has no snapshot"):
        lazy.compute()
    assert open_filling(lake_root, holed.url).sel(z=0).index.in_source.values.tolist() == [1, 0, 1]
    with pytest.raises(cl.MissingDataError, match="SB35_1"):
        spectra(lake_root)

    with_nan = spectra(tmp_path / "nan", missing="nan").compute()
    np.testing.assert_allclose(with_nan, expected.where(expected.run != "SB35_1"))
    xr.testing.assert_allclose(spectra(tmp_path / "drop", missing="drop"), expected[[0, 2]])


def test_refresh_finds_what_was_added(holed, source, lake_root):
    assert not open_filling(lake_root, holed.url).sel(run="SB35_1", z=0).has("snapshot")
    shutil.copytree(source / SIMS, holed.root / SIMS, dirs_exist_ok=True)
    assert not open_filling(lake_root, holed.url).sel(run="SB35_1", z=0).has("snapshot")
    for options in ({"refresh": True}, {}):
        assert open_filling(lake_root, holed.url, **options).sel(run="SB35_1", z=0).has("snapshot")


def test_outputs_that_no_run_has_are_left_out(server, whole, lake_root):
    found = open_filling(lake_root, server.url).power_spectrum(mesh=8)
    xr.testing.assert_allclose(found, whole.power_spectrum(mesh=8))


def test_has_and_having_ask_the_source(server, lake_root):
    lake = open_filling(lake_root, server.url)
    assert [lake.has(name) for name in ("sfr", "cmd", "photometry")] == [True, True, False]
    assert lake.having("pk").index.snapshot.values.tolist() == [61, 90]


def test_vary_and_shared_twins(release_root, lake_root):
    runs = ["1P_p1_0", "1P_p3_1", "1P_p3_n1", "1P_p1_1"]
    cl.synthetic.write_archive(release_root, runs=runs, particles=8, products="snapshot", pieces=1)
    series = cl.open_lake(lake_root, source=release_root).vary("p3")
    assert series.index.run.values.tolist() == ["1P_p3_n1", "1P_p1_0", "1P_p3_1"]
    power = series.nbody.power_spectrum(mesh=8).values
    assert (power == power[0]).all()
    assert [path.name for path in lake_root.glob("data/*/*/*")] == ["1P_p1_0"]


def test_a_result_that_made_do_without_data_is_not_served(source, lake_root):
    def has_halos(box):
        return box.has("subfind")

    cl.ingest(source, lake_root, run="SB35_0", z=0, products="snapshot", progress=False)
    assert not cl.open_lake(lake_root).apply(has_halos, version=1).values.any()
    filling = open_filling(lake_root, source).sel(run="SB35_0", z=0)
    assert filling.apply(has_halos, version=1).values.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": "lots"}, "max_size is a number of bytes"),
        ({"max_size": "GB"}, "max_size is a number of bytes"),
        ({"max_fetch": -1}, "max_fetch is a number of bytes"),
        ({"max_fetch": True}, "max_fetch is a number of bytes"),
        ({"source": None, "max_size": "1GB"}, "no effect without source"),
        ({"source": "no-such-folder"}, "no-such-folder"),
    ],
)
def test_bad_options_leave_no_lake(options, message, source, lake_root):
    with pytest.raises(cl.LakeError, match=message):
        cl.open_lake(lake_root, **{"source": source} | options)
    assert not lake_root.exists()


def test_commands(source, whole, lake_root, tmp_path, capsys):
    def run(command, *arguments):
        options = ["--source", str(source), "--volume", "L50n512", "--z", "0"]
        main([command, str(lake_root), *options, *arguments], standalone_mode=False)
        return capsys.readouterr().out

    assert "0 of 3" in run("status")
    assert "fetches about" in run("spectra", "--estimate")
    run("spectra", "--mesh", "8", "--max-size", "1MB", "-o", str(tmp_path / "pk.nc"))
    expected = whole.sel(z=0).power_spectrum(mesh=8)
    np.testing.assert_allclose(xr.load_dataarray(tmp_path / "pk.nc"), expected)
    assert "3 of 3" in run("status")
    assert "SB35_2" in run("catalog", "--fields", "GroupMass", "--top", "1", "--by", "GroupMass")


def test_a_function_of_headers_gets_no_box_that_is_absent(holed, whole, lake_root):
    shutil.rmtree(holed.root / "CMD")
    for folder in holed.root.glob("**/IllustrisTNG/**/SB35_2"):
        shutil.rmtree(folder)
        folder.mkdir()
    lake = open_filling(lake_root, holed.url)
    times = lake.sel(run=["SB35_0", "SB35_1"]).apply(lambda box: box.a)
    assert times.snapshot.values.tolist() == [61, 90]
    np.testing.assert_allclose(times[0], 1 / (1 + whole.index.redshift[0]))
    with pytest.raises(cl.MissingDataError, match="SB35_2"):
        lake.sel(z=1).apply(lambda box: box.a).compute()


def test_a_box_with_only_a_catalog_works_offline(server, lake_root):
    table = open_filling(lake_root, server.url).sel(z=0).catalog("halos", "GroupMass").compute()
    go_offline(server)
    today = open_filling(lake_root, server.url).sel(z=0)
    masses = today.apply(lambda box: box.catalog("halos", "GroupMass").GroupMass.max())
    assert masses.max() == table.GroupMass.max()
    assert today.sel(run="SB35_1").box().redshift == 0


def test_a_listing_that_failed_is_not_tried_for_every_selection(server, lake_root):
    open_filling(lake_root, server.url).sel(z=0).catalog("halos", "GroupMass")
    go_offline(server)
    lake = open_filling(lake_root, server.url)
    repr(lake.nbody)
    server.seen.clear()
    assert repr(lake.nbody.sel(z=0)) and lake.sel(run="SB35_1", z=0).box()
    assert not server.seen


def test_a_run_whose_outputs_are_unknown_gives_a_warning(release_root, lake_root, monkeypatch):
    use_fake_clock(monkeypatch)
    boxes = {"runs": ["CV_0", "CV_1"], "volume": "L10n8", "products": "snapshot", "twins": False}
    cl.synthetic.write_archive(release_root, particles=4, **boxes)
    with serve_folder(release_root) as server:
        lake = cl.open_lake(lake_root, source=server.url)
        server.meddle = lambda handler, seen: "CV_1" in seen.path and not handler.answer(503)
        with pytest.warns(RuntimeWarning, match="CV_1 are left out.*503"):
            assert lake.having("snapshot").index.run.values.tolist() == ["CV_0"]


def test_the_title_of_a_figure_does_not_list_every_run(server, lake_root):
    assert is_synthetic(open_filling(lake_root, server.url))
    assert not [seen for seen in server.seen if "SB35_2" in seen.path]
