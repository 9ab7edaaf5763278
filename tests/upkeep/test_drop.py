"""Dropping particles: the space is freed, and the results stay."""

import os
import shlex
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.results.kept_results import writing
from camels_lake.results.kept_results.writing import KeepPlan
from camels_lake.store import storage
from camels_lake.store.log import CommitLog
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.results import assert_identical
from tests.helpers.source_and_lake import SourceAndLake, gas_mass, image, once_before

TWIN = "IllustrisTNG_DM"

drop = partial(cl.drop_particles, force=True)


@pytest.fixture
def site(tmp_path):
    """Return a source with one run, and a lake that does not exist yet."""
    new_site = SourceAndLake(tmp_path)
    new_site.write()
    return new_site


def kept(lake, function=image, **options):
    """Return the values of a function applied to a lake, cached so that a drop can keep them."""
    return lake.apply(function, version=1, **options).values


def test_the_same_queries_are_answered_without_the_particles(tmp_path):
    site = SourceAndLake(tmp_path)
    cl.synthetic.write_archive(site.source, particles=8, products=["snapshot", "subfind"])
    site.ingest()

    def queries(lake):
        spectra = lake.power_spectrum(["matter", "stars"]), lake.nbody.power_spectrum()
        return [result.compute() for result in (*spectra, lake.maps(["Mgas", "T", "Mstar"]))]

    opened = cl.open_lake(site.lake)
    before, sizes = queries(opened), {path: path.stat().st_size for path in site.files()}
    assert site.files("cache/*/*.msgpack")
    freed = cl.drop_particles(site.lake, z=0)
    gone = [path for path in sizes if not path.exists() and "data" in path.parts]
    assert freed.bytes == sum(map(sizes.get, gone))
    assert [len(results) for results in freed.kept.values()] == [4, 1]
    assert {path.parts[-4].partition("_")[0] for path in site.shards()} == {"subfind"}
    assert not site.files("cache/**/*")  # the radii are gone, and the rest is kept
    for lake in (opened, cl.open_lake(site.lake), cl.open_lake(site.lake, cache=False)):
        for after, expected in zip(queries(lake), before, strict=True):
            assert_identical(after, expected)
    assert len(site.verify().done) == 6
    assert set(site.ingest(restore=False)) == {"unchanged"}
    assert site.ingest() == ["replaced", "restored", "unchanged"] * 2
    assert not cl.open_lake(site.lake).index.dropped.any()
    assert len(site.verify().done) == 6


def test_any_other_query_names_the_command_that_restores_the_particles(site):
    mass = site.write()
    site.ingest()
    drop(site.lake)
    with pytest.raises(cl.MissingDataError, match="particles were dropped"):
        site.open().power_spectrum(mesh=8).compute()
    with pytest.raises(cl.MissingDataError, match="particles were dropped") as caught:
        site.open().particles("gas").compute()
    paths = {"SOURCE": str(site.source), "LAKE": str(site.lake)}
    command = [paths.get(token, token) for token in shlex.split(str(caught.value).split("`")[1])]
    assert "1 restored" in CliRunner().invoke(main, command[1:]).output
    assert site.mass() == mass


def test_the_index_and_status_show_what_was_dropped(site):
    site.write("CV_1")
    site.ingest()
    drop(site.lake, run="CV_1")
    index = cl.open_lake(site.lake).index.squeeze()
    assert index.dropped.values.tolist() == [False, True]
    assert (index.bytes > 0).values.tolist() == [True, False]
    assert "(1 dropped)" in CliRunner().invoke(main, ["status", str(site.lake)]).output


def test_a_corrected_source_makes_kept_results_stale(site):
    site.ingest()
    first = kept(site.open(), gas_mass)
    drop(site.lake)
    corrected = site.write(seed=1)
    assert site.ingest(restore=False) == ["replaced"]
    drop(site.lake)
    with pytest.raises(cl.MissingDataError, match="dropped"):
        kept(site.open(), gas_mass)
    site.ingest()
    assert kept(site.open(), gas_mass) == corrected != first


def test_a_result_made_by_catching_the_dropped_error_is_not_served_after_restoring(site):
    def lenient(box):
        try:
            return gas_mass(box)
        except cl.MissingDataError:
            return -1.0

    site.ingest()
    drop(site.lake)
    assert kept(site.open(), lenient) == -1
    site.ingest()
    assert kept(site.open(), lenient) == site.mass()


