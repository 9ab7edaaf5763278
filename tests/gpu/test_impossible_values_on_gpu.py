"""Impossible positions and radii stay inside the GPU's arrays, and give the CPU's numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from camels_lake.kernels.backends import backend_of
from camels_lake.kernels.backends.interface import StoredPositions
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.kernels.imaging.footprints import PixelWindow, SmoothedParticles
from camels_lake.kernels.imaging.levels import GridLevel
from camels_lake.kernels.imaging.project import MAP_KERNELS, MapSlabs, Projector
from camels_lake.kernels.imaging.voxels import Voxelizer
from tests.helpers.impossible_particles import SIZE, impossible_particles

pytestmark = pytest.mark.usefixtures("any_gpu")

PARTICLES = impossible_particles()
WINDOW = PixelWindow(SIZE, (0.0, 0.0, 0.0), SIZE, 7)


def copied(array, empty=np.empty):
    copy = empty(array.shape, array.dtype)
    copy[:] = array
    return copy


def on_each_device(work):
    """Return `work(backend, blocks)` for the GPU and for the CPU."""
    block = LazyBlock(lambda empty: [copied(a, empty) for a in PARTICLES], SmoothedParticles._make)
    results = []
    for backend in map(backend_of, ("gpu", "cpu")):
        with backend.task():
            results.append(work(backend, backend.take_turn([block])))
    return results


@pytest.mark.parametrize("kernel", MAP_KERNELS)
def test_maps_keep_the_mass(kernel):
    projector = Projector(WINDOW, MapSlabs(WINDOW.origin, SIZE, 1), (2,), kernel, SIZE)
    for sums in on_each_device(lambda backend, blocks: backend.project(projector, blocks, 1, 1)):
        assert projector.image(sums[0, 0]).sum() == pytest.approx(len(PARTICLES.radii), rel=1e-5)


def test_grids_keep_the_mass():
    voxelizer, band = Voxelizer(WINDOW, "sphere", GridLevel(7)), slice(0, 7)
    for sums in on_each_device(lambda each, blocks: each.voxelize(voxelizer, blocks, band, 1)):
        assert sums[:-1, :-1, :-1].sum() == pytest.approx(len(PARTICLES.radii))


def test_radii_agree():
    def read(start, stop, empty=np.empty):
        return copied(PARTICLES.positions[start:stop], empty)

    stored = StoredPositions(SIZE, [0, len(PARTICLES.radii)], np.dtype(float), read, read)
    gpu, cpu = on_each_device(lambda each, _: each.radii_on_host(each.neighbour_radii(stored, 32)))
    assert_allclose(gpu, cpu, rtol=1e-6)
