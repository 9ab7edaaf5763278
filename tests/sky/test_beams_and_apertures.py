"""Beams and aperture photometry of ready-made maps and stamps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import camels_lake as cl
from camels_lake.errors import UsageError
from tests.helpers import halo_gas, moving_gas
from tests.helpers.moving_gas import CLOUD_AT, OTHER_OMEGA, arcminute
from tests.helpers.small_lakes import particle_reads

arepo, planted = halo_gas.arepo, moving_gas.planted

FIRST = {"top": 1, "by": "Group_M_Crit200"}
RADII = [1, 2.5]


@pytest.fixture(scope="module")
def stamps(planted):
    view = {"width": "12 * Group_R_Crit200", "pixels": 101, "kernel": "cic"}
    clouds = planted.sel(run=["CV_0", "CV_2"])
    return clouds.apply(cl.stats.stamps, fields=["y", "kSZ"], **view, **FIRST)


@pytest.fixture(scope="module")
def maps(planted):
    return planted.maps("y", pixels=250, slabs=1, kernel="cic", axis="z").y.compute()


def test_a_beam_has_its_width_in_each_runs_own_cosmology(stamps):
    with particle_reads() as reads:
        seen = cl.sky.apply_beam(cl.sky.apply_beam(stamps, 0.96), 1.28)
    assert not reads
    assert seen.y.beam_arcmin == pytest.approx(1.6)
    variances = (seen.y * (seen.u * seen.width) ** 2).sum(["u", "v"]) / seen.y.sum(["u", "v"])
    lengths = [1.6 * arcminute(1, matter) for matter in (0.3, OTHER_OMEGA)]
    assert_allclose(np.sqrt(8 * np.log(2) * variances), lengths, 3e-3)
    assert_allclose(seen.kSZ.sum(["u", "v"]), stamps.kSZ.sum(["u", "v"]), 1e-5)


def test_the_edge_of_a_stamp_is_blanked_and_no_ring_may_reach_it(stamps):
    seen = cl.sky.apply_beam(stamps.y[0], 1.6).compute()
    rim = int(np.ceil(4 * 1.6 / 2.35482 * arcminute(1) / (9.6 / 101)))
    assert seen.notnull().sum() == seen[rim:-rim, rim:-rim].notnull().sum() == (101 - 2 * rim) ** 2
    with pytest.raises(UsageError, match="as a beam leaves at its edge"):
        cl.sky.photometry(seen, 4)
    with pytest.raises(UsageError, match=r"reaches 8\.49 arcminutes.*ends at 7\.1"):
        cl.sky.photometry(stamps).compute()
    with pytest.raises(UsageError, match="only 101 along a side"):
        cl.sky.apply_beam(stamps, 5).compute()


def test_a_whole_map_wraps_around_and_a_cut_one_does_not(maps, planted):
    seen = cl.sky.apply_beam(maps, 1.6)
    assert_allclose(seen.sum(["u", "v"]), maps.sum(["u", "v"]), 1e-5)
    found = cl.sky.photometry(seen, RADII, center=CLOUD_AT[:2] / 1000).squeeze()
    expected = planted.apply(cl.stats.aperture_photometry, radii=RADII, **FIRST).y
    assert_allclose(found[::2], expected[::2], 0.02)
    assert cl.sky.apply_beam(maps.isel(u=slice(100)), 1.6).isel(u=0).isnull().all()


@pytest.mark.parametrize("center", [None, (0.037, 24.3)])
def test_a_uniform_image_filters_to_zero_exactly(maps, center):
    sheet = cl.sky.apply_beam(maps.sel(run="CV_0").astype(float) * 0 + 3, 1.6)
    discs = cl.sky.photometry(sheet, [0.01, 1, 7], compensated=False, center=center)
    assert_allclose(discs.squeeze(), 3 * np.pi * discs.theta**2, 1e-12)
    assert abs(cl.sky.photometry(sheet, [0.01, 1, 7], center=center)).max() < 1e-11


def test_fine_stamps_give_what_the_particles_do(arepo):
    box = arepo.sel(snapshot=8).box()
    view = {"fields": ["kSZ", "y"], "depth": 4, "rotation": "random", **FIRST}
    stamps = cl.stats.stamps(box, width=5, pixels=250, kernel="cic", **view)
    sky = {"observed_z": 0.6, "box": box}
    found = cl.sky.photometry(cl.sky.apply_beam(stamps, 1.2, **sky), RADII, **sky)
    expected = cl.stats.aperture_photometry(box, radii=RADII, beam=1.2, observed_z=0.6, **view)
    for name, values in expected.items():
        assert_allclose(found[name], values, 0, 3e-3 * abs(values).max().item())
        assert found[name].units == values.units == "arcmin^2"
    with pytest.raises(UsageError, match="pass it as box="):
        cl.sky.photometry(stamps)


def test_a_gap_stays_a_gap(maps):
    gappy = maps.where(maps.run != "CV_1").assign_coords(redshift=("run", [1, np.nan, 1]))
    found = cl.sky.photometry(cl.sky.apply_beam(gappy, 1.6), 1)
    assert found.isnull().values.ravel().tolist() == [False, True, False]


def test_what_would_give_a_wrong_number_is_refused(maps, planted):
    seen = cl.sky.apply_beam(maps, 1.6, observed_z=0.5)
    for images, options, message in [
        (seen, {}, "the same observed_z"),
        (maps.assign_attrs(per="Masses"), {}, "is a mean by Masses"),
        (maps.values, {}, "a result of maps or stamps"),
        (maps.isel(u=slice(None, None, 2)), {}, "equal steps"),
        (maps.assign_coords(redshift=0.0), {}, "observed_z=0.5"),
        (maps, {"box": planted.sel(run="CV_0").box()}, "not all of"),
        (maps, {"center": (1, 2, 3)}, "two numbers"),
        (maps, {"radii": 14}, "an image ends at"),
    ]:
        with pytest.raises(UsageError, match=message):
            cl.sky.photometry(images, **options)
