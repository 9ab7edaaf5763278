"""Mistakes that would give a wrong number without an error, and the conveniences of a `Lake`."""

import inspect

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl
from tests.helpers.dask_clients import local_client, wait_until
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import (
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)


@pytest.fixture(scope="module")
def lake(demo_folder):
    return cl.open_lake(demo_folder / "lake", cache=False)


@pytest.fixture(scope="module")
def one(lake):
    return lake.sel(run="CV_0", z=1)


def length(values, units):
    return xr.DataArray(values, attrs={"units": units})


TAKE_LENGTHS = {
    "centre": lambda one, x: one.particles("dm", center=x([5.0, 5, 5]), radius=1),
    "listed centre": lambda one, x: one.particles("dm", center=[5, 5, x(5.0)], radius=1),
    "radius": lambda one, x: one.particles("dm", center=[5, 5, 5], radius=x(1.0)),
    "last of many": lambda one, x: one.box().apertures(halo=[0] * 5, width=[[1]] * 4 + [[x(1.0)]]),
    "map's centre": lambda one, x: one.maps("Mtot", 4, center=x([5.0, 5, 5]), width=2),
    "grid's width": lambda one, x: one.grids("Mtot", 4, center=[5, 5, 5], width=x(2.0)),
}


@pytest.mark.parametrize("query", TAKE_LENGTHS.values(), ids=TAKE_LENGTHS)
def test_a_length_must_be_in_the_units_of_its_query(query, one):
    class Quantity(np.ndarray):
        unit = "kpc"

    if query is not TAKE_LENGTHS["last of many"]:
        query(one, lambda values: length(values, "cMpc/h"))
    with pytest.raises(cl.UsageError, match="is in Mpc, but this query takes cMpc/h"):
        query(one, lambda values: length(values, "Mpc"))
    with pytest.raises(cl.UsageError, match="quantity with a unit"):
        query(one, lambda values: np.array(values).view(Quantity))


TOP = {"top": 2, "by": "Group_M_Crit200"}
PHOTOMETRY = {"fields": "tau", "beam": 0, **TOP}
TAKE_RADII = [
    ("nearest_neighbours", {"queries": 100}, "cMpc/h"),
    ("enclosed_masses", TOP, "R200c"),
    ("enclosed_masses", {"scale": 1, **TOP}, "cMpc/h"),
    ("enclosed_masses", {"scale": 1, "units": "physical", **TOP}, "Mpc"),
    ("aperture_photometry", PHOTOMETRY, "arcmin"),
    ("sz_stack", PHOTOMETRY, "arcmin"),
]


@pytest.mark.parametrize(("name", "options", "unit"), TAKE_RADII)
def test_radii_are_in_the_unit_of_their_own_statistic(one, name, options, unit):
    def query(radii):
        return one.apply(getattr(cl.stats, name), radii=radii, **options)

    for radii in (1.0, [0.5, 1.0]):
        result = query(length(radii, unit))
        labels = result["theta" if unit == "arcmin" else "r"]
        assert (labels.values.tolist(), labels.units) == (np.ravel(radii).tolist(), unit)
    for other in {"cMpc/h", "Mpc", "R200c", "arcmin"} - {unit}:
        with pytest.raises(cl.UsageError, match=f"is in {other}, but this query takes {unit}"):
            query(length([0.5, 1.0], other))


def test_a_band_is_in_kev(one):
    with pytest.raises(cl.UsageError, match="is in eV, but this query takes keV"):
        one.apply(cl.stats.profiles, band=length([500, 2000], "eV"), **TOP)


def test_a_physical_centre_serves_a_physical_cutout(one):
    def count(units):
        halo = one.catalog("halos", ["GroupPos", "Group_R_Crit200"], units=units).isel(row=0)
        region = {"center": halo.GroupPos, "radius": 3 * halo.Group_R_Crit200}
        return one.particles("dm", "Masses", units=units, **region).sizes["particle"]

    assert count("physical") == count("comoving") > 0


