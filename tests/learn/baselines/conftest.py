"""The synthetic data that the baselines' tests share, and the line of scores that ends the run."""

import numpy as np
import pytest

import camels_lake as cl

_SCORES = pytest.StashKey[list]()


def pytest_unconfigure(config):
    """Print the scores that the tests collected, as the last line of the run."""
    if scores := config.stash.get(_SCORES, []):
        print("RMSE in Omega_m: " + "; ".join(scores))


@pytest.fixture(scope="session")
def score_line(pytestconfig):
    """Return the list to which tests add their scores for the last line of the run."""
    return pytestconfig.stash.setdefault(_SCORES, [])


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Keep to one thread: with more, small networks gain nothing and crawl on a busy machine."""
    from threadpoolctl import threadpool_limits

    pytest.importorskip("torch").set_num_threads(1)
    with threadpool_limits(1):
        yield


def synthetic_lake(folder, runs, **options):
    """Write and ingest that many synthetic SB35 runs, and return the path of their lake."""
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
    """Return a lake of boxes so wide that their few particles have little cosmic variance."""
    return synthetic_lake(tmp_path_factory.mktemp("large"), 160, particles=16, box_size=150)


@pytest.fixture(scope="session")
def small_boxes(tmp_path_factory):
    """Return a lake of another volume, with boxes half as wide."""
    folder = tmp_path_factory.mktemp("small")
    return synthetic_lake(folder, 24, particles=8, box_size=75, volume="L25n256")


@pytest.fixture(scope="session")
def toy():
    """Return a set of noisy power laws, whose height is set by sigma8 and slope by Omega0."""
    rng, k = np.random.default_rng(0), np.geomspace(0.1, 10, 6)
    omega, sigma = rng.uniform([0.1, 0.6], [0.5, 1], (200, 2)).T
    power = sigma[:, None] ** 2 * k ** -omega[:, None] * rng.lognormal(0, 0.1, (200, 6))
    runs = [f"LH_{number}" for number in range(200)]
    return cl.learn.spectra_set_of_arrays(k, power, {"Omega0": omega, "sigma8": sigma}, runs=runs)
