"""Products that are ingested column by column equal whole ones, and never mislead meanwhile."""

import itertools
import os
import threading

import h5py
import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.box.particles.membership import membership_columns
from camels_lake.cli import main
from camels_lake.ingestion.conversion import particle_tables
from camels_lake.runtime.memory import memory
from camels_lake.runtime.threads import io_map, may_block_pool, thread_map
from camels_lake.sources.formats import hdf5, npy
from tests.helpers.by_column import ingest_columns, open_box, plan_one
from tests.helpers.handmade_arrays import write_array
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import (
    DM_MASS,
    random_particles,
    run_folder,
    write_snapshot,
)
from tests.helpers.handmade_trees import Node, write_sublink
from tests.helpers.known_membership import GROUP, small_box, write_box
from tests.helpers.small_lakes import memory_limit, thread_limit

PARTICLES = random_particles(gas=600, dm=80, tracers=30, stars=20, bh=2)
HALOS = random_halos()
NOT_INGESTED = {"expected_exception": cl.MissingDataError, "match": "not ingested"}


@pytest.fixture
def opened(monkeypatch):
    """The names of the HDF5 datasets that were opened."""
    names, describe = set(), hdf5.HDF5Dataset.__init__

    def recording(dataset, file, name):
        names.add(name)
        describe(dataset, file, name)

    monkeypatch.setattr(hdf5.HDF5Dataset, "__init__", recording)
    return names


def write_halos(root, data=HALOS, run="CV_0", volume="L25n256", **options):
    return write_catalog(product_folder(root, "FOF_Subfind", run, volume=volume), data, **options)


def summary(lake, product, names):
    """Return a product's record in the log, without its folder, and some inputs' fingerprints."""
    reader = open_box(lake)._reader
    stored = msgspec.structs.replace(reader.peek_product(product), folder_id="", content_id="")
    return stored, [reader.fingerprint(name) for name in names]


def check_upkeep(lake, source, **selection):
    """Remove all garbage, and verify the lake against its source."""
    cl.gc(lake, grace=0)
    report = cl.verify(lake, source, **selection)
    assert {outcome.action for outcome in report.outcomes} == {"verified"}


@pytest.mark.parametrize("seed", range(2))
def test_a_snapshot_in_any_order_equals_a_whole_one(release_root, tmp_path, seed):
    write_snapshot(run_folder(release_root), PARTICLES, pieces=3)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    cl.ingest(release_root, whole)
    columns = [f"{kind}/{name}" for kind, fields in PARTICLES.items() for name in fields]
    assert ingest_columns(release_root, parts, "snapshot") == ["ingested"]
    for some in np.array_split(np.random.default_rng(seed).permutation(columns), 5):
        ingest_columns(release_root, parts, "snapshot", *map(str, some), "PartType2/Masses")
        check_upkeep(parts, release_root)
    extras = itertools.product(PARTICLES, ["", "source_row", "cell_offsets"])
    names = ["header", *columns, *map("/".join, extras)]
    assert summary(parts, "snapshot", names) == summary(whole, "snapshot", names)
    assert open_box(parts).count("wind") == 4


def test_only_wanted_and_missing_particle_columns_are_opened(release_root, lake_root, opened):
    write_snapshot(run_folder(release_root), PARTICLES)
    ingest_columns(release_root, lake_root, "snapshot")
    assert not opened
    ingest_columns(release_root, lake_root, "snapshot", "PartType4/Masses")
    stars = "Masses", "Coordinates", "GFM_StellarFormationTime"
    assert opened == {f"PartType4/{name}" for name in stars}
    opened.clear()
    wanted = "PartType4/Masses", "PartType4/Velocities", "PartType3/"
    assert ingest_columns(release_root, lake_root, "snapshot", *wanted) == ["extended"]
    assert opened == {"PartType4/Velocities", "PartType3/TracerID", "PartType3/ParentID"}
    assert ingest_columns(release_root, lake_root, "snapshot", *wanted) == ["unchanged"]