REFUSED = [
    ("profiles", {"fields": "density", "depth": 2}, "depth= has no effect"),
    ("profiles", {"fields": "density", "axis": "x"}, "axis= has no effect"),
    ("profiles", {"fields": "y", "band": (1, 2)}, "band= has no effect"),
    ("profiles", {"center": "position", "peak_within": 0.2}, "peak_within= has no effect"),
    ("profiles", {"species": "dm", "star_forming": "excluded"}, "star_forming= has no effect"),
    ("compton_y", {"axis": "x"}, "axis= has no effect"),
    ("stamps", {"fields": "Mgas", "seed": 3}, "seed= has no effect"),
    ("mass_function", {"bins": [1e12, 1e13], "limits": (1e9, 1e10)}, "limits= has no effect"),
    ("maps", {"fields": "Density", "weight": "sum"}, r"Density\*Volume"),
    ("grids", {"fields": "Temperature", "weight": "Density"}, r"Density\*Volume"),
    ("stamps", {"fields": "Pressure", "weight": "sum"}, r"Pressure\*Volume"),
    ("profiles", {"fields": "ElectronDensity", "weight": "sum"}, "summed over cells"),
    ("aperture_sum", {"field": "Density*Temperature"}, "summed over cells"),
    ("phase_diagram", {"weight": "Overdensity"}, "summed over cells"),
    ("halo_mass_function", {"limits": (10, 15)}, "like logarithms"),
    ("stellar_mass_function", {"bins": np.linspace(8, 12, 9), "log": False}, "like logarithms"),
    ("phase_diagram", {"y_bins": np.linspace(2, 8, 7)}, "like logarithms"),
    ("phase_diagram", {"x_bins": np.linspace(-2, 8, 7)}, "like logarithms"),
    ("igm_temperature", {"temperature": (3, 5)}, "like logarithms"),
    ("subhalo_temperature_function", {"bins": [3, 5, 8]}, "like logarithms"),
    ("galaxy_overdensity", {"least_mass": 8}, "least_mass"),
    ("mass_function", {"bins": length([1e12, 1e13], "Msun")}, "takes Msun/h"),
    ("phase_diagram", {"y_bins": length([0.1, 100], "keV")}, "takes K"),
    (
        "mass_function",
        {"limts": (1e9, 1e10)},
        r"^mass_function has no option 'limts'. Did you mean",
    ),
    ("mass_function", {"mising": "nan"}, r"Did you mean 'missing'\?$"),
]


@pytest.mark.parametrize(("name", "options", "message"), REFUSED)
def test_options_that_would_mislead_are_refused_at_the_call(name, options, message, one):
    with pytest.raises(cl.UsageError, match=message):
        one.apply(getattr(cl.stats, name), **options)


