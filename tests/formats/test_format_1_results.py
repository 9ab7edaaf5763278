"""Results that a lake of format 1 kept can be read as they are, and after a migration."""

import json
import shutil
import tarfile
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.store.storage import Folder
from tests.formats import every_statistic as stored
from tests.helpers.web_server import serve_folder

FEW = "maps", "power_spectrum", "mass_growth", "match_halos"
PROJECTED_SPHERES = {"profiles", "a table"}  # whose rings now hold a cylinder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    with tarfile.open(stored.ARCHIVE) as file:
        file.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def answers(root):
    with np.load(root / "answers.npz") as saved:
        return dict(saved)


@pytest.fixture
def copy(root, tmp_path):
    return shutil.copytree(root / "lake", tmp_path / "lake")


@pytest.fixture(scope="module", params=["as written", "migrated"])
def lake(root, request):
    if request.param == "as written":
        return root / "lake"
    cl.migrate(migrated := shutil.copytree(root / "lake", root / "migrated"))
    return migrated


def format_of(lake):
    return json.loads((lake / "lake.json").read_bytes())["record"]["format"]


def contents(lake):
    return {path: path.read_bytes() for path in lake.rglob("*") if path.is_file()}


def assert_answers(lake, answers, names):
    """Assert that the named queries of a lake give the answers that were saved with it."""
    for name in names:
        found = stored.answer(lake, *stored.queries()[name])
        assert_array_equal(found, answers[name], err_msg=name)


def test_every_built_in_query_finds_its_result_and_changes_no_file(lake, answers):
    before = contents(lake)
    assert_answers(lake, answers, answers.keys() - {"gas_mass"} - PROJECTED_SPHERES)
    assert len(answers) == 34 and contents(lake) == before


def test_profiles_of_the_outermost_sphere_are_not_served_but_can_be_read(lake, answers):
    kept = [result for result in cl.kept_results(lake, run="CV_0") if result.outdated]
    numbers = [np.concatenate([v.values.ravel() for v in result.values()]) for result in kept]
    assert len(kept) == len(PROJECTED_SPHERES)
    for name in PROJECTED_SPHERES:
        with pytest.raises(cl.MissingDataError, match="kept_results"):
            stored.answer(lake, *stored.queries()[name])
        assert any(np.array_equal(each, answers[name], equal_nan=True) for each in numbers)


def test_what_cannot_be_shown_to_be_current_is_left_to_kept_results(lake, answers):
    one = stored.opened(lake)
    for query in (
        lambda: one.apply(stored.gas_mass, version=1),
        lambda: one.power_spectrum("halos", 4, redshift_space=True),  # which took Omega0 unrecorded
    ):
        with pytest.raises(cl.MissingDataError, match="kept_results"):
            query().compute()
    kept = {result.recipe: result for result in cl.kept_results(lake, run="CV_0")}
    assert kept["gas_mass(), version 1"].gas_mass == answers["gas_mass"]
    assert sum(recipe.startswith("power_spectrum(species='halos'") for recipe in kept) == 1
    assert {recipe.partition("(")[0] for recipe in kept} == {
        *(stored.queries()[name][0] for name in answers.keys() - {"gas_mass"}),
        *("gas_mass", "wide"),
    }
    wide = kept["wide(), version 1"].wide.values  # of two shards
    assert wide.shape == stored.WIDE_SHAPE
    assert_array_equal([wide.min(axis=1), wide.max(axis=1)], [stored.wide_rows()] * 2)


def test_a_column_of_several_shards_is_read_whole(root):
    assert len(list(root.glob("lake/data/*/*/LH_0/*/PartType1/Coordinates/c.*"))) == 2
    box = cl.open_lake(root / "lake", suite="IllustrisTNG_DM").sel(run="LH_0", z=0).box()
    rows = np.arange(stored.LONG_ROWS)
    dm = box.particles("dm", "Coordinates[0]", units="code")
    assert np.array_equal(dm.source_row, rows)
    assert np.array_equal(dm["Coordinates[0]"], stored.long_positions(rows))


@pytest.mark.server
def test_a_web_server_answers_queries_without_a_migration(root, answers):
    with serve_folder(root / "lake") as server:
        assert_answers(server.url, answers, FEW)
        with pytest.raises(cl.UsageError, match="camels-lake migrate"):
            cl.kept_results(server.url)


def test_after_a_migration_verify_notices_a_deleted_result(copy):
    assert "`camels-lake migrate`" in cl.verify(copy, run="CV_0", progress=False).notes[0]
    assert (
        "dropped products keep results" in CliRunner().invoke(main, ["migrate", str(copy)]).output
    )
    assert format_of(copy) == 2
    assert cl.verify(copy, run="CV_0", progress=False).notes == ["37 kept results are whole."]
    before = contents(copy)
    cl.migrate(copy)
    assert contents(copy) == before
    shutil.rmtree(copy / "results")
    with pytest.raises(cl.IngestError, match="is missing"):
        cl.verify(copy, run="CV_0", progress=False)


def test_a_migration_also_protects_the_results_that_an_upgrade_outdates(copy, monkeypatch):
    monkeypatch.setattr("camels_lake.box.fingerprints._reading_rules", lambda *_: ["corrected"])
    cl.migrate(copy)
    assert cl.verify(copy, run="CV_0", progress=False).notes[0].startswith("37 kept results")
    outdated = sum(result.outdated for result in cl.kept_results(copy, run="CV_0"))
    assert outdated > len(PROJECTED_SPHERES)


def test_a_migration_refuses_to_finish_beside_a_damaged_result(copy, answers):
    [record] = (
        path for path in copy.glob("results/*/*.msgpack") if b"gas_mass(" in path.read_bytes()
    )
    record.write_bytes(b"damaged")
    with pytest.raises(cl.DamagedLakeError, match=record.name):
        cl.migrate(copy)
    assert record.read_bytes() == b"damaged"
    assert_answers(copy, answers, FEW)


@pytest.mark.parametrize(
    ("step", "call"),
    [("replace", 1), ("write", 1), ("write", 20), ("create", 1), ("create", 2), ("remove", 9)],
)
def test_a_migration_that_is_stopped_loses_nothing_and_is_finished_later(copy, answers, step, call):
    original, calls = getattr(Folder, step), iter(range(1, 10**6))

    def stopping(*arguments, **options):
        if next(calls) >= call:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    with mock.patch.object(Folder, step, stopping), pytest.raises(KeyboardInterrupt):
        cl.migrate(copy)
    assert_answers(copy, answers, FEW)
    cl.gc(copy, grace=0)
    cl.migrate(copy)
    assert cl.verify(copy, run="CV_0", progress=False).notes == ["37 kept results are whole."]


def test_only_keeping_a_result_raises_the_format(copy):
    nbody = cl.open_lake(copy, suite="IllustrisTNG_DM").sel(run="LH_0", z=0)
    count = nbody.apply(lambda box: box.count("dm"), version=1).compute()
    cl.gc(copy, grace=0)
    assert (count, format_of(copy)) == (stored.LONG_ROWS, 1)
    cl.drop_particles(copy, run="LH_0")
    assert format_of(copy) == 2
