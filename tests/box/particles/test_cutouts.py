"""Periodic spheres and boxes, one at a time and many in one pass, against brute force."""

import collections
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from camels_lake.errors import UsageError
from camels_lake.store.arrays.chunk_reader import ChunkReader
from tests.helpers.handmade_snapshots import BOX, A, H, random_particles
from tests.helpers.known_membership import ingest_and_open, write_box
from tests.helpers.results import assert_identical

SCALES = {"code": 1.0, "comoving": 1e-3, "physical": 1e-3 * A / H}
CHUNKS = 13  # of each field of the dark matter


@pytest.fixture(scope="module")
def data():
    """Return random particles, some of them on or just outside the faces of the box."""
    made = random_particles(gas=3000, dm=200_000, stars=2000)
    made["PartType0"]["Coordinates"][:4] = [[0] * 3, [BOX] * 3, [-3, 1, BOX + 2], [BOX / 2] * 3]
    made["PartType4"]["Coordinates"] = made["PartType4"]["Coordinates"].astype("f4")
    return made


@pytest.fixture(scope="module")
def one_box(data, tmp_path_factory):
    """Return a selection of the one box that has those particles."""
    root = tmp_path_factory.mktemp("spheres")
    write_box(root / "release", data)
    return ingest_and_open(root / "release", root / "lake").sel(run="CV_0", snapshot=61)


@pytest.fixture
def decoded(monkeypatch):
    """Return a counter of how often each chunk of a particle field has been decoded."""
    counts, read = collections.Counter(), ChunkReader.read

    def counting(reader, out, first=0, stop=None):
        key = reader.shards[0].key
        if "cell_offsets" not in key and "source_row" not in key:
            counts.update((key, chunk) for chunk in range(len(reader.chunks))[first:stop])
        read(reader, out, first, stop)

    monkeypatch.setattr(ChunkReader, "read", counting)
    return counts


def separations(positions, center):
    """Return the nearest periodic images of positions, relative to a centre."""
    return (positions.astype(float) - center + BOX / 2) % BOX - BOX / 2


near_edges = st.sampled_from([0.0, 1.0, 1e-3, 0.999, -0.01, 1.02, 0.5]) | st.floats(0, 1)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    center=st.tuples(near_edges, near_edges, near_edges),
    extent=st.floats(0.001, 0.5) | st.tuples(*[st.floats(0.01, 1)] * 3),
    units=st.sampled_from(list(SCALES)),
    species=st.sampled_from(["gas", "stars", "wind"]),
)
def test_spheres_and_boxes_equal_brute_force(one_box, data, center, extent, units, species):
    source, scale = data["PartType0" if species == "gas" else "PartType4"], SCALES[units]
    center, extent = np.array(center) * BOX, np.array(extent) * BOX
    offsets = separations(source["Coordinates"], center)
    if extent.ndim:
        beyond, region = (np.abs(offsets) - extent / 2).max(axis=1), {"width": extent * scale}
    else:
        beyond, region = np.linalg.norm(offsets, axis=1) - extent, {"radius": extent * scale}
    if species != "gas":
        beyond[(source["GFM_StellarFormationTime"] < 0) != (species == "wind")] = np.inf
    found = one_box.box().particles(
        species, ["Coordinates", "ParticleIDs"], center=center * scale, units=units, **region
    )
    rows = found.source_row.values
    assert set(np.flatnonzero(beyond < -1e-8)) <= set(rows) <= set(np.flatnonzero(beyond < 1e-8))
    assert len(set(rows)) == len(rows)
    np.testing.assert_array_equal(found.ParticleIDs, source["ParticleIDs"][rows])
    np.testing.assert_allclose(found.Coordinates, source["Coordinates"][rows] * scale, rtol=2e-7)


def test_a_cutout_is_part_of_the_whole_species_lazily_eagerly_and_in_blocks(one_box):
    fields, region = ["Temperature", "Velocities[1]", "GFM_Metals"], {"center": [1, 24, 0]}
    lazy = one_box.particles("gas", fields, radius=6, **region)
    assert lazy.Temperature.chunks
    eager = one_box.box().particles("gas", fields, radius=6, **region)
    assert_identical(pickle.loads(pickle.dumps(lazy)).compute(), eager)
    assert_identical(next(one_box.box().blocks("gas", fields, radius=6, **region)), eager)
    whole = one_box.box().particles("gas", fields)
    part = whole.isel(particle=np.isin(whole.source_row, eager.source_row))
    assert_identical(eager, part.assign_attrs(center=[1, 24, 0], radius=6))
    assert eager.sizes["particle"] > 100


@pytest.mark.parametrize("units", SCALES)
def test_recentring_gives_nearest_images_in_double_precision(one_box, data, units):
    center, scale = np.array([BOX - 0.123456789, 7.0, BOX / 2]), SCALES[units]
    region = {"center": center * scale, "radius": 6000 * scale, "units": units, "recenter": True}
    found = one_box.particles("stars", ["Coordinates", "Coordinates[2]"], **region).compute()
    expected = separations(data["PartType4"]["Coordinates"][found.source_row], center) * scale
    assert (expected[:, 0] > 0).any()
    np.testing.assert_allclose(found.Coordinates, expected, rtol=0, atol=1e-10 * scale)
    np.testing.assert_array_equal(found["Coordinates[2]"], found.Coordinates[:, 2])


