"""One synthetic lake for all baselines, and the line of scores that ends the run."""

import numpy as np
import pytest

import camels_lake as cl

_SCORES = pytest.StashKey[list]()


def pytest_unconfigure(config):
    if scores := config.stash.get(_SCORES, []):
        print("RMSE in Omega_m: " + "; ".join(scores))


@pytest.fixture(scope="session")
def score_line(pytestconfig):
    return pytestconfig.stash.setdefault(_SCORES, [])


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Small networks gain nothing from more, and crawl with them on a busy machine."""
    from threadpoolctl import threadpool_limits

    pytest.importorskip("torch").set_num_threads(1)
    with threadpool_limits(1):
        yield


def synthetic_lake(folder, runs, **options):
    cl.synthetic.write_archive(
        folder / "archive",
        runs=[f"SB35_{number}" for number in range(runs)],
        products=["snapshot", "subfind"],
        fields=["Masses", "Density", "InternalEnergy", "ElectronAbundance", "StarFormationRate"],
        pieces=1,
        twins=False,
        tracers=False,
        **options,
    )
    cl.ingest(folder / "archive", folder / "lake", progress=False)
    return folder / "lake"


@pytest.fixture(scope="session")
def large_boxes(tmp_path_factory):
    """Wide, so that their few particles have little cosmic variance."""
    return synthetic_lake(tmp_path_factory.mktemp("large"), 160, particles=16, box_size=150)


@pytest.fixture(scope="session")
def small_boxes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return synthetic_lake(folder, 24, particles=8, box_size=75, volume="L25n256")


@pytest.fixture(scope="session")
def toy():
    """Power laws whose height is sigma8 and whose slope is Omega0, with noise."""
    random, k = np.random.default_rng(0), np.geomspace(0.1, 10, 6)
    omega, sigma = random.uniform([0.1, 0.6], [0.5, 1], (200, 2)).T
    power = sigma[:, None] ** 2 * k ** -omega[:, None] * random.lognormal(0, 0.1, (200, 6))
    runs = [f"LH_{number}" for number in range(200)]
    return cl.learn.spectra_set_of_arrays(k, power, {"Omega0": omega, "sigma8": sigma}, runs=runs)