def test_added_fields_and_earlier_data_folders_are_dropped_and_restored(site):
    site.ingest(fields="mass")
    site.write(seed=1)
    site.ingest(fields="mass")
    site.ingest(fields="Velocities")
    assert len(site.data_folders()) == 3
    drop(site.lake)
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
    drop(site.lake, run=order[0])
    cl.gc(site.lake, grace=0)
    assert site.mass(order[1]) == mass
    assert len(site.verify().done) == 2
    with pytest.raises(cl.MissingDataError, match="dropped"):
        site.mass(order[0])
    drop(site.lake, run=order[1])
    assert [path.name for path in site.files("data/**/*")] == ["manifest.json"] * 2


def test_a_shared_twin_goes_with_the_last_run_that_has_it(tmp_path):
    site = SourceAndLake(tmp_path)
    site.write("1P_p3_1"), site.write("1P_p3_2", 1), site.write("1P_p1_0", suite=TWIN)
    site.ingest()
    assert "1P_p1_0" in drop(site.lake, run="1P_p3_1").notes[0]
    assert len(drop(site.lake, run="1P_p3_2").units) == 2
    assert not site.shards()


@pytest.mark.parametrize("suite", ["IllustrisTNG", TWIN])
@pytest.mark.parametrize("private", [False, True])
def test_neither_eviction_nor_gc_removes_kept_results(site, tmp_path, suite, private):
    def of_both(box):
        return image(box) + int(box.nbody.particles("dm").Coordinates.sum())

    site.write(suite=TWIN), site.write("CV_1")
    site.ingest()
    cache = {"cache": tmp_path / "cache" if private else True, "cache_size": 500_000}
    expected, other = kept(site.open(**cache), of_both), site.open("CV_1", **cache)
    drop(site.lake, suite=suite, run="CV_0")
    for shift in range(3):
        kept(other, shift=shift)
    site.age(days=30)
    cl.gc(site.lake, grace=0)
    np.testing.assert_array_equal(kept(site.open(**cache), of_both), expected)
    assert len(list(tmp_path.glob("*/cache/large/*"))) == 1 + private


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
    assert site.files("results/**/c.*")
    assert set(site.lake.glob("results/**/*")) <= set(flushed[:commit])


def test_a_box_that_would_keep_nothing_is_refused_and_no_other_is_dropped(site):
    site.write("CV_1")
    site.ingest()
    kept(site.open(), gas_mass)
    before, planned = site.files(), cl.drop_particles(site.lake, dry_run=True)
    first, second = (f"IllustrisTNG L25n256 CV_{n} snapshot 61" for n in (0, 1))
    assert planned.kept == {first: ["gas_mass(), version 1"], second: []}
    assert planned.refused == [second]
    assert f"of {first}:\n  gas_mass(), version 1\nResults kept of {second}: none." in repr(planned)
    with pytest.raises(cl.UsageError, match=f"No result would be kept of {second}, .*force=True"):
        cl.drop_particles(site.lake)
    assert site.files() == before
    assert drop(site.lake).kept == planned.kept


@pytest.mark.parametrize("fault", ["lazy", "stale", "of the catalog", "stale twin", "evicted"])
def test_only_a_current_result_of_the_dropped_data_counts(site, fault):
    site.write(suite=TWIN)
    write_catalog(product_folder(site.source, "FOF_Subfind"))
    site.ingest()
    if fault == "lazy":
        site.open().apply(gas_mass, 0.0, version=1, needs="snapshot")
    elif fault == "of the catalog":
        kept(site.open(), lambda box: box.catalog("halos", "GroupMass").GroupMass.max())
    else:
        kept(site.open(), lambda box: image(box) + int(box.nbody.particles("dm").Coordinates.sum()))
    if fault == "evicted":
        shutil.rmtree(site.lake / "cache/large")
    elif "stale" in fault:
        site.write(seed=1, suite=TWIN if "twin" in fault else "IllustrisTNG")
        site.ingest()
    with pytest.raises(cl.UsageError, match="No result would be kept"):
        cl.drop_particles(site.lake)


