"""A planted moving cloud, uniform sheets, and plain references for beams, angles and stacks."""

import functools

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.interpolate import CubicSpline
from scipy.special import i0e

from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import BOX, COSMOLOGY, A, H
from tests.helpers.reference_statistics import KILOPARSEC, PROTON, SUN, THOMSON
from tests.helpers.small_lakes import VOLUME, ingest_and_open, write_run

LIGHT = 299_792.458
CLOUD_AT = np.array([24_999.5, 0.25, 12_000.0])  # across two faces of the box
CLOUD_VELOCITY = np.array([300.0, -500.0, 120.0])  # peculiar km/s
CLOUD_MASS, ELECTRONS = 100.0, 1.15
OTHER_OMEGA = 0.45  # of the run CV_2


def arcminute(z, matter=0.3, vacuum=None):
    """Return the comoving Mpc/h that an arcminute spans at a redshift."""
    vacuum = 1 - matter if vacuum is None else vacuum
    curvature = 1 - matter - vacuum
    radial = quad(lambda x: (matter * x**3 + curvature * x**2 + vacuum) ** -0.5, 1, 1 + z)[0]
    transverse = radial * np.sinc(np.sqrt(-curvature + 0j) * radial / np.pi).real
    return LIGHT / 100 * transverse * np.radians(1 / 60)


@functools.cache
def _disc_profile(radius, beam):
    """Return a spline of a Gaussian's integral over a disc, by its distance from the centre."""
    variance, distances = beam**2 / (8 * np.log(2)), np.linspace(0, 12, 600)[:, None]
    nodes, weights = np.polynomial.legendre.leggauss(120)
    r = radius * (nodes + 1) / 2
    rings = r * np.exp(-((r - distances) ** 2) / (2 * variance)) * i0e(r * distances / variance)
    return CubicSpline(distances[:, 0], rings @ weights * radius / (2 * variance))


def blurred_disc(distances, radius, beam):
    """Return the share of a point at each distance that a beam spreads into a disc."""
    return _disc_profile(radius, beam)(distances) if beam else 1.0 * (distances <= radius)


def cloud_tau():
    """Return the cloud's optical depth, integrated over its area in (comoving Mpc/h)^2."""
    electrons = ELECTRONS * 0.76 * CLOUD_MASS * 1e10 * SUN / H / PROTON
    return THOMSON * electrons / (1000 * KILOPARSEC * A / H) ** 2


def plain_stack(table, speeds, v_rms=None):
    """Return the stacks of y and kSZ and their errors, by leaving out each row in turn."""
    v_rms, count = v_rms or np.sqrt(np.mean(speeds**2)), len(speeds)
    y, ksz = table.y.values.astype(float), table.kSZ.values.astype(float)

    def weighted(rows):
        return -v_rms * np.tensordot(speeds[rows], ksz[rows], 1) / (speeds[rows] ** 2).sum()

    others = [weighted(np.arange(count) != row) for row in range(count)]
    return {
        "y": y.mean(axis=0),
        "y_error": y.std(axis=0, ddof=1) / np.sqrt(count),
        "kSZ": weighted(slice(None)),
        "kSZ_error": np.std(others, axis=0) * np.sqrt(count - 1),
        "v_rms": v_rms,
    }


def _write_gas(root, run, positions, **header):
    """Write a run whose gas is at these positions and moves as one, with a halo in the cloud."""
    count = len(positions)
    constants = {"Masses": CLOUD_MASS / count, "Density": 1e-6, "InternalEnergy": 1e5}
    constants |= {"ElectronAbundance": ELECTRONS, "StarFormationRate": 0}
    gas = {name: np.full(count, value, "f4") for name, value in constants.items()}
    gas["Velocities"] = np.tile(CLOUD_VELOCITY / np.sqrt(A), (count, 1)).astype("f4")
    write_run(root, {"PartType0": gas | {"Coordinates": positions % BOX}}, run, header=header)
    groups = {
        "GroupPos": [CLOUD_AT, [5000, 7777, 3210]],
        "GroupVel": [CLOUD_VELOCITY * A, [10, 20, 30]],
        "Group_M_Crit200": [1e4, 1],
        "Group_R_Crit200": [800, 50],
    }
    groups = {name: np.array(values, "f4") for name, values in groups.items()}
    folder = product_folder(root / "release", "FOF_Subfind", run, volume=VOLUME)
    groups["GroupLenType"] = np.zeros((2, 6), "i4")
    write_catalog(folder, {"Group": groups}, header=header)


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """A lake at z = 1. CV_0 has a tiny cloud, CV_1 sheets, and CV_2 the cloud at another Omega0."""
    return _planted(tmp_path_factory.getbasetemp() / "moving-gas")


@functools.cache  # or each module that imports the fixture would ingest again
def _planted(root):
    """Write and ingest the planted runs, and return their lake."""
    assert COSMOLOGY["Omega0"] != OTHER_OMEGA
    cloud = CLOUD_AT + np.random.default_rng(0).uniform(-1, 1, (100, 3))
    # Seen along any axis, this slanted sheet is the same square lattice.
    i, j = np.indices((150, 150)).reshape(2, -1)
    _write_gas(root, "CV_0", cloud)
    _write_gas(root, "CV_1", np.stack([i, j, i + j], axis=1) * (BOX / 150))
    _write_gas(root, "CV_2", cloud, Omega0=OTHER_OMEGA, OmegaLambda=1 - OTHER_OMEGA)
    return ingest_and_open(root)