def test_a_half_filled_snapshot_gives_right_values_or_errors(release_root, tmp_path):
    write_snapshot(run_folder(release_root), PARTICLES)
    whole, half = tmp_path / "whole", tmp_path / "half"
    cl.ingest(release_root, whole)
    ingest_columns(release_root, half, "snapshot")
    assert open_box(half).slab_count == open_box(whole).slab_count
    assert open_box(half).species("dm").mass_sums[0] == pytest.approx(80 * DM_MASS * 1e10, 1e-3)
    ingest_columns(release_root, half, "snapshot", "PartType1/Coordinates")
    box, lake = open_box(half), cl.open_lake(half, cache=False)
    assert box.count("gas") == 600
    assert np.isnan([lake.index.n_stars, lake.index.n_wind]).all()
    assert not lake.index.all_fields.any()
    gas = box.species("gas")
    for read in (
        lambda: box.count("stars"),
        lambda: box.count("wind"),
        lambda: box.particles("gas"),
        lambda: gas.mass_sums,
        lambda: gas.slab_offsets,
        gas.cell_starts,
        lambda: cl.stats.power_spectrum(box, mesh=8),
        lambda: lake.power_spectrum(mesh=8).shot_noise.values,
        lambda: cl.stats.maps(box, "Mtot", pixels=8),
    ):
        with pytest.raises(**NOT_INGESTED):
            read()
    spectra = [cl.stats.power_spectrum(open_box(at), "dm", mesh=8) for at in (half, whole)]
    assert spectra[0].identical(spectra[1])


def test_crowded_stars_alone_are_not_taken_for_a_wrong_unit(release_root, lake_root):
    data = random_particles(dm=3000, stars=3000)
    data["PartType4"]["Coordinates"] *= 1e-4
    write_snapshot(run_folder(release_root), data)
    assert ingest_columns(release_root, lake_root, "snapshot", "PartType4/") == ["ingested"]
    data["PartType1"]["Coordinates"] *= 1e-4
    write_snapshot(run_folder(release_root, "CV_1"), data)
    with pytest.raises(AssertionError, match="CV_1"):
        ingest_columns(release_root, lake_root, "snapshot", "PartType1/", run="CV_1")


@pytest.mark.parametrize(("mass", "is_zoom"), [(0.01 * DM_MASS, False), (8 * DM_MASS, True)])
def test_a_header_tells_neutrinos_from_coarse_matter(release_root, lake_root, mass, is_zoom):
    data = random_particles(dm=40)
    data["PartType2"] = data["PartType1"] | {"Masses": np.full(40, mass)}
    write_snapshot(run_folder(release_root), data)
    ingest_columns(release_root, lake_root, "snapshot")
    assert open_box(lake_root).is_zoom == is_zoom


@pytest.mark.parametrize("pieces", [1, 40])
def test_a_catalog_in_any_order_equals_a_whole_one(release_root, tmp_path, pieces):
    for path in write_halos(release_root, pieces=pieces):
        with h5py.File(path, "a") as file:
            for dataset in file["Group"].values():
                dataset.attrs["name"] = dataset.name
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    cl.ingest(release_root, whole)
    columns = [f"{table}/{name}" for table, fields in HALOS.items() for name in fields]
    lists = ["subfind/", "subfind/Group/", "subfind/Subhalo/", "subfind/IDs/", "rows/subfind"]
    ingest_columns(release_root, parts, "subfind")
    done = []
    for some in np.array_split(np.random.default_rng(pieces).permutation(columns), 3):
        stored, fingerprints = summary(parts, "subfind", [f"subfind/{some[0]}"])
        assert (stored.complete, fingerprints) == (False, ["not ingested"])
        done += map(str, some)
        assert ingest_columns(release_root, parts, "subfind", *done) == ["extended"]
        check_upkeep(parts, release_root)
        names = [*lists, *(f"subfind/{name}" for name in done)]
        assert summary(parts, "subfind", names)[1] == summary(whole, "subfind", names)[1]
        for table, name in (column.split("/") for column in done):
            kind = "halos" if table == "Group" else "subhalos"
            values = open_box(parts).catalog(kind, name, units="code")[name]
            assert_array_equal(values, HALOS[table][name])
    assert summary(parts, "subfind", []) == summary(whole, "subfind", [])
    assert open_box(parts).catalog("halos").identical(open_box(whole).catalog("halos"))
    assert len(list(parts.glob("data/*/*/*/*"))) == 1


