"""Boxes unlike the release's: massive type 3, positions outside the box, and no stars or halos."""

import numpy as np
import pytest
from scipy.spatial import cKDTree

import camels_lake as cl
from tests.helpers import handmade_snapshots
from tests.helpers.built_in_statistics import OF_MESHES
from tests.helpers.small_lakes import dark_matter, single_box_lake, thread_limit


@pytest.mark.parametrize("table_mass", [0.0, 0.02])
def test_type_3_is_matter_where_it_has_positions_and_mass(tmp_path, table_mass):
    positions = handmade_snapshots.random_particles(dm=50)["PartType1"]["Coordinates"]
    data = dark_matter(positions[:20]) | {"PartType3": {"Coordinates": positions[20:]}}
    masses = np.array([0, 0.01, 0, table_mass, 0, 0])
    lake, total = (
        single_box_lake(tmp_path, data, header={"MassTable": masses}),
        0.2 + 30 * table_mass,
    )
    image = lake.maps("Mtot", 1, 1, "cic", axis="z").Mtot
    assert float(image.sum()) * 25**2 == pytest.approx(total * 1e10, rel=1e-6)
    noise = 25**3 * (20 * 0.01**2 + 30 * table_mass**2) / total**2
    assert float(lake.power_spectrum().shot_noise) == pytest.approx(noise)


def test_the_radius_of_a_particle_a_rounding_error_outside_the_box(tmp_path):
    positions = np.random.default_rng(0).uniform(0, handmade_snapshots.BOX, (70_000, 3))
    positions[:40, 0] = -np.geomspace(1e-13, 1e-11, 40)
    with thread_limit(2):
        box = single_box_lake(tmp_path, dark_matter(positions)).box()
        radii = box.radii("dm", units="code").values
    stored = box.particles("dm", "Coordinates", units="code").Coordinates.values.clip(0)
    expected = cKDTree(stored, boxsize=handmade_snapshots.BOX).query(stored, [32])[0][:, 0]
    np.testing.assert_allclose(radii, expected, rtol=2e-7)


OPTIONS = {
    "bispectrum": {"species": ["stars", "bh", "halos"], "mesh": 6},
    "field_pdf": {"field": "Mstar", "pixels": 3, "bins": [1, 1e15]},
    "field_spectrum": {"field": "Mstar", "pixels": 3},
    "maps": {"fields": "Mstar", "pixels": 3},
    "grids": {"fields": "Mstar", "pixels": 3},
    "stamps": {"fields": "Mstar", "pixels": 3},
    "aperture_photometry": {"radii": 0.1, "beam": 0},
    "sz_stack": {"radii": 0.1, "beam": 0},
    "flux_power_spectrum": {"count": 5, "mean_flux": 0.5},  # or no light would get through
    "power_spectrum": {"species": ["stars", "bh", "halos"], "mesh": 3},
    "relation": {"kind": "halos", "x": "GroupMass", "y": "GroupLen", "limits": (1, 1e16)},
    "star_formation_rate_density": {"source": "gas"},
}
OF_GAS = {"igm_temperature", "ionisation_history", "phase_diagram", "sightlines"}
OF_GAS |= {"flux_pdf", "flux_power_spectrum", "lyman_alpha", "mean_flux"}
OF_OTHER_INPUTS = {*OF_MESHES, "published_grids", "published_maps", "published_spectrum"}
OF_OTHER_INPUTS |= {"suppression"}  # which an N-body run does not have


@pytest.mark.slow
def test_every_statistic_finds_nothing_before_the_first_star_and_halo(release_root, lake_root):
    products = ["snapshot", "subfind", "sublink"]
    cl.synthetic.write_archive(release_root, snapshots=0, particles=4, products=products, pieces=1)
    cl.ingest(release_root, lake_root)
    hydro = cl.open_lake(lake_root, cache=False).box()
    for name in sorted(set(cl.stats.__all__) - OF_OTHER_INPUTS):
        for box in (hydro, hydro.nbody):
            result = getattr(cl.stats, name)(box, **OPTIONS.get(name, {}))
            if name == "nearest_neighbours":  # all spheres are empty
                assert (result.void_probability == 1).all()
                result = result[["cdf", "objects"]]
            arrays = result.values() if hasattr(result, "data_vars") else [result]
            found = any(np.nan_to_num(array.values).any() for array in arrays)
            assert found == (name in OF_GAS and box is hydro), (name, box)