def test_a_result_of_a_field_that_was_redefined_does_not_count(site):
    def define(factor):
        @cl.derived_field(units="1")
        def Scaled(Masses):
            return factor * Masses

    site.ingest()
    define(1)
    kept(site.open(), lambda box: box.particles("gas", "Scaled").Scaled.sum())
    define(2)
    with pytest.raises(cl.UsageError, match="No result would be kept"):
        cl.drop_particles(site.lake)
    drop(site.lake)
    assert [result.outdated for result in cl.kept_results(site.lake)] == [1]


def test_a_twin_that_would_keep_nothing_is_left_unless_it_is_named(site):
    site.write(suite=TWIN)
    site.ingest()
    kept(site.open())
    freed = cl.drop_particles(site.lake)
    assert (len(freed.units), TWIN in freed.notes[0]) == (1, True)
    assert site.open().nbody.box().particles("dm").sizes["particle"] == 50
    with pytest.raises(cl.UsageError, match=f"No result would be kept of {TWIN}"):
        cl.drop_particles(site.lake, suite=TWIN)


@pytest.mark.parametrize("call", [drop, cl.kept_results, cl.migrate])
def test_naming_an_empty_cache_is_refused(site, tmp_path, call):
    site.ingest()
    kept(site.open(cache=tmp_path / "results"))
    with pytest.raises(cl.UsageError, match="reslts, which holds no results"):
        call(site.lake, cache=tmp_path / "reslts")
    assert site.shards()


@pytest.mark.parametrize("harm", ["damaged", "evicted"])
def test_nothing_is_dropped_if_a_result_is_lost_while_the_drop_runs(site, harm):
    site.ingest()
    expected, _ = kept(site.open()), kept(site.open(), gas_mass)

    def lose():
        if harm == "damaged":
            return os.truncate(*site.files("cache/large/**/c.*"), 100)
        return kept(site.open(cache_size=500_000), shift=1)

    refusal = pytest.raises(cl.DamagedLakeError, match=r"image\(shift=0\).*Nothing was dropped")
    with once_before(KeepPlan, "commit", lose), refusal:
        cl.drop_particles(site.lake)
    np.testing.assert_array_equal(kept(site.open()), expected)
    cl.drop_particles(site.lake)
    np.testing.assert_array_equal(kept(site.open()), expected)


@pytest.mark.parametrize("rival", [cl.drop_particles, partial(cl.gc, grace=0)])
@pytest.mark.parametrize(
    "step", [(writing, "_copy_first_intact"), (writing, "checksum_of"), (CommitLog, "commit")]
)
def test_a_drop_survives_a_concurrent_drop_and_gc(site, rival, step):
    site.ingest()
    expected = kept(site.open())
    with once_before(*step, lambda: rival(site.lake)):
        cl.drop_particles(site.lake)
    cl.gc(site.lake, grace=0)
    assert site.verify().notes == ["1 kept results are whole."]
    assert len(site.files("results/**/c.*")) == 1 and not site.shards()
    np.testing.assert_array_equal(kept(site.open()), expected)


@pytest.mark.parametrize("finish", [cl.drop_particles, lambda lake: cl.gc(lake, grace="1d")])
def test_a_killed_drop_is_finished_by_another_or_by_gc(site, finish):
    site.ingest()
    kept(site.open())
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
    command = ["drop", str(site.lake), "--run", "CV_0"]
    refused = CliRunner().invoke(main, [*command, "--yes"])
    assert (refused.exit_code, refused.output.count("No result would be kept")) == (1, 1)
    kept(site.open(), gas_mass)
    before, planned = site.files(), cl.drop_particles(site.lake, dry_run=True)
    asked = CliRunner().invoke(main, command, input="n\n")
    assert asked.exit_code == 1 and site.files() == before
    assert asked.output.index("gas_mass(), version 1") < asked.output.index("Drop them?")
    assert "Dropped IllustrisTNG" in CliRunner().invoke(main, [*command, "--yes"]).output
    # The result has left the cache too, and the snapshot the listing.
    assert planned.files == len(before - site.files()) - 2 > 0


@pytest.mark.parametrize("options", [{"run": "CV_7"}, {"snapshot": 3}, {"products": "subfind"}])
def test_a_selection_of_nothing_is_refused(site, options):
    site.ingest()
    with pytest.raises(cl.MissingDataError):
        cl.drop_particles(site.lake, **options)
    assert site.shards()
