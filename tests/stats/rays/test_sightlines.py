"""The fields of sightlines, rays about halos, and what is refused."""

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.handmade_snapshots import A, H
from tests.helpers.ray_references import (
    PARSEC,
    SIZE,
    electron_density,
    gas_at,
    hydrogen_density,
    nearest_cell_integrals,
    to_dm,
)
from tests.helpers.small_lakes import (
    VOLUME,
    dark_matter,
    particle_reads,
    single_box_lake,
    write_run,
)

POSITIONS = np.random.default_rng(0).uniform(0, SIZE, (400, 3))
GAS = gas_at(POSITIONS)["PartType0"]
HALOS = random_halos(3)
HALOS["Group"]["GroupPos"][0] = 100, 24_900, 300
HALOS["Group"]["Group_R_Crit200"][:] = 900, 500, 0


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("rays")
    write_catalog(product_folder(root / "release", "FOF_Subfind", volume=VOLUME), HALOS)
    return single_box_lake(root, {"PartType0": GAS}, cache=root / "cache")


def test_each_field_has_its_physical_value(lake):
    rays, to_cm = [[3, 4]], 1e6 * PARSEC * A / H
    kelvin = 2 / 3 * 1e10 * GAS["InternalEnergy"].astype(float) * 1.67262178e-24 / 1.38065e-16
    kelvin *= (1 + 4 * 0.0789) / (1.0789 + GAS["ElectronAbundance"])
    electrons, density = electron_density(GAS), GAS["Density"].astype(float)
    neutral = hydrogen_density(GAS) * GAS["NeutralHydrogenAbundance"]
    values = np.transpose(
        [electrons, neutral, electrons * kelvin, density, density * kelvin, kelvin]
    )
    n_e, n_hi, pressure, mass, heat, warmth = nearest_cell_integrals(POSITIONS, values, rays, 2)[0]
    expected = {
        "N_e": n_e * to_cm,
        "N_HI": n_hi * to_cm,
        "tau": 6.6524587e-25 * n_e * to_cm,
        "y": 6.6524587e-25 * 1.38065e-16 / 8.1871058e-7 * pressure * to_cm,
        "Mgas": mass * 1e19,
        "T": heat / mass,
        "Temperature": warmth / SIZE,
    }
    found = cl.stats.sightlines(lake.box(), list(expected), positions=rays, weight="Volume")
    for name, value in expected.items():
        assert found[name].item() == pytest.approx(value, rel=1e-5, abs=0), name
    integral = cl.stats.sightlines(lake.box(), "Temperature*Volume", positions=rays, weight="sum")
    assert integral["Temperature*Volume"].item() == pytest.approx(warmth, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 2])
def test_rays_about_halos_lie_on_rings_and_can_stop_there(lake, axis):
    about = {"impact": [0, 2], "scale": "Group_R_Crit200", "count": 3, "axis": "xyz"[axis]}
    host = lake.apply(cl.stats.sightlines, **about, depth="8 * Group_R_Crit200", stop_at_halo=True)
    host, whole = host.DM.compute(), cl.stats.sightlines(lake.box(), **about).DM
    assert host.dims == ("row", "impact", "sightline")
    assert host.impact.units == "R200c"
    assert host[2].isnull().all() and whole[2].isnull().all()
    for halo, radius in enumerate([0.9, 0.5]):
        *uv, w = np.roll(HALOS["Group"]["GroupPos"][halo].astype(float) / 1e3, -1 - axis)
        rays = np.stack([host.u[halo], host.v[halo]], axis=-1)
        offsets = (rays - uv + SIZE / 2) % SIZE - SIZE / 2
        np.testing.assert_allclose(np.hypot(*offsets.T), [[0, 2 * radius]] * 3, atol=1e-9)
        np.testing.assert_allclose(offsets.sum(axis=1), 0, atol=1e-9)
        for found, span in ((host, (w - 4 * radius, w)), (whole, None)):
            integrals = nearest_cell_integrals(
                POSITIONS, electron_density(GAS), rays[1], axis, span=span
            )
            np.testing.assert_allclose(found[halo, 1], to_dm(integrals), rtol=2e-6)


