"""Particles of one box: species, units, and the Box that statistics see."""

import pickle

import h5py
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.box.derived_fields import BUILT_IN_FIELDS
from camels_lake.schema.fields import FIELDS, SPELLINGS
from camels_lake.store.arrays.columns import ColumnReader
from camels_lake.store.manifest import BLOCK_ROWS
from tests.helpers.handmade_snapshots import (
    BOX,
    DM_MASS,
    SNAPSHOT,
    A,
    H,
    random_particles,
    run_folder,
    write_snapshot,
)
from tests.helpers.results import assert_identical
from tests.helpers.small_lakes import particle_reads

BIRTH = "GFM_StellarFormationTime"
DATA = random_particles(gas=60, dm=80, tracers=30, stars=20, bh=2)

# The physical value, in Mpc, Msun, km/s, yr and G, is stored * factor * a^p * h^q.
KPC, MASS, GAUSS = 1e-3, 1e10, 2.6019e-6
SCALINGS = {
    "Coordinates CenterOfMass SubfindHsml BirthPos BH_Hsml SmoothingLength": (KPC, 1, -1),
    "Velocities BirthVel": (1, 0.5, 0),
    "Masses GFM_WindHostHaloMass GFM_InitialMass BH_Mass BH_HostHaloMass": (MASS, 0, -1),
    "BH_CumMassGrowth_QM BH_CumMassGrowth_RM": (MASS, 0, -1),
    "Potential": (1, -1, 0),
    "Density SubfindDensity SubfindDMDensity BH_Density BH_Pressure": (MASS / KPC**3, -3, 2),
    "BH_BPressure": (MASS / KPC**3, -4, 2),
    "MagneticField": (GAUSS, -2, 1),
    "MagneticFieldDivergence": (GAUSS / KPC, -3, 2),
    "EnergyDissipation": (MASS / KPC, -2, 0),
    "BH_Mdot BH_MdotBondi BH_MdotEddington": (MASS / (3.085678e16 / 3.15576e7), 0, 0),
    "BH_CumEgyInjection_QM BH_CumEgyInjection_RM": (MASS, 2, -1),
    "SubfindVelDisp GFM_WindDMVelDisp InternalEnergy BH_U StarFormationRate GFM_CoolingRate "
    "GFM_AGNRadiation ElectronAbundance NeutralHydrogenAbundance Machnumber GFM_Metallicity "
    "GFM_MetalsTagged GFM_Metals GFM_StellarFormationTime GFM_StellarPhotometrics BH_Progs "
    "ParticleIDs TracerID ParentID Metallicity StellarFormationTime": (1, 0, 0),
}
SCALING = {name: scaling for names, scaling in SCALINGS.items() for name in names.split()}
PECULIAR = {"Velocities", "BirthVel", "Potential"}


def lake_of(root, data, *, fields=None, edit=None, **snapshot):
    """Write one snapshot, let `edit` change its first file, and return the lake made from it."""
    paths = write_snapshot(run_folder(root), data, **snapshot)
    if edit:
        with h5py.File(paths[0], "r+") as file:
            edit(file)
    cl.ingest(root, root / "lake", fields=fields, progress=False)
    return cl.open_lake(root / "lake")


def in_source_order(lake, *arguments, **options):
    """Return computed particles, sorted by their rows in the source."""
    return lake.particles(*arguments, **options).compute().sortby("source_row")


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return lake_of(tmp_path_factory.mktemp("particles"), DATA, pieces=3)


@pytest.fixture(scope="module")
def every_field(tmp_path_factory):
    """Return a box of two gas cells that have every known stored field, all equal to 3."""
    gas = {
        name: np.full((2, field.width) if field.width > 1 else 2, 3, field.dtype)
        for name, field in FIELDS.items()
        if name not in {*BUILT_IN_FIELDS, *SPELLINGS}
    }
    gas["ParticleIDs"][1] = 4
    return lake_of(tmp_path_factory.mktemp("fields"), {"PartType0": gas}).box()


