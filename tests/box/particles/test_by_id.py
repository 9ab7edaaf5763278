"""Choosing particles by their IDs."""

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from tests.helpers.halo_gas import arepo, files  # noqa: F401
from tests.helpers.handmade_snapshots import A, H, random_particles
from tests.helpers.small_lakes import single_box_lake

DATA = random_particles(gas=3000, dm=500, tracers=30, stars=50, bh=2)
GAS, DM, STARS = (DATA[f"PartType{kind}"] for kind in (0, 1, 4))
GAS["ParticleIDs"][:2] = 7, 2**64 - 3  # on both sides of 2^63
GAS["ParticleIDs"][[10, 2000]] = STARS["ParticleIDs"][1] = TRIPLE = 2**60 + 1
ABSENT = 2**56 + 10**6 + 1


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("ids"), DATA)


@pytest.mark.parametrize("rows", [[2999, 1, 0, 55, 1, 54], range(2999, 2000, -1), [], [77]])
def test_rows_come_in_the_order_given(lake, rows):
    ids = GAS["ParticleIDs"][list(rows)]
    fields = ["Coordinates", "ParticleIDs", "GFM_Metals[2]"]
    for given in (ids, ids.tolist(), ids.view(np.int64), xr.DataArray(ids).chunk()):
        gas = lake.box().particles("gas", fields, ids=given, units="physical")
        assert gas.source_row.values.tolist() == list(rows)
        assert gas.ParticleIDs.values.tolist() == gas.particle_id.values.tolist() == ids.tolist()
    np.testing.assert_allclose(gas.Coordinates, GAS["Coordinates"][list(rows)] * A / H / 1000)
    lazy = lake.particles("gas", fields, ids=ids, units="physical")
    assert lazy.Coordinates.chunks and cl.is_current(lazy, lake)
    xr.testing.assert_equal(lazy.compute(), gas)


def test_positions_can_be_measured_from_a_centre(lake):
    center, rows = np.array([24.0, 1, 12]), [40, 3, 17, 200]
    gas = lake.particles(
        "gas", "Coordinates", ids=GAS["ParticleIDs"][rows], center=center, recenter=True
    )
    expected = (GAS["Coordinates"][rows] / 1000 - center + 12.5) % 25 - 12.5
    np.testing.assert_allclose(gas.Coordinates, expected, atol=1e-12)


def test_absent_ids_raise_or_are_gaps_or_are_dropped(lake):
    ids = [DM["ParticleIDs"][9], ABSENT, DM["ParticleIDs"][3]]
    with pytest.raises(cl.MissingDataError, match=f"lack 1 ID of the 3: {ABSENT}"):
        lake.particles("dm", ids=ids)
    gaps = lake.particles("dm", ids=ids, missing="nan", units="code").compute()
    np.testing.assert_array_equal(gaps.Velocities[::2], DM["Velocities"][[9, 3]])
    assert gaps.Velocities[1].isnull().all() and gaps.Masses.isnull().sum() == 1
    assert gaps.ParticleIDs.values.tolist() == [ids[0], -1, ids[2]]
    assert gaps.copies.values.tolist() == [1, 0, 1]
    assert lake.box().particles("dm", ids=ids, missing="drop").source_row.values.tolist() == [9, 3]


def test_an_id_of_several_particles_is_never_resolved_silently(lake):
    read, ids = lake.box().particles, [7, TRIPLE, ABSENT, 7]
    with pytest.raises(cl.SourceError, match=f"share each of these IDs: {TRIPLE}"):
        read("gas", "Masses", ids=ids, missing="nan")
    gaps = read("baryons", "Masses", ids=ids, missing="drop", duplicates="nan")
    assert gaps.copies.values.tolist() == [1, 3, 1] and gaps.Masses[1].isnull()
    every = read("baryons", "Masses", ids=ids, missing="nan", duplicates="all")
    assert every.particle_id.values.tolist() == [7, *[TRIPLE] * 3, ABSENT, 7]
    assert every.particle_type.values.tolist() == [0, 0, 0, 4, -1, 0]
    assert sorted(every.source_row.values[1:4]) == [1, 10, 2000]


def test_baryons_are_found_whatever_they_have_become(lake, tmp_path):
    ids = [STARS["ParticleIDs"][4], 7, DATA["PartType5"]["ParticleIDs"][1], STARS["ParticleIDs"][0]]
    with pytest.raises(cl.MissingDataError, match='"baryons"'):
        lake.particles("gas", ids=ids)
    found = lake.particles("baryons", ["Masses", "Density"], ids=ids, units="code").compute()
    assert found.particle_type.values.tolist() == [4, 0, 5, 4]
    assert found.Masses.values[[0, 1, 3]].tolist() == [
        *STARS["Masses"][[4]],
        GAS["Masses"][0],
        STARS["Masses"][0],
    ]
    np.testing.assert_array_equal(found.Density, [np.nan, GAS["Density"][0], np.nan, np.nan])
    found.to_netcdf(tmp_path / "found.nc")
    for species, expected in {"stars": [0], "wind": [4]}.items():
        own = lake.box().particles(species, ids=ids, missing="drop")
        assert own.source_row.values.tolist() == expected


def test_tracers_are_chosen_by_their_own_ids(lake):
    tracers = DATA["PartType3"]
    found = lake.box().particles("tracers", "ParentID", ids=tracers["TracerID"][[8, 2]])
    assert found.ParentID.values.tolist() == tracers["ParentID"][[8, 2]].tolist()


def test_signed_32_bit_ids_match_in_either_form(tmp_path):
    data = random_particles(dm=40)
    data["PartType1"]["ParticleIDs"] = stored = np.arange(-20, 20, dtype="i4") * 1000
    box = single_box_lake(tmp_path, data).box()
    for ids in (stored[[30, 2]], stored[[30, 2]].view("u4").tolist()):
        assert box.particles("dm", [], ids=ids).source_row.values.tolist() == [30, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"ids": ids}, "whole numbers")
            for ids in (np.ones(2), [1.0], [2**64], "7", [True], [[7]])
        ),
        ({"ids": [7], "halo": 0}, "not by both"),
        ({"ids": [7], "recenter": True}, "not by both"),
        ({"ids": [7], "duplicates": "first"}, "all"),
        ({"ids": range(10**12)}, "too long"),
        ({"missing": "nan"}, "no effect without ids="),
    ],
)
def test_bad_options_are_refused(lake, options, message):
    with pytest.raises(cl.UsageError, match=message):
        lake.particles("gas", **options)


def test_the_stars_of_a_real_run_were_gas(arepo, files):  # noqa: F811
    early, late = (arepo.sel(run="CV_0", snapshot=number).box() for number in (0, 8))
    ids = early.particles("gas", "ParticleIDs").ParticleIDs
    now = late.particles("baryons", "Masses", ids=ids, missing="nan", units="code")
    expected = {
        own: (kind, mass)
        for kind in (0, 4)
        for own, mass in zip(
            *(
                files.arrays[f"PartType{kind}/{name}"].tolist()
                for name in ("ParticleIDs", "Masses")
            ),
            strict=True,
        )
    }
    kinds, masses = zip(
        *(expected.get(own, (-1, np.nan)) for own in ids.values.tolist()), strict=True
    )
    assert now.particle_type.values.tolist() == list(kinds) and {0, 4} <= set(kinds)
    np.testing.assert_array_equal(now.Masses, masses)
