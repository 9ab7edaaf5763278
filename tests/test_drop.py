"""Dropping particles: the space is freed, and the results stay."""

import os
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from handmade_halos import product_folder, write_catalog
from sites import Site, gas_mass, image

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.store import storage

TWIN = "IllustrisTNG_DM"


@pytest.fixture
def site(tmp_path):
    made = Site(tmp_path)
    made.write()
    return made


def kept(lake, function=image, **options):
    return lake.apply(function, version=1, **options).values


def test_the_same_queries_are_answered_without_the_particles(tmp_path):
    site = Site(tmp_path)
    cl.synthetic.write_archive(site.source, particles=8, products=["snapshot", "subfind"])
    site.ingest()

    def queries(lake):
        spectra = lake.power_spectrum(["matter", "stars"]), lake.nbody.power_spectrum()
        return [result.compute() for result in (*spectra, lake.maps(["Mgas", "T", "Mstar"]))]

    opened = cl.open_lake(site.lake)
    before, sizes = queries(opened), {path: path.stat().st_size for path in site.files()}
    interim = len(site.files("results/*/*.msgpack"))
    freed = cl.drop_particles(site.lake, z=0)
    assert freed.bytes == sum(size for path, size in sizes.items() if not path.exists())
    assert {path.parts[-4].partition("_")[0] for path in site.shards()} == {"subfind"}
    assert len(site.files("results/*/*.msgpack")) < interim  # the radii
    for lake in (opened, cl.open_lake(site.lake)):
        for after, expected in zip(queries(lake), before, strict=True):
            xr.testing.assert_identical(after, expected)
    assert len(site.verify().done) == 6
    assert set(site.ingest(restore=False)) == {"unchanged"}
    assert site.ingest() == ["replaced", "restored", "unchanged"] * 2
    assert not cl.open_lake(site.lake).index.dropped.any()
    assert len(site.verify().done) == 6


def test_anything_else_names_the_command_that_brings_them_back(site):
    mass = site.write()
    site.ingest()
    cl.drop_particles(site.lake)
    with pytest.raises(cl.MissingDataError, match="particles were dropped"):
        site.open().power_spectrum(mesh=8).compute()
    with pytest.raises(cl.MissingDataError, match="particles were dropped") as caught:
        site.open().particles("gas").compute()
    places = {"SOURCE": str(site.source), "LAKE": str(site.lake)}
    command = [places.get(word, word) for word in shlex.split(str(caught.value).split("`")[1])]
    assert "1 restored" in CliRunner().invoke(main, command[1:]).output
    assert site.mass() == mass


def test_the_index_and_status_show_it(site):
    site.write("CV_1")
    site.ingest()
    cl.drop_particles(site.lake, run="CV_1")
    index = cl.open_lake(site.lake).index.squeeze()
    assert index.dropped.values.tolist() == [False, True]
    assert (index.bytes > 0).values.tolist() == [True, False]
    assert "(1 dropped)" in CliRunner().invoke(main, ["status", str(site.lake)]).output


def test_a_corrected_source_makes_kept_results_stale(site):
    site.ingest()
    first = kept(site.open(), gas_mass)
    cl.drop_particles(site.lake)
    corrected = site.write(seed=1)
    assert site.ingest(restore=False) == ["replaced"]
    cl.drop_particles(site.lake)
    with pytest.raises(cl.MissingDataError, match="dropped"):
        kept(site.open(), gas_mass)
    site.ingest()
    assert kept(site.open(), gas_mass) == corrected != first


def test_what_a_function_makes_of_the_error_does_not_outlive_it(site):
    def lenient(box):
        try:
            return gas_mass(box)
        except cl.MissingDataError:
            return -1.0

    site.ingest()
    cl.drop_particles(site.lake)
    assert kept(site.open(), lenient) == -1
    site.ingest()
    assert kept(site.open(), lenient) == site.mass()


def test_fields_added_later_and_earlier_attempts_go_and_come_back(site):
    site.ingest(fields="mass")
    site.write(seed=1)
    site.ingest(fields="mass")
    site.ingest(fields="Velocities")
    assert len(site.attempts()) == 3
    cl.drop_particles(site.lake)
    assert [path.name for path in site.lake.glob("data/*/*/*/*/*")] == ["manifest.json"]
    assert site.ingest(fields="mass", restore=False) == ["unchanged"]
    assert site.ingest(fields="Density", restore=False) == ["restored"]
    assert set(site.open().box().particles("gas")) >= {"Masses", "Velocities", "Density"}


@pytest.mark.parametrize("order", [("CV_0", "CV_1"), ("CV_1", "CV_0")])
def test_columns_of_linked_runs_go_with_the_last_of_them(site, order):
    site.link("CV_1")
    site.ingest(fields="mass")
    site.ingest(run=order[1])
    mass = site.mass()
    cl.drop_particles(site.lake, run=order[0])
    cl.gc(site.lake, grace=0)
    assert site.mass(order[1]) == mass
    assert len(site.verify().done) == 2
    with pytest.raises(cl.MissingDataError, match="dropped"):
        site.mass(order[0])
    cl.drop_particles(site.lake, run=order[1])
    assert [path.name for path in site.files("data/**/*")] == ["manifest.json"] * 2