@pytest.mark.parametrize(
    "choice",
    [{"z": (0, 2)}, {"snapshot": (44, 90)}, {"Omega0": (0.2, 0.4)}, {"run": ("CV_0", "CV_2")}],
)
def test_a_pair_in_a_tuple_is_neither_a_range_nor_a_list(choice, lake, demo_folder):
    with pytest.raises(cl.UsageError, match=r"Write slice\("):
        lake.sel(**choice)
    if "Omega0" not in choice:
        with pytest.raises(cl.UsageError, match=r"Write slice\("):
            cl.drop_particles(demo_folder / "lake", dry_run=True, **choice)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Twenty-one runs. Only the last two have a magnetic field, and CV_0 is in no table."""
    root = tmp_path_factory.mktemp("uneven")
    for number in range(21):
        data = random_particles(gas=40, dm=40)
        if number > 18:
            data["PartType0"]["MagneticField"] = np.ones((40, 3), "f4")
        write_snapshot(run_folder(root / "release", f"CV_{number}"), data)
    for number, unit in enumerate((3.085678e21, 3.085678e24)):
        folder = product_folder(root / "release", "FOF_Subfind", f"CV_{number}")
        write_catalog(folder, header={"UnitLength_in_cm": unit, "BoxSize": 25e3 / 1000**number})
    rows = {f"CV_{n}": {"sigma8": 0.8, "WindEnergyIn1e51erg": 1.8 * n} for n in range(1, 21)}
    write_parameter_table(root / "release", rows)
    cl.ingest(root / "release", root / "lake", products="snapshot", progress=False)
    cl.ingest(root / "release", root / "halos", products="subfind", progress=False)
    return root


@pytest.mark.parametrize("choice", [slice(0, 2), 0.8, [0.8]])
def test_a_run_whose_parameter_is_unknown_is_not_left_out(choice, uneven):
    lake = cl.open_lake(uneven / "lake")
    with pytest.raises(cl.MissingDataError, match="sigma8 is not known for CV_0 "):
        lake.sel(sigma8=choice)
    assert len(lake.sel(run=slice("CV_1", None), sigma8=choice)) == 20


@pytest.mark.parametrize(
    "options",
    [
        {"fields": "GroupPos"},
        {"fields": "GroupMass", "where": "Group_R_Crit200 > 100"},
        {"fields": "GroupMass", "top": 1, "by": "Group_R_Crit200"},
    ],
)
def test_code_units_must_be_the_same_in_all_runs(options, uneven):
    with pytest.raises(cl.UsageError, match="Group"):
        cl.open_lake(uneven / "halos").catalog("halos", units="code", **options).compute()


def field_strength(box):
    return float(abs(box.particles("gas", "MagneticField").MagneticField).max())


@pytest.mark.filterwarnings("ignore:.*failed, and is left out")
@pytest.mark.parametrize(
    "query",
    [
        lambda lake: lake.maps("B", 2, kernel="cic", errors="nan").B.max(
            ["axis", "slab", "u", "v"]
        ),
        lambda lake: lake.apply(field_strength, errors="nan"),
    ],
)
def test_the_first_boxes_may_be_those_that_fail(query, uneven):
    found = query(cl.open_lake(uneven / "lake", cache=False).sel(snapshot=61))
    assert found.dropna("run").run.values.tolist() == ["CV_19", "CV_20"]


def test_persist_does_not_hide_a_failure(uneven):
    lake = cl.open_lake(uneven / "lake", cache=False).sel(run=["CV_20", "CV_0"], snapshot=61)
    lazy = 2 * lake.apply(field_strength, template=0.0)
    with pytest.raises(cl.MissingDataError, match="CV_0"):
        lazy.persist()
    with local_client(), pytest.warns(RuntimeWarning, match="CV_0 .* failed") as caught:
        persisted = lazy.persist()
        wait_until(lambda: any("CV_0" in str(warning.message) for warning in caught))
        assert persisted[0] > 0


def test_amplitudes_work_wherever_parameters_do(uneven, lake):
    runs = cl.open_lake(uneven / "lake").sel(run=slice("CV_1", None), snapshot=61)
    np.testing.assert_allclose(runs.parameters.A_SN1, np.arange(1, 21) / 2)
    assert runs.sel(A_SN1=slice(0.9, 1.6)).runs == ["CV_2", "CV_3"]
    amplitudes = runs.apply(lambda box: box.parameters["A_SN1"])
    np.testing.assert_allclose(amplitudes, amplitudes.A_SN1)

    latin = lake.sel(set="SB35", z=0)
    strong = latin.catalog("halos", "GroupMass", "A_SN2 > 1")
    fast_winds = latin.sel(VariableWindVelFactor=slice(7.4, None)).runs
    assert set(strong.run.values) == set(fast_winds) != set(latin.runs)


def test_a_lake_counts_and_yields_its_boxes(lake):
    some = lake.sel(run=["SB35_1", "CV_0"], z=[1, 0])
    boxes = [(box.run, box.snapshot) for box in some]
    assert boxes == [("SB35_1", 90), ("CV_0", 61), ("CV_0", 90)]  # SB35_1 has a gap
    assert (len(some), some.runs) == (3, ["SB35_1", "CV_0"])
    assert all(box.is_nbody for box in some.nbody)


@pytest.mark.parametrize("units", ["comoving", "physical", "code"])
def test_fields_have_the_units_that_reading_them_gives(units, one):
    fields = one.fields("gas", units=units)
    assert {"Masses", "Temperature"} < set(fields)
    gas = one.particles("gas", list(fields), units=units)
    assert fields == {name: gas[name].attrs.get("units", "1") for name in fields}
    assert "Temperature" not in one.fields("dm")
    halos = one.catalog("halos", units=units)
    assert one.fields("halos", units=units) == {name: halos[name].units for name in halos}


def test_fields_of_a_source_are_listed_without_fetching_them(demo_folder, lake, lake_root):
    filling = cl.open_lake(lake_root, source=demo_folder / "archive")
    assert filling.fields("gas") == lake.fields("gas")
    assert not (lake_root / "data").exists()


def test_a_statistic_of_a_lake_points_to_apply(one):
    with pytest.raises(cl.UsageError, match=r"lake.apply\(cl.stats.halo_mass_function"):
        cl.stats.halo_mass_function(one)


def test_every_public_function_names_the_option_that_a_typo_is_nearest(one):
    modules = [cl, cl.plot, cl.ensemble, cl.synthetic]
    functions = [getattr(module, name) for module in modules for name in module.__all__]
    functions += [one.catalog, one.thin, one.maps, one.box().catalog, one.box().stream]
    checked = 0
    for function in filter(inspect.isroutine, functions):
        *_, last = [None, *inspect.signature(function).parameters.values()]
        if last and last.default is not last.empty and function is not cl.figure_script:
            with pytest.raises(cl.UsageError, match=f"^[^\\n]*Did you mean '{last.name}'.$"):
                function(**{last.name + last.name[-1]: 0})
            checked += 1
    assert checked > 30


def test_an_id_from_the_catalog_of_another_box_is_refused(lake, one):
    for own in (one, lake.sel(run="CV_0", z=0).nbody):
        first = own.catalog("halos", "GroupMass").id[0]
        assert own.particles("dm", halo=first).sizes == own.particles("dm", halo=0).sizes
    for other in (lake.sel(run="CV_1", z=1), lake.sel(run="CV_0", z=0)):
        with pytest.raises(cl.UsageError, match="takes a catalog of"):
            one.particles("dm", halo=other.catalog("halos", "GroupMass").id[0])


def test_new_bins_of_k_must_be_in_the_units_of_the_spectrum(one):
    power, edges = one.power_spectrum(mesh=8), [0.3, 0.6, 1]
    assert cl.ensemble.rebin(power, bins=length(edges, power.k.units)).sizes["k"] == 2
    with pytest.raises(cl.UsageError, match="bins is in 1/Mpc"):
        cl.ensemble.rebin(power, bins=length(edges, "1/Mpc"))


def test_a_branch_does_not_start_from_the_id_of_another_box(lake):
    today = lake.sel(run="CV_0", z=0)
    for own in (today, today.nbody):
        first = own.catalog("subhalos", "SubhaloMass").id[:1]
        assert own.trees("sublink").main_branch(first).start_id.item() == 0
    for other in (lake.sel(run="CV_1", z=0), lake.sel(run="CV_0", z=1)):
        with pytest.raises(cl.UsageError, match="These IDs are of"):
            today.trees("sublink").main_branch(other.catalog("subhalos", "SubhaloMass").id[:1])
