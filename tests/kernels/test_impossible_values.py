"""No position, radius, centre or weight makes a kernel leave its arrays, or never finish."""

from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import cKDTree

import camels_lake as cl
from camels_lake.kernels.imaging.footprints import PixelWindow
from camels_lake.kernels.imaging.levels import plan_levels
from camels_lake.kernels.imaging.project import MAP_KERNELS, MapSlabs, Projector
from camels_lake.kernels.imaging.voxels import GRID_KERNELS, Voxelizer
from camels_lake.kernels.reductions.gas_sums import add_ionisation_sums
from camels_lake.kernels.reductions.shells import NO_LINE_OF_SIGHT, rows_in_shells, shell_guesses
from camels_lake.kernels.spatial.cells import cell_grid_shape, scatter_rows
from camels_lake.kernels.spatial.radii import SlabPositions, neighbour_radii
from camels_lake.kernels.spectra.paint import MeshPainter, WeightedPoints
from camels_lake.kernels.spectra.spectrum import SpectrumEstimator, SpectrumLayout, measure_power
from tests.helpers.halo_gas import isothermal_gas, write_galaxy_cluster
from tests.helpers.handmade_snapshots import random_particles
from tests.helpers.impossible_particles import (
    IMPOSSIBLE,
    SIZE,
    impossible_particles,
    with_coordinates,
)
from tests.helpers.small_lakes import ingest_and_open, single_box_lake


@pytest.mark.parametrize("pixels", [1, 23])
@pytest.mark.parametrize("kernel", MAP_KERNELS)
def test_a_map_keeps_the_mass_of_impossible_particles(kernel, pixels):
    corner, particles = (0.0, 0.0, 0.0), impossible_particles()
    window = PixelWindow(SIZE, corner, SIZE, pixels)
    projector = Projector(window, MapSlabs(corner, SIZE, 1), (0, 1, 2), kernel, SIZE)
    projector.add(particles, sums := np.zeros(projector.sums_shape(1)))
    masses = [projector.image(along_axis[0]).sum() for along_axis in sums]
    assert_allclose(masses, len(particles.radii), rtol=1e-5)


@pytest.mark.parametrize("pixels", [1, 9])
@pytest.mark.parametrize("kernel", GRID_KERNELS)
def test_a_grid_keeps_the_mass_of_impossible_particles(kernel, pixels):
    window, particles = PixelWindow(SIZE, (0.0, 0.0, 0.0), SIZE, pixels), impossible_particles()
    voxelizer = Voxelizer(window, kernel, plan_levels(window, kernel, 0)[0])
    voxelizer.add(particles, 0, sums := np.zeros(voxelizer.sums_shape(pixels, 1)))
    assert sums[:-1, :-1, :-1].sum() == pytest.approx(len(particles.radii))


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_a_mesh_keeps_the_mass_of_impossible_particles(order):
    painter, positions = MeshPainter(6, order, 1, 0.5), with_coordinates(IMPOSSIBLE)
    planes, [stretch] = np.zeros(painter._scratch_shape), painter.stretches
    painter._deposit(WeightedPoints(positions, np.ones(1, "f4")), SIZE, stretch.first_plane, planes)
    assert planes.sum() == pytest.approx(len(positions))


def test_far_positions_have_the_radii_of_where_they_are_stored():
    positions = with_coordinates(IMPOSSIBLE, 2000)
    radii = neighbour_radii(SlabPositions(SIZE, [0, 2000], lambda a, b: positions[a:b]), 32)
    with np.errstate(invalid="ignore"):
        wrapped = np.nan_to_num(positions * (1 / SIZE) % 1) * SIZE
    assert_allclose(radii, cKDTree(wrapped, boxsize=SIZE).query(wrapped, [32])[0][:, 0], rtol=1e-6)


