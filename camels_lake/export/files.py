"""Saving to the user's own paths: whole or not at all, and never over something unasked."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xarray as xr

from camels_lake.errors import StorageError, UsageError

XARRAY_SUFFIXES = (".nc", ".zarr")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_free(path: Path, overwrite: bool) -> None:
    with writing(path):
        exists = path.exists()
    if exists and not overwrite:
        raise UsageError(f"{path} exists. Choose another output, or pass --overwrite.")
    if path.is_dir() and not (path.suffix == ".zarr" and (path / "zarr.json").exists()):
        raise UsageError(f"{path} is a folder, and is not replaced.")


@contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """A place to write, which becomes `path` if the block succeeds."""
    check_free(path, overwrite)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            yield draft
            if path.is_dir():
                shutil.rmtree(path)
            draft.replace(path)


def save_xarray(result: xr.DataArray | xr.Dataset, path: Path, overwrite: bool) -> None:
    """As netCDF or Zarr, by the ending of `path`."""
    dataset = result.to_dataset(promote_attrs=True) if isinstance(result, xr.DataArray) else result
    with replacing(path, overwrite) as draft:
        if path.suffix == ".zarr":
            dataset.to_zarr(draft, consolidated=False)
        else:
            dataset.to_netcdf(draft, engine="h5netcdf")