def test_boxes_that_tile_the_volume_hold_each_particle_once(one_box):
    centers = (np.stack(np.meshgrid(*[[0, 1]] * 3), axis=-1).reshape(-1, 3) + 0.5) * BOX / 2
    tiles = one_box.box().cutouts("gas", [], center=centers, width=BOX / 2, units="code")
    rows = np.concatenate([tile.source_row for _, tile in tiles])
    np.testing.assert_array_equal(np.sort(rows), np.arange(3000))
    assert one_box.particles("gas", [], center=[12.5] * 3, width=25).sizes["particle"] == 3000


@pytest.mark.parametrize(("species", "radius"), [("gas", 0), ("bh", 5)])
def test_an_empty_cutout_has_the_shapes_and_types_of_a_full_one(one_box, species, radius):
    found = one_box.particles(species, ["Coordinates", "Masses"], center=[1, 2, 3], radius=radius)
    assert found.compute().Coordinates.shape == (0, 3)
    assert found.Masses.dtype == one_box.particles(species, "Masses").Masses.dtype
    [(_, same)] = one_box.box().cutouts(species, list(found), center=[1, 2, 3], radius=radius)
    assert_identical(same, found.compute())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"center": [1, 2, 3], "radius": 500}, "half the box, which is 12.5 .*Mpc"),
        ({"center": [1, 2, 3], "radius": 9, "units": "physical"}, "half the box"),
        ({"center": [1, 2, 3], "radius": -1}, "from 0 to"),
        ({"center": [1, 2, 3], "radius": np.nan}, "finite numbers"),
        ({"center": [1, 2, 3], "radius": "1"}, "finite numbers"),
        ({"center": [1, 2, 3], "width": 26}, "the box, which is 25"),
        ({"center": [1, 2, 3], "width": [1, 2]}, "broadcast"),
        ({"center": [1000, 2000, 3000], "radius": 1}, "far outside the box"),
        ({"center": [1, 2], "radius": 1}, "x, y and z"),
        ({"center": [[1, 2, 3]] * 2, "radius": 1}, "Box.cutouts"),
        ({"center": [1, 2, 3]}, "Given: center"),
        ({"center": [1, 2, 3], "radius": 1, "width": 1}, "either radius= or width="),
        ({"center": [1, 2, 3], "radius": 1, "recenter": "no"}, "True or False"),
        ({"centre": [1, 2, 3], "radius": 1}, "Did you mean 'center'"),
        ({"radius": 1}, "Given: radius"),
        ({"recenter": True}, "Given: none"),
    ],
)
def test_a_wrong_request_is_refused(one_box, options, message):
    with pytest.raises(UsageError, match=message):
        one_box.particles("gas", **options)


def test_a_small_sphere_decodes_only_the_chunks_that_it_touches(one_box, decoded):
    found = one_box.box().particles("dm", "Velocities", center=[12, 3, 3], radius=0.5)
    assert found.sizes["particle"]
    assert len(decoded) <= 2 * 2


def test_one_pass_decodes_each_chunk_once(one_box, decoded):
    centers = np.random.default_rng(0).uniform(0, 25, (300, 3))
    assert len(list(one_box.box().cutouts("dm", "Velocities", center=centers, radius=2))) == 300
    assert (len(decoded), max(decoded.values())) == (2 * CHUNKS, 1)


@pytest.mark.parametrize("most_bytes", [1 << 30, 20_000])
def test_many_cutouts_equal_single_ones_in_any_number_of_passes(one_box, monkeypatch, most_bytes):
    monkeypatch.setattr("camels_lake.box.particles.cutouts._MAX_PENDING_BYTES", most_bytes)
    monkeypatch.setattr("camels_lake.box.particles.aperture_scan.BLOCK_ROWS", 200)
    rng, box, fields = np.random.default_rng(2), one_box.box(), ["Coordinates", "Temperature"]
    centers, radii = rng.uniform(0, 25, (20, 3)), np.append(rng.uniform(0, 7, 18), [0, 12.5])
    found = list(box.cutouts("gas", fields, center=centers, radius=radii, recenter=True))
    assert sorted(number for number, _ in found) == list(range(20))
    for n, cutout in found:
        alone = box.particles("gas", fields, center=centers[n], radius=radii[n], recenter=True)
        assert_identical(cutout, alone)
    assert list(box.cutouts("gas", fields, center=np.empty((0, 3)), radius=1)) == []


def test_pieces_add_up_to_profiles(one_box, data, monkeypatch):
    monkeypatch.setattr("camels_lake.box.particles.aperture_scan.BLOCK_ROWS", 200)
    centers, edges = np.random.default_rng(3).uniform(0, 25, (15, 3)), np.linspace(0, 6, 5)

    def binned(offsets, masses):
        return np.histogram(np.linalg.norm(offsets, axis=1), edges, weights=masses)[0]

    visits, sums = one_box.box().visit("gas", "Masses", center=centers, radius=6), np.zeros((15, 4))
    for number, part in visits.map(lambda piece: binned(piece.offsets, *piece.values)):
        sums[number] += part
    gas = data["PartType0"]
    masses = gas["Masses"].astype(float) * 1e10
    expected = [binned(separations(gas["Coordinates"], c * 1e3) / 1e3, masses) for c in centers]
    assert len(visits.layers) > 10
    np.testing.assert_allclose(sums, expected, rtol=1e-5)
