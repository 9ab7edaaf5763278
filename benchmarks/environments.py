"""Each peer lives in an environment of its own, made on first use."""

import os
import subprocess
import sys
from pathlib import Path

# Pylians 0.12 builds only against these, on Python 3.10. PYLIANS_PYTHON may name that interpreter.
_PYLIANS_NEEDS = ["cython==0.29.37", "numpy<2", "scipy", "setuptools", "wheel", "h5py", "tables"]
_PEERS = {
    "pylians": (
        os.environ.get("PYLIANS_PYTHON", "3.10"),
        [[*_PYLIANS_NEEDS, "hdf5plugin", "pyfftw"], ["--no-build-isolation", "Pylians==0.12"]],
    ),
    "illustris": (sys.executable, [["illustris-python==1.1.1", "h5py", "hdf5plugin", "six"]]),
    "swift_reader": (sys.executable, [["swiftsimio==12.4.0"]]),
    "py-spy": (sys.executable, [["py-spy>=0.4.1"]]),
    "gas_scida": (sys.executable, [["scida==0.3.6", "hdf5plugin"]]),
    "sphviewer": (sys.executable, [["py-sphviewer2==2.0.3", "h5py", "hdf5plugin", "scipy"]]),
    "fakespectra": (sys.executable, [["fake-spectra==2.3.1", "hdf5plugin", "scipy"]]),  # needs GSL
    "voronoi_rays": (sys.executable, [["vortrace==0.1.3", "h5py", "hdf5plugin"]]),
    "arbors": (sys.executable, [["ytree==3.3.1", "hdf5plugin"]]),
    "abacus": (sys.executable, [["abacusutils==2.1.2", "h5py", "hdf5plugin", "scipy"]]),
    # It is built for this CPU, with OpenMP, and needs GSL: Debian's libgsl-dev, for example.
    "corrfunc": (
        sys.executable,
        [
            ["numpy", "setuptools", "wheel", "h5py"],
            ["--no-build-isolation", "--no-binary", "corrfunc", "--no-cache", "corrfunc==2.5.3"],
        ],
    ),
    "parquet_polars": (sys.executable, [["polars==2.2.0", "numpy"]]),
    "parquet_duckdb": (sys.executable, [["duckdb==2.0.1", "numpy"]]),
}


def python_for(contender: str, work: Path) -> Path:
    if contender not in _PEERS:
        return Path(sys.executable)
    folder = work / "environments" / contender
    if not (folder / "ready").exists():
        python, steps = _PEERS[contender]
        subprocess.run(["uv", "venv", "--clear", "--no-project", "-p", python, folder], check=True)
        for packages in steps:
            subprocess.run(["uv", "pip", "install", "-p", folder, *packages], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"