def test_a_shared_twin_goes_with_the_last_run_that_has_it(tmp_path):
    site = Site(tmp_path)
    site.write("1P_p3_1"), site.write("1P_p3_2", 1), site.write("1P_p1_0", suite=TWIN)
    site.ingest()
    assert "1P_p1_0" in cl.drop_particles(site.lake, run="1P_p3_1").notes[0]
    assert len(cl.drop_particles(site.lake, run="1P_p3_2").units) == 2
    assert not site.shards()


@pytest.mark.parametrize("suite", ["IllustrisTNG", TWIN])
@pytest.mark.parametrize("private", [False, True])
def test_neither_the_cap_nor_gc_takes_what_cannot_be_computed_again(site, tmp_path, suite, private):
    def of_both(box):
        return image(box) + int(box.nbody.particles("dm").Coordinates.sum())

    site.write(suite=TWIN), site.write("CV_1")
    site.ingest()
    cache = {"cache": tmp_path / "cache" if private else True, "cache_size": 500_000}
    expected, other = kept(site.open(**cache), of_both), site.open("CV_1", **cache)
    cl.drop_particles(site.lake, suite=suite, run="CV_0")
    for shift in range(3):
        kept(other, shift=shift)
    site.age(days=30)
    cl.gc(site.lake, grace=0)
    np.testing.assert_array_equal(kept(site.open(**cache), of_both), expected)
    assert len(list(tmp_path.glob("*/results/large/final/*"))) == 2


def test_results_kept_elsewhere_are_copied_into_the_lake(site, tmp_path):
    site.ingest()
    expected = kept(site.open(cache=tmp_path / "cache"))
    cl.drop_particles(site.lake, cache=tmp_path / "cache")
    np.testing.assert_array_equal(kept(site.open()), expected)


def test_results_reach_the_disk_before_the_drop_is_committed(site):
    site.ingest()
    kept(site.open())
    flushed, flush = [], storage._flush
    with mock.patch.object(storage, "_flush", lambda path: (flushed.append(path), flush(path))):
        cl.drop_particles(site.lake)
    commit = next(n for n, path in enumerate(flushed) if path.is_relative_to(site.lake / "log"))
    assert set(site.lake.glob("results/**/*")) <= set(flushed[:commit])


def test_a_result_that_is_past_saving_is_reported(site):
    site.ingest()
    kept(site.open())
    os.truncate(*site.files("results/large/**/c.*"), 100)
    assert "1 results had been evicted or damaged" in repr(cl.drop_particles(site.lake))


@pytest.mark.parametrize("finish", [cl.drop_particles, lambda lake: cl.gc(lake, grace="1d")])
def test_a_killed_drop_is_finished_by_another_or_by_gc(site, finish):
    site.ingest()
    site.age(days=2)
    killed = mock.patch.object(Path, "unlink", autospec=True)
    with killed as unlink, pytest.raises(KeyboardInterrupt):
        unlink.side_effect = lambda path, **_: interrupt() if "data" in path.parts else None
        cl.drop_particles(site.lake)
    assert site.shards()
    finish(site.lake)
    assert not site.shards()


def interrupt():
    raise KeyboardInterrupt


def test_a_catalog_can_be_dropped_too(site):
    def heaviest(box):
        return box.catalog("halos", "GroupMass").GroupMass.max()

    write_catalog(product_folder(site.source, "FOF_Subfind"))
    site.ingest()
    expected = kept(site.open(), heaviest)
    cl.drop_particles(site.lake, products="subfind")
    assert kept(site.open(), heaviest) == expected
    with pytest.raises(cl.MissingDataError, match="--products subfind"):
        site.open().catalog("halos", "GroupPos").compute()
    assert site.ingest() == ["unchanged", "restored"]


def test_the_command_asks_first_and_a_dry_run_says_what_would_go(site):
    site.ingest()
    before, command = site.files(), ["drop", str(site.lake), "--run", "CV_0"]
    planned = cl.drop_particles(site.lake, dry_run=True)
    assert CliRunner().invoke(main, command, input="n\n").exit_code == 1
    assert site.files() == before
    assert "Dropped IllustrisTNG" in CliRunner().invoke(main, [*command, "--yes"]).output
    assert planned.files == len(before - site.files()) > 0


@pytest.mark.parametrize("words", [{"run": "CV_7"}, {"snapshot": 3}, {"products": "subfind"}])
def test_a_selection_of_nothing_is_refused(site, words):
    site.ingest()
    with pytest.raises(cl.MissingDataError):
        cl.drop_particles(site.lake, **words)
    assert site.shards()
