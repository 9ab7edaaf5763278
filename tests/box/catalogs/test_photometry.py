"""The published photometry, from files written with plain h5py to columns of subhalos."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import camels_lake as cl
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog
from tests.helpers.web_server import serve_folder, use_fake_clock

G, FUV = "BC03_luminosity_attenuated_SLOAN_SDSS_g", "BPASS_flux_intrinsic_GALEX_FUV"
DATASETS = {
    G: "BC03/photometry/luminosity/attenuated/SLOAN/SDSS.g",
    FUV: "BPASS/photometry/flux/intrinsic/GALEX FUV",
}
OUTPUTS = {60: 0.48895, 90: 1.0}


def write_run(root, run="CV_0", seed=0):
    """Write a run's catalogs and photometry. Return the file, and {(output, band): column}."""
    path = root / f"Photometry/SIMBA/L25n256/CV/Simba_{run}_photometry.hdf5"
    path.parent.mkdir(parents=True, exist_ok=True)
    rng, expected = np.random.default_rng(seed), {}
    with h5py.File(path, "w") as file:
        for number, a in OUTPUTS.items():
            halos = random_halos(20, seed + number)
            folder = product_folder(root, "FOF_Subfind", run, suite="SIMBA")
            write_catalog(folder, halos, number=number, a=a)
            stars = halos["Subhalo"]["SubhaloLenType"][:, 4]
            ids = rng.permutation(np.flatnonzero(stars > 10))
            file[f"snap_{number:03d}/SubhaloIndex"] = ids.astype(float)
            for band, name in DATASETS.items():
                column = expected[number, band] = np.full(len(stars), np.nan)
                column[ids] = 10 ** rng.uniform(26, 30, len(ids))
                file.create_dataset(f"snap_{number:03d}/{name}", data=column[ids], compression=4)
    return path, expected


def ingested(source, lake_root, **options):
    cl.ingest(source, lake_root, progress=False, **options)
    return cl.open_lake(lake_root)


@pytest.mark.parametrize("way", ["disk", pytest.param("http", marks=pytest.mark.server)])
def test_bands_are_columns_of_the_subhalos_of_all_boxes(release_root, lake_root, monkeypatch, way):
    runs = [write_run(release_root, f"CV_{n}", n)[1] for n in range(2)]
    use_fake_clock(monkeypatch)
    with serve_folder(release_root) as server:
        source = server.url if way == "http" else release_root
        lake = ingested(source, lake_root)
        assert not cl.verify(lake_root, source, progress=False).failed
    table = lake.catalog("subhalos", [G, FUV], units="physical")
    for band in DATASETS:
        assert_array_equal(table[band], np.concatenate([r[n, band] for r in runs for n in OUTPUTS]))
    assert (table[G].units, table[FUV].units) == ("erg/s/Hz", "erg/s/cm^2/Hz")
    assert sorted(lake.sel(run="CV_1", z=0).box().photometry_bands()) == [G, FUV]


def test_a_band_works_wherever_a_field_does(release_root, lake_root):
    g = write_run(release_root)[1][60, G]
    lake = ingested(release_root, lake_root).sel(snapshot=60)
    assert_array_equal(
        lake.catalog("subhalos", G, where=f"{G} > 1e28").id, np.flatnonzero(g > 1e28)
    )
    assert lake.catalog("subhalos", G, top=1, by=G).id.item() == np.nanargmax(g)
    halos = lake.catalog("halos", [G, "GroupFirstSub"]).compute()
    central = halos.GroupFirstSub.values
    assert_array_equal(halos[G], np.where(central >= 0, g[central], np.nan))


def test_a_cached_result_follows_new_photometry(release_root, lake_root):
    path, expected = write_run(release_root)

    def total_light():
        lake = ingested(release_root, lake_root).sel(snapshot=90)
        return lake.apply(lambda box: float(box.catalog("subhalos", G)[G].sum())).values.item()

    assert total_light() == pytest.approx(np.nansum(expected[90, G]))
    with h5py.File(path, "r+") as file:
        file[f"snap_090/{DATASETS[G]}"][...] *= 2
        file.attrs["padding"] = np.zeros(1000)  # The file's time may be the same to the second.
    assert total_light() == pytest.approx(2 * np.nansum(expected[90, G]))


def test_one_file_can_be_named(release_root, lake_root):
    paths = [write_run(release_root, f"CV_{n}")[0] for n in range(2)]
    report = cl.ingest(paths[1], lake_root, progress=False)
    assert [outcome.unit for outcome in report.done] == ["SIMBA L25n256 CV_1 photometry"]


def test_absent_photometry_is_never_taken_for_dark_galaxies(release_root, lake_root):
    path, _ = write_run(release_root)
    with h5py.File(path, "r+") as file:
        del file["snap_060"]
    with pytest.raises(cl.MissingDataError, match="photometry"):
        ingested(release_root, lake_root, products="subfind").catalog("subhalos", G).compute()
    lake = ingested(release_root, lake_root)
    with pytest.raises(cl.MissingDataError, match="lacks this output"):
        lake.catalog("subhalos", G).compute()
    with pytest.raises(cl.UsageError, match=G):
        lake.catalog("subhalos", G[:-1] + "q")


def test_photometry_of_another_catalog_is_refused(release_root, lake_root):
    write_run(release_root)
    folder = product_folder(release_root, "FOF_Subfind", suite="SIMBA")
    write_catalog(folder, random_halos(20, 5), number=90, a=1.0)
    with pytest.raises(cl.SourceError, match="another Subfind catalog"):
        ingested(release_root, lake_root).sel(z=0).catalog("subhalos", G).compute()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("SubhaloIndex", lambda ids: ids + 0.5, "not a list of rows"),
        ("SubhaloIndex", lambda ids: 0 * ids, "repeats a subhalo"),
        (DATASETS[G], lambda values: values[1:], "has shape"),
    ],
)
def test_a_damaged_file_is_refused(release_root, lake_root, name, change, message):
    with h5py.File(write_run(release_root)[0], "r+") as file:
        output = file["snap_090"]
        values = change(output[name][...])
        del output[name]
        output[name] = values
    with pytest.raises(cl.IngestError, match=message):
        ingested(release_root, lake_root)


@pytest.mark.parametrize("lacks", ["file", "output"])
def test_a_box_without_photometry_is_a_gap(release_root, lake_root, lacks):
    expected, (path, _) = write_run(release_root)[1][60, G], write_run(release_root, "CV_1", 1)
    with h5py.File(path, "r+") as file:
        del file["snap_060"]
    if lacks == "file":
        path.unlink()
    lake = ingested(release_root, lake_root).sel(snapshot=60)
    relation = {
        "kind": "subhalos",
        "x": "SubhaloMass",
        "y": G,
        "where": f"{G} > 0",
        "bins": [1, 1e20],
    }
    with pytest.raises(cl.MissingDataError, match=r'photometry.*missing="nan"'):
        lake.apply(cl.stats.relation, **relation).compute()
    for missing, others in (("nan", [np.nan]), ("drop", [])):
        assert_array_equal(lake.catalog("subhalos", G, missing=missing)[G], expected)
        bright = lake.catalog("subhalos", "SubhaloMass", where=f"{G} > 1e28", missing=missing)
        assert_array_equal(bright.id, np.flatnonzero(expected > 1e28))
        median = lake.apply(cl.stats.relation, missing=missing, **relation).value
        np.testing.assert_allclose(median.values.ravel(), [np.nanmedian(expected), *others])
