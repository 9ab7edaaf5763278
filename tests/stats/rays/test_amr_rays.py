"""Rays through the cubes of Ramses, against sums over a mesh of the finest cells."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import camels_lake as cl
from tests.helpers.absorption_lines import STRENGTH
from tests.helpers.handmade_snapshots import BOX
from tests.helpers.ray_references import SIZE, electron_density, gas_at, to_dm
from tests.helpers.small_lakes import single_box_lake

FINEST = 32
OCTANTS = np.indices((2, 2, 2)).reshape(3, -1).T


@pytest.fixture(scope="module")
def octree(tmp_path_factory):
    """Three levels of cells of about equal mass, and their electrons on the finest mesh."""
    rng = np.random.default_rng(0)
    corners, sides = 4 * np.indices((8, 8, 8)).reshape(3, -1).T, np.full(512, 4)
    for side in (2, 1):
        split = (sides == 2 * side) & (rng.random(len(sides)) < 0.15)
        children = (corners[split, None] + side * OCTANTS).reshape(-1, 3)
        corners = np.concatenate([corners[~split], children])
        sides = np.append(sides[~split], np.full(len(children), side))
    masses, centers = rng.uniform(1, 2, len(sides)), (corners + sides[:, None] / 2) * SIZE / FINEST
    density = masses / (sides * BOX / FINEST) ** 3
    data = gas_at(centers, Masses=masses, Density=density, AMR_level=5 - np.log2(sides))
    gas = data["PartType0"]
    gas["Coordinates"] = np.nextafter(
        gas["Coordinates"].astype("f4"), rng.choice([0, BOX], (len(sides), 3)).astype("f4")
    )
    gas["Velocities"] = np.zeros((len(sides), 3), "f4")
    del gas["StarFormationRate"]
    electrons = electron_density(gas | {"StarFormationRate": 0})
    mesh = np.zeros((FINEST,) * 3)
    for corner, side, value in zip(corners, sides, electrons, strict=True):
        mesh[tuple(slice(low, low + side) for low in corner)] = value
    return single_box_lake(tmp_path_factory.mktemp("octree"), data).box(), mesh


@pytest.mark.parametrize(("axis", "offset"), [(0, 0.0), (1, 0.5), (2, 0.99)])
def test_each_step_has_the_electrons_of_its_cube_even_along_faces(octree, axis, offset):
    box, mesh = octree
    rays = (np.indices((FINEST, FINEST)).reshape(2, -1).T + offset) * SIZE / FINEST
    found = cl.stats.sightlines(box, positions=rays, axis="xyz"[axis], bins=FINEST)
    turned = mesh.transpose(np.roll([0, 1, 2], -1 - axis)).reshape(-1, FINEST)
    assert found.kernel == "amr"
    assert_allclose(found.DM, to_dm(turned * SIZE / FINEST), rtol=2e-6)


def test_voronoi_cells_would_give_too_many_electrons(octree):
    box, mesh = octree
    found = cl.stats.sightlines(box, count=2000, kernel="voronoi").DM.mean()
    assert found / to_dm(mesh.mean() * SIZE) > 1.3


def test_a_spectrum_has_the_column_of_its_cubes(octree):
    box, _ = octree
    tau = cl.stats.lyman_alpha(box, count=5)
    column = cl.stats.sightlines(box, "N_HI", count=5).N_HI
    assert_allclose(tau.sum("velocity") * 2 * tau.velocity[0], STRENGTH * column, rtol=1e-3)
