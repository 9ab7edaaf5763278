"""Every kind of result can be pickled, saved with its provenance, joined and appended to Zarr."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.ensemble.row_groups import REDUCERS
from camels_lake.export.spectra import save_spectra
from camels_lake.export.tables import to_csv
from camels_lake.learn.scores import predictions_dataset
from camels_lake.query.provenance.files import read_provenance
from camels_lake.schema.suites import known_parameters
from tests.helpers.index_only_lakes import write_index
from tests.helpers.results import assert_identical

ZARR = {"consolidated": False}
SHORT, LONG = ["CV_1"], ["CV_10", "1P_p1_n2"]
SLASHED = {"T/|U|": "T_over_|U|", "Vmax\\@Mpeak": "Vmax@Mpeak"}
QUICK = "spectra", "catalog"
# xarray says so when it widens an array of characters.
WIDENED = "ignore:String dimension naming mismatch"


def largest(box):
    """A statistic that returns a table, with a column of text."""
    halos = box.catalog("halos", "GroupMass", top=2, by="GroupMass")
    return halos.assign(name=("row", [box.run] * halos.sizes["row"]))


def branches(lake, method="main_branch", **options):
    halos = lake.catalog("halos", "GroupMass", top=2, by="GroupMass")
    return getattr(lake.trees("sublink"), method)(halos, **options)


def spectra(lake):
    return lake.power_spectrum(["gas", "matter"], mesh=4, device="cpu")


# Each query, and the dimension along which its results for other runs are joined.
QUERIES = {
    "index": (lambda lake: lake.index, "run"),
    "spectra": (spectra, "run"),
    "published": (lambda lake: lake.power_spectrum(published=True), "run"),
    "maps": (lambda lake: lake.maps("Mgas", 4, 1, "cic", device="cpu"), "run"),
    "batched": (lambda lake: lake.apply(cl.stats.halo_mass_function), "run"),
    "own": (lambda lake: lake.apply(lambda box: {"a": box.a, "name": box.run}), "run"),
    "ratio": (lambda lake: cl.ensemble.ratio(spectra(lake), spectra(lake)), "run"),
    "per run": (lambda lake: cl.ensemble.per_run(lake.catalog("halos", "GroupMass"), "sum"), "run"),
    "bands": (lambda lake: cl.ensemble.bands(spectra(lake)), "set"),
    "rebinned": (lambda lake: cl.ensemble.rebin(spectra(lake), bins=[0.1, 0.3, 1]), "run"),
    "catalog": (lambda lake: lake.catalog("subhalos", ["SubhaloPos", "SubhaloMassType"]), "row"),
    "rockstar": (lambda lake: lake.catalog("rockstar", ["Mvir", "T/|U|"]), "row"),
    "table": (lambda lake: lake.apply(largest), "row"),
    "branches": (lambda lake: branches(lake, fields="SubhaloPos"), "row"),
    "subtree": (lambda lake: branches(lake, "subtree"), "row"),
    "particles": (lambda lake: lake.thin(runs=1).sel(set="CV").particles("gas", "Density"), ""),
    "cutout": (lambda lake: lake.sel(set="CV").particles("dm", "Coordinates", halo=0), ""),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("saving")
    cl.synthetic.write_archive(
        root / "in",
        runs=SHORT + LONG,
        snapshots=[60, 90],
        particles=8,
        pieces=1,
        twins=False,
        tracers=False,
        products=["snapshot", "subfind", "sublink", "rockstar", "pk"],
    )
    cl.ingest(root / "in", root / "lake", progress=False)
    return root / "lake"


@pytest.fixture(scope="module")
def today(root):
    return cl.open_lake(root).sel(snapshot=90)


def with_few_labels(result):
    """Return a result with one parameter, since each takes as long to save as any variable."""
    return result.drop_vars(known_parameters("IllustrisTNG").keys() - {"sigma8"}, errors="ignore")


def loaded(path, like):
    """Return a saved result in memory, as the type of `like`."""
    load = xr.load_dataarray if isinstance(like, xr.DataArray) else xr.load_dataset
    return load(path, **(ZARR if path.suffix == ".zarr" else {}))


def assert_joins(path, first, second, dim):
    """Assert that a file has the values and labels of two results, one after the other."""
    options = {"coords": "minimal", "compat": "override", "join": "exact"}
    if isinstance(first, xr.Dataset):
        options["data_vars"] = "minimal"
    expected, found = xr.concat([first, second], dim, **options), loaded(path, first)
    elsewhere = [name for name, coord in found.coords.items() if dim not in coord.dims]
    xr.testing.assert_equal(found.drop_vars(elsewhere), expected.drop_vars(elsewhere))


@pytest.mark.filterwarnings(WIDENED)
@pytest.mark.parametrize(
    "kind",
    [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in QUERIES],
)
@pytest.mark.slow
def test_each_kind_of_result(today, root, tmp_path, kind):
    query, dim = QUERIES[kind]
    dim, files = dim or "particle", [tmp_path / name for name in ("first.nc", "second.nc")]
    first, second = (with_few_labels(query(today.sel(run=runs))) for runs in (SHORT, LONG))
    xr.testing.assert_identical(pickle.loads(pickle.dumps(second)).compute(), second.compute())

    store = tmp_path / "all.zarr"
    first.to_zarr(store, **ZARR)
    for result, path in zip((first, second), files, strict=True):
        result.to_netcdf(path)
    if kind != "index":
        assert all(cl.is_current(each, root) for each in (first, store, *files))
        assert loaded(store, first).provenance == loaded(files[0], first).provenance
        assert json.loads(loaded(store, first).provenance) == json.loads(first.provenance)

    second.to_zarr(store, append_dim=dim, **ZARR)
    assert_joins(store, first, second, dim)
    assert not cl.is_current(store, root)

    options = {"coords": "minimal", "compat": "override"}
    xr.concat([loaded(path, first) for path in files], dim, **options).to_netcdf(
        tmp_path / "all.nc"
    )
    assert_joins(tmp_path / "all.nc", first, second, dim)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("kind", QUICK)
def test_copying_netcdf_to_zarr_and_appending(today, tmp_path, kind):
    query, dim = QUERIES[kind]
    first, second = (with_few_labels(query(today.sel(run=runs))) for runs in (SHORT, LONG))
    files, store = [tmp_path / "first.nc", tmp_path / "second.nc"], tmp_path / "all.zarr"
    for result, path in zip((first, second), files, strict=True):
        result.to_netcdf(path)
    with pytest.raises(TypeError, match="Invalid attribute"):  # which is better than a fixed width
        loaded(files[0], first).to_zarr(tmp_path / "refused.zarr", **ZARR)
    loaded(files[0], first).drop_encoding().to_zarr(store, **ZARR)
    loaded(files[1], first).to_zarr(store, append_dim=dim, **ZARR)
    assert_joins(store, first, second, dim)


def test_appending_snapshots(root, tmp_path):
    first, second = (
        with_few_labels(spectra(cl.open_lake(root).sel(snapshot=[n]))) for n in (60, 90)
    )
    first.to_zarr(tmp_path / "all.zarr", **ZARR)
    second.to_zarr(tmp_path / "all.zarr", append_dim="snapshot", **ZARR)
    assert_joins(tmp_path / "all.zarr", first, second, "snapshot")


def test_appending_batches_of_other_sizes(tmp_path):
    names = [f"LH_{n}" for n in range(40)]
    write_index(tmp_path / "lake", "Mine", "L25n20", {name: {0: {}} for name in names})
    number = cl.statistic(lambda box: float(box.run[3:]), brief=True, template=lambda box: 0.0)
    lake = cl.open_lake(tmp_path / "lake")
    first, second = (
        with_few_labels(lake.sel(run=runs).apply(number)) for runs in (names[:9], names[9:])
    )
    assert (first.chunks[0][0], second.chunks[0][0]) == (2, 4)
    first.to_zarr(tmp_path / "all.zarr", **ZARR)
    second.to_zarr(tmp_path / "all.zarr", append_dim="run", **ZARR)
    joined = loaded(tmp_path / "all.zarr", first)
    assert (joined.run.values.tolist(), joined.values.ravel().tolist()) == (names, [*range(40)])


def test_appending_to_an_empty_table_and_a_table_of_several_chunks(today, tmp_path, monkeypatch):
    first = today.catalog("halos", "GroupMass", "GroupMass < 0")
    monkeypatch.setattr("camels_lake.query.products.catalogs.BLOCK_ROWS", 2)
    second = today.catalog("halos", "GroupMass")
    assert len(second.chunks["row"]) > 1
    first.to_zarr(tmp_path / "all.zarr", **ZARR)
    second.to_zarr(tmp_path / "all.zarr", append_dim="row", align_chunks=True, **ZARR)
    assert_joins(tmp_path / "all.zarr", first, second, "row")


def test_everything_else_can_be_pickled(today, root):
    one = today.sel(run="CV_1")
    box, copy = one.box(), lambda value: pickle.loads(pickle.dumps(value))
    for trees in (one.trees("sublink"), box.trees("sublink")):
        xr.testing.assert_identical(copy(trees).main_branch(0), trees.main_branch(0))
    halos = box.catalog_columns("halos")
    np.testing.assert_array_equal(copy(halos).read("GroupMass"), halos.read("GroupMass"))
    assert_identical(copy(today).index, today.index)
    data = cl.learn.spectra_set(today.sel(set="CV"), mesh=8, split=cl.learn.Split(by="name"))
    np.testing.assert_array_equal(copy(data).theta, data.theta)
    reports = cl.verify(root, progress=False), cl.gc(root, dry_run=True)
    for value in (box, one.estimate(cl.stats.power_spectrum, mesh=4), *reports):
        assert repr(copy(value)) == repr(value)


@pytest.mark.parametrize("how", REDUCERS)
def test_each_reduction_of_rows_can_be_pickled(today, how):
    reduced = cl.ensemble.per_run(today.catalog("halos", "GroupMass").GroupMass, how)
    xr.testing.assert_identical(pickle.loads(pickle.dumps(reduced)).compute(), reduced.compute())


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_the_saved_result_of_sql_has_provenance(root, tmp_path, suffix):
    pytest.importorskip("duckdb")
    query, path = (
        "select run, 'it''s \\ \"é\"' from halos join runs using (run)",
        tmp_path / f"a{suffix}",
    )
    main(["sql", str(root), query, "--snapshot", "90", "-o", str(path)], standalone_mode=False)
    assert read_provenance(path).options["query"] == query
    assert cl.is_current(path, root)


@pytest.mark.slow
def test_other_exports_have_provenance(today, root, tmp_path):
    one = today.sel(run="CV_1")
    table, power = one.catalog("halos", "GroupMass"), one.power_spectrum(mesh=4)
    cl.to_parquet(table, tmp_path / "halos.parquet")
    cl.to_pandas(table).to_parquet(tmp_path / "frame.parquet")
    to_csv(table, tmp_path / "halos.csv")
    save_spectra(power, tmp_path / "power.txt")
    maps, *_ = cl.export_cmd(one, tmp_path / "cmd", "Mgas", pixels=4, slabs=1, kernel="cic")
    data = cl.learn.spectra_set(today.sel(set="CV"), mesh=8, split=cl.learn.Split(by="name"))
    data.save(tmp_path / "set")
    statistics = dict.fromkeys(["halos.parquet", "frame.parquet", "halos.csv"], "catalog")
    statistics |= {"power.txt": "power_spectrum", maps: "maps", "set": "spectra_set"}
    for name, statistic in statistics.items():
        assert read_provenance(tmp_path / name).statistic == statistic
        assert cl.is_current(tmp_path / name, root)
    assert cl.is_current(data["train"], root)
    assert cl.is_current(predictions_dataset(data, np.full((len(data), 2, 4), 0.5)), root)
    assert pd.read_parquet(tmp_path / "halos.parquet").attrs["provenance"] == table.provenance
    np.testing.assert_allclose(np.loadtxt(tmp_path / "power.txt")[:, 1], power)
    to_csv(table.drop_attrs(), tmp_path / "halos.csv", overwrite=True)
    assert not cl.is_current(tmp_path / "halos.csv", root)


def test_a_saved_training_set_names_no_home_folder(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := root.parent))
    lake = cl.open_lake(root, cache=home / "cache").sel(set="CV", snapshot=90)
    data = cl.learn.maps_set(lake, "Mgas", pixels=4, kernel="cic", split=cl.learn.Split(by="name"))
    data.save(tmp_path / "set")
    assert home.name not in (tmp_path / "set" / "set.json").read_text()
    np.testing.assert_array_equal(cl.learn.open_set(tmp_path / "set").read(), data.read())


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_rockstar_columns_with_slashes(tmp_path, suffix):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "hlist_0.50000.list").write_text(
        "#scale(0) id(1) pid(2) Mvir(3) T/|U|(4) Vmax\\@Mpeak(5) mmp?(6) A[x](500c)(7) My/Own(8)\n"
        "#Omega_M = 0.3; Omega_L = 0.7; h0 = 0.7\n#Full box size = 25.000000 Mpc/h\n"
        "0.50000 7 -1 1e12 0.55 210 1 3.5 4.5\n"
    )
    cl.ingest(tmp_path / "run", tmp_path / "lake", suite="Mine", set="A", run="A_0", progress=False)
    lake, names = cl.open_lake(tmp_path / "lake"), SLASHED | {"My/Own": "My_over_Own"}
    tables = [
        lake.catalog("rockstar"),
        lake.catalog("rockstar", list(names), "`T/|U|` < 0.6"),
        lake.catalog("rockstar", list(names.values()), "`T_over_|U|` < 0.6"),
        lake.apply(lambda box: box.catalog("rockstar")),
        lake.box().catalog("rockstar"),
    ]
    for number, table in enumerate(tables):
        path = tmp_path / f"{number}{suffix}"
        table.to_zarr(path, **ZARR) if suffix == ".zarr" else table.to_netcdf(path)
        saved = loaded(path, table)
        xr.testing.assert_equal(saved, table)
        assert [saved[name].item() for name in names.values()] == [0.55, 210, 4.5]
    assert {tables[0][new].source_name: new for new in names.values()} == names
    assert cl.to_pandas(tables[0])["T/|U|"].tolist() == [0.55]


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_other_results_with_slashes_in_their_names(today, tmp_path, suffix):
    one = today.sel(run=SHORT)
    frame = cl.to_pandas(one.catalog("rockstar", "T/|U|"))
    results = [
        ("M/L", one.apply(lambda box: {"M/L": 2.0, "a": box.a})),
        ("M/L", one.apply(lambda box: xr.DataArray(2.0, name="M/L"))),
        ("T/|U|", one.apply(lambda box: box.catalog("rockstar", "T/|U|")["T_over_|U|"])),
        ("T/|U|", cl.ensemble.per_run(frame, "mean")),
    ]
    for number, (name, result) in enumerate(results):
        path, result = tmp_path / f"{number}{suffix}", with_few_labels(result)
        result.to_zarr(path, **ZARR) if suffix == ".zarr" else result.to_netcdf(path)
        xr.testing.assert_equal(saved := loaded(path, result), result)
        if isinstance(saved, xr.Dataset):
            saved = saved[name.replace("/", "_over_")]
        assert saved.source_name == name
