"""Tags and earlier states: what they return, and what upkeep leaves for them."""

import json
import pickle
import shutil
import tarfile
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import camels_lake as cl
from camels_lake.store import log_excerpts
from camels_lake.store.log import CHECKPOINT, CommitLog
from camels_lake.store.records import encode_record
from camels_lake.store.storage import Folder
from camels_lake.store.stored_products import FORMAT_1_ROW
from tests.formats.stored_queries import DROPPED, QUERIES
from tests.helpers.dask_clients import local_client
from tests.helpers.fetched_boxes import FetchedBoxes
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.paths import ROOT
from tests.helpers.small_lakes import particle_reads
from tests.helpers.source_and_lake import SourceAndLake, gas_mass, image, once_before
from tests.helpers.web_server import serve_folder


@pytest.fixture
def site(tmp_path):
    """Return a lake with the masses and positions of CV_0, whose gas mass is `site.first`."""
    site = SourceAndLake(tmp_path)
    site.first = pytest.approx(site.write())
    site.ingest(fields="mass")
    return site


def correct(site, seed=1):
    """Replace CV_0 by other particles, and return their gas mass."""
    mass = site.write(seed=seed)
    site.ingest(run="CV_0", fields="mass")
    return pytest.approx(mass)


def mass_at(site, at, run="CV_0"):
    return gas_mass(site.open(run, at=at, cache=False).box())


def test_a_tag_gives_the_same_bits_after_corrections_a_drop_and_gc(site):
    site.link("CV_1")
    site.ingest(fields="mass", run="CV_1")
    site.ingest(fields="Density")  # so the columns lie in two folders

    def numbers(**options):
        lake = site.open(["CV_0", "CV_1"], cache=False, **options)
        density = lake.sel(run="CV_1").box().particles("gas", "Density").Density
        return lake.power_spectrum(mesh=8).values.tobytes(), density.values.tobytes()

    before, shards = numbers(), site.shards()
    cl.tag(site.lake, "paper")
    site.write(seed=1)
    site.ingest(fields=["mass", "Density"])
    assert numbers() != before
    dropped = cl.drop_particles(site.lake, force=True)
    collected = cl.gc(site.lake, grace=0)
    assert site.shards() == shards
    assert numbers(at="paper") == before
    for report in (dropped, collected):
        assert report.spared["paper"] > sum(path.stat().st_size for path in shards)
        assert "The tag 'paper' needs" in repr(report)
    assert not site.verify().failed

    assert cl.untag(site.lake, "paper").name == "paper"
    assert cl.gc(site.lake, grace=0).bytes == collected.spared["paper"]
    assert not site.shards() and not cl.tags(site.lake)


def test_a_tag_keeps_the_folder_that_a_linked_run_shares_after_its_owner_changed(tmp_path):
    site = SourceAndLake(tmp_path)
    first = pytest.approx(site.write())
    site.link("CV_1")
    site.ingest(fields="mass")
    site.ingest(fields="Density", run="CV_1")
    cl.drop_particles(site.lake, run="CV_0", force=True)
    cl.tag(site.lake, "paper")
    planned = cl.drop_particles(site.lake, force=True, dry_run=True)
    assert planned.spared == cl.drop_particles(site.lake, force=True).spared != {}
    cl.gc(site.lake, grace=0)
    assert mass_at(site, "paper", "CV_1") == first


@pytest.mark.slow
def test_a_tag_keeps_membership_catalogs_and_parameters(tmp_path):
    source, lake = tmp_path / "source", tmp_path / "lake"

    def ingest(seed):
        options = {"particles": 8, "twins": False, "tracers": False, "seed": seed}
        options |= {"fields": ["Masses", "ParticleIDs"], "products": ["snapshot", "subfind"]}
        cl.synthetic.write_archive(source, runs="SB35_0", **options)
        cl.ingest(source, lake, progress=False)

    def contents(at=None):
        one = cl.open_lake(lake, at=at, cache=False).sel(run="SB35_0", z=0)
        members = one.box().particles("dm", "Coordinates", halo=0).Coordinates.values
        halos = one.catalog("halos", "GroupMass").GroupMass.values
        return members.tolist(), halos.tolist(), one.box().parameters

    ingest(0)
    before = contents()
    cl.tag(lake, "paper")
    ingest(1)
    assert contents() != before
    cl.drop_particles(lake, products=["snapshot", "subfind"], force=True)
    cl.gc(lake, grace=0)
    assert contents("paper") == before


