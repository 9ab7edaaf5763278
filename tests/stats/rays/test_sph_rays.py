"""Rays through SPH kernels, against the direct sum, and each code's own kernel."""

from unittest import mock

import h5py
import numpy as np
import pytest

import camels_lake as cl
from camels_lake.kernels import blocks
from camels_lake.kernels.sightlines.sph_kernels import SPH_KERNELS
from camels_lake.stats.rays import search, tracing
from tests.helpers import ray_references as references
from tests.helpers.ray_references import SIZE, electron_density, gas_at, kernel_integrals, to_dm
from tests.helpers.small_lakes import single_box_lake, write_run

pytestmark = pytest.mark.slow
RAYS = np.array([[0, 0], [24.9, 12], [5, 6]])


def sph_gas(count=150):
    """Return gas whose kernels range from a small part of the box to more than half of it."""
    rng = np.random.default_rng(1)
    radii = np.append(rng.uniform(1500, 6000, count - 2), [14_000, 20_000])
    return gas_at(rng.uniform(0, SIZE, (count, 3)), SmoothingLength=radii)


def direct_dm(data, kernel, axis, edges):
    gas = {name: values.astype(float) for name, values in data["PartType0"].items()}
    electrons = electron_density(gas) * gas["Masses"] / gas["Density"] / 1e9
    lengths = gas["Coordinates"] / 1e3, gas["SmoothingLength"] / 1e3
    return to_dm(kernel_integrals(*lengths, electrons, kernel, RAYS, axis, edges))


@pytest.mark.parametrize(
    ("suite", "axis", "name", "kernel"),
    [
        ("SIMBA", 0, "cubic", references.cubic_spline),
        ("SIMBA", 1, "cubic", references.cubic_spline),
        ("Astrid", 2, "quintic", references.quintic_spline),
    ],
)
def test_rays_and_their_steps_are_the_direct_sum(tmp_path, suite, axis, name, kernel):
    data = sph_gas()
    write_run(tmp_path, data, suite=suite)
    cl.ingest(tmp_path / "release", tmp_path / "lake")
    box = cl.open_lake(tmp_path / "lake", suite=suite).box()
    expected = direct_dm(data, kernel, axis, np.linspace(0, SIZE, 11))
    with (
        mock.patch.dict(blocks.ROWS_PER_BLOCK, cpu=16),
        mock.patch.object(search, "_CHUNK_ROWS", 1),
        mock.patch.object(tracing, "SEGMENTS_PER_BATCH", 20),
    ):
        whole = cl.stats.sightlines(box, positions=RAYS, axis="xyz"[axis])
    steps = cl.stats.sightlines(box, positions=RAYS, axis="xyz"[axis], bins=10).DM
    assert whole.kernel == name
    np.testing.assert_allclose(whole.DM, expected.sum(axis=1), rtol=1e-5)
    np.testing.assert_allclose(steps, expected, rtol=0, atol=1e-4 * expected.max())
    np.testing.assert_allclose(steps.sum("distance"), whole.DM, rtol=1e-12)


@pytest.mark.parametrize("kernel", SPH_KERNELS)
def test_the_mean_is_the_electrons_of_the_box(tmp_path, kernel):
    data = sph_gas(20)
    gas, grid = data["PartType0"], np.indices((96, 96)).reshape(2, -1).T * SIZE / 96
    gas["Masses"] = gas["Density"] * gas["SmoothingLength"] ** 3  # which sets a top hat's radius
    found = cl.stats.sightlines(
        single_box_lake(tmp_path, data).box(), positions=grid, kernel=kernel
    )
    electrons = electron_density(gas) @ (gas["Masses"] / gas["Density"]) / 1e9
    assert found.DM.mean() == pytest.approx(to_dm(electrons / SIZE**2), 1e-4)


@pytest.mark.parametrize("name", SPH_KERNELS)
def test_the_support_of_a_kernel_is_that_of_twice_its_standard_deviation(name):
    r = (np.arange(10_000) + 0.5) / 10_000
    sigma = np.sqrt(np.average(r**2, weights=r**2 * SPH_KERNELS[name].shape(r)) / 3)
    assert SPH_KERNELS[name].support == pytest.approx(1 / (2 * sigma), 2e-6)


def test_swift_states_its_kernel_and_a_smaller_smoothing_length(shared_data, tmp_path):
    cl.ingest(shared_data / "swift", tmp_path)
    box = cl.open_lake(tmp_path, suite="Swift-EAGLE").sel(run="CV_0", snapshot=60).box()
    with h5py.File(next((shared_data / "swift").rglob("snapshot_060.hdf5"))) as file:
        gas, h = file["PartType0"], file["Cosmology"].attrs["h"][0]
        radii = gas["SmoothingLengths"][:] * file["HydroScheme"].attrs["Kernel gamma"][0] * h
        particles = gas["Coordinates"][:] * h, radii.astype(float), gas["Masses"][:] * 1e10 * h
    edges = np.linspace(0, box.size, 11)
    expected = kernel_integrals(*particles, references.wendland_c2, RAYS, 2, edges, box.size)
    found = cl.stats.sightlines(box, "Mgas", positions=RAYS)
    assert found.kernel == "wendland_c2"
    np.testing.assert_allclose(found.Mgas, expected.sum(axis=1), rtol=1e-4)


@pytest.mark.parametrize(
    ("fields", "option", "kernel"),
    [({}, "voronoi", "voronoi"), ({"AMR_level": 9}, None, "amr"), ({}, "quartic", "quartic")],
)
def test_ramses_has_cells_and_a_user_may_choose(tmp_path, fields, option, kernel):
    data = gas_at(np.ones((1, 3)), SmoothingLength=1e3, **fields)
    found = cl.stats.sightlines(
        single_box_lake(tmp_path, data).box(), positions=[9, 9], kernel=option
    )
    assert found.kernel == kernel
    assert (
        pytest.approx(
            to_dm(electron_density(data["PartType0"]) * SIZE) * (kernel == "voronoi"), 1e-6
        )
        == found.DM
    )


@pytest.mark.parametrize("radius", [0, np.nan, 1e9])
def test_impossible_smoothing_lengths_are_refused(tmp_path, radius):
    box = single_box_lake(tmp_path, gas_at(np.ones((1, 3)), SmoothingLength=radius)).box()
    with pytest.raises(cl.LakeError, match="smoothing lengths"):
        cl.stats.sightlines(box)


def test_rays_through_a_halo_come_in_smaller_batches(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    positions = np.concatenate([rng.uniform(0, SIZE, (4000, 3)), rng.normal(5, 0.01, (1000, 3))])
    box = single_box_lake(tmp_path, gas_at(positions, SmoothingLength=1000)).box()
    monkeypatch.setattr(tracing, "SEGMENTS_PER_BATCH", 5000)
    rays = tracing.RayTracer(box, [], None).trace(rng.normal(5, 0.01, (100, 2)), 2)
    sizes = [len(segments.rows) for segments, _ in rays]
    assert sum(sizes) > 100_000
    assert max(sizes) < 15_000
