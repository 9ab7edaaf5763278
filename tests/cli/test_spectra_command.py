"""`camels-lake spectra`, and the formats it saves."""

import io

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.export.spectra import save_spectra
from tests.helpers.handmade_snapshots import (
    SNAPSHOT,
    A,
    random_particles,
    run_folder,
    write_snapshot,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    root = tmp_path_factory.mktemp("spectra")
    for seed, (run, omega) in enumerate({"CV_0": 0.3, "LH_0": 0.2, "LH_1": 0.4}.items()):
        data = random_particles(gas=30, dm=64, stars=10, seed=seed)
        write_snapshot(run_folder(root, run), data, header={"Omega0": omega})
    write_snapshot(
        run_folder(root), random_particles(gas=30, dm=64), number=90, a=0.9999999999999999
    )
    write_snapshot(run_folder(root, suite="IllustrisTNG_DM"), random_particles(dm=64), a=A)
    cl.ingest(root, root / "lake", progress=False)
    return root / "lake"


@pytest.fixture
def lake(path):
    return cl.open_lake(path, cache=False)


@pytest.fixture
def spectra(path, tmp_path, monkeypatch):
    """Runs the command in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    return lambda words: CliRunner().invoke(
        main, ["spectra", str(path), *words.split()], catch_exceptions=False
    )


def files(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("name", "options"), [("pk.nc", {}), ("pk.zarr", {"engine": "zarr", "consolidated": False})]
)
def test_netcdf_and_zarr_hold_what_python_gives(spectra, lake, name, options):
    done = spectra(f"--snapshot 61 --species gas,stars --mesh 12 --no-wind -o {name}")
    assert done.output == f"Saved spectra (CV: 1 of 27, LH: 2 of 1,000) to {name}.\n"
    expected = lake.sel(snapshot=61).power_spectrum(["gas", "stars"], 12, wind=False)
    xr.testing.assert_identical(xr.load_dataarray(name, **options), expected.compute())


def test_the_estimator_s_options_act_as_in_python(spectra, lake):
    spectra(
        "--run LH_0 --snapshot 61 --species gas --window tsc --interlaced --remove-shot-noise "
        "--weight Pressure*Volume --cross gas --cross-weight Volume --redshift-space --multipoles"
    )
    flags = dict.fromkeys(["interlaced", "remove_shot_noise", "redshift_space", "multipoles"], True)
    expected = lake.sel(run="LH_0", snapshot=61).power_spectrum(
        "gas", window="tsc", weight="Pressure*Volume", cross="gas", cross_weight="Volume", **flags
    )
    xr.testing.assert_identical(xr.load_dataarray("spectra.nc"), expected.compute())


@pytest.mark.parametrize(
    ("words", "runs", "snapshots"),
    [
        ("--run LH_1 --snapshot 61", "LH_1", SNAPSHOT),
        ("--run LH_1 --run CV_0 --snapshot 61,", ["LH_1", "CV_0"], [SNAPSHOT]),
        ("--run LH_0: --snapshot :70", ["LH_0", "LH_1"], [SNAPSHOT]),
        ("--set CV,LH --parameter Omega0=0.35: --snapshot 61", ["LH_1"], SNAPSHOT),
        ("--missing drop", ["CV_0"], [SNAPSHOT, 90]),
        ("--nbody --missing drop", ["CV_0"], [SNAPSHOT]),
    ],
)
def test_the_selection_words_act_as_in_sel(spectra, words, runs, snapshots):
    assert spectra(words).exit_code == 0
    saved = xr.load_dataarray("spectra.nc")
    assert (saved.run.values.tolist(), saved.snapshot.values.tolist()) == (runs, snapshots)


def test_text_goes_in_the_release_s_tree_without_gaps_or_absent_species(spectra, lake, tmp_path):
    spectra("--run CV_0,LH_0 --species matter,stars,bh --missing nan -o out")
    spectra("--run CV_0 --snapshot 61 --nbody --species dm -o out")
    assert files(tmp_path / "out/Pk") == [
        "IllustrisTNG/L25n256/CV/CV_0/Pk_m_z=0.00.txt",
        "IllustrisTNG/L25n256/CV/CV_0/Pk_m_z=1.00.txt",
        "IllustrisTNG/L25n256/CV/CV_0/Pk_s_z=1.00.txt",
        "IllustrisTNG/L25n256/LH/LH_0/Pk_m_z=1.00.txt",
        "IllustrisTNG/L25n256/LH/LH_0/Pk_s_z=1.00.txt",
        "IllustrisTNG_DM/L25n256/CV/CV_0/Pk_c_z=1.00.txt",
    ]
    expected = lake.sel(run="LH_0", snapshot=61).power_spectrum("stars")
    saved = np.loadtxt("out/Pk/IllustrisTNG/L25n256/LH/LH_0/Pk_s_z=1.00.txt")
    np.testing.assert_array_equal(saved.T, [expected.k, expected])


def test_text_has_the_published_format_to_the_byte(lake, tmp_path, shared_data):
    published = (shared_data / "published-pk" / "illustrisTNG_Pk_m_z=0.05.txt").read_text()
    k, power = np.loadtxt(io.StringIO(published)).T
    ours = lake.sel(run="CV_0", z=0).power_spectrum()
    save_spectra(ours.reindex(k=k).copy(data=power), tmp_path / "pk.txt")
    assert (tmp_path / "pk.txt").read_text() == published


@pytest.mark.parametrize("name", ["pk.nc", "pk.zarr", "pk.txt", "folder"])
def test_an_output_is_replaced_only_when_asked(spectra, tmp_path, name):
    def contents():
        return [(tmp_path / file).read_bytes() for file in files(tmp_path)]

    words = f"--run CV_0 --z 0 -o {name}"
    spectra(words)
    before = contents()
    assert "--overwrite" in spectra(f"{words} --mesh 12").output
    assert contents() == before
    assert spectra(f"{words} --mesh 12 --overwrite").exit_code == 0
    assert contents() != before


def test_a_folder_of_other_things_is_never_replaced(spectra, tmp_path):
    (tmp_path / "mine.zarr").mkdir()
    (tmp_path / "mine.zarr" / "thesis.tex").touch()
    assert "is not replaced" in spectra("--snapshot 61 -o mine.zarr --overwrite").output
    assert files(tmp_path) == ["mine.zarr/thesis.tex"]


def test_the_cache_can_be_moved_or_switched_off(spectra, path, tmp_path):
    before = files(path)
    spectra("--snapshot 61 --mesh 10 --no-cache -o a.nc")
    spectra("--snapshot 61 --mesh 10 --cache mine -o b.nc")
    assert (files(path), len(files(tmp_path / "mine"))) == (before, 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "LH_0 snapshot 90"),
        ("--run CV_9", "Did you mean 'CV_0'"),
        ("--suite SIMBA", "IllustrisTNG"),
        ("--snapshot last", "not a value"),
        ("--z 0:1:2", "not a value"),
        ("--z 0 --snapshot 90", "not by both"),
        ("--parameter Omega0", "NAME=RANGE"),
        ("--parameter self=1", "Unknown selection word"),
        ("--parameter Omega0=5:6", "from 0.2 to 0.4"),
        ("--snapshot 61 --species baryons", "matter, gas, dm"),
        ("--snapshot 61 --mesh 0", "whole number from 2"),
        ("--snapshot 61 -o all.txt", "3 spectra do not fit"),
        ("--snapshot 61 --multipoles -o text", "no room for ell"),
        ("--snapshot 61 --cross gas -o text", "would pass for"),
        ("--snapshot 61 --weight Speed -o text", "would pass for"),
        ("--snapshot 61 --redshift-space -o text", "would pass for"),
        ("--snapshot 61 -o pk.csv", "not .csv"),
        ("--snapshot 61 --run CV_0 --species bh -o pk.txt", "no such particles"),
        (f"--snapshot 61 -o {'x' * 300}.nc", "Cannot write"),
    ],
)
def test_a_mistake_gives_one_message_and_no_file(spectra, tmp_path, words, message):
    done = spectra(words)
    assert done.exit_code != 0
    assert message in done.output
    assert not list(tmp_path.iterdir())


def test_a_spectrum_of_halos_saves_as_one_text_file_but_has_no_name_in_the_release(lake, tmp_path):
    power = lake.sel(run="CV_0", snapshot=61).power_spectrum("dm", 8).assign_attrs(species="halos")
    power = power.drop_vars("species", errors="ignore")
    save_spectra(power, tmp_path / "pk.txt")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "pk.txt")[:, 1], power)
    with pytest.raises(cl.UsageError, match="no file name for spectra of halos"):
        save_spectra(power, tmp_path / "folder")
