"""The release's own spectra, maps and star-formation logs, each without a snapshot."""

import gzip
import json
import shutil

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.kernels.spectra.modes import mode_bins
from tests.helpers.handmade_halos import product_folder
from tests.helpers.results import assert_identical

TNG = "IllustrisTNG"


def ingest(source, lake, **options):
    """Ingest a source into a lake, and open the lake."""
    cl.ingest(source, lake, progress=False, **options)
    return cl.open_lake(lake)


def write_file(path, data):
    """Write text or bytes to a file, making its folder, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


# ---- Spectra


@pytest.fixture
def real_pk(shared_data, release_root):
    """The files of 1P_p7_0 and of its twin, in the release's layout."""
    paths = []
    for suite in (TNG, f"{TNG}_DM"):
        text = (shared_data / "published-pk" / f"i{suite[1:]}_Pk_m_z=0.05.txt").read_bytes()
        folder = product_folder(release_root, "Pk", "1P_p7_0", suite=suite)
        paths.append(write_file(folder / "Pk_m_z=0.05.txt", text))
    return paths


def test_the_suppression_of_real_spectra(real_pk, release_root, lake_root):
    lake = ingest(release_root, lake_root).sel(run="1P_p7_0", z=0.05)
    hydro, nbody = map(np.loadtxt, real_pk)
    np.testing.assert_allclose(lake.suppression(published=True), hydro[:, 1] / nbody[:, 1], 1e-12)
    with pytest.raises(cl.UsageError, match="cannot honour window='tsc'"):
        lake.suppression(published=True, window="tsc")


def test_real_spectra_are_served_with_the_estimators_bins(real_pk, release_root, lake_root):
    lake = ingest(release_root, lake_root).sel(run="1P_p7_0", z=0.05)
    power = lake.power_spectrum(published=True)
    hydro, nbody = map(np.loadtxt, real_pk)
    assert power.chunks and power.dims == ("k",) and power.snapshot == 88
    assert (power.attrs["mesh"], power.attrs["units"]) == (512, "(Mpc/h)^3")
    np.testing.assert_array_equal(power, hydro[:, 1])
    np.testing.assert_allclose(power.k, hydro[:, 0], rtol=1e-11)
    assert (power.modes.sum(), (~power.beyond_nyquist).sum()) == (67_108_867, 255)
    ratio = power / lake.nbody.power_spectrum("dm", published=True)
    np.testing.assert_array_equal(ratio, hydro[:, 1] / nbody[:, 1])
    assert not cl.verify(lake_root, source=release_root, progress=False).failed


