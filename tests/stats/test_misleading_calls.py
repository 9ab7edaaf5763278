"""Calls that look right but would give a wrong number or label are refused, or done right."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import camels_lake as cl
from tests.helpers import handmade_snapshots
from tests.helpers.small_lakes import ingest_and_open, particle_reads, write_run


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """A lake of one small run and its twin."""
    root = tmp_path_factory.mktemp("defaults")
    write_run(root, handmade_snapshots.random_particles(gas=60, dm=60))
    write_run(root, handmade_snapshots.random_particles(dm=60, seed=1), suite="IllustrisTNG_DM")
    return ingest_and_open(root)


def test_a_ratio_is_lazy_and_labelled_as_a_ratio(lake, tmp_path):
    terms = lake.power_spectrum("gas", 8, weight="Volume"), lake.nbody.power_spectrum(mesh=8)
    with particle_reads() as reads:
        ratio = cl.ensemble.ratio(*terms)
    assert not reads
    assert_allclose(ratio, terms[0].values / terms[1].values, rtol=1e-14)
    ratio.to_netcdf(tmp_path / "ratio.nc", engine="h5netcdf")
    saved = xr.load_dataarray(tmp_path / "ratio.nc", engine="h5netcdf")
    assert (saved.units, saved.long_name) == ("1", "power spectrum ratio")
    assert saved.attrs["suite"] == "IllustrisTNG / IllustrisTNG_DM"
    assert saved.k.units == "h/Mpc" and "Omega0" in saved.coords and "modes" in saved.coords


def test_a_ratio_of_datasets_has_the_units_of_each_quotient():
    def term(runs, values, **units):
        fields = {name: ("run", values, {"units": unit}) for name, unit in units.items()}
        return xr.Dataset(fields, {"run": list(runs)})

    above = term("abc", [6, 6, 6], x="K", y="K", z="K", odd="unknown", alone="K")
    ratio = cl.ensemble.ratio(above, term("cb", [0, 3], x="K", y="1", z="km/s", odd="unknown"))
    assert [field.units for field in ratio.values()] == ["1", "K", "(K)/(km/s)", "unknown"]
    assert ratio.run.values.tolist() == ["b", "c"]
    assert_allclose(ratio.x, [2, np.nan])


def test_a_ratio_of_unlike_bins_is_refused(lake):
    pk = lake.power_spectrum(mesh=8)
    for other in (lake.power_spectrum(mesh=6), pk.assign_coords(k=pk.k * 2)):
        with pytest.raises(cl.UsageError, match=r"differ along k.*rebin"):
            cl.ensemble.ratio(pk, other)
    with pytest.raises(cl.UsageError, match="no run in common"):
        cl.ensemble.ratio(pk, pk.assign_coords(run=["CV_1"]))


def test_a_ratio_of_tables_needs_the_same_halos():
    table = xr.Dataset({"M": ("row", [4.0, 2])}, {"id": ("row", [0, 1])}, {"suite": "A"})
    assert cl.ensemble.ratio(table, 2 * table).M.values.tolist() == [0.5, 0.5]
    for other in (table.assign_attrs(suite="A_DM"), table.isel(row=[1, 0])):
        with pytest.raises(cl.UsageError, match="not the same objects"):
            cl.ensemble.ratio(table, other)


def test_branches_are_divided_by_their_own_ends_and_not_by_other_branches():
    labels = {"snapshot": [8, 9], "start_id": ("row", [5]), "id": (("row", "snapshot"), [[2, 5]])}
    mass = xr.DataArray([[1.0, 4]], labels, ("row", "snapshot"))
    assert cl.ensemble.ratio(mass, mass.sel(snapshot=9)).values.tolist() == [[0.25, 1]]
    with pytest.raises(cl.UsageError, match="not the same objects"):
        cl.ensemble.ratio(mass, mass.sel(snapshot=9).assign_coords(start_id=("row", [6])))


def test_a_plain_quotient_is_not_drawn_with_the_units_of_its_terms(lake):
    hydro, twin = (side.power_spectrum(mesh=8)[0] for side in (lake, lake.nbody))
    ax = cl.plot.new_figure().axes[0]
    assert "Mpc" in cl.plot.curve(hydro, ax=ax).get_ylabel()
    assert "Mpc" not in cl.plot.curve(hydro / twin, ax=ax).get_ylabel()


@pytest.mark.parametrize("weight", ["Pressure", "Overdensity", "Density * Temperature"])
def test_a_density_is_refused_as_a_weight_without_a_volume_or_mass(lake, weight):
    for options in ({"species": "gas", "weight": weight}, {"cross": "gas", "cross_weight": weight}):
        with pytest.raises(cl.UsageError, match=r"\*Volume"):
            lake.power_spectrum(**options)
    for extensive in ("Volume", "Masses"):
        assert lake.power_spectrum("gas", 4, weight=f"{weight}*{extensive}").dims == ("run", "k")


def test_a_region_is_not_exported_under_the_name_of_a_whole_box(lake, tmp_path):
    with pytest.raises(cl.UsageError, match="whole boxes"):
        cl.export_cmd(lake, tmp_path / "cmd", "Mgas", center=(1, 2, 3), width=5)
    assert not any(tmp_path.iterdir())


def test_a_ratio_to_one_run_keeps_the_parameters_of_all_runs():
    labels = {"run": ["a", "b"], "k": [1.0], "Omega0": ("run", [0.2, 0.3])}
    power = xr.DataArray([[2.0], [8.0]], labels, ("run", "k"), attrs={"units": "m"})
    ratio = cl.ensemble.ratio(power, power.sel(run="a"))
    assert (ratio.values.tolist(), ratio.Omega0.values.tolist()) == ([[1], [4]], [0.2, 0.3])
    assert cl.ensemble.ratio(power.sel(run="a"), power).Omega0.values.tolist() == [0.2, 0.3]