@pytest.mark.parametrize(
    ("species", "kind", "rows"),
    [
        ("gas", 0, range(60)),
        ("dm", 1, range(80)),
        ("tracers", 3, range(30)),
        ("stars", 4, [row for row in range(20) if row % 5 != 4]),
        ("wind", 4, [4, 9, 14, 19]),
        ("bh", 5, range(2)),
    ],
)
def test_code_units_are_the_stored_bits(lake, species, kind, rows):
    found = in_source_order(lake, species, units="code")
    assert found.source_row.values.tolist() == list(rows)
    assert lake.box().count(species) == len(rows)
    assert ("Masses" in found) == (species != "tracers")
    for name, stored in DATA[f"PartType{kind}"].items():
        np.testing.assert_array_equal(found[name].values, stored[list(rows)], strict=True)


@pytest.mark.parametrize("species", ["gas", "dm", "tracers", "stars", "wind"])
def test_lazy_eager_and_blockwise_reads_agree(lake, species):
    lazy, box = lake.particles(species), lake.box()
    assert_identical(lazy.compute(), box.particles(species))
    assert_identical(xr.concat(box.blocks(species), "particle"), lazy.compute())
    assert lazy.dtypes == lazy.compute().dtypes


@pytest.mark.parametrize("units", ["comoving", "physical"])
def test_every_field_has_its_factor_and_powers(every_field, units):
    found = every_field.particles("gas", units=units).isel(particle=0)
    assert set(found.data_vars) == set(SCALING)
    for name, (factor, p, q) in SCALING.items():
        if units == "comoving":
            p, q = p * (name in PECULIAR), 0
        expected = 3 * factor * A**p * H**q
        np.testing.assert_allclose(found[name], expected, rtol=2e-5, err_msg=name)
        assert found[name].attrs["long_name"] != name


def test_unit_labels_spell_out_a_and_h_and_physical_ones_have_neither(every_field):
    labels = {
        units: {
            name: v.attrs["units"] for name, v in every_field.particles("gas", units=units).items()
        }
        for units in ("code", "comoving", "physical")
    }
    assert [of["Coordinates"] for of in labels.values()] == ["ckpc/h", "cMpc/h", "Mpc"]
    assert [of["Masses"] for of in labels.values()] == ["1e10 Msun/h", "Msun/h", "Msun"]
    assert [of["Velocities"] for of in labels.values()] == ["a^0.5 km/s", "km/s", "km/s"]
    assert not [text for text in labels["physical"].values() if "h" in text or "a^" in text]


def test_a_hand_worked_cell_whose_file_states_a_wrong_power_of_a(tmp_path):
    gas = {
        "Coordinates": np.full((1, 3), 1000.0),
        "Velocities": np.full((1, 3), 100, "f4"),
        "Masses": np.ones(1, "f4"),
        "InternalEnergy": np.full(1, 7, "f4"),
    }

    def edit(file):
        file["PartType0/InternalEnergy"].attrs["a_scaling"] = 2.0
        file["PartType0/Velocities"].attrs["a_scaling"] = 0.5

    lake = lake_of(tmp_path, {"PartType0": gas}, a=0.25, header={"HubbleParam": 0.5}, edit=edit)
    cell = lake.particles("gas", units="physical").isel(particle=0, xyz=0).compute()
    assert (cell.Velocities, cell.Coordinates, cell.InternalEnergy) == (50, 0.5, 7)
    assert "a_scaling is 2.0 in the file, but 0" in cell.InternalEnergy.attrs["unit_conflict"]
    assert "unit_conflict" not in cell.Velocities.attrs


def test_a_file_in_megaparsecs_gives_the_same_quantities(tmp_path, lake):
    gas = DATA["PartType0"]
    gas = gas | {"Coordinates": gas["Coordinates"] / 1000, "Density": gas["Density"] * 1e9}
    header = {"UnitLength_in_cm": 3.085678e24, "BoxSize": BOX / 1000}
    other = lake_of(tmp_path, {"PartType0": gas}, header=header)
    found, expected = (in_source_order(one, "gas", units="physical") for one in (other, lake))
    xr.testing.assert_allclose(found, expected, rtol=1e-6)
    assert other.box().size == pytest.approx(25)
    assert other.particles("gas", units="code").Coordinates.attrs["units"] == "1000 x ckpc/h"