def test_only_wanted_and_missing_catalog_fields_are_read(release_root, lake_root, opened):
    write_halos(release_root, pieces=2)
    cl.ingest(release_root, lake_root, fields="GroupMass")
    opened.clear()
    report = cl.ingest(release_root, lake_root, fields=["GroupMass", "GroupPos[x]"])
    assert opened == {"Group/GroupPos", "Group/GroupLen"}  # the lengths show a stopped download
    assert report.done[0].bytes_read == HALOS["Group"]["GroupPos"].nbytes
    assert len(cl.ingest(release_root, lake_root, fields="GroupPos").skipped) == 1


def test_a_partial_catalog_says_what_was_not_ingested(release_root, lake_root):
    write_box(release_root, *small_box())
    ingest_columns(release_root, lake_root, "subfind", "Group/GroupPos")
    ingest_columns(release_root, lake_root, "snapshot", "PartType0/")
    box = open_box(lake_root)
    assert (box.catalog_columns("halos").rows, box.catalog_columns("subhalos").rows) == (3, 4)
    for kind, fields in [("halos", None), ("subhalos", None), ("subhalos", "GroupPos")]:
        with pytest.raises(**NOT_INGESTED):
            box.catalog(kind, fields)
    with pytest.raises(cl.MissingDataError, match="--products subfind --fields GroupLenType`"):
        box.catalog("halos", "GroupLenType[gas]")
    with pytest.raises(cl.MissingDataError, match="has no GroupMass"):
        box.catalog("halos", "GroupMass")
    with pytest.raises(cl.MissingDataError, match="Group_R_Crit200 of its subfind was not"):
        cl.stats.profiles(box, "density")
    with pytest.raises(**NOT_INGESTED):
        box.particles("gas", "GroupID")


def test_trees_say_what_their_catalogs_lack(release_root, lake_root):
    lengths = HALOS["Subhalo"]["SubhaloLenType"][:1, 1]
    write_halos(release_root)
    write_sublink(release_root, [Node(61, 0)], name="tree.hdf5", extra={"NumParticles": lengths})

    def branch():
        return open_box(lake_root).trees("sublink").main_branch([0], "SubhaloMass", units="code")

    cl.ingest(release_root, lake_root, products="sublink")
    for products, lacking in [(None, "SubhaloLenType"), (["subfind", "sublink"], "SubhaloMass")]:
        cl.ingest(release_root, lake_root, fields="GroupMass", products=products)
        with pytest.raises(cl.MissingDataError, match=f"--fields {lacking}`"):
            branch()
    cl.ingest(release_root, lake_root, fields="SubhaloMass")
    assert branch().SubhaloMass.item() == HALOS["Subhalo"]["SubhaloMass"][0]


def test_a_job_takes_catalog_fields(release_root, lake_root, tmp_path):
    write_box(release_root, *small_box())
    job = tmp_path / "job.toml"
    job.write_text(
        f"source = '{release_root}'\nlake = '{lake_root}'\nsettle_seconds = 0\n"
        "fields = 'GroupPos[x],is_central'\n"
    )
    cl.run_job(job)
    box = open_box(lake_root)
    assert_array_equal(box.catalog("subhalos", "is_central").is_central, [True, False, True, True])
    assert not box.has("snapshot")
    with pytest.raises(**NOT_INGESTED):
        box.catalog("halos", "Group_R_Crit200")


def test_a_catalog_without_subhalos_is_not_taken_for_fof_alone(release_root, lake_root):
    groups = HALOS["Group"] | {"GroupNsubs": np.zeros(30, "i4")}
    write_halos(release_root, {"Group": groups})
    ingest_columns(release_root, lake_root, "subfind")
    assert open_box(lake_root).catalog("subhalos", "SubhaloMass").sizes["row"] == 0


def test_a_changed_catalog_is_replaced_with_its_fields(release_root, lake_root):
    [path] = write_halos(release_root)
    cl.ingest(release_root, lake_root, fields="GroupMass")
    os.utime(path, (1, 1))
    assert ingest_columns(release_root, lake_root, "subfind") == ["unchanged"]
    other = random_halos(seed=1)
    write_halos(release_root, other)
    assert ingest_columns(release_root, lake_root, "subfind", "Group/GroupPos") == ["replaced"]
    halos = open_box(lake_root).catalog("halos", ["GroupMass", "GroupPos"], units="code")
    for name in halos:
        assert_array_equal(halos[name], other["Group"][name])


