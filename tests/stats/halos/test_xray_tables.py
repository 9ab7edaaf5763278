"""X-ray profiles from the tables of yt and pyXSIM."""

import shutil

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.jobs.job_file import read_job
from tests.helpers import emissivity_files as given
from tests.helpers.emissivity_files import BAND, write_atomdb_pair, write_yt_table
from tests.helpers.halo_gas import CENTER, MEGAPARSECS, R200, write_galaxy_cluster
from tests.helpers.handmade_snapshots import BOX, H
from tests.helpers.reference_statistics import BOLTZMANN, KILOPARSEC, PROTON, SUN
from tests.helpers.small_lakes import ingest_and_open, particle_reads, peer_answers

EDGES = (
    np.arange(11) / 10
)  # each ring has one cell: the peers' eight, a cold and a star-forming one
ONE = {"bins": EDGES, "center": "position", "top": 1, "by": "Group_M_Crit200", "band": BAND}
KELVIN = np.append(given.KELVIN, [1e4, 1e7])
HYDROGEN_DENSITY = np.append(given.HYDROGEN_DENSITY, [1, 1])
GRAMS = 1e10 * SUN / H  # of each cell
VOLUMES = 0.76 * GRAMS / PROTON / HYDROGEN_DENSITY  # cm^3


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    electrons = np.append(given.ELECTRONS, [1, 1])
    gas = {
        "Masses": np.ones(10),
        "Density": (MEGAPARSECS * 1000 * KILOPARSEC) ** 3 / VOLUMES,
        "InternalEnergy": KELVIN * BOLTZMANN / PROTON * 1.5e-10 * (1.0789 + electrons) / 1.3156,
        "ElectronAbundance": electrons,
        "GFM_Metallicity": np.append(given.METALLICITY, [0.01, 0.01]),
        "StarFormationRate": np.arange(10) == 9,
    }
    gas = {name: values.astype("f4") for name, values in gas.items()}
    gas["Coordinates"] = (CENTER + np.outer(EDGES[1:] - 0.05, [R200, 0, 0])) % BOX
    write_galaxy_cluster(root := tmp_path_factory.mktemp("cells"), {"PartType0": gas})
    return ingest_and_open(root, cache=None)


def emissivities(lake, file, **options):
    """Return each cell's power per volume in erg/s/cm^3, from the profile "xray"."""
    table = lake.apply(cl.stats.profiles, fields="xray", emissivity=file, **ONE | options)
    areas = np.pi * np.diff((EDGES * R200 * MEGAPARSECS * 1000) ** 2)
    return table.xray.values[0] * areas / VOLUMES


@pytest.mark.parametrize("model", ["apec", "cloudy"])
def test_yts_tables_give_yts_emissivities(lake, tmp_path, model):
    found = emissivities(lake, write_yt_table(tmp_path, model))
    assert_allclose(found, [*peer_answers("xray")[model], 0, 0], 2e-5)


def test_atomdbs_files_give_pyxsims_emissivities(lake, tmp_path):
    continua, lines = write_atomdb_pair(tmp_path)
    found = emissivities(lake, continua)
    assert_allclose(found, [*peer_answers("xray")["pyxsim"], 0, 0], 5e-4)
    assert_array_equal(emissivities(lake, str(lines)), found)
    with pytest.raises(cl.UsageError, match=r"covers 0\.01 to 100 keV"):
        emissivities(lake, lines, band=(500, 2000))
    lines.write_bytes(b"<html>Not found</html>")
    with pytest.raises(cl.SourceError, match="not a whole table"):
        emissivities(lake, continua)
    lines.unlink()
    with pytest.raises(cl.UsageError, match=r"line\.fits, which does not exist"):
        emissivities(lake, continua)


def test_metals_scale_with_the_solar_metallicity(lake, tmp_path):
    file = write_yt_table(tmp_path, "apec")
    one, two, four = (emissivities(lake, file, solar_metallicity=n * 0.01295) for n in (1, 2, 4))
    assert_allclose(one[:8], peer_answers("xray")["apec"], 2e-5)
    assert_allclose(one - two, 2 * (two - four), 1e-9)
    assert ((one > two) == [*(given.METALLICITY > 0), False, False]).all()
    with pytest.raises(cl.UsageError, match="mass fraction"):
        emissivities(lake, file, solar_metallicity=1)


def test_the_default_profiles_have_xray_only_with_a_table(lake, tmp_path):
    file = write_yt_table(tmp_path, "apec")
    without, with_table = (
        lake.apply(cl.stats.profiles, emissivity=each, **ONE) for each in (None, file)
    )
    assert (list(without)[-2:], list(with_table)[-2:]) == (["y", "bremsstrahlung"], ["y", "xray"])
    both = cl.stats.profiles(lake.box(), ["xray", "bremsstrahlung"], emissivity=file, **ONE)
    assert_array_equal(both.xray, with_table.xray)
    assert_array_equal(both.bremsstrahlung, without.bremsstrahlung)
    with_table.to_netcdf(tmp_path / "profiles.nc")
    assert str(tmp_path) not in str(with_table.attrs)


def test_a_mean_can_be_weighted_by_emission(lake, tmp_path):
    options = ONE | {"bins": [0, 1], "emissivity": write_yt_table(tmp_path, "cloudy")}
    table = cl.stats.profiles(lake.box(), "Temperature", weight="xray", projected=True, **options)
    expected = np.average(given.KELVIN, weights=peer_answers("xray")["cloudy"] * VOLUMES[:8])
    assert_allclose(table.Temperature, expected, 2e-5)


def test_results_are_cached_by_a_files_values_and_not_its_name(lake, tmp_path):
    first = emissivities(lake, file := write_yt_table(tmp_path, "apec", 3))
    with particle_reads() as reads:
        assert_array_equal(emissivities(lake, shutil.copy(file, tmp_path / "copy")), first)
    assert not reads
    assert_allclose(emissivities(lake, write_yt_table(tmp_path, "apec", 6)), 2 * first)


def test_a_table_that_does_not_fit_is_refused(lake, tmp_path):
    file = write_yt_table(tmp_path, "apec")
    with pytest.raises(cl.UsageError, match=r"covers 0\.1 to 100 keV"):
        emissivities(lake, file, band=(0.05, 2))
    with h5py.File(file, "r+") as table:
        table["emissivity_metals"][:, 15] = np.nan
    with pytest.raises(cl.SourceError, match="not finite"):
        emissivities(lake, file)
    with h5py.File(file, "r+") as table:
        table.attrs["version"] = 2
    with pytest.raises(cl.SourceError, match="version 2, and not 3"):
        emissivities(lake, file)
    file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(cl.SourceError, match="not a whole table"):
        emissivities(lake, file)


def test_a_job_finds_its_table_beside_its_file(tmp_path):
    name = write_yt_table(tmp_path, "apec").name
    text = 'source = "a"\nlake = "b"\n[[statistics]]\nname = "profiles"\nfields = "xray"\n'
    (job := tmp_path / "job.toml").write_text(f'{text}emissivity = "{name}"')
    assert read_job(job, {}).statistics[0].options["emissivity"] == str(tmp_path / name)
    job.write_text(text)
    with pytest.raises(cl.UsageError, match="needs a table"):
        read_job(job, {})