def test_a_tag_keeps_the_results_of_particles_that_were_already_dropped(site):
    expected = {}
    for shift in (0, 1):  # two drops, so that the list of results names an earlier folder
        site.ingest(fields="mass")
        expected[shift] = site.open().apply(image, version=1, shift=shift).values
        cl.drop_particles(site.lake)
    cl.tag(site.lake, "paper")
    correct(site)
    assert cl.drop_particles(site.lake, products="results", force=True).spared
    shutil.rmtree(site.lake / "cache")
    cl.gc(site.lake, grace=0)
    for cache in (True, False):
        then = site.open(at="paper", cache=cache)
        for shift, values in expected.items():
            assert_array_equal(then.apply(image, version=1, shift=shift).values, values)
    assert [kept.outdated for kept in cl.kept_results(site.lake, at="paper")] == [0, 0]
    with pytest.raises(cl.MissingDataError, match="never changes, so then leave out at="):
        mass_at(site, "paper")
    assert not site.verify().failed
    min(site.files("results/**/c.*")).unlink()
    with pytest.raises(cl.IngestError, match="results 61 of the tag 'paper'"):
        site.verify()


def test_an_untagged_commit_answers_until_its_data_is_gone_and_then_says_so(site):
    second = correct(site)
    assert (mass_at(site, 0), mass_at(site, "1")) == (site.first, second)
    opened = site.open(at=np.int64(0))
    site.open().apply(gas_mass, version=1).compute()
    cl.gc(site.lake, grace=0)
    for lake in (opened, site.open(at=0)):
        with pytest.raises(cl.OutdatedError, match=r"replaced after commit 0 .* Only a tag"):
            lake.apply(gas_mass, version=1).compute()
    with pytest.raises(cl.OutdatedError, match=r"Commit 0 .* cannot be tagged.* snapshot 61"):
        cl.tag(site.lake, "late", at=0)
    assert not cl.tags(site.lake)


def test_an_earlier_commit_and_the_state_of_an_open_lake_can_be_tagged(site):
    second = correct(site)
    opened = site.open()
    correct(site, 2)
    assert cl.tag(site.lake, "first", at=0).commit == 0
    assert cl.tag(opened, "second").commit == 1
    cl.tag(site.lake, "again", at="first")
    cl.untag(site.lake, "first")
    cl.gc(site.lake, grace=0)
    assert (mass_at(site, "again"), mass_at(site, "second")) == (site.first, second)
    assert list(cl.tags(opened)) == ["second", "again"]


def test_a_list_of_suites_opens_at_a_tag_and_its_results_say_so(site):
    other = pytest.approx(site.write(seed=2, suite="Mine"))
    site.ingest(fields="mass")
    cl.tag(site.lake, "paper")
    correct(site)
    cl.gc(site.lake, grace=0)
    suites = ["IllustrisTNG", "Mine"]
    then = site.open(at="paper", suite=suites)
    masses = then.apply(gas_mass, version=1).compute()
    assert masses.values.tolist() == [site.first, other]
    assert cl.is_current(masses, then) and not cl.is_current(masses, site.open(suite=suites))


def test_a_tag_is_never_moved(site):
    made = cl.tag(site.lake, "paper")
    assert cl.tag(site.lake, "paper") == made
    correct(site)
    for at in (None, 2):
        with pytest.raises(cl.UsageError, match="already names commit 0"):
            cl.tag(site.lake, "paper", at=at)
    assert cl.tags(site.lake) == {"paper": made}


def test_of_two_writers_of_one_name_the_first_wins(site):
    def other():
        cl.tag(site.lake, "paper")
        correct(site)

    with once_before(Folder, "create", other), pytest.raises(cl.UsageError, match="never moved"):
        cl.tag(site.lake, "paper")
    assert mass_at(site, "paper") == site.first


@pytest.mark.parametrize(
    "name", ["v1.0", "../../x", "Paper I: 2nd draft", "論文", "1e3", "a" * 100]
)
def test_a_name_is_any_line_of_text(site, name):
    cl.tag(site.lake, name)
    assert list(cl.tags(site.lake)) == [name]
    assert f"(tag {name})" in repr(site.open(at=name))


def test_names_that_look_alike_are_one_tag(site):
    cl.tag(site.lake, "re\u0301vise\u0301 ")
    assert mass_at(site, "r\u00e9vis\u00e9") == site.first


def test_bad_names_and_states_are_refused(site):
    for name in ("", " ", "12", "+1", "-x", "a\nb", "a\u200b", "\ud800", "a" * 101, 3, None):
        with pytest.raises(cl.UsageError, match="tag"):
            cl.tag(site.lake, name)
    cl.tag(site.lake, "paper")
    for at in (True, 1.0, ["paper"], ""):
        with pytest.raises(cl.UsageError, match="tag"):
            site.open(at=at)
    for at in (-1, "-1", 2):
        with pytest.raises(cl.MissingDataError, match="commits are 0 to 1"):
            site.open(at=at)
    for call in (lambda: site.open(at="Paper"), lambda: cl.untag(site.lake, "Paper")):
        with pytest.raises(cl.MissingDataError, match=r"no tag 'Paper'\. Its tags are 'paper'"):
            call()
    with pytest.raises(cl.UsageError, match="fixed state"):
        site.open(at="paper", source=site.source)


