"""`is_current` after each kind of change to a lake, and after each way of combining results."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import (
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)
from tests.helpers.small_lakes import particle_reads
from tests.helpers.source_and_lake import SourceAndLake, gas_mass

RUNS = ["CV_0", "CV_1"]
TWINS = "IllustrisTNG_DM"


class Project(SourceAndLake):
    """Two runs with catalogs, twins and a parameter table, and ways to query and correct them."""

    def __init__(self, root, first_seed=0):
        super().__init__(root)
        for seed, run in enumerate(RUNS, first_seed):
            self.write(run, seed)
            self.write(run, seed, TWINS)
            self.write_catalog(run, seed)
        self.write_table(0.8)

    def write_catalog(self, run, seed):
        write_catalog(product_folder(self.source, "FOF_Subfind", run), random_halos(seed=seed))

    def write_table(self, sigma8):
        write_parameter_table(self.source, {run: {"sigma8": sigma8, "seed": 1} for run in RUNS})

    def results(self, **opening):
        lake = self.open(RUNS, **opening)
        return {
            "power": lake.power_spectrum("dm", mesh=4, device="cpu"),
            "twins": lake.nbody.power_spectrum("dm", mesh=4, device="cpu"),
            "halos": lake.catalog("halos", "GroupMass"),
            "gas": lake.sel(run="CV_1").particles("gas", "Masses"),
            "own": lake.apply(gas_mass, template=0.0, version=1),
        }

    def outdated(self, results, lake=None):
        """Return the names of the results that are not current."""
        return {name for name, r in results.items() if not cl.is_current(r, lake or self.lake)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("original"))
    project.ingest()
    return project


@pytest.fixture(scope="module")
def results(original):
    return original.results()


@pytest.fixture
def project(original, tmp_path):
    """A copy of the original source and lake, which a test may change."""
    shutil.copytree(original.source.parent, tmp_path, dirs_exist_ok=True)
    copy = object.__new__(Project)
    SourceAndLake.__init__(copy, tmp_path)
    return copy


EVERYTHING = {"power", "twins", "halos", "gas", "own"}
CORRECTIONS = {
    "particles": (lambda p: p.write("CV_1", 7), {"power", "gas", "own"}),
    "other run": (lambda p: p.write("CV_0", 7), {"power", "own"}),
    "twin": (lambda p: p.write("CV_1", 7, TWINS), {"twins", "own"}),
    "catalog": (lambda p: p.write_catalog("CV_0", 7), {"halos", "own"}),
    "parameters": (lambda p: p.write_table(0.9), EVERYTHING),
}


@pytest.mark.parametrize("change", CORRECTIONS)
def test_a_correction_outdates_the_results_that_may_have_read_it(project, results, change):
    correct, expected = CORRECTIONS[change]
    opened_before = project.open()
    correct(project)
    project.ingest()
    cl.gc(project.lake, grace=0)
    with particle_reads() as reads:
        assert project.outdated(results) == project.outdated(results, opened_before) == expected
    assert not reads
    repeated = project.results()
    assert not project.outdated(repeated)
    assert all(repeated[name].provenance != results[name].provenance for name in expected)


def test_other_boxes_newer_files_drop_and_gc_change_nothing(project, results):
    project.write("CV_2", 2)
    write_snapshot(run_folder(project.source), random_particles(gas=9, dm=9), number=90, a=1.0)
    for path in project.source.glob("**/*.hdf5"):
        os.utime(path, (10**9, 10**9))
    project.ingest()
    assert not project.outdated(results)
    cl.drop_particles(project.lake, force=True)
    cl.gc(project.lake, grace=0)
    assert not project.outdated(results)
    project.ingest(restore=True)
    assert not project.outdated(results)


def test_added_fields_and_products_change_nothing(tmp_path):
    project = Project(tmp_path)
    project.ingest(products="snapshot", fields=["Masses"])
    power = project.open(RUNS).power_spectrum("dm", mesh=4)
    assert "extended" in project.ingest()
    cl.gc(project.lake, grace=0)
    assert cl.is_current(power, project.lake)


def test_a_repair_from_files_that_changed_unseen_outdates(project, results):
    (path,) = run_folder(project.source, "CV_1").glob("*.hdf5")
    status = path.stat()
    with h5py.File(path, "r+") as file:
        file["PartType0/Masses"][0] *= 2
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    project.verify(repair=True)
    assert project.outdated(results) == {"power", "gas", "own"}


@pytest.mark.slow
def test_another_lake_counts_only_if_it_has_the_same_data(tmp_path, original, results):
    same, other = Project(tmp_path / "same"), Project(tmp_path / "other", first_seed=5)
    for project in (same, other):
        project.ingest()
    assert not same.outdated(results)
    assert other.outdated(results) == EVERYTHING
    ratio = cl.ensemble.ratio(results["power"], other.results()["power"])
    assert not cl.is_current(ratio, original.lake)
    assert cl.is_current(ratio, [original.lake, other.lake])


def test_a_filled_gap_outdates(project):
    write_snapshot(run_folder(project.source), random_particles(gas=9, dm=9), number=90, a=1.0)
    project.ingest()
    power = cl.open_lake(project.lake).power_spectrum("dm", mesh=4, missing="nan")
    assert cl.is_current(power, project.lake)
    folder = run_folder(project.source, "CV_1")
    write_snapshot(folder, random_particles(gas=9, dm=9), number=90, a=1.0)
    project.ingest()
    assert not cl.is_current(power, project.lake)


@pytest.mark.slow
def test_results_of_boxes_that_are_fetched_later(tmp_path):
    project = Project(tmp_path)
    opening = {"source": project.source, "max_size": 1}
    lake = project.open(RUNS, **opening)
    power = lake.power_spectrum("dm", mesh=4, device="cpu")
    assert not lake.index.present.any()
    assert cl.is_current(power, lake)
    shutil.copytree(project.lake, tmp_path / "copy")
    results = {"early": power.compute()} | project.results(**opening)
    results["own"].compute(), results["twins"].compute()
    assert lake.index.dropped.any()
    cl.gc(project.lake, grace=0)
    assert not project.outdated(results, lake)
    assert not project.outdated(results)
    assert not cl.is_current(results["halos"], tmp_path / "copy")
    project.write("CV_1", 7)
    project.ingest()
    assert project.outdated(results) == {"early", "power", "gas", "own"}


def test_a_table_that_is_corrected_before_the_fetch_outdates(tmp_path):
    project = Project(tmp_path)
    power = project.open(RUNS, source=project.source).power_spectrum("dm", mesh=4)
    project.write_table(0.9)
    assert not cl.is_current(power, project.open(source=project.source))


def test_slices_and_reductions_keep_their_provenance(original, results):
    power, halos = results["power"], results["halos"]
    derived = {
        "run": power.sel(run="CV_1"),
        "bins": power.isel(k=slice(1)),
        "mean": np.log10(2 * power).mean("run"),
        "column": halos.GroupMass[3:],
        "sums": halos.groupby("run").sum(),
        "frame": cl.to_pandas(halos).head(3),
        "merged": xr.Dataset({"power": power, "own": results["own"]}),
    }
    assert not original.outdated(derived)


def test_no_combination_passes_for_one_of_its_terms(project, results):
    power, twins, halos = results["power"], results["twins"], results["halos"]
    one, other = (project.open([run]).power_spectrum("dm", mesh=4) for run in RUNS)
    project.write("CV_1", 7)
    project.ingest()
    new = project.results()["power"]
    assert not project.outdated({"twins": twins, "one": one, "new": new, "halos": halos})
    combined = {
        "quotient": twins / power,
        "excess": (power - twins) / twins,
        "change": (power - new) / new,
        "runs": xr.concat([one, other], "run"),
        "second run": xr.concat([one, other], "run").isel(run=1),
        "stacked": xr.concat([new, power], "state"),
        "scalars": xr.concat([project.open().apply(gas_mass, 0.0)] * 2, "state"),
        "repeated": xr.concat([new, power], "run"),
        "merged": xr.Dataset({"twins": twins, "power": power}),
        "column": halos.assign(mass=halos.GroupMass / power.mean()),
        "frame": cl.to_pandas(halos.assign(mean=power.mean())),
        "ratio": cl.ensemble.ratio(twins, power),
        "bands": cl.ensemble.bands(xr.concat([one, other], "run")),
        "plain": xr.DataArray([1.0]),
    }
    assert project.outdated(combined) == set(combined)
    assert cl.is_current(cl.ensemble.bands(cl.ensemble.ratio(new, twins)), project.lake)


def test_results_and_lakes_that_a_function_uses_are_terms(project, results):
    reference, other = results["own"].compute(), project.open("CV_1")
    first = project.open("CV_0")
    scaled = first.apply(lambda box, by: gas_mass(box) / float(by.mean()), 0.0, by=reference)
    assert cl.is_current(scaled, project.lake)
    assert not cl.is_current(first.apply(lambda box: gas_mass(other.box()), 0.0), project.lake)
    project.write("CV_1", 7)
    project.ingest()
    assert not cl.is_current(scaled, project.lake)


def test_provenance_is_no_part_of_a_cache_key(project):
    def scaled(box, by):
        return gas_mass(box) / float(by.mean())

    def query():
        lake = project.open(RUNS)
        return lake.apply(scaled, 0.0, 1, by=lake.apply(gas_mass, 0.0, 1).compute()).values

    before = query()
    cl.drop_particles(project.lake)
    np.testing.assert_array_equal(query(), before)


def test_an_earlier_state_is_checked_as_it_was(project, results):
    commit = json.loads(results["power"].provenance)["inputs"][0]["commit"]
    project.write("CV_1", 7)
    project.ingest()
    assert not cl.is_current(results["power"], project.lake)
    assert not project.outdated(results, cl.open_lake(project.lake, at=commit))


@pytest.mark.slow
def test_a_list_of_suites_depends_on_each(project):
    project.write("CV_5", 3, "SIMBA")
    project.ingest()
    both = cl.open_lake(project.lake, suite=["IllustrisTNG", "SIMBA"]).sel(snapshot=61)
    results = {
        "power": both.power_spectrum("dm", mesh=4, missing="nan"),
        "halos": both.catalog("halos", "GroupMass", missing="nan"),
    }
    results["bands"] = cl.ensemble.bands(results["power"])
    results["counts"] = cl.ensemble.per_run(results["halos"], "count")
    assert not project.outdated(results)
    project.write("CV_5", 4, "SIMBA")
    project.ingest()
    assert project.outdated(results) == {"power", "bands"}
    write_catalog(product_folder(project.source, "FOF_Subfind", "CV_5", suite="SIMBA"))
    project.ingest()
    assert project.outdated(results) == set(results)


@pytest.mark.slow
def test_trees_depend_on_the_catalogs_of_all_outputs(tmp_path):
    source, path, products = tmp_path / "in", tmp_path / "lake", ["subfind", "sublink"]
    options = {"particles": 8, "pieces": 1, "twins": False}
    cl.synthetic.write_archive(source, snapshots=[60, 90], products=products, **options)
    cl.ingest(source, path, snapshot=90, progress=False)
    own = cl.open_lake(path).sel(snapshot=90).apply(lambda box: box.a, 0.0)
    cl.ingest(source, path, progress=False)
    today = cl.open_lake(path).sel(snapshot=90)
    results = {"branch": today.trees("sublink").main_branch(0), "own": today.apply(lambda b: 1, 0)}
    results["halos"] = today.catalog("halos", "GroupMass")
    assert all(cl.is_current(result, path) for result in (own, *results.values()))
    assert results["branch"].provenance != today.trees("sublink").main_branch(1).provenance
    with h5py.File(next(source.glob("FOF_Subfind/**/*_060*.hdf5")), "r+") as file:
        file["Group/GroupMass"][0] *= 2
    cl.ingest(source, path, progress=False)
    assert [name for name in results if cl.is_current(results[name], path)] == ["halos"]


def test_stored_results_that_are_read_without_their_query(project):
    project.open("CV_1").power_spectrum("dm", mesh=4).compute()
    cl.drop_particles(project.lake, run="CV_1", force=True)
    kept = [result for result in cl.kept_results(project.lake, run="CV_1") if "power" in result]
    assert json.loads(kept[0].provenance)["statistic"] == "power_spectrum"
    assert cl.is_current(kept[0], project.lake)
    project.write("CV_1", 7)
    project.ingest()
    outdated = next(cl.kept_results(project.lake, suite="IllustrisTNG", run="CV_1"))
    assert not cl.is_current(kept[0], project.lake)
    assert not cl.is_current(outdated, project.lake)


def test_a_revised_built_in_outdates(original, results, monkeypatch):
    monkeypatch.setattr(cl.stats.power_spectrum, "version", 99)
    assert original.outdated(results) == {"power", "twins"}


def test_bad_arguments(original, results, tmp_path):
    with pytest.raises(cl.UsageError, match="a result and then a lake"):
        cl.is_current(original.open(), results["power"])
    with pytest.raises(cl.MissingDataError, match="no result at"):
        cl.is_current(tmp_path / "absent.nc", original.lake)
    with pytest.raises(cl.MissingDataError, match="no lake"):
        cl.is_current(results["power"], tmp_path)
    with pytest.raises(cl.UsageError, match="Cannot read"):
        cl.is_current(original.lake, original.lake)
    for text in ("{", "[]", 3, results["power"].provenance.replace("CV_", "LH_")):
        assert cl.is_current(results["power"].assign_attrs(provenance=text), original.lake) is False


def test_particles_depend_on_the_catalog_however_its_field_is_named(tmp_path):
    source, path = tmp_path / "in", tmp_path / "lake"
    options = {"particles": 8, "pieces": 1, "twins": False, "products": ["snapshot", "subfind"]}
    cl.synthetic.write_archive(source, snapshots=90, **options)
    cl.ingest(source, path, progress=False)
    one, names = cl.open_lake(path).sel(run="CV_0", snapshot=90), ["GroupMass"]
    results = [one.particles("gas", given) for given in (np.array(names), iter(names), {*names})]
    results.append(one.particles("tracers", "ParentGroupMass"))
    masses = one.particles("gas", "Masses")
    assert all(cl.is_current(result, path) for result in results)
    with h5py.File(next(source.glob("FOF_Subfind/**/*_090*.hdf5")), "r+") as file:
        file["Group/GroupMass"][0] *= 2
    cl.ingest(source, path, progress=False)
    assert not any(cl.is_current(result, path) for result in results)
    assert cl.is_current(masses, path)