@pytest.mark.parametrize("edges", [2, 3, 4, 41])
def test_an_infinite_distance_is_in_no_shell(edges):
    positions = np.array([[1e200, 0, 0], [np.inf, 0, 0], [np.nan, 0, 0], [1, 0, 0], [0, 0, 0]])
    radii = np.linspace(0, 1, edges)
    bins = np.zeros(3), radii, shell_guesses(tuple(radii)), NO_LINE_OF_SIGHT, np.inf, np.inf
    rows, shells = rows_in_shells(np.array([[0, 5]]), positions, 1.0, 1e300, *bins)
    assert (rows.tolist(), shells.tolist()) == ([3, 4], [edges - 2, 0])


def test_nan_in_a_cell_that_is_not_counted_spoils_nothing():
    sums, mass, abundance = np.zeros(7), np.array([2, 3], "f4"), np.array([0.25, np.nan], "f4")
    add_ionisation_sums(sums, mass, 2 * mass, abundance, abundance, np.array([True, False]))
    assert_array_equal(sums, [5, 10, 2, 4, 1.5, 3, 0.5])


def test_no_rows():
    assert cell_grid_shape(0) == cell_grid_shape(1)
    scatter_rows(np.empty((0, 3)), np.empty(0, "u4"), out := np.ones((2, 3)))
    assert (out == 1).all()


def test_a_ready_made_mesh_is_not_interlaced():
    with pytest.raises(ValueError, match="interlaced"):
        measure_power([np.ones((4, 4, 4))], SpectrumEstimator(4, 2, True), SpectrumLayout(3, 1, 0))


@pytest.mark.parametrize("coordinate", [np.nan, np.inf, 1e30])
def test_a_halo_at_an_impossible_position_is_named(tmp_path, coordinate):
    write_galaxy_cluster(tmp_path, isothermal_gas(100), center=[1, coordinate, 1])
    with suppress(cl.IngestError):  # the halos get no members, but the catalog stays in the lake
        cl.ingest(tmp_path / "release", tmp_path / "lake")
    box = cl.open_lake(tmp_path / "lake").box()
    for query in (
        lambda: box.particles("gas", halo=0, radius=1),
        lambda: cl.stats.profiles(box),
        lambda: cl.stats.stamps(box, "Mgas", kernel="cic"),
    ):
        with pytest.raises(cl.SourceError, match="GroupPos of ID 0"):
            query()


@pytest.mark.parametrize("kernel", ["sphere", "spline"])
def test_a_length_within_rounding_of_zero_is_zero(tmp_path, kernel):
    write_galaxy_cluster(tmp_path, isothermal_gas(100))
    box = ingest_and_open(tmp_path).box()
    for multiple in ("1e-17", "1e-310"):
        width = f"{multiple} * Group_R_Crit200"
        assert cl.stats.stamps(box, "Mgas", width=width, kernel=kernel).Mgas.isnull().all()


def test_a_field_of_any_float_type_is_summed(tmp_path):
    gas = isothermal_gas(100)
    gas["PartType0"]["Half"] = np.full(100, 0.5, "f2")
    write_galaxy_cluster(tmp_path, gas)
    box = ingest_and_open(tmp_path).box()
    assert cl.stats.aperture_sum(box, "Half", radius=3).total.values.tolist() == [50, 0]


def test_the_spectrum_of_stars_that_are_mostly_winds_of_one_mass(tmp_path):
    data = random_particles(dm=8, stars=40)
    del data["PartType4"]["Masses"]
    data["PartType4"]["GFM_StellarFormationTime"][1:] = -1
    header = {"MassTable": np.array([0, 0.01, 0, 0, 0.002, 0])}
    power = single_box_lake(tmp_path, data, header=header).power_spectrum(
        "stars", 4, window="ngp", wind=False
    )
    assert power[0] >= 25**3 == pytest.approx(float(power.shot_noise))


@pytest.mark.parametrize("factor", [1e-70, 1e50])
def test_a_spectrum_does_not_depend_on_the_unit_of_its_weight(tmp_path, factor):
    data = random_particles(gas=300)
    data["PartType0"]["Luminosity"] = factor * data["PartType0"]["Masses"].astype(float)
    lake = single_box_lake(tmp_path, data)
    expected = lake.power_spectrum("gas", 6)
    assert_allclose(lake.power_spectrum("gas", 6, weight="Luminosity"), expected, rtol=1e-5)
