"""Following galaxies in the synthetic runs of every simulation code, with tracers and twins."""

import numpy as np
import pytest

import camels_lake as cl

pytestmark = pytest.mark.slow


def synthetic(root, suite, runs):
    """Return a lake of two outputs of some runs, at the later one."""
    files = {"snapshots": [60, 90], "products": ["snapshot", "subfind", "sublink"], "pieces": 1}
    twins = suite == "IllustrisTNG"
    cl.synthetic.write_archive(
        root / "in", suite=suite, runs=runs, particles=16, twins=twins, **files
    )
    cl.ingest(root / "in", root / "lake", progress=False)
    return cl.open_lake(root / "lake", cache=False).sel(snapshot=90)


@pytest.mark.parametrize("suite", ["SIMBA", "Astrid", "Swift-EAGLE"])
def test_the_gas_of_a_halo_is_its_cutout_in_every_code(tmp_path, suite):
    lake = synthetic(tmp_path, suite, ["CV_0"])
    trees, fields = lake.trees("sublink"), ["Coordinates", "Masses"]
    gas = trees.follow([0], "gas", fields=fields, recenter=True).sel(snapshot=90).compute()
    cutout, is_unique = (
        lake.box().particles("gas", fields, subhalo=0, recenter=True),
        gas.copies == 1,
    )
    assert is_unique.mean() > 0.9 and gas.Masses[~is_unique].isnull().all()
    for name in fields:
        np.testing.assert_allclose(gas[name][is_unique], cutout[name][is_unique.values], atol=1e-9)
    view = {"fields": "Mstar", "kernel": "cic", "pixels": 4, "rotation": "face-on"}
    assert (trees.follow([0], cl.stats.stamps, **view).Mstar.sel(snapshot=90).sum() > 0).all()


def test_tracers_and_a_twin_that_two_runs_share(tmp_path):
    lake = synthetic(tmp_path, "IllustrisTNG", ["1P_p1_0", "1P_p3_1"])
    one = lake.sel(run="1P_p1_0")
    tracers = one.trees("sublink").follow([0], "tracers", fields="ParentID").compute()
    earlier = (
        cl.open_lake(tmp_path / "lake").sel(run="1P_p1_0", snapshot=60).box().particles("tracers")
    )
    parents = dict(
        zip(earlier.TracerID.values.tolist(), earlier.ParentID.values.tolist(), strict=True)
    )
    expected = [parents[own] for own in tracers.particle_id.values.tolist()]
    assert expected and tracers.ParentID.sel(snapshot=60).values.tolist() == expected
    start = lake.nbody.catalog("halos", ["GroupLen"], top=2, by="GroupLen").isel(row=[3, 0, 1])
    dm = (
        lake.nbody.trees("sublink").follow(start, "dm", fields=["ParticleIDs", "GroupID"]).compute()
    )
    assert np.bincount(dm.start).tolist() == start.GroupLen.values.tolist()
    assert (dm.ParticleIDs == dm.particle_id.astype(int)).all()
    assert (dm.GroupID == dm.id).sel(snapshot=90).all()
