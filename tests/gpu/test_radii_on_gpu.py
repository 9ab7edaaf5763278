"""The GPU's tree and search give exactly the radii that comparing all pairs does."""

import numpy as np
import pytest
from scipy.spatial import cKDTree

import camels_lake as cl
from camels_lake.kernels import blocks
from camels_lake.kernels.gpu import radii, scheduling, tree

SIZE, SLABS = 7.25, 16


def clumps(random):
    """Return three clumps: two across faces of the box, and one within a cell of the curve."""
    shapes = [((0, 0, 0), 0.05), ((3, 7.25, 1), 1e-3), ((5, 5, 5), 1e-7)]
    parts = [random.normal(centre, width, (400, 3)) % SIZE for centre, width in shapes]
    return np.concatenate([*parts, random.uniform(0, SIZE, (70, 3))])


LAYOUTS = {
    "uniform": lambda random: random.uniform(0, SIZE, (2049, 3)),
    "clumps": clumps,
    "outside": lambda random: random.uniform(-2 * SIZE, 3 * SIZE, (900, 3)),
    "lattice": lambda _: np.indices((9, 9, 9)).reshape(3, -1).T * (SIZE / 8),
    "duplicates": lambda random: random.uniform(0, SIZE, (30, 3)).repeat(np.arange(15, 45), 0),
    "one point": lambda _: np.full((300, 3), 2.5),
    "a line": lambda random: random.uniform(0, SIZE, (500, 1)) * [1, 0, 0],
    **{
        f"{count} particles": lambda random, count=count: random.uniform(0, SIZE, (count, 3))
        for count in (1, 2, 8, 9, 31, 32, 33, 65)
    },
}


def in_slabs(points):
    """Return the points sorted into slabs along x, and a `HostPositions` that reads them."""
    slabs = (points[:, 0].astype(float) / SIZE % 1 * SLABS).astype(int) % SLABS
    points = points[np.argsort(slabs, kind="stable")]

    def read(start, stop, empty):
        rows = empty((stop - start, 3), points.dtype)
        rows[:] = points[start:stop]
        return rows

    offsets = np.cumsum([0, *np.bincount(slabs, minlength=SLABS)]).tolist()
    return points, radii.HostPositions(SIZE, offsets, points.dtype, read)


def reference(points):
    """Return the distances to the 32nd neighbour by SciPy's periodic k-d tree, as float32."""
    wrapped = points.astype(float) % SIZE % SIZE
    k = min(32, len(points))
    return cKDTree(wrapped, boxsize=SIZE).query(wrapped, [k])[0][:, 0].astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_radii_equal_scipys_whole_and_in_slabs(any_gpu, monkeypatch, layout, dtype):
    points, positions = in_slabs(LAYOUTS[layout](np.random.default_rng(1)).astype(dtype))
    monkeypatch.setitem(blocks.ROWS_PER_BLOCK, "gpu", 300)
    with scheduling.task():
        resident = radii.neighbour_radii(positions, 32)
        assert np.array_equal(resident.positions.get(), points)
        assert np.array_equal(resident.radii.get(), reference(points))
        if len(points) >= 300:
            monkeypatch.setattr(scheduling, "available_bytes", lambda: 60 * len(points))
            assert np.array_equal(radii.neighbour_radii(positions, 32), reference(points))


def test_the_curve_steps_from_each_cell_to_one_beside_it(any_gpu):
    cells = np.indices((16, 16, 16)).reshape(3, -1).T
    with scheduling.task():
        scheduling.take_turn()
        order = tree.curve_order(tree.cupy.asarray((cells + 0.5) * SIZE / 16), SIZE).get()
    assert (abs(np.diff(cells[order], axis=0)).sum(axis=1) == 1).all()


def test_a_slab_is_compared_only_with_those_that_it_can_reach(simulated_gpu):
    points, positions = in_slabs(np.random.default_rng(2).uniform(0, SIZE, (30_000, 3)))
    simulated_gpu.capacity = 1_200_000
    with scheduling.task():
        assert np.array_equal(radii.neighbour_radii(positions, 32), reference(points))
    assert 3 <= simulated_gpu.uploaded / points.nbytes <= 5  # of eight slabs


@pytest.mark.parametrize("count", [4096, 4097])
def test_a_whole_species_takes_no_more_memory_than_is_counted(simulated_gpu, count):
    _, positions = in_slabs(np.random.default_rng(3).uniform(0, SIZE, (count, 3)))
    with scheduling.task():
        radii.neighbour_radii(positions, 32)
    assert 0.8 < simulated_gpu.peak / (count * radii._WHOLE_BYTES) <= 1


def test_a_full_gpu_is_a_clear_error(lake, simulated_gpu):
    lake.box().radii("bh", device="gpu")
    simulated_gpu.capacity = 5000
    with pytest.raises(cl.ResourceError, match="too little for radii"):
        lake.box().radii("dm", device="gpu")


@pytest.mark.parametrize("query", ["maps", "grids"])
def test_positions_are_read_once_and_the_radii_reach_the_cache(
    lake_path, lake, any_gpu, tmp_path, positions_read, query
):
    caching = cl.open_lake(lake_path, cache=tmp_path).sel(run="SB35_3", snapshot=61)
    getattr(caching, query)("Mcdm", device="gpu").compute()
    cached = caching.box().radii("dm", device="cpu")
    assert sum(positions_read) == 20**3
    assert np.array_equal(cached, lake.box().radii("dm", device="cpu"))
    on_both = [
        getattr(caching, query)("Mcdm", 9, device="gpu"),
        getattr(lake, query)("Mcdm", 9, device="cpu"),
    ]
    np.testing.assert_allclose(*(result.Mcdm for result in on_both), rtol=2e-5)


@pytest.mark.parametrize("lacking", ["room to stay", "room for a whole species"])
def test_maps_are_the_same_on_a_small_gpu(lake, any_gpu, monkeypatch, positions_read, lacking):
    expected = lake.maps("Mcdm", device="gpu").compute()
    positions_read.clear()
    monkeypatch.setattr(
        scheduling, "available_bytes", lambda: 10**6 if lacking == "room to stay" else 500_000
    )
    np.testing.assert_allclose(lake.maps("Mcdm", device="gpu").Mcdm, expected.Mcdm, rtol=1e-6)
    assert sum(positions_read) == 2 * 20**3 or lacking != "room to stay"
