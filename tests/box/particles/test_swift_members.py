"""A real SWIFT snapshot, in Mpc without h, beside a Subfind catalog in kpc/h and 1e10 Msun/h."""

import h5py
import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.errors import IngestError
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import run_folder, write_snapshot
from tests.helpers.known_membership import ingest_and_open

SWIFT, NUMBER, A, H, BOX = "Swift-EAGLE", 60, 0.488954945, 0.6711, 25_000.0
OUTPUT = {"number": NUMBER, "a": A, "header": {"HubbleParam": H}}
CENTERS = np.array([[300, 24_500, 9000], [12_000, 8000, 20_000]], "f4")  # comoving kpc/h
RADII = np.array([4000, 3500], "f4")
SPECIES = {"gas": 0, "dm": 1, "stars": 4, "bh": 5}
SCALES = {"comoving": 1e-3, "physical": 1e-3 * A / H, "code": 1e-3 / H}  # from comoving kpc/h


def offsets(positions, halo):
    """Return the periodic offsets of positions from a halo, in comoving kpc/h."""
    return (positions - CENTERS[halo] + BOX / 2) % BOX - BOX / 2


def rows_within(positions, halo, share=1.0):
    """Return the rows of the positions that lie within a share of a halo's radius."""
    return np.flatnonzero(np.linalg.norm(offsets(positions, halo), axis=1) < share * RADII[halo])


@pytest.fixture(scope="module")
def snapshot_path(shared_data):
    """Return the path of the SWIFT snapshot."""
    return run_folder(shared_data / "swift", suite=SWIFT) / f"snapshot_{NUMBER:03d}.hdf5"


@pytest.fixture(scope="module")
def gadget(snapshot_path):
    """Return the SWIFT snapshot's particles, converted by hand to Gadget's names and units."""
    with h5py.File(snapshot_path) as file:
        data = {
            name: {
                "Coordinates": group["Coordinates"][:] * 1e3 * H,
                "Masses": group["Masses" if "Masses" in group else "DynamicalMasses"][:] * H,
                "ParticleIDs": group["ParticleIDs"][:],
            }
            for name, group in file.items()
            if name.startswith("PartType")
        }
        data["PartType0"]["Density"] = file["PartType0/Densities"][:] * 1e-9 / H**2
    return data


def spherical_catalog(data):
    """Return a catalog of the particles within RADII of CENTERS, each group being one subhalo."""
    lengths, ids = np.zeros((2, 6), "i4"), []
    for halo in (0, 1):
        for name, fields in data.items():
            ids.append(fields["ParticleIDs"][rows_within(fields["Coordinates"], halo)])
            lengths[halo, int(name[-1])] = len(ids[-1])
    both = {"Len": lengths.sum(1), "LenType": lengths, "Pos": CENTERS}
    group = {"Nsubs": np.ones(2, "i4"), "_R_Crit200": RADII, "_M_Crit200": np.float32([90, 70])}
    subhalo = {"GrNr": np.arange(2), "HalfmassRad": RADII * 0.8}
    return {
        "Group": {f"Group{name}": values for name, values in (both | group).items()},
        "Subhalo": {f"Subhalo{name}": values for name, values in (both | subhalo).items()},
        "IDs": {"ID": np.concatenate(ids)},
    }


def write_swift_run(root, snapshot_path, catalog, **header):
    """Link the SWIFT snapshot into a release, and write a catalog for it."""
    run_folder(root, suite=SWIFT).mkdir(parents=True)
    (run_folder(root, suite=SWIFT) / snapshot_path.name).symlink_to(snapshot_path)
    output = OUTPUT | {"header": OUTPUT["header"] | header}
    write_catalog(product_folder(root, "FOF_Subfind", suite=SWIFT), catalog, **output)


@pytest.fixture(scope="module")
def boxes(snapshot_path, gadget, tmp_path_factory):
    """Return the SWIFT box, which has a Gadget twin, and the same particles as a Gadget box."""
    root = tmp_path_factory.mktemp("swift") / "source"
    write_swift_run(root, snapshot_path, spherical_catalog(gadget))
    for suite, data in (("Astrid", gadget), (f"{SWIFT}_DM", {"PartType1": gadget["PartType1"]})):
        write_snapshot(run_folder(root, suite=suite), data, **OUTPUT)
        folder = product_folder(root, "FOF_Subfind", suite=suite)
        write_catalog(folder, spherical_catalog(data), **OUTPUT)
    lake = root.parent / "lake"
    cl.ingest(root, lake, progress=False)
    return {suite: cl.open_lake(lake, suite=suite).box() for suite in (SWIFT, "Astrid")}


