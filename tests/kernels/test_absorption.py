"""Absorption lines summed in Fourier space, against SciPy's Voigt profile."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

from camels_lake.kernels.sightlines.absorption import Absorbers, optical_depths
from tests.helpers.absorption_lines import DAMPING, line_profile

EXTENT = 2500.0  # km/s


def spectra(starts, depth, centre, width, doppler, pixels):
    """Return the kernel's optical depths for absorbers whose velocities are in km/s."""
    speeds = (np.asarray(values, float) / EXTENT for values in (centre, width, doppler))
    absorbers = Absorbers(np.array(starts), np.asarray(depth, float), *speeds)
    return optical_depths(absorbers, DAMPING / EXTENT, pixels)


@pytest.mark.parametrize(
    ("doppler", "width", "pixels"),
    [(13, 0, 2500), (13, 40, 2500), (0.5, 5, 101), (130, 3, 64), (2, 0, 2), (20, 10, 37)],
)
def test_one_line_is_right_from_its_core_to_its_far_wings(doppler, width, pixels):
    centre, velocities = 0.93 * EXTENT, (np.arange(pixels) + 0.5) * EXTENT / pixels
    found = spectra([0, 1], [1], [centre - 2 * EXTENT], [width], [doppler], pixels)[0]
    offsets = (velocities - centre + EXTENT / 2) % EXTENT - EXTENT / 2
    expected = EXTENT * line_profile(offsets, doppler, width)
    before_the_wings_meet = abs(offsets) < EXTENT / 2 - 3 * doppler - width
    assert_allclose(found[before_the_wings_meet], expected[before_the_wings_meet], rtol=2e-5)


def test_rays_are_the_sums_of_their_own_lines():
    rng, starts = np.random.default_rng(0), [0, 0, 37, 38, 38, 54]
    lines = 10 ** rng.uniform(-6, 6, 54), *rng.uniform(0, [EXTENT, 30], (54, 2)).T
    lines = *lines, 10 ** rng.uniform(0, 3, 54)
    singles = spectra(np.arange(55), *lines, 300)
    expected = [singles[first:stop].sum(axis=0) for first, stop in pairwise(starts)]
    assert_allclose(spectra(starts, *lines, 300), expected, rtol=5e-5)
