"""Files that no simulation can have written are refused, and unusual sound ones are not."""

import h5py
import numpy as np
import pytest

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import BOX, random_particles, run_folder, write_snapshot


@pytest.fixture
def data():
    return random_particles(gas=120, dm=120, tracers=30, stars=20, bh=2)


@pytest.fixture
def ingest(release_root, lake_root):
    """Return a function that writes a snapshot, lets `edit` change each file, and ingests it."""

    def write_and_ingest(data, edit=lambda file: None, **snapshot):
        for path in write_snapshot(run_folder(release_root), data, **snapshot):
            with h5py.File(path, "r+") as file:
                edit(file)
        return cl.ingest(release_root, lake_root, progress=False)

    return write_and_ingest


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"HubbleParam": 67.11}, "HubbleParam is 67.11"),
        ({"HubbleParam": 0.06711}, "HubbleParam is 0.06711"),
        ({"Omega0": 30.0, "OmegaLambda": None}, "Omega0 of 30"),
        ({"OmegaLambda": 70.0}, "OmegaLambda of 70"),
        ({"OmegaLambda": 2.5}, "OmegaLambda of 2.5"),
        ({"OmegaBaryon": -0.05}, "OmegaBaryon is -0.05"),
        ({"OmegaBaryon": 4.9}, "OmegaBaryon is 4.9"),
        ({"MassTable": [0, -3.0, 0, 0, 0, 0]}, "no mass can be negative"),
        ({"MassTable": [0, 6.5e7, 0, 0, 0, 0]}, "the particles weigh"),
        ({"Time": 1e-120, "Redshift": 1e120}, "scale factor is 1e-120"),
        ({"Time": 5.0, "Redshift": -0.8, "Omega0": 2.5, "OmegaLambda": 0.0}, "Omega0 of 2.5"),
        ({"UnitMass_in_g": 1e300}, "which no simulation uses"),
        ({"BoxSize": 25.0}, "not a valid position in a box of side 25"),
        ({"BoxSize": 1000 * BOX}, "span only"),
    ],
)
def test_an_impossible_header_is_refused(ingest, data, header, cause):
    with pytest.raises(cl.IngestError, match=cause):
        ingest(data, header=header)


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("PartType0/Masses", -5, "finite and not negative"),
        ("PartType4/Masses", np.nan, "finite and not negative"),
        ("PartType5/Masses", np.inf, "finite and not negative"),
        ("PartType0/Density", -1, "cannot be negative"),
        ("PartType0/InternalEnergy", -1, "cannot be negative"),
        ("PartType5/BH_Mass", -1, "cannot be negative"),
        *(("PartType1/Coordinates", x, "not a valid position") for x in (1e30, -1e9, np.nan)),
    ],
)
def test_one_impossible_value_is_refused(ingest, data, lake_root, column, value, cause):
    particle_type, name = column.split("/")
    data[particle_type][name][-1] = value
    with pytest.raises(cl.IngestError, match=f"{column} holds .*{cause}"):
        ingest(data, pieces=2)
    assert not list(lake_root.rglob("PartType?"))


@pytest.mark.parametrize("corner", [0, (12_000, 300, 7_000)])
def test_positions_that_span_a_thousandth_of_the_box_are_refused(ingest, data, corner):
    for fields in (fields for fields in data.values() if "Coordinates" in fields):
        fields["Coordinates"] = fields["Coordinates"] / 1000 + corner
    with pytest.raises(cl.IngestError, match=r"span only 2\d(\.\d)?, but BoxSize is 25000"):
        ingest(data)


def test_verify_finds_such_positions_in_a_lake_that_took_them(
    ingest, data, release_root, lake_root, monkeypatch
):
    with monkeypatch.context() as earlier_release:
        check = "camels_lake.ingestion.conversion.convert.check_particles_fill_box"
        earlier_release.setattr(check, lambda *_: None)
        ingest(data, header={"BoxSize": 1000 * BOX})
    with pytest.raises(cl.IngestError, match="span only"):
        cl.verify(lake_root, release_root, progress=False)


@pytest.mark.parametrize(("name", "shape"), [("Velocities", (120,)), ("Masses", (120, 2))])
def test_a_known_field_of_the_wrong_shape_is_refused(ingest, data, name, shape):
    data["PartType0"][name] = np.ones(shape, "f4")
    with pytest.raises(cl.IngestError, match=f"PartType0/{name} has shape"):
        ingest(data)


