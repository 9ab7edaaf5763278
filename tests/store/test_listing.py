"""The listing, through which other tools find each product's Zarr groups."""

import errno
import json
import shutil
import subprocess
import tarfile
from unittest import mock

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import camels_lake as cl
from camels_lake.store import log as log_module
from camels_lake.store.storage import Folder
from tests.helpers.fetched_boxes import FetchedBoxes
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.manual_examples import blocks
from tests.helpers.paths import ROOT
from tests.helpers.source_and_lake import SourceAndLake, once_before


class Killed(BaseException):
    """Stands for SIGKILL, since nothing catches it."""


@pytest.fixture
def site(tmp_path):
    site = SourceAndLake(tmp_path)
    site.first = pytest.approx(site.write())
    return site


def listing_path(site, run="CV_0", name="snapshot_061"):
    return site.lake / f"listing/IllustrisTNG/L25n256/{run}/{name}.json"


def plain_gas(site, run="CV_0"):
    """Return a run's gas, read without camels_lake."""
    groups = json.loads(listing_path(site, run).read_text())["groups"]["PartType0"]
    parts = [xr.open_zarr(site.lake / group, chunks=None) for group in groups]
    return xr.merge(parts, compat="equals")


def test_the_listing_follows_ingestion_extension_links_correction_and_drops(site):
    site.link("CV_1")
    site.ingest(fields="mass")
    assert "Density" not in plain_gas(site)
    site.ingest(fields="Density", run="CV_1")
    cl.drop_particles(site.lake, run="CV_0", force=True)
    cl.gc(site.lake, grace=0)
    gas = plain_gas(site, "CV_1")
    assert float(gas.Masses.sum()) == site.first and "Density" in gas
    assert not listing_path(site).exists()
    second = pytest.approx(site.write(seed=1))
    site.ingest()
    assert [float(plain_gas(site, run).Masses.sum()) for run in ("CV_0", "CV_1")] == [second] * 2
    listed = json.loads(listing_path(site).read_text())
    assert (listed["all_fields"], listed["redshift"]) == (True, site.open().box().redshift)


def test_the_listing_follows_fetched_and_freed_columns(tmp_path):
    site = FetchedBoxes(tmp_path)
    mass = pytest.approx(site.write())
    site.write("CV_1")
    site.ingest(fields="mass", run="CV_0")
    for run in ("CV_0", "CV_1"):
        site.fetch(run, ["PartType0/Density"])
        assert "Density" in plain_gas(site, run)
    site.limit(0).enforce(site.log)
    gas = plain_gas(site)
    assert float(gas.Masses.sum()) == mass and "Density" not in gas
    assert not listing_path(site, "CV_1").exists()


def test_a_catalog_whose_fields_lie_in_two_folders(tmp_path):
    site, halos = SourceAndLake(tmp_path), random_halos(30, 0)
    write_catalog(product_folder(site.source, "FOF_Subfind", "CV_0"), halos)
    for field in ("GroupPos", "Group_R_Crit200"):
        site.ingest(products="subfind", fields=field)
    [path] = site.files("listing/**/subfind_*.json")
    groups = json.loads(path.read_text())["groups"]["Group"]
    arrays = [array for group in groups for array in xr.open_zarr(site.lake / group).values()]
    columns = {name: c for array in arrays for name, c in zip(array.columns, array, strict=True)}
    assert len(groups) == 2
    assert_array_equal(columns["GroupPos[1]"], halos["Group"]["GroupPos"][:, 1])
    assert_array_equal(columns["Group_R_Crit200"], halos["Group"]["Group_R_Crit200"])


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_the_manual_s_line_of_jq(tmp_path):
    site = SourceAndLake(tmp_path)
    folder = product_folder(site.source, "FOF_Subfind", "CV_0")
    write_catalog(folder, random_halos(30, 0))
    site.ingest()
    [line] = (block.code for block in blocks("docs/format.md") if block.code.startswith("jq"))
    [stored] = site.data_folders()
    line = line.replace("subfind_090", stored.name.partition("-")[0])
    printed = subprocess.check_output(line, shell=True, cwd=tmp_path, text=True)
    assert site.lake / printed.strip() == stored / "Group"


