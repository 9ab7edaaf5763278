"""Boxes that are fetched column by column: what is freed, what stays, and which results hold."""

import os
from unittest import mock

import pytest

import camels_lake as cl
from camels_lake.sources.files import FileSet
from camels_lake.store.freed_columns import unreadable_columns
from camels_lake.store.manifest import read_snapshot_manifest
from camels_lake.store.product_files import DroppedError
from camels_lake.store.stored_products import data_folder_path
from tests.helpers.fetched_boxes import FetchedBoxes
from tests.helpers.results import assert_identical
from tests.helpers.source_and_lake import gas_mass

MASSES, VELOCITIES, DM = "PartType0/Masses", "PartType0/Velocities", "PartType1/Coordinates"


def fastest(box):
    """Return the greatest component of any gas particle's velocity."""
    return float(box.particles("gas", "Velocities", units="code").Velocities.max())


@pytest.fixture
def site(tmp_path):
    site = FetchedBoxes(tmp_path)
    site.gas_mass = pytest.approx(site.write())
    return site


def result(site, function, **options):
    return float(site.open(**options).apply(function, version=1))


def free(site):
    """Free all that may be freed, and check that the lake is whole and has nothing to collect."""
    freed = site.limit(0).enforce(site.log)
    assert not freed.notes and not site.log.freeable
    assert not site.verify().failed
    return freed


def on_disk(site):
    return {"/".join(path.parts[-3:-1]) for path in site.shards() if path.parts[-2][0].isupper()}


def stored(site):
    return site.log.stored_product(site.key(), "snapshot", 61)


def unreadable(site, *wanted):
    prefix = data_folder_path(site.log.runs[site.key()], 61, stored(site).folder_id)
    return unreadable_columns(stored(site), read_snapshot_manifest(site.storage, prefix), wanted)


def test_results_outlast_fetching_other_columns(site):
    site.fetch(columns=[MASSES, DM])
    spectrum, before = site.open().power_spectrum(mesh=8).compute(), stored(site)
    assert result(site, gas_mass) == site.gas_mass
    free(site)
    assert unreadable(site, MASSES, "PartType0/Absent") == {MASSES, "PartType0/Coordinates"}
    site.fetch(columns=[VELOCITIES])
    assert on_disk(site) == {VELOCITIES, "PartType0/Coordinates"}
    assert unreadable(site, MASSES, VELOCITIES, "PartType1/source_row") == {MASSES, DM}
    assert (stored(site).mass, stored(site).squared_mass) == (before.mass, before.squared_mass)
    speed = result(site, fastest)
    for _ in range(2):
        for cache in (True, False):
            assert result(site, gas_mass, cache=cache) == site.gas_mass
            assert result(site, fastest, cache=cache) == speed
            assert_identical(site.open(cache=cache).power_spectrum(mesh=8).compute(), spectrum)
        with pytest.raises(DroppedError, match="brings back what was dropped"):
            site.mass()
        assert not site.verify().failed
        free(site)
    assert len(site.data_folders()) == 1


def test_files_that_changed_are_compared_before_results_are_served(site):
    site.fetch(columns=[MASSES])
    assert result(site, gas_mass) == site.gas_mass
    free(site)
    corrected = site.write(seed=1)
    site.fetch(columns=[DM])
    assert result(site, gas_mass) == pytest.approx(corrected) != site.gas_mass
    free(site)
    for path in site.source.rglob("*.hdf5"):
        os.utime(path, (1e9, 1e9))
    site.fetch(columns=[VELOCITIES])
    free(site)
    assert result(site, gas_mass) == pytest.approx(corrected)


def test_only_the_columns_added_to_an_ingested_snapshot_are_freed(site):
    site.ingest(fields="mass")
    own, size = site.shards(), stored(site).bytes
    for _ in range(2):
        site.fetch(columns=[VELOCITIES])
        added = sum(path.stat().st_size for path in site.shards() - own)
        assert site.log.freeable == {(site.key(), 61): added}
        assert site.ingest(fields="mass") == ["unchanged"] and site.log.freeable
        speed = result(site, fastest)
        assert result(site, gas_mass) == site.gas_mass
        opened_earlier = site.open()
        free(site)
        assert gas_mass(opened_earlier.box()) == site.gas_mass
        assert (site.shards(), stored(site).bytes) == (own, size)
        assert (result(site, fastest), site.mass()) == (speed, site.gas_mass)
    assert len(site.files("results/**/0.msgpack")) == 1  # gas_mass can be computed again
    with pytest.raises(DroppedError):
        fastest(site.open().box())
    assert site.ingest(fields="Velocities", restore=False) == ["extended"]  # of dark matter too
    assert fastest(site.open().box()) == speed
    assert not site.log.freeable


@pytest.mark.parametrize("fields", ["mass", ["mass", "Velocities"]])
def test_ingesting_what_was_fetched_keeps_it_without_reading_the_source(site, fields):
    site.fetch(columns=[MASSES, VELOCITIES, DM, "PartType1/Velocities"])
    speed = result(site, fastest)
    with mock.patch.object(FileSet, "on_disk", side_effect=AssertionError):
        assert site.ingest(fields=fields) == ["unchanged"]
    free(site)
    assert (VELOCITIES in on_disk(site)) == ("Velocities" in fields)
    assert (site.mass(), result(site, fastest)) == (site.gas_mass, speed)
    cl.gc(site.lake, grace=0)
    assert not site.verify().failed


def test_ingesting_brings_back_what_its_user_dropped_but_not_what_a_query_fetched(site):
    site.ingest(fields="mass")
    cl.drop_particles(site.lake, force=True)
    site.fetch(columns=[VELOCITIES])
    assert MASSES not in on_disk(site)
    free(site)
    assert site.ingest(fields="Coordinates") == ["restored"]
    assert on_disk(site) == {MASSES, DM, "PartType0/Coordinates"}
    assert not site.log.freeable


def test_a_repair_leaves_a_box_transient_and_its_results_valid(site):
    site.fetch(columns=[MASSES])
    assert result(site, gas_mass) == site.gas_mass
    free(site)
    site.fetch(columns=[VELOCITIES])
    min(site.shards()).unlink()
    assert [outcome.action for outcome in site.verify(repair=True).outcomes] == ["repaired"]
    free(site)
    assert not site.shards()
    assert result(site, gas_mass) == site.gas_mass


def test_freeing_a_linked_run_leaves_the_columns_that_it_shared(site):
    site.link("CV_1")
    site.ingest(fields="mass")
    site.fetch(columns=[VELOCITIES])
    free(site)
    cl.drop_particles(site.lake, run="CV_0", force=True)
    site.fetch(columns=[VELOCITIES])
    free(site)
    assert site.mass("CV_1") == site.gas_mass
    assert VELOCITIES not in on_disk(site)
