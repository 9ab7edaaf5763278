"""Rays through Voronoi cells, against SciPy's nearest neighbours."""

from unittest import mock

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.kernels import blocks
from camels_lake.stats.rays import search, tracing
from tests.helpers.ray_references import (
    SIZE,
    clumps_and_voids,
    electron_density,
    gas_at,
    nearest_cell_integrals,
    to_dm,
)
from tests.helpers.small_lakes import particle_reads, single_box_lake, thread_limit

# Through the void, along edges and faces of the box, through the clump, and outside the box.
RAYS = np.array([[0, 0], [1, 24], [SIZE, 12], [12, 12], [12.01, 0.02], [-1e-20, 30], [7, 19]])


def expected_dm(data, rays, axis=2, **options):
    gas = data["PartType0"]
    positions = gas["Coordinates"].astype(float) / 1e3
    return to_dm(nearest_cell_integrals(positions, electron_density(gas), rays, axis, **options))


@pytest.fixture(scope="module")
def clumpy(tmp_path_factory):
    positions = clumps_and_voids()
    data = gas_at(positions, StarFormationRate=np.arange(len(positions)) % 7 == 0)
    return single_box_lake(tmp_path_factory.mktemp("clumpy"), data).box(), data


@pytest.mark.parametrize("axis", range(3))
def test_dm_is_the_nearest_cell_integral_in_voids_and_across_faces(clumpy, axis):
    box, data = clumpy
    found = cl.stats.sightlines(box, positions=RAYS, axis="xyz"[axis])
    np.testing.assert_allclose(found.DM, expected_dm(data, RAYS, axis), rtol=2e-6)
    assert (found.DM.dims, found.DM.units, found.kernel) == (("sightline",), "pc/cm^3", "voronoi")


@pytest.mark.parametrize("axis", "xyz")
@pytest.mark.parametrize("reach", [1e-6, 0.4, 8])
def test_the_result_depends_on_no_reach_block_batch_or_thread(clumpy, axis, reach):
    box, _ = clumpy
    usual = cl.stats.sightlines(box, count=40, axis=axis).DM
    with (
        mock.patch.object(search, "FIRST_REACH", reach),
        mock.patch.object(search, "_CHUNK_ROWS", 16),
        mock.patch.dict(blocks.ROWS_PER_BLOCK, cpu=256),
        mock.patch.object(tracing, "SEGMENTS_PER_BATCH", 400),
        thread_limit(3),
    ):
        np.testing.assert_allclose(cl.stats.sightlines(box, count=40, axis=axis).DM, usual, 1e-12)


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_a_box_of_very_few_cells(tmp_path, count):
    data = gas_at(np.random.default_rng(count).uniform(0, SIZE, (count, 3)))
    found = cl.stats.sightlines(single_box_lake(tmp_path, data).box(), positions=RAYS)
    np.testing.assert_allclose(found.DM, expected_dm(data, RAYS), rtol=2e-6)


def test_float32_positions_on_and_beyond_the_faces(tmp_path):
    positions = np.random.default_rng(0).uniform(-2, SIZE + 2, (500, 3))
    positions[:40, 2], positions[40:80, 0] = SIZE, 0
    data = gas_at(positions)
    data["PartType0"]["Coordinates"] = data["PartType0"]["Coordinates"].astype("f4")
    found = cl.stats.sightlines(single_box_lake(tmp_path, data).box(), positions=RAYS)
    np.testing.assert_allclose(found.DM, expected_dm(data, RAYS), rtol=2e-6)


def test_the_mean_through_a_lattice_with_ties_is_the_electrons_of_the_box_in_one_pass(tmp_path):
    side, lattice = 8, np.indices((8, 8, 8)).reshape(3, -1).T
    data = gas_at(np.concatenate([lattice, lattice[:50]]) * SIZE / side)
    gas = data["PartType0"]
    for name in ("Density", "ElectronAbundance"):
        gas[name][-50:] = gas[name][:50]  # cells in the same place
    box = single_box_lake(tmp_path, data).box()
    with particle_reads() as reads:
        found = cl.stats.sightlines(box, positions=lattice[::side, :2] * SIZE / side + 0.7).DM
    assert found.mean() == pytest.approx(to_dm(electron_density(gas)[:-50].mean() * SIZE), 1e-6)
    assert reads.count("PartType0/Coordinates") == 1
    assert "PartType0/Masses" not in reads
    # These rays are equally far from four cells everywhere.
    on_edges = cl.stats.sightlines(
        box, "Volume", weight="sum", positions=(lattice[::side, :2] + 0.5) * SIZE / side
    )
    np.testing.assert_allclose(on_edges.Volume, SIZE, rtol=1e-12)


def test_steps_along_a_ray_are_exact_and_add_up(clumpy):
    box, data = clumpy
    steps = cl.stats.sightlines(box, positions=RAYS[:4], bins=3).DM
    spans = zip(steps.distance_low.values, steps.distance_high.values, strict=True)
    expected = np.transpose([expected_dm(data, RAYS[:4], span=span) for span in spans])
    np.testing.assert_allclose(steps, expected, rtol=2e-6)
    whole = cl.stats.sightlines(box, positions=RAYS[:4]).DM
    np.testing.assert_allclose(steps.sum("distance"), whole, rtol=1e-12)


@pytest.mark.slow
def test_real_arepo_cells(shared_data, tmp_path):
    cl.ingest(shared_data / "arepo", tmp_path, fields=["tau"])
    for snapshot in (4, 11):
        box = cl.open_lake(tmp_path, cache=False).sel(run="CV_0", snapshot=snapshot).box()
        gas = box.particles("gas", ["Coordinates", "ElectronDensity", "Volume"])
        per_length = gas.ElectronDensity.values * 1e6 * box.h / box.a
        grid = (np.indices((160, 160)).reshape(2, -1).T + 0.5) * box.size / 160
        found = cl.stats.sightlines(box, positions=grid).DM
        some = slice(None, None, 2001)
        expected = nearest_cell_integrals(
            gas.Coordinates.values, per_length, grid[some], 2, box.size
        )
        np.testing.assert_allclose(found[some], expected, rtol=1e-6)
        assert found.mean() == pytest.approx(per_length @ gas.Volume.values / box.size**2, 3e-3)
