"""Text spectra and CMD's files of several suites."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from camels_lake.export.spectra import save_spectra
from tests.helpers.two_suites import RUNS, SUITES


@pytest.fixture(scope="module")
def both(two_suites_path):
    return cl.open_lake(two_suites_path, suite=SUITES, cache=False).sel(snapshot=60)


def test_each_suite_s_spectra_go_to_its_own_folder(both, tmp_path):
    power = both.power_spectrum(mesh=8, missing="nan")
    save_spectra(power, tmp_path / "text")
    files = {(path.parts[-5], path.parts[-2]): path for path in tmp_path.rglob("*.txt")}
    assert set(files) == {(suite, run) for suite in SUITES for run in RUNS[suite]}
    power = power.compute()
    for (suite, run), path in files.items():
        assert_allclose(np.loadtxt(path)[:, 1], power.sel(suite=suite, run=run))
    with pytest.raises(cl.UsageError, match="2 spectra do not fit"):
        save_spectra(power.sel(run="CV_0"), tmp_path / "one.txt")


def test_each_suite_gets_cmd_s_files_of_its_own_runs(both, tmp_path):
    lake, options = both.sel(set="LH"), {"pixels": 4, "slabs": 1, "kernel": "cic"}
    cl.export_cmd(lake, tmp_path, "Mtot", **options)
    for suite, part in zip(SUITES, lake.split(), strict=True):
        (path,) = tmp_path.glob(f"Maps_Mtot_{suite}_LH_*.npy")
        assert_array_equal(
            np.load(path), part.maps("Mtot", **options).Mtot.values.reshape(-1, 4, 4)
        )
        sidecar = json.loads((tmp_path / f"params_LH_{suite}.json").read_text())
        assert sidecar["runs"] == [run for run in RUNS[suite] if "LH" in run]