def test_faults_are_found_in_a_catalog_of_one_field(release_root, lake_root):
    paths = write_halos(release_root, pieces=2)
    with h5py.File(paths[1], "a") as file:
        file["Group/GroupLen"][:] = 0
    with pytest.raises(cl.IngestError, match="unfinished download"):
        cl.ingest(release_root, lake_root, fields="GroupMass")


def test_a_catalog_of_an_own_volume_shows_its_zoom(release_root, lake_root):
    counts = np.tile(np.array([0, 100, 2, 0, 0, 0], "i4"), (30, 1))
    evidence = {"GroupLenType": counts, "GroupMassType": (counts * [0, 1, 8, 0, 0, 0]).astype("f4")}
    write_halos(release_root, {"Group": HALOS["Group"] | evidence}, volume="L25n20")
    ingest_columns(release_root, lake_root, "subfind")
    assert open_box(lake_root).is_zoom


@pytest.mark.parametrize("shuffled", [False, True])
def test_membership_needs_just_the_columns_that_it_lists(release_root, lake_root, shuffled):
    write_box(release_root, *small_box(shuffled=shuffled), pieces=2)
    for product in ("snapshot", "subfind"):
        ingest_columns(release_root, lake_root, product)
    needs = membership_columns(open_box(lake_root)._reader)
    assert ("IDs/ID" in needs["subfind"]) == ("PartType0/ParticleIDs" in needs["snapshot"])
    assert ("IDs/ID" in needs["subfind"]) == shuffled
    ingest_columns(release_root, lake_root, "subfind", *needs["subfind"])
    assert not open_box(lake_root).has("members")
    ingest_columns(release_root, lake_root, "snapshot", *needs["snapshot"], "PartType0/ParticleIDs")
    gas = open_box(lake_root).particles("gas", ["GroupID", "ParticleIDs"])
    assert_array_equal(gas.GroupID, GROUP[gas.ParticleIDs.values - np.uint64(2**56)])


def test_each_name_restricts_only_its_own_product(release_root, tmp_path):
    write_box(release_root, *small_box())

    def ingested(fields, **options):
        lake = tmp_path / f"lake{len(list(tmp_path.iterdir()))}"
        planned = cl.ingest(release_root, lake, fields=fields, dry_run=True, **options)
        report = cl.ingest(release_root, lake, fields=fields, **options)
        assert sorted(o.unit for o in planned.outcomes) == sorted(o.unit for o in report.outcomes)
        return open_box(lake)

    assert len(ingested("mass").catalog("halos")) == 6
    box = ingested(["SubhaloLenType[gas]", "Group_R_Crit200"])
    assert not box.has("snapshot")
    subhalos = box.catalog("subhalos", ["Group_R_Crit200", "is_central"], units="code")
    assert_array_equal(subhalos.Group_R_Crit200, [100, 100, 0, 80])
    assert_array_equal(subhalos.is_central, [True, False, True, True])
    box = ingested(["mass", "Group_R_Crit200"])
    assert box.has("members")
    for read in (lambda: box.catalog("halos"), lambda: box.particles("gas", "Density")):
        with pytest.raises(**NOT_INGESTED):
            read()
    box = ingested("GroupPos", products=["snapshot", "subfind"])
    assert box.particles("gas", ["Density", "GroupID"]).sizes["particle"] == 25
    with pytest.raises(cl.UsageError, match="Did you mean 'Group_R_Crit200'"):
        ingested("Group_R_Crit20")
    with pytest.raises(cl.UsageError, match=r"no GroupPos\[w\]"):
        ingested("GroupPos[w]")


def test_a_dry_run_plans_no_membership_from_one_catalog_field(release_root, lake_root):
    write_box(release_root, *small_box())
    cl.ingest(release_root, lake_root, products="snapshot")
    report = cl.ingest(release_root, lake_root, fields="GroupPos", dry_run=True)
    assert [outcome.product for outcome in report.outcomes] == ["subfind"]