def test_an_unknown_field_is_served_as_stored(tmp_path):
    dust = np.arange(12, dtype="f4").reshape(6, 2)
    lake = lake_of(tmp_path, {"PartType0": random_particles(gas=6)["PartType0"] | {"Dust": dust}})
    found = in_source_order(lake, "gas", "Dust", units="physical").Dust
    np.testing.assert_array_equal(found.values, dust, strict=True)
    assert found.attrs["units"] == "unknown"


def test_dark_matter_takes_its_mass_from_the_header_unless_it_has_its_own(lake, tmp_path):
    masses = lake.particles("dm", "Masses", units="physical").Masses
    np.testing.assert_allclose(masses, np.full(80, DM_MASS * 1e10 / H))
    own = random_particles(dm=3)["PartType1"] | {"Masses": np.array([1.0, 2.0, 3.0])}
    found = in_source_order(lake_of(tmp_path, {"PartType1": own}), "dm", "Masses")
    assert found.Masses.values.tolist() == [1e10, 2e10, 3e10]


@pytest.mark.parametrize("order", [1, -1])
def test_a_species_without_particles_is_empty_whatever_was_read_before(tmp_path, order):
    lake = lake_of(tmp_path, random_particles(gas=4, dm=4))
    fields = ["Coordinates", "Masses", "ParticleIDs", "GFM_StellarPhotometrics"]
    assert lake.particles("gas").sizes["particle"] == 4
    for species in ["stars", "wind", "bh"][::order]:
        for found in (lake.particles(species, fields), lake.box().particles(species, fields)):
            shapes = [(found[name].values.shape, found[name].dtype) for name in fields]
            assert shapes == [((0, 3), "f8"), ((0,), "f4"), ((0,), "u8"), ((0, 8), "f4")]
        assert lake.particles(species).Masses.sum().compute() == 0
    assert lake.particles("tracers").sizes["particle"] == 0


def test_stars_and_winds_divide_across_blocks_and_save_as_zarr(tmp_path):
    rows = BLOCK_ROWS + 1000
    birth = np.where(np.arange(rows) % 7, 0.3, 0).astype("f4")
    stars = {"Coordinates": np.ones((rows, 3), "f4"), "Masses": np.ones(rows, "f4"), BIRTH: birth}
    lake = lake_of(tmp_path, {"PartType4": stars})
    assert len(list(lake.box().blocks("stars", BIRTH))) == 2
    for species, members in (("stars", birth > 0), ("wind", birth <= 0)):
        lake.particles(species, BIRTH).to_zarr(tmp_path / species, consolidated=False)
        saved = xr.open_zarr(tmp_path / species, consolidated=False)
        np.testing.assert_array_equal(saved.source_row, np.flatnonzero(members))
        blocks = [block.source_row for block in lake.box().blocks(species, [])]
        np.testing.assert_array_equal(np.concatenate(blocks), np.flatnonzero(members))


def test_a_block_decodes_source_row_only_if_it_is_used(lake):
    whole = lake.box().particles("gas", "Masses")
    with particle_reads() as reads:
        [block] = lake.box().blocks("gas", "Masses")
        heavy = block.Masses[block.Masses > block.Masses.median()]
        assert heavy.sum() > 0 and len(reads) == 1
    expected = whole.Masses[whole.Masses > whole.Masses.median()]
    assert_identical(pickle.loads(pickle.dumps(heavy)), expected)
    assert block.source_row[3] == whole.source_row[3]
    assert_identical(block, whole)


