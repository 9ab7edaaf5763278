"""A lazy result uses the inputs as they were at the query, however late it is computed."""

import argparse
import pickle

import numpy as np
import pytest

import camels_lake as cl
from tests.helpers import handmade_snapshots
from tests.helpers.small_lakes import dark_matter, particle_reads, single_box_lake

SETTINGS = argparse.Namespace(cut=0.0)


def test_a_setting_in_any_global_object_is_part_of_a_derived_field(tmp_path, monkeypatch):
    data = handmade_snapshots.random_particles(gas=200)
    lake, gas = single_box_lake(tmp_path, data, cache=True), data["PartType0"]
    for cut in (2e4, 7e4):
        monkeypatch.setattr(SETTINGS, "cut", cut)

        @cl.derived_field(units="Msun/h")
        def EnergeticMass(InternalEnergy, Masses):
            return Masses * (InternalEnergy > SETTINGS.cut)

        image = lake.maps("EnergeticMass", 1, 1, "cic", weight="sum", axis="z").EnergeticMass
        expected = gas["Masses"][gas["InternalEnergy"] > cut].sum(dtype=float) * 1e10
        assert float(image.sum()) * 25**2 == pytest.approx(expected, rel=1e-6)


def test_a_box_takes_a_local_derived_field_through_plain_pickle(tmp_path):
    @cl.derived_field(units="Msun/h")
    def Doubled(Masses):
        return 2 * Masses

    box = pickle.loads(
        pickle.dumps(single_box_lake(tmp_path, handmade_snapshots.random_particles(gas=9)).box())
    )
    gas = box.particles("gas", ["Masses", "Doubled"])
    np.testing.assert_array_equal(gas.Doubled, 2 * gas.Masses)


def test_an_option_that_changes_later_does_not_change_a_lazy_result(tmp_path):
    lake = single_box_lake(tmp_path, dark_matter([[5000.0, 5000, 5000]]))
    center, lazy = np.full(3, 5.0), []
    for x in (5, 15):
        center[0] = x
        lazy.append(lake.maps("Mtot", 4, kernel="cic", center=center, width=4).Mtot)
    assert [float(image.sum()) > 0 for image in lazy] == [True, False]


def test_fields_that_overflow_the_cache_together_are_computed_once(tmp_path):
    single_box_lake(tmp_path, handmade_snapshots.random_particles(gas=300, dm=300))
    small = cl.open_lake(tmp_path / "lake", cache=tmp_path / "cache", cache_size=1_100_000)
    with particle_reads() as reads:
        result = small.maps(["Mgas", "Mcdm", "Mtot"], 128, 5, "cic").compute()
    assert reads.count("PartType1/Coordinates") == 1
    np.testing.assert_allclose(result.Mtot, result.Mgas + result.Mcdm, rtol=1e-6)