@pytest.mark.parametrize(
    ("name", "factor", "cause"),
    [("Group_M_Crit200", -1, "no mass can be negative"), ("GroupPos", 1e-3, "halos span only")],
)
def test_an_impossible_catalog_is_refused(release_root, lake_root, name, factor, cause):
    halos = random_halos(100)
    halos["Group"][name] *= factor
    write_catalog(run_folder(release_root), halos)
    with pytest.raises(cl.IngestError, match=cause):
        cl.ingest(release_root, lake_root, progress=False)


@pytest.mark.parametrize(
    ("stated", "cause"),
    [("Om = 0.3; Ol = 0.7; h = 72", "HubbleParam is 72"), ("Om = 30; Ol = 70; h = 0.7", "of 30")],
)
def test_an_impossible_rockstar_header_is_refused(release_root, lake_root, stated, cause):
    (folder := product_folder(release_root, "Rockstar")).mkdir(parents=True)
    heading = f"#ID DescID Mvir X Y Z\n#a = 1.0\n#{stated}\n#Box size: 25 Mpc/h\n"
    (folder / "out_90.list").write_text(heading + "0 -1 1e12 5 5 5\n")
    with pytest.raises(cl.IngestError, match=cause):
        cl.ingest(release_root, lake_root, progress=False)


def test_a_zoom_whose_coarse_matter_alone_fills_the_box_is_accepted(ingest, data, lake_root):
    coarse = {"Coordinates": data["PartType1"]["Coordinates"], "Masses": np.ones(120)}
    for fields in (fields for fields in data.values() if "Coordinates" in fields):
        fields["Coordinates"] = fields["Coordinates"] / 1000 + BOX / 2
    ingest(data | {"PartType2": coarse})
    assert cl.open_lake(lake_root).box().row_counts() == (120, 120, 120, 30, 20, 2)


def test_a_box_around_the_origin_and_a_thin_sheet_are_accepted(ingest, lake_root):
    data = random_particles(dm=200)
    data["PartType1"]["Coordinates"] = (data["PartType1"]["Coordinates"] - BOX / 2) * [0, 1, 1]
    ingest(data)
    assert cl.open_lake(lake_root).box().count("dm") == 200


# ---- Tracers that were removed from the files


def remove_group(file):
    del file["PartType3"]


def empty_group(file):
    file["PartType3"].clear()


def remove_group_and_its_count(file):
    remove_group(file)
    file["Header"].attrs["NumPart_ThisFile"] *= np.array([1, 1, 1, 0, 1, 1], "i4")


@pytest.mark.parametrize("pieces", [1, 3])
@pytest.mark.parametrize("edit", [remove_group, empty_group, remove_group_and_its_count])
def test_tracers_that_only_the_header_counts_are_absent(
    ingest, data, release_root, lake_root, edit, pieces
):
    report = ingest(data, edit, pieces=pieces, header={"MassTable": [0, 0.0065, 0, 1e-4, 0, 0]})
    assert any("counts tracers that the files do not hold" in note for note in report.notes)
    box = cl.open_lake(lake_root).box()
    assert box.row_counts() == (120, 120, 0, 0, 20, 2)
    assert box.particles("tracers").sizes["particle"] == 0
    assert len(cl.verify(lake_root, release_root).done) == 1


def test_tracers_that_only_some_pieces_lack_are_refused(ingest, data):
    with pytest.raises(cl.IngestError, match=r"lists 30 particles of PartType3, but .* hold 20"):
        ingest(data, lambda file: ".1." in file.filename and remove_group(file), pieces=3)


def test_without_gas_a_missing_type_3_is_missing_matter(ingest):
    with pytest.raises(cl.IngestError, match="lists 30 of PartType3, but it has no data"):
        ingest(random_particles(dm=120, tracers=30), remove_group)


def test_a_header_of_two_types_has_none_of_the_others(ingest, lake_root):
    counts = {"NumPart_Total": [120, 120], "NumPart_ThisFile": [120, 120], "MassTable": [0, 0.0065]}
    ingest(random_particles(gas=120, dm=120), header=counts | {"NumPart_Total_HighWord": None})
    box = cl.open_lake(lake_root).box()
    assert [box.count(name) for name in ("gas", "dm", "stars", "bh")] == [120, 120, 0, 0]