def test_steps_about_a_halo_run_from_the_observer_to_beyond_it(lake):
    about = {"impact": 0.3, "top": 2, "by": "GroupMass"}
    steps = cl.stats.sightlines(lake.box(), **about, bins=4).DM
    host = cl.stats.sightlines(lake.box(), **about, stop_at_halo=True).DM
    np.testing.assert_allclose(steps.distance_low, [-12.5, -6.25, 0, 6.25])
    np.testing.assert_allclose(steps.sel(distance=slice(0)).sum("distance"), host, rtol=1e-12)
    assert dict(host.sizes) == {"row": 2, "impact": 1, "sightline": 8}
    nothing = lake.apply(cl.stats.sightlines, impact=1, where="GroupMass > 1e20").compute()
    assert nothing.sizes["row"] == 0


def test_random_rays_follow_the_seed_and_are_cached(lake):
    first = lake.apply(cl.stats.sightlines).compute()
    with particle_reads() as reads:
        again = lake.apply(cl.stats.sightlines, count=1000).compute()
    assert not reads
    xr.testing.assert_equal(first, again)
    given = cl.stats.sightlines(lake.box(), positions=np.column_stack([first.u, first.v]))
    np.testing.assert_array_equal(given.DM, first.DM)
    assert (lake.apply(cl.stats.sightlines, seed=1).u != first.u).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "dm"}, "Did you mean 'DM'"),
        ({"fields": "Mcdm"}, "Unknown field"),
        ({"fields": "Temperature"}, "state its weighting"),
        ({"fields": "Density", "weight": "sum"}, r"Density\*Volume"),
        ({"weight": "Masses"}, "weight"),
        ({"positions": [[1, 2, 3]]}, "two finite numbers"),
        ({"positions": [[1, np.nan]]}, "two finite numbers"),
        ({"positions": [["1", "2"]]}, "two finite numbers"),
        ({"positions": [[1, 2], [3]]}, "two finite numbers"),
        ({"positions": [[12_000, 2]]}, "far outside"),
        ({"positions": xr.DataArray([[1, 2]], attrs={"units": "Mpc"})}, "Mpc"),
        ({"positions": [[1, 2]], "count": 5}, "count"),
        ({"count": 0}, "count"),
        ({"count": 10**9}, "count"),
        ({"bins": 0}, "bins"),
        ({"axis": "w"}, "axis"),
        ({"kernel": "cubic"}, "no SmoothingLength"),
        ({"where": "GroupMass > 0"}, "without impact"),
        ({"stop_at_halo": True}, "without impact"),
        ({"impact": -1}, "distances"),
        ({"impact": 200}, "half of the box"),
        ({"impact": 1, "scale": 2}, "length of the catalog"),
        ({"impact": 1, "depth": 26}, "depth"),
    ],
)
def test_bad_options_are_refused_before_anything_is_read(lake, options, message):
    with pytest.raises(cl.UsageError, match=message):
        lake.apply(cl.stats.sightlines, **options)


def test_a_box_without_gas_has_no_columns_and_no_means(tmp_path):
    lake = single_box_lake(tmp_path, dark_matter(1e3 * POSITIONS))
    found = lake.apply(cl.stats.sightlines, fields=["DM", "T"], count=2)
    assert (found.DM == 0).all()
    assert found["T"].isnull().all()


def test_gas_that_recedes_along_the_ray_has_a_negative_ksz(tmp_path):
    data = gas_at(POSITIONS[:1])
    data["PartType0"]["Velocities"] = np.array([[100, 300, -50]], "f4")
    box = single_box_lake(tmp_path, data).box()
    found = cl.stats.sightlines(box, ["kSZ", "tau"], count=1, axis="y")
    assert (found.kSZ / found.tau).item() == pytest.approx(-300 * A**0.5 / 299_792.458, 1e-5)


def test_a_job_computes_rays_that_a_query_finds(tmp_path):
    write_run(tmp_path, {"PartType0": GAS})
    entry = 'name = "sightlines", fields = ["DM", "y"], positions = [[1, 2], [3.5, 4]]'
    job = f'source = "release"\nlake = "lake"\nstatistics = [{{ {entry} }}]\n'
    (tmp_path / "job.toml").write_text(job)
    cl.run_job(tmp_path / "job.toml")
    with particle_reads() as reads:
        lake = cl.open_lake(tmp_path / "lake")
        found = lake.apply(cl.stats.sightlines, positions=[[1, 2], [3.5, 4]]).compute()
    assert not reads
    assert (found.DM > 0).all()
