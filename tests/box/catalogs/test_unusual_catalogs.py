"""Catalogs with other numbers of particle types or elements, signed IDs, or no subhalos."""

import h5py
import numpy as np
import pytest

import camels_lake as cl
from camels_lake.errors import MissingDataError, UsageError
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import H
from tests.helpers.known_membership import GROUP, ingest_and_open, small_box, write_box

ELEMENTS = {
    "CV_0": ["H", "He", "C", "N", "O", "Ne", "Mg", "Si", "Fe"],
    "CV_1": ["H", "He", "C", "N", "O", "Ne", "Mg", "Si", "Fe", "other"],
    "CV_2": ["H", "He", "C", "N", "O", "Ne", "Mg", "Si", "S", "Ca", "Fe"],
}
TYPE_COUNTS = {"CV_0": 2, "CV_1": 6, "CV_2": 7}
METALS = "GroupGasMetalFractions"


def catalog_of(run):
    """Return random halos with a run's numbers of elements and of particle types."""
    data, rng = random_halos(12, seed=len(ELEMENTS[run])), np.random.default_rng(TYPE_COUNTS[run])
    data["Group"][METALS] = rng.random((12, len(ELEMENTS[run])), "f4")
    rows = len(data["Subhalo"]["SubhaloMass"])
    data["Subhalo"]["SubhaloMassType"] = 0.2 + 9 * rng.random((rows, TYPE_COUNTS[run]), "f4")
    del data["Subhalo"]["SubhaloLenType"]
    return data


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Return a lake of three runs that differ in their widths, and of one without halos."""
    root = tmp_path_factory.mktemp("widths")
    for run in ELEMENTS:
        write_catalog(product_folder(root / "source", "FOF_Subfind", run), catalog_of(run))
    write_catalog(product_folder(root / "source", "FOF_Subfind", "CV_3"), {})
    return ingest_and_open(root / "source", root / "lake")


@pytest.mark.parametrize("run", ELEMENTS)
def test_components_are_labelled_for_every_width(lake, run):
    table = lake.sel(run=run).catalog("subhalos", [METALS, "SubhaloMassType"])
    types = ["gas", "dm", "type2", "tracers", "stars", "bh", "type6"]
    assert table.element.values.tolist() == ELEMENTS[run]
    assert table.type.values.tolist() == types[: TYPE_COUNTS[run]]


@pytest.mark.parametrize("where", [None, f"{METALS}[Fe] > 0.4"])
def test_an_element_is_found_by_name_in_runs_of_any_width(lake, where):
    iron = np.concatenate(
        [catalog_of(run)["Group"][METALS][:, names.index("Fe")] for run, names in ELEMENTS.items()]
    )
    column = lake.catalog("halos", f"{METALS}[Fe]", where)[f"{METALS}[Fe]"]
    np.testing.assert_array_equal(column, iron[iron > 0.4] if where else iron)
    assert column.long_name.endswith("(Fe)")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (METALS, "components by name"),
        (f"{METALS}[8]", "is S in .*CV_2.*, and Fe in other boxes"),
        (f"{METALS}[Ca]", "CV_0.*There is no"),
    ],
)
def test_columns_of_different_elements_are_not_mixed(lake, name, message):
    with pytest.raises(UsageError, match=message):
        lake.catalog("halos", name).compute()


def test_a_catalog_without_halos_has_every_codes_elements(lake):
    empty = lake.sel(run="CV_3").box()
    assert empty.catalog("halos", [f"{METALS}[Ca]", f"{METALS}[10]"]).sizes["row"] == 0
    with pytest.raises(UsageError, match="There is no"):
        empty.catalog("halos", f"{METALS}[Au]")


def test_a_type_that_a_catalog_does_not_count_has_no_mass(lake):
    masses = [catalog_of(run)["Subhalo"]["SubhaloMassType"] for run in ELEMENTS]
    stars = np.concatenate([np.zeros(len(masses[0])), masses[1][:, 4], masses[2][:, 4]])
    for name in ("SubhaloMassType[stars]", "SubhaloMassType[4]"):
        table = lake.catalog("subhalos", name, units="physical")
        np.testing.assert_allclose(table[name], stars * 1e10 / H, rtol=1e-6)
        assert lake.catalog("subhalos", [], f"{name} == 0").sizes["row"] == len(masses[0])
    density = lake.apply(cl.stats.stellar_mass_function, bins=[1e9, 1e11], per_dex=True)
    counts = density.values.ravel() * 2 * 25**3
    np.testing.assert_allclose(counts, [0, len(masses[1]), len(masses[2]), 0])


def test_fields_of_different_widths_share_a_table(release_root, lake_root):
    data = catalog_of("CV_2")
    data["Group"]["GroupStarMetalFractions"] = data["Group"][METALS][:, :9]
    write_box(release_root, None, data)
    lake = ingest_and_open(release_root, lake_root)
    for table in (lake.catalog("halos"), lake.box().catalog("halos")):
        assert table.element.values.tolist() == ELEMENTS["CV_2"]
        assert table.GroupStarMetalFractions_component.values.tolist() == ELEMENTS["CV_0"]


def test_signed_ids_from_2_to_the_31_keep_their_value(release_root, lake_root):
    data, name = random_halos(9), "SubhaloIDMostbound"
    ids = np.arange(len(data["Subhalo"][name]), dtype="u4") + np.uint32(2**31 - 4)
    for run, stored in {"CV_0": ids.view("i4"), "CV_1": (ids // 2).view("i4")}.items():
        data["Subhalo"][name] = stored
        write_box(release_root, None, data, run=run)
    lake = ingest_and_open(release_root, lake_root)
    one = lake.sel(run="CV_0")
    assert one.catalog("subhalos", name)[name].values.tolist() == ids.tolist()
    assert one.catalog("subhalos", [], f"{name} == {2**31}").id.values.tolist() == [4]
    centrals = [[*ids.tolist(), -1][n] for n in data["Group"]["GroupFirstSub"]]
    assert one.catalog("halos", name)[name].values.tolist() == centrals
    # Results that were cached with the misread IDs are outdated, and no others.
    readers = (lake.sel(run=run).box()._reader for run in ("CV_0", "CV_1"))
    changed = [r.fingerprint(f"subfind/Subhalo/{name}").endswith("unsigned") for r in readers]
    assert changed == [True, False]


@pytest.fixture
def fof_only(release_root, lake_root):
    """Return a lake whose catalog has FoF groups, and no trace of Subfind."""
    data, catalog = small_box()
    group = {name: catalog["Group"][name] for name in ("GroupLen", "GroupLenType", "GroupPos")}
    group["GroupMass"] = np.array([30, 20, 10], "f4")
    write_box(release_root, data)
    folder = product_folder(release_root, "FOF_Subfind")
    [path] = write_catalog(folder, {"Group": group}, prefix="fof_tab")
    with h5py.File(path, "r+") as file:
        del file["Subhalo"], file["IDs"]
        del file["Header"].attrs["Nsubgroups_Total"], file["Header"].attrs["Nsubgroups_ThisFile"]
    return ingest_and_open(release_root, lake_root)


def test_fof_groups_alone_have_members_and_statistics(fof_only):
    gas = fof_only.particles("gas", ["GroupID", "SubhaloID", "GroupLenType[gas]"]).compute()
    gas = gas.sortby("source_row")
    assert gas.GroupID.values.tolist() == GROUP.tolist() and (gas.SubhaloID == -1).all()
    np.testing.assert_array_equal(gas["GroupLenType[gas]"], np.array([10, 6, 5, np.nan])[GROUP])
    assert fof_only.catalog("subhalos").sizes["row"] == 0
    density = fof_only.apply(cl.stats.mass_function, x="GroupMass", bins=[1e10, 1e12], per_dex=True)
    np.testing.assert_allclose(density, 3 / 2 / 25**3)
    sums = cl.stats.aperture_sum(fof_only.box(), radius=1.0)
    masses = small_box()[0]["PartType0"]["Masses"]
    expected = [1e10 * masses[n == GROUP].sum() for n in range(3)]
    np.testing.assert_allclose(sums.total, expected, rtol=1e-6)


def test_statistics_of_subhalos_refuse_fof_groups_alone(fof_only):
    box = fof_only.box()
    for compute in (
        cl.stats.stellar_mass_function,
        cl.stats.subhalo_temperature_function,
        lambda box: cl.stats.power_spectrum(box, "subhalos"),
        lambda box: box.catalog("halos", "SubhaloMass"),
    ):
        with pytest.raises(MissingDataError, match="FoF groups alone"):
            compute(box)
