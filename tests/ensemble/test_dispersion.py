"""The dispersion measure against redshift, against the analytic Macquart relation."""

import numpy as np
import pytest
from scipy.integrate import quad

import camels_lake as cl
from tests.helpers.handmade_snapshots import H
from tests.helpers.ray_references import PARSEC, PROTON, SIZE, gas_at
from tests.helpers.small_lakes import write_run

OMEGA_BARYON, ELECTRONS = 0.049, 1.16
MATTER = {"CV_0": 0.3, "CV_1": 0.45}
RAYS = [[6, 6], [19, 6]]  # one through each half of the box
CONTRAST = 0.2


@pytest.fixture(scope="module")
def rays(tmp_path_factory):
    """Rays through gas that is 20% above the mean density in one half, and below in the other."""
    root = tmp_path_factory.mktemp("macquart")
    densities = 2.77536627e-8 * OMEGA_BARYON * np.array([1 + CONTRAST, 1 - CONTRAST])
    data = gas_at([[*ray, 3] for ray in RAYS], Density=densities, ElectronAbundance=ELECTRONS)
    for run, matter in MATTER.items():
        for number, z in enumerate([2, 0.7, 0]):
            header = {"Omega0": matter, "OmegaLambda": 1 - matter}
            if (run, number) != ("CV_1", 0):
                write_run(root, data, run, number=number, a=1 / (1 + z), header=header)
    cl.ingest(root / "release", root / "lake")
    lake = cl.open_lake(root / "lake", cache=False)
    return lake.apply(cl.stats.sightlines, positions=RAYS, missing="nan")


def over_redshift(power, matter, z):
    return quad(lambda z: (1 + z) ** power / np.sqrt(matter * (1 + z) ** 3 + 1 - matter), 0, z)[0]


def test_the_mean_is_the_macquart_relation_and_variances_of_boxes_add(rays):
    lazy = cl.ensemble.macquart_relation(rays, z=[0, 0.3, 0.7, 1.5, 3])
    assert lazy.DM.chunks
    assert lazy.DM.dims == ("run", "z")
    relation = lazy.compute()
    hubble, light, newton = 1e7 * H / (1e6 * PARSEC), 2.99792458e10, 6.6743e-8
    scale = 3 * light * hubble * OMEGA_BARYON * 0.76 * ELECTRONS / (8 * np.pi * newton * PROTON)
    scale /= PARSEC
    for run, z in [("CV_0", 0.3), ("CV_0", 1.5), ("CV_1", 0.7)]:
        found = relation.sel(run=run, z=z)
        # The solar mass of the snapshots' unit is 3e-4 above the one in the critical density.
        assert pytest.approx(scale * over_redshift(1, MATTER[run], z), 5e-4) == found.DM
        variance = 2 * (CONTRAST * scale) ** 2 * SIZE / 2997.92 * over_redshift(2, MATTER[run], z)
        assert found.sigma_DM == pytest.approx(np.sqrt(variance), 5e-4)
        assert pytest.approx(float(np.sqrt(z) * found.sigma_DM / found.DM)) == found.F
    assert (relation.DM.sel(z=0) == 0).all()
    assert relation.DM.sel(z=[1.5, 3]).isnull().values.tolist() == [[False, True], [True, True]]
    assert cl.ensemble.bands(relation.DM).sizes["z"] == 5


def test_one_run_and_default_redshifts(rays):
    relation = cl.ensemble.macquart_relation(rays.DM.sel(run="CV_0"))
    assert (relation.DM.dims, float(relation.z[-1])) == (("z",), pytest.approx(2))
    assert relation.DM.notnull().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rays: rays.sel(snapshot=2), "two snapshots"),
        (lambda rays: rays.isel(sightline=[0]), "two rays"),
        (lambda rays: rays.sel(snapshot=[0, 1]), "starts at z = 0"),
        (lambda rays: rays.rename(DM="y"), "takes the result"),
        (lambda rays: rays.DM.values, "takes the result"),
    ],
)
def test_other_results_are_refused(rays, change, message):
    with pytest.raises(cl.LakeError, match=message):
        cl.ensemble.macquart_relation(change(rays))