def test_spectra_are_read_despite_a_bom_windows_line_ends_or_gzip(real_pk, release_root, lake_root):
    expected, text = np.loadtxt(real_pk[0])[:, 1], real_pk[0].read_bytes()
    write_file(real_pk[0], b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n")
    write_file(real_pk[0].with_name("Pk_g_z=0.05.txt.gz"), gzip.compress(text.rstrip()))
    power = ingest(release_root, lake_root).power_spectrum(["gas", "matter"], published=True)
    np.testing.assert_array_equal(power.squeeze(), [expected, expected])


@pytest.mark.parametrize("kept", [0, 50, 100, 50 * 221, 50 * 442, -3, -30])
def test_a_truncated_spectrum_is_refused(real_pk, release_root, lake_root, kept):
    write_file(real_pk[0], real_pk[0].read_bytes()[:kept])
    with pytest.raises(cl.IngestError, match=r"(?i)Pk_m_z=0.05.txt.*download"):
        ingest(release_root, lake_root)


def test_a_spectrum_that_was_not_downloaded_is_nan_only_on_request(
    real_pk, release_root, lake_root
):
    lake = ingest(release_root, lake_root)
    with pytest.raises(cl.MissingDataError, match="Pk_s was never ingested"):
        lake.power_spectrum("stars", published=True)
    assert lake.power_spectrum("stars", published=True, missing="nan").isnull().all()
    assert lake.nbody.power_spectrum("gas", published=True).isnull().all()


def test_gaps_among_published_spectra(real_pk, release_root, lake_root):
    other = product_folder(release_root, "Pk", "CV_0")
    for z in ("0.05", "2.00"):
        write_file(other / f"Pk_m_z={z}.txt", real_pk[0].read_bytes())
    lake = ingest(release_root, lake_root)
    with pytest.raises(cl.MissingDataError, match=r"lack pk.*1P_p7_0 snapshot 44"):
        lake.power_spectrum(published=True)
    filled = lake.power_spectrum(published=True, missing="nan").notnull().all("k")
    assert filled.values.tolist() == [[False, True], [True, True]]
    assert lake.power_spectrum(published=True, missing="drop").run.values.tolist() == ["CV_0"]


# ---- Round trips

RUNS = ["CV_0", "CV_1"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A synthetic archive, and a lake of its snapshots and its published files."""
    root = tmp_path_factory.mktemp("published")
    products = ["snapshot", "pk", "cmd", "sfr"]
    cl.synthetic.write_archive(
        root / "archive", runs=RUNS, particles=12, pieces=1, tracers=False, products=products
    )
    return root, ingest(root / "archive", root / "lake").sel(z=0)


def assert_same_labels(published, computed):
    """Assert that two results have identical coordinates."""
    assert_identical(*(xr.Dataset(coords=r.coords).compute() for r in (published, computed)))


def test_published_spectra_divide_by_computed_ones(both):
    _, lake = both
    for part in (lake, lake.nbody):
        species = ["matter", "dm", "gas", "stars"]
        published, computed = (part.power_spectrum(species, published=p) for p in (True, False))
        assert_same_labels(published, computed)
        assert (published.name, published.units) == (computed.name, computed.units)
        xr.testing.assert_allclose(published, computed, rtol=1e-5)


def test_published_maps_are_labelled_like_computed_ones(both):
    _, lake = both
    for part, fields in ((lake, ["T", "Mgas"]), (lake.nbody, "Mtot")):
        published, computed = (
            part.maps(fields, axis=["z", "y"], published=p) for p in (True, False)
        )
        assert_same_labels(published, computed)
        xr.testing.assert_allclose(published, computed, rtol=1e-5)
        assert all(v.units == computed[n].units and v.chunks for n, v in published.items())


@pytest.mark.parametrize(
    "options",
    [{"window": "tsc"}, {"interlaced": True}, {"mesh": 16}, {"wind": False}, {"cross": "gas"}],
)
def test_spectra_refuse_what_the_files_cannot_honour(both, options):
    with pytest.raises(cl.UsageError, match=next(iter(options))):
        both[1].power_spectrum(published=True, **options)


@pytest.mark.parametrize(
    "options", [{"kernel": "sphere"}, {"pixels": 8}, {"slabs": 5}, {"center": (1, 2, 3)}]
)
def test_maps_refuse_what_the_files_cannot_honour(both, options):
    with pytest.raises(cl.UsageError, match=next(iter(options))):
        both[1].maps("T", published=True, **options)


def test_an_export_of_some_runs_comes_back_under_their_names(both, tmp_path, lake_root):
    one = both[1].sel(run=["CV_1"])
    cl.export_cmd(one, tmp_path / "cmd", "Mgas", slabs=2, kernel="cic")
    back = ingest(tmp_path / "cmd", lake_root).sel(z=0).maps("Mgas", published=True)
    assert (back.run.item(), back.sigma8.item(), back.volume) == ("CV_1", 0.8, "L50n512")
    np.testing.assert_array_equal(back.Mgas, one.maps("Mgas", slabs=2, kernel="cic").Mgas)


def test_the_commands_serve_published_files(both, tmp_path, lake_root):
    root, lake = both
    ingest(root / "archive", lake_root, products=["pk", "cmd"])
    for command, output in (("spectra", "pk.nc"), ("maps", "maps.nc"), ("maps", "slab.png")):
        arguments = [command, str(lake_root), "--published", "--run", "CV_1", "--z", "0"]
        result = CliRunner().invoke(main, [*arguments, "-o", str(tmp_path / output)])
        assert result.exit_code == 0, result.output
    with xr.open_dataset(tmp_path / "pk.nc") as saved:
        np.testing.assert_allclose(saved.power, lake.sel(run="CV_1").power_spectrum(), rtol=1e-5)


# ---- CMD's arrays


def write_maps(root, set_name, runs, *, pixels=2, each=15, labels=None, tag=TNG, field="T"):
    """Write an array of CMD maps and return its path and values, which count up from 1."""
    folder = root / "2D_maps" / "data" / tag.partition("_")[0]
    folder.mkdir(parents=True, exist_ok=True)
    values = 1 + np.arange(runs * each * pixels**2, dtype="f4").reshape(-1, pixels, pixels)
    np.save(path := folder / f"Maps_{field}_{tag}_{set_name}_z=0.00.npy", values)
    if labels is not None:
        np.savetxt(folder / f"params_{set_name}_{tag}.txt", labels, "%.6e")
    return path, values


EX_LABELS = [[0.3, 0.8, 1, 1, 1, 1], [0.3, 0.8, 1, 100, 1, 1], [0.3, 0.8, 100, 1, 1, 1]]
EX_LABELS += [[0.3, 0.8, 0, 0, 1, 1]]


def test_a_lake_of_cmd_alone(release_root, lake_root):
    _, values = write_maps(release_root, "EX", 4, pixels=256, labels=EX_LABELS)
    write_maps(release_root, "EX", 4, pixels=256, tag=f"Nbody_{TNG}", field="Mtot")
    lake = ingest(release_root, lake_root).sel(z=0)
    maps = lake.maps("T", published=True)
    assert (maps.volume, maps.u[0], maps["T"].units) == ("L25n256", 25 / 512, "K")
    assert maps.A_AGN1.values.tolist() == [1, 100, 1, 0]
    assert maps.WindEnergyIn1e51erg.sel(run="EX_2") == 360
    image = maps["T"].sel(run="EX_2", axis="y", slab=3)
    np.testing.assert_array_equal(image, values[15 * 2 + 5 + 3])
    twin = lake.nbody.maps("Mtot", published=True).Mtot.sel(run="EX_2", axis="x", slab=1)
    np.testing.assert_array_equal(twin, values[1])  # EX runs share the twin EX_0
    with pytest.raises(cl.MissingDataError, match="of T, not HI"):
        lake.maps("HI", published=True)
    again = cl.ingest(release_root, lake_root, progress=False)
    assert {outcome.action for outcome in again.outcomes} == {"unchanged"}
    assert not cl.verify(lake_root, source=release_root, progress=False).failed


def test_a_volume_is_never_guessed(release_root, lake_root):
    write_maps(release_root, "EX", 4, labels=EX_LABELS)
    with pytest.raises(cl.SourceError, match="Name the --volume"):
        ingest(release_root, lake_root)
    assert ingest(release_root, lake_root, volume="L25n256").index.sizes["run"] == 4


def test_part_of_a_set_needs_a_table_that_agrees(release_root, lake_root):
    write_maps(release_root, "LH", 2, labels=[[0.2, 0.7, 1, 1, 1, 1], [0.4, 0.9, 1, 1, 1, 1]])
    with pytest.raises(cl.SourceError, match="holds 2 runs, but LH has 1,000"):
        ingest(release_root, lake_root, volume="L25n256")
    table = release_root / "Parameters" / TNG / f"CosmoAstroSeed_{TNG}_L25n256_LH.txt"
    write_file(table, "#Name Omega_m sigma_8 seed\nLH_0 0.4 0.9 7\nLH_1 0.2 0.7 8\n")
    with pytest.raises(cl.SourceError, match=r"Row 0 of .* is not LH_0"):
        ingest(release_root, lake_root)
    write_file(table, "#Name Omega_m sigma_8 seed\nLH_0 0.2 0.7 7\nLH_1 0.4 0.9 18\n")
    assert ingest(release_root, lake_root).index.seed.values.tolist() == [7, 18]


@pytest.mark.parametrize(("volume", "each"), [("L25n256", 15), ("L50n512", 30)])
@pytest.mark.parametrize("with_table", [False, True])
def test_the_rows_of_1p_follow_its_labels(
    shared_data, release_root, lake_root, volume, each, with_table
):
    table = shared_data / "parameters" / f"CosmoAstroSeed_{TNG}_{volume}_1P.txt"
    rows = np.random.default_rng(0).permutation(np.genfromtxt(table, str))
    labels = rows[:, 1:-1].astype(float)
    path, values = write_maps(release_root, "1P", len(rows), each=each, labels=labels)
    if with_table:
        shutil.copy(table, path.parent)
    runs = ["1P_p1_n2", "1P_p15_3", "1P_p22_n1", "1P_p28_2"]
    lake = ingest(release_root, lake_root, volume=volume, run=runs)
    first = lake.maps("T", published=True)["T"].isel(snapshot=0, axis=0, slab=0, u=0, v=0)
    row_numbers = [rows[:, 0].tolist().index(run) for run in runs]
    np.testing.assert_array_equal(first, values[np.multiply(row_numbers, each), 0, 0])


def test_the_rows_of_1p_do_not_depend_on_the_order_of_its_table(release_root, lake_root):
    labels = np.array([[0.3, 0.8, 2, 1, 1, 1], [0.3, 0.8, 1, 2, 1, 1]])
    path, values = write_maps(release_root, "1P", 2, labels=labels)
    text = "Name Omega_m sigma_8 A_AGN1 A_SN1 A_SN2 A_AGN2\n"
    text += "1P_4_1 0.3 0.8 2 1 1 1\n1P_3_1 0.3 0.8 1 2 1 1\n"
    write_file(path.with_name(f"CosmoAstroSeed_{TNG}_L25n256_1P.txt"), text)
    maps = ingest(release_root, lake_root).maps("T", published=True)["T"]
    np.testing.assert_array_equal(maps.isel(snapshot=0, axis=0, slab=0), values[[0, 15]])
    path.with_name(f"params_1P_{TNG}.txt").unlink()
    with pytest.raises(cl.SourceError, match="nothing tells which runs"):
        ingest(release_root, lake_root, volume="L25n256")


def test_1p_without_labels_is_refused_and_spares_other_sets(release_root, lake_root):
    write_maps(release_root, "1P", 3)
    write_maps(release_root, "EX", 4)
    with pytest.raises(cl.IngestError, match="nothing tells which runs its 3 rows are"):
        ingest(release_root, lake_root, volume="L25n256")
    assert ingest(release_root, lake_root, volume="L25n256", set="EX").index.sizes["run"] == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "its header calls for"),
        (lambda data: data[:-20_000] + bytes(20_000), "ends in zeros"),
        (lambda data: data[:50_000] + bytes(50_000) + data[100_000:], "has blanks in maps 0 to 14"),
        (lambda data: b"<html>Not found</html>", "is not a NumPy array"),
        (lambda data: data.replace(b"'<f4'", b"'|O' "), "holds object"),
    ],
)
def test_a_damaged_array_is_refused(release_root, lake_root, damage, message):
    path, _ = write_maps(release_root, "EX", 4, pixels=64)
    write_file(path, damage(path.read_bytes()))
    with pytest.raises(cl.LakeError, match=message):
        ingest(release_root, lake_root, volume="L25n256")


def test_a_run_name_in_a_sidecar_cannot_be_a_path(release_root, lake_root):
    path, _ = write_maps(release_root, "EX", 1)
    sidecar = {"volume": "L25n256", "columns": [], "runs": ["EX_0/../.."]}
    write_file(path.with_name(f"params_EX_{TNG}.json"), json.dumps(sidecar))
    with pytest.raises(cl.SourceError, match="does not list distinct runs"):
        ingest(release_root, lake_root)


# ---- Star-formation logs


def log_text(times):
    """Return the text of an `sfr.txt` with one line for each scale factor."""
    rows = ([a, 0.1 * n, 10.0 + n, 1.0, 0.2, 0.5 * n] for n, a in enumerate(times))
    return "".join(" ".join(f"{value:14e}" for value in row) + "\n" for row in rows)


def test_a_real_log_in_every_unit_system(shared_data, lake_root):
    source = shared_data / "arepo"
    expected = np.loadtxt(next(source.glob(f"Sims/{TNG}/*/CV/CV_0/extra_files/sfr.txt")))
    lake = ingest(source, lake_root, products=["sfr", "subfind"], run="CV_0", suite=TNG)
    box = lake.sel(run="CV_0", z=0).box()
    code = box.sfr_log(units="code", repeats=True)
    np.testing.assert_array_equal(np.column_stack([code.a, *code.values()]), expected)
    physical = box.sfr_log(units="physical")
    assert (physical.cumulative_mass.units, physical.sfr.units, box.h < 1) == (
        "Msun",
        "Msun/yr",
        True,
    )
    np.testing.assert_allclose(physical.cumulative_mass, expected[:, 5] * 1e10 / box.h)
    np.testing.assert_array_equal(physical.sfr, expected[:, 2])


def test_logs_alone_with_a_restart_and_a_cut_line(release_root, lake_root):
    text = log_text([0.1, 0.2, 0.3, 0.4, 0.3, 0.4, 0.5, 0.5, 0.6])[:-2]
    write_file(product_folder(release_root, "Sims") / "extra_files/sfr.txt", text)
    windows = "\ufeff" + log_text([0.25, 0.5]).replace("\n", "\r\n").rstrip()
    write_file(product_folder(release_root, "Sims", "CV_1") / "sfr.txt", windows)
    report = cl.ingest(release_root, lake_root, progress=False)
    assert sum("unfinished line" in note for note in report.notes) == 1
    lake = cl.open_lake(lake_root)
    logs = lake.apply(cl.Box.sfr_log, needs="sfr").compute()
    assert logs.run.values.tolist() == ["CV_0"] * 6 + ["CV_1"] * 2
    assert logs.sfr.values.tolist() == [10, 11, 14, 15, 16, 17, 10, 11]
    assert (logs.z[-1], logs.cumulative_mass[-1]) == (1, 0.5e10)
    assert lake.apply(cl.Box.sfr_log, needs="sfr", repeats=True).sizes["row"] == 10
    physical = lake.apply(cl.Box.sfr_log, needs="sfr", units="physical")  # CV fixes h.
    assert physical.cumulative_mass[-1] == pytest.approx(0.5e10 / 0.6711)
    write_file(product_folder(release_root, "Sims", "SB28_0") / "sfr.txt", windows)
    with pytest.raises(cl.MissingDataError, match="Physical masses need h"):
        ingest(release_root, lake_root).apply(cl.Box.sfr_log, needs="sfr", units="physical")


def test_a_broken_line_in_a_log_is_named(release_root, lake_root):
    text = log_text([0.1, 0.2])[:-20] + log_text([0.2, 0.3])
    write_file(product_folder(release_root, "Sims") / "sfr.txt", text)
    with pytest.raises(cl.IngestError, match="line 2: expected 6 numbers"):
        ingest(release_root, lake_root)


@pytest.mark.parametrize("k_is_nan", [False, True])
def test_initial_conditions_and_absent_species_fail_nothing(release_root, lake_root, k_is_nan):
    k = 2 * np.pi / 25 * mode_bins(6).mean_n
    folder = product_folder(release_root, "Pk", "LH_0")
    folder.mkdir(parents=True)
    absent = np.column_stack([k * np.nan if k_is_nan else k, k * np.nan])
    for name in ("m_z=127.00", "m_z=6.00"):
        np.savetxt(folder / f"Pk_{name}.txt", np.column_stack([k, 5 / k]))
    for name in ("bh_z=6.00", "bh_z=5.00"):  # the second is alone at its redshift
        np.savetxt(folder / f"Pk_{name}.txt", absent)
    lake = ingest(release_root, lake_root)
    assert lake.index.snapshot.values.tolist() == [14, 18]
    np.testing.assert_array_equal(lake.sel(z=6).power_spectrum(published=True), [5 / k])
    black_holes = lake.power_spectrum("bh", published=True)
    assert black_holes.isnull().all()
    np.testing.assert_allclose(black_holes.k, k)
    assert not cl.verify(lake_root, release_root, progress=False).failed