def test_upkeep_of_linked_partial_catalogs(release_root, lake_root):
    [path] = write_halos(release_root)
    path.parent.with_name("CV_1").symlink_to(path.parent)
    fields = ["GroupMass", "Group_M_Crit200", "GroupVel"]
    for name in fields:
        result = CliRunner().invoke(
            main, ["ingest", str(release_root), str(lake_root), "--fields", name]
        )
        assert result.exit_code == 0, result.output
    assert len(list(lake_root.glob("data/**/c.*"))) == 3
    assert CliRunner().invoke(main, ["status", str(lake_root)]).exit_code == 0
    cl.drop_particles(lake_root, run="CV_0", products="subfind", force=True)
    check_upkeep(lake_root, release_root)
    min(lake_root.glob("data/**/c.*")).write_bytes(b"damaged")
    assert [o.action for o in cl.verify(lake_root, release_root, repair=True, run="CV_1").done] == [
        "repaired"
    ]
    assert ingest_columns(release_root, lake_root, "subfind") == ["unchanged", "restored"]
    for run in ("CV_0", "CV_1"):
        halos = open_box(lake_root, run=run).catalog("halos", fields, units="code")
        assert_array_equal(halos.GroupVel, HALOS["Group"]["GroupVel"])
        with pytest.raises(**NOT_INGESTED):
            open_box(lake_root, run=run).catalog("halos", "GroupPos")


@pytest.mark.parametrize("maps", [True, False])
def test_cmd_arrays_are_added_one_by_one(release_root, lake_root, monkeypatch, maps):
    folder = release_root / "CMD" / ("2D_maps" if maps else "3D_grids") / "data" / "IllustrisTNG"
    arrays = {name: write_array(folder, name, maps=maps) for name in ("HI", "Mgas", "T")}
    product, table = ("cmd", "maps") if maps else ("cmd_grids", "4")
    if not maps:
        write_array(folder, "Mgas", 8)
    run = {"run": "CV_1", "volume": "L25n256"}
    read, files_read = npy.NpyFile.read, []

    def recording(array, *rows):
        files_read.append(array.path)
        return read(array, *rows)

    def published(name):
        box = open_box(lake_root)
        statistic = cl.stats.published_maps if maps else cl.stats.published_grids
        return statistic(box, name, 4, allow_absent=True)[name].values.ravel()

    ingest_columns(release_root, lake_root, product, **run)
    monkeypatch.setattr(npy.NpyFile, "read", recording)
    for count, name in enumerate(["T", "Mgas"], 1):
        with pytest.raises(**NOT_INGESTED):
            published(name)
        files_read.clear()
        ingest_columns(release_root, lake_root, product, f"{table}/{name}", **run)
        assert files_read == [arrays[name][0]]
        assert len(list(lake_root.glob("data/**/c.*"))) == count
        check_upkeep(lake_root, release_root, **run)
    arrays["T"][0].unlink()
    assert ingest_columns(release_root, lake_root, product, **run) == ["unchanged"]
    with pytest.raises(**NOT_INGESTED):
        published("HI")
    cl.ingest(release_root, lake_root, **run)
    for name, (_, values) in arrays.items():
        assert_allclose(published(name), values.ravel())


def finishes(work):
    """Return whether a function returns, on a thread of its own, within a minute."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    return bool(results)


def test_conversions_on_every_thread_of_the_pool_finish(release_root, tmp_path, monkeypatch):
    write_snapshot(run_folder(release_root), PARTICLES, pieces=3)
    monkeypatch.setattr(particle_tables, "columns_at_once", lambda table: 2)
    conversions = [plan_one(release_root, tmp_path / name) for name in "ab"]
    with thread_limit(2):
        assert finishes(lambda: list(thread_map(lambda convert: convert(), conversions)))


def test_a_conversion_finishes_while_the_whole_pool_waits_for_it(release_root, lake_root):
    write_snapshot(run_folder(release_root), PARTICLES, pieces=3)
    convert, started, done = (
        plan_one(release_root, lake_root),
        threading.Barrier(3),
        threading.Event(),
    )

    def wait_for_conversion(_):
        with may_block_pool():
            started.wait(60)
            done.wait()

    with thread_limit(2):
        query = threading.Thread(target=lambda: list(thread_map(wait_for_conversion, "ab")))
        query.start()
        try:
            started.wait(60)
            assert finishes(convert)
        finally:
            done.set()
            query.join()


def test_a_conversion_within_a_task_never_waits_for_memory(release_root, tmp_path):
    write_snapshot(run_folder(release_root), PARTICLES)
    first, *others = (plan_one(release_root, tmp_path / name) for name in "abc")

    def task():
        with memory.reserve(1000, "A statistic"):
            first()
            return list(io_map(lambda convert: convert(), others))

    with memory_limit(4e9), memory.reserve(memory.budget - 1000, "Another statistic"):
        assert finishes(task)