@pytest.mark.parametrize("deleter", ["gc", "drop"])
def test_a_tag_that_comes_just_before_a_deletion_stops_it(site, deleter):
    correct(site)
    with once_before(CommitLog, "condemn", lambda: cl.tag(site.lake, "paper", at=0)):
        if deleter == "gc":
            freed = cl.gc(site.lake, grace=0)
        else:
            freed = cl.drop_particles(site.lake, force=True)
    assert list(freed.spared) == ["paper"]
    assert mass_at(site, "paper") == site.first


def test_a_deletion_that_comes_just_before_a_tag_stops_it(site):
    correct(site)

    def condemn():  # and be killed before deleting anything
        with mock.patch.object(Folder, "remove"):
            cl.gc(site.lake, grace=0)

    with once_before(Folder, "create", condemn), pytest.raises(cl.OutdatedError):
        cl.tag(site.lake, "paper", at=0)


def test_the_results_of_two_states_are_both_cached_and_never_confused(site):
    def answers():
        return [site.open(at=at).apply(gas_mass, version=1).values for at in ("paper", None)]

    site.open().apply(gas_mass, version=1).compute()
    cl.tag(site.lake, "paper")
    with particle_reads() as reads:
        assert answers() == [site.first] * 2
    assert not reads
    expected = [site.first, correct(site)]
    assert answers() == answers() == expected
    site.age(30)
    cl.gc(site.lake, grace=0)
    with particle_reads() as reads:
        assert answers() == expected
    assert not reads
    for at, mass in zip(("paper", None), expected, strict=True):
        assert [kept.gas_mass for kept in cl.kept_results(site.lake, at=at)] == [mass]
    cl.untag(site.lake, "paper")
    cl.gc(site.lake, grace=0)
    assert len(site.files("cache/*/*.msgpack")) == 1 and not site.files("checkpoints/*")


def test_a_drop_keeps_a_result_that_was_computed_at_a_tag(site):
    cl.tag(site.lake, "paper")
    site.open(at="paper").apply(gas_mass, version=1).compute()
    cl.drop_particles(site.lake)
    with particle_reads() as reads:
        for at in ("paper", None):
            assert site.open(at=at).apply(gas_mass, version=1) == site.first
    assert not reads


@pytest.mark.server
@pytest.mark.parametrize("largest_excerpt", [0, 10**6])
def test_pickles_and_workers_stay_at_the_tag(site, monkeypatch, largest_excerpt):
    monkeypatch.setattr(log_excerpts, "LARGEST_EXCERPT", largest_excerpt)
    cl.tag(site.lake, "paper")
    then = site.open(at="paper", cache=False)
    saved = pickle.dumps((then, then.box(), then.apply(gas_mass)))
    correct(site)
    cl.gc(site.lake, grace=0)
    lake, box, lazy = pickle.loads(saved)
    with local_client():
        assert [lake.apply(gas_mass).values, gas_mass(box), lazy.values] == [site.first] * 3


@pytest.mark.server
def test_a_tag_opens_from_a_web_server_without_replaying_the_log(site):
    for seed in (1, 2, 3):
        mass = correct(site, seed)
    cl.tag(site.lake, "paper")
    correct(site, 4)
    cl.gc(site.lake, grace=0)
    with serve_folder(site.lake) as server:
        then = cl.open_lake(server.url, at="paper", cache=False).sel(run="CV_0", snapshot=61)
        assert gas_mass(then.box()) == mass
        assert not any(seen.path.endswith("000000001.json") for seen in server.seen)
        assert list(cl.tags(server.url)) == ["paper"]
        with pytest.raises(cl.UsageError, match="can only be read"):
            cl.tag(server.url, "other")


def test_a_tag_needs_no_checkpoint(site):
    cl.tag(site.lake, "paper")
    correct(site)
    [own] = site.files("checkpoints/*")
    whole = own.read_bytes()
    own.write_bytes(whole[:-9])
    (site.lake / CHECKPOINT).unlink()
    cl.gc(site.lake, grace=0)
    assert mass_at(site, "paper") == site.first
    assert own.stat().st_size == len(whole)