@pytest.mark.parametrize("species", SPECIES)
def test_members_are_those_that_the_catalog_lists(boxes, gadget, species):
    positions = gadget[f"PartType{SPECIES[species]}"]["Coordinates"]
    for halo, found in boxes[SWIFT].cutouts(species, [], halo=[0, 1]):
        assert sorted(found.source_row.values) == rows_within(positions, halo).tolist()


@pytest.mark.parametrize("units", SCALES)
def test_centres_and_radii_are_converted_to_the_particles_units(boxes, gadget, units):
    box, positions = boxes[SWIFT], gadget["PartType0"]["Coordinates"]
    rows, scale = rows_within(positions, 0, 0.8), SCALES[units]
    for radius in ("0.8 * Group_R_Crit200", 0.8 * float(RADII[0]) * scale):
        found = box.particles(
            "gas", "Coordinates", halo=0, radius=radius, units=units, recenter=True
        )
        found = found.sortby("source_row")
        assert found.source_row.values.tolist() == rows.tolist() and len(rows) > 5
        expected = offsets(positions[rows], 0) * scale
        np.testing.assert_allclose(found.Coordinates, expected, atol=0.02 * scale)
        np.testing.assert_allclose(found.center, CENTERS[0] * scale, rtol=1e-6)


@pytest.mark.parametrize("units", ["comoving", "physical"])
def test_profiles_and_sums_equal_those_of_the_same_particles_from_gadget(boxes, gadget, units):
    swift, same = boxes.values()
    gas = gadget["PartType0"]
    masses = [gas["Masses"][rows_within(gas["Coordinates"], halo)].sum() for halo in (0, 1)]
    to_units = 1e10 if units == "comoving" else 1e10 / H
    total = cl.stats.aperture_sum(swift, units=units).total
    np.testing.assert_allclose(total, np.multiply(masses, to_units), rtol=1e-5)
    options = {"bins": [0.1, 0.6, 1.0, 1.5], "peak_within": 0.8, "units": units}
    found, expected = (cl.stats.profiles(box, "density", **options) for box in (swift, same))
    assert (expected.density[:, 1:] > 0).all()
    xr.testing.assert_allclose(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("twin", [False, True])
def test_stamps_equal_those_of_the_same_particles_from_gadget(boxes, twin):
    swift, same = boxes.values()
    options = {"width": "2 * Group_R_Crit200", "pixels": 8}
    found = cl.stats.stamps(swift, "Mcdm", twin=twin, **options)
    expected = cl.stats.stamps(same, "Mcdm", **options).Mcdm
    assert (expected > 0).all()
    for stamp in found.values():
        np.testing.assert_allclose(stamp, expected, rtol=1e-4)


def test_a_subhalos_temperature_is_that_of_its_gas(boxes, gadget, snapshot_path):
    with h5py.File(snapshot_path) as file:
        kelvin, gas = file["PartType0/Temperatures"][:], gadget["PartType0"]
    inside = [rows_within(gas["Coordinates"], halo, 0.8) for halo in (0, 1)]
    expected = [np.average(kelvin[rows], weights=gas["Masses"][rows]) for rows in inside]
    table = cl.stats.subhalo_temperatures(boxes[SWIFT])
    np.testing.assert_allclose(table.Temperature, expected, rtol=1e-5)


def test_halos_match_those_of_the_gadget_twin(boxes):
    table = cl.stats.match_halos(boxes[SWIFT])
    assert (table.twin_id.values.tolist(), table.fraction.values.tolist()) == ([0, 1], [1, 1])


@pytest.mark.parametrize("wrong", ["box", "positions"])
def test_a_catalog_without_h_is_refused(snapshot_path, gadget, release_root, lake_root, wrong):
    catalog = spherical_catalog(gadget)
    catalog["Group"]["GroupPos"] = CENTERS / np.float32(H)
    write_swift_run(
        release_root, snapshot_path, catalog, BoxSize=BOX / H if wrong == "box" else BOX
    )
    with pytest.raises(IngestError, match=r"37\.25" if wrong == "box" else "lie far"):
        ingest_and_open(release_root, lake_root)