@pytest.mark.parametrize("then", ["the same command", "another run", "gc"])
def test_the_next_writer_finishes_the_listing_of_a_killed_one(site, then):
    site.ingest(fields="mass")
    second = pytest.approx(site.write(seed=1))
    with mock.patch.object(log_module, "list_product", side_effect=Killed), pytest.raises(Killed):
        site.ingest(fields="mass")
    assert float(plain_gas(site).Masses.sum()) == site.first  # behind, but whole
    if then == "gc":
        cl.gc(site.lake, grace=0)
    else:
        site.write("CV_1")
        site.ingest(fields="mass", run="CV_1" if then == "another run" else "CV_0")
    assert float(plain_gas(site).Masses.sum()) == second


def test_a_slow_writer_does_not_leave_its_older_version(site):
    masses = []

    def overtake():
        masses.append(site.write(seed=1))
        site.ingest(fields="mass")

    with once_before(log_module, "list_product", overtake):
        site.ingest(fields="mass")
    assert float(plain_gas(site).Masses.sum()) == pytest.approx(masses[0])


def test_a_file_that_cannot_be_rewritten_is_removed_and_the_commit_stands(site):
    site.ingest(fields="mass")
    second, replace = pytest.approx(site.write(seed=1)), Folder.replace

    def refuse_listing(storage, key, data, **options):
        if key.startswith("listing/"):
            raise cl.StorageError("Full.") from OSError(errno.ENOSPC, "")
        replace(storage, key, data, **options)

    with mock.patch.object(Folder, "replace", refuse_listing):
        assert site.ingest(fields="mass") == ["replaced"]
        assert cl.gc(site.lake, grace=0).files
    assert not listing_path(site).exists()
    site.ingest(fields="mass")
    assert float(plain_gas(site).Masses.sum()) == second


@pytest.mark.parametrize("remedy", ["gc", "repair"])
def test_verify_notices_a_damaged_listing_which_can_be_rewritten(site, remedy):
    site.ingest(fields="mass")
    path = listing_path(site)
    right = path.read_bytes()
    path.write_bytes(right[:20])
    assert "listing for other tools is out of date for 1 product" in repr(site.verify())
    if remedy == "gc":
        stray = shutil.copy(path, path.with_name("snapshot_001.json"))
        cl.gc(site.lake)
        assert not stray.exists()
    else:
        site.verify(repair=True)
    assert path.read_bytes() == right


def test_a_commit_lists_only_its_own_product(site):
    for number in range(1, 4):
        site.link(f"CV_{number}")
    site.ingest(fields="mass", run=["CV_0", "CV_1", "CV_2"])
    with mock.patch.object(log_module, "list_product", wraps=log_module.list_product) as listed:
        site.ingest(fields="mass")
    assert [call.args[1][0][2] for call in listed.call_args_list] == ["CV_3"]


@pytest.mark.parametrize("write", ["migrate", "ingest"])
def test_a_lake_of_format_1_gets_a_listing(tmp_path, write):
    with tarfile.open(ROOT / "tests/formats/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    site = SourceAndLake(tmp_path)
    if write == "migrate":
        cl.migrate(site.lake)
    else:
        site.ingest(run="SB35_2", restore=False)
    assert float(np.sum(plain_gas(site, "1P_p2_0").Masses)) == pytest.approx(site.mass("1P_p2_0"))
    assert not listing_path(site, "SB35_0").exists()
    for name in ("sublink", "sfr", "rockstar_090", "members_061", "cmd_090"):
        groups = json.loads(listing_path(site, name=name).read_text())["groups"]
        paths = [site.lake / group / "zarr.json" for table in groups.values() for group in table]
        assert paths and all(path.exists() for path in paths)