def test_a_checkpoint_that_an_earlier_release_wrote_cannot_hide_a_tag(site):
    cl.tag(site.lake, "paper")
    state = {"entries": 2, "runs": [], "products": {}, "row_bytes": FORMAT_1_ROW.itemsize}
    (site.lake / CHECKPOINT).write_bytes(encode_record(CHECKPOINT, state))
    assert list(cl.tags(site.lake)) == ["paper"]


def test_a_repair_restores_a_tag_s_files_from_an_unchanged_source(site):
    write_catalog(product_folder(site.source, "FOF_Subfind"), random_halos())
    site.ingest(products="subfind")
    cl.tag(site.lake, "paper")
    patterns = "PartType0/Masses/c.*", "PartType0/zarr.json", "Group/*/c.*"
    intact = {path: path.read_bytes() for each in patterns for path in site.files(f"**/{each}")}
    for path, data in intact.items():
        path.write_bytes(data[::-1])
    report = site.verify(repair=True)
    assert sum("'paper'" in o.unit and o.action == "repaired" for o in report.outcomes) == 2
    cl.gc(site.lake, grace=0)
    assert {path: path.read_bytes() for path in intact} == intact
    assert mass_at(site, "paper") == site.first


@pytest.mark.parametrize("damaged", ["**/Masses/c.*", "manifest.json"])
def test_a_repair_never_gives_a_tag_corrected_data_and_gc_leaves_room_for_a_backup(site, damaged):
    site.ingest(fields="Density")
    cl.tag(site.lake, "paper")
    [stored] = CommitLog.open(Folder(site.lake)).product_rows["snapshot"].values()
    folder = stored["folder_id"].item().decode() if damaged == "manifest.json" else ""
    path = min(site.files(f"data/*/*/*/*{folder}/{damaged}"))
    backup = path.read_bytes()
    path.unlink()
    second = pytest.approx(site.write(seed=1))
    with pytest.raises(cl.IngestError, match=r"1 repaired(.|\n)*of the tag 'paper'.*backup"):
        site.verify(repair=True)
    assert site.mass() == second
    with pytest.raises(cl.DamagedLakeError):
        mass_at(site, "paper")
    cl.gc(site.lake, grace=0)
    path.write_bytes(backup)
    assert len(site.verify().done) == 2
    assert mass_at(site, "paper") == site.first


def test_a_size_limit_neither_counts_nor_frees_tagged_boxes_and_says_so(tmp_path):
    site = FetchedBoxes(tmp_path)
    masses = [pytest.approx(site.write(f"CV_{n}", seed=n)) for n in range(3)]
    site.fetch("CV_0")
    site.fetch("CV_1", ["PartType0/Masses"])
    cl.tag(site.lake, "paper")
    shards = site.shards()
    site.fetch("CV_1")
    site.fetch("CV_2")
    assert not site.limit(10**9).enforce(site.log).notes
    freed = site.limit(0).enforce(site.log)
    assert len(freed.units) == 2 and "The tag 'paper' needs" in repr(freed)
    assert site.shards() == shards
    assert [mass_at(site, "paper", run) for run in ("CV_0", "CV_1")] == masses[:2]
    with pytest.warns(RuntimeWarning, match="The tag 'paper' needs fetched particles"):
        assert site.open("CV_2", source=site.source, max_size=0).apply(gas_mass) == masses[2]
    cl.untag(site.lake, "paper")
    site.limit(0).enforce(site.log)
    cl.gc(site.lake, grace=0)
    assert not site.shards()


def test_a_job_that_keeps_no_particles_leaves_tagged_ones(tmp_path):
    site = FetchedBoxes(tmp_path)
    first = pytest.approx(site.write())
    site.fetch()
    cl.tag(site.lake, "paper")
    site.write(seed=1)
    job = tmp_path / "job.toml"
    statistics = 'statistics = [{ name = "power_spectrum", mesh = 8 }]'
    job.write_text(f"keep_particles = false\nsettle_seconds = 0\n{statistics}")
    assert "The tag 'paper' needs" in repr(cl.run_job(job, site.source, site.lake))
    assert site.open().index.dropped
    assert mass_at(site, "paper") == first


def test_tagging_upgrades_a_lake_of_format_1_and_keeps_its_results(tmp_path):
    with tarfile.open(ROOT / "tests/formats/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    lake = tmp_path / "lake"
    cl.tag(cl.open_lake(lake), "paper")
    assert json.loads((lake / "lake.json").read_bytes())["record"]["format"] == 2
    cl.drop_particles(lake, products="results", force=True)
    cl.gc(lake, grace=0)
    then = cl.open_lake(lake, at="paper", cache=False).sel(run=DROPPED, snapshot=61)
    with np.load(tmp_path / "answers.npz") as answers:
        assert_array_equal(QUERIES["spectrum"][1](then), answers["spectrum"])