def test_source_row_of_a_block_acts_like_an_array_in_memory(lake, monkeypatch):
    """This also fails if xarray changes the private wrappers that `lazy_rows.py` uses."""
    whole = lake.box().particles("gas", "Masses")
    [block] = lake.box().blocks("gas", "Masses")
    table = xr.DataArray([[1, 2], [0, 5]], dims=["row", "column"])
    for rows in (-1, [], [-1, 3, 3], slice(None, None, -2), slice(3, 5, -1), table):
        assert_identical(block.isel(particle=rows), whole.isel(particle=rows))
    saved = pickle.dumps(block.isel(particle=[4, 2]))
    block.source_row[0] = 1000
    assert block.source_row.values.tolist() == [1000, *whole.source_row.values[1:]]
    monkeypatch.setattr(ColumnReader, "read", lambda *_: pytest.fail("a pickle needs the lake"))
    assert_identical(pickle.loads(saved), whole.isel(particle=[4, 2]))


def test_building_a_lazy_result_reads_no_particles(lake, monkeypatch):
    monkeypatch.setattr(ColumnReader, "read", lambda *_: pytest.fail("particles were read"))
    assert lake.particles("stars").sizes["particle"] == 16
    assert lake.power_spectrum(["gas", "stars"], mesh=8).chunks is not None


def test_a_field_that_was_not_ingested_says_how_to_add_it(tmp_path):
    lake = lake_of(tmp_path, DATA, fields="mass")
    assert lake.particles("stars", "Masses").sizes["particle"] == 16
    with pytest.raises(cl.MissingDataError, match="--fields Density"):
        lake.particles("gas", "Density")
    with pytest.raises(cl.MissingDataError, match="--fields TracerID"):
        lake.particles("tracers", "TracerID")
    with pytest.raises(cl.MissingDataError, match="tracers was not ingested"):
        lake.particles("tracers")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["star"], {}, "Did you mean 'stars'"),
        ([["gas", "dm"]], {}, "Unknown species"),
        (["gas", "density"], {}, "Did you mean 'Density'"),
        (["dm", "Density"], {}, "the source has no Density for dm"),
        (["gas", 3], {}, "a name or a list of names"),
        (["gas", [["Masses"]]], {}, "a name or a list of names"),
        (["gas"], {"units": "cgs"}, "code, comoving, physical"),
    ],
)
def test_a_bad_request_says_what_would_work(lake, arguments, options, message):
    with pytest.raises(cl.LakeError, match=message):
        lake.particles(*arguments, **options)


def test_particles_take_one_box(tmp_path):
    write_snapshot(run_folder(tmp_path, "CV_1"), random_particles(dm=2))
    lake = lake_of(tmp_path, random_particles(dm=3))
    with pytest.raises(cl.UsageError, match=r"2 runs.*sel\(run="):
        lake.particles("dm")
    attrs = lake.sel(run="CV_1").particles("dm").attrs
    assert (attrs["run"], attrs["snapshot"], attrs["a"], attrs["h"]) == ("CV_1", SNAPSHOT, A, H)


def test_a_box_describes_itself_and_stays_small_once_used(lake):
    used = lake.box()
    expected = used.particles("gas")
    pickled = pickle.dumps(used)
    box = pickle.loads(pickled)
    assert len(pickled) < 3000
    assert (box.run, box.snapshot, box.size, box.a, box.h) == ("CV_0", SNAPSHOT, 25, A, H)
    assert box.parameters["Omega0"] == 0.3
    assert np.isnan(box.parameters["sigma8"])
    assert box.source_header["BoxSize"] == BOX
    assert "CV_0 snapshot 61, z = 1.00" in repr(box)
    assert_identical(box.particles("gas"), expected)
    with pytest.raises(cl.MissingDataError, match="twin of"):
        _ = box.nbody


def test_a_table_without_winds_gives_blocks_without_winds(tmp_path):
    winds = lake_of(tmp_path, random_particles(stars=4)).box().species("wind")
    block_at = winds.block_reader([winds.field("Masses", "code")], len)
    assert winds.stored_rows == 4
    assert block_at(0, 4).read_on_host() == 0
