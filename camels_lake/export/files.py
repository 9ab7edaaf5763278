"""Writing to the user's paths: a file appears whole or not at all, and replaces none unasked."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import dask
import xarray as xr

from camels_lake.errors import ResourceError, StorageError, UsageError, byte_size
from camels_lake.query.provenance.files import sidecar_of
from camels_lake.runtime.file_locks import supports_locks
from camels_lake.schema.saved_names import with_saved_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

XARRAY_SUFFIXES = (".nc", ".zarr")


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn any OSError inside the block into a StorageError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raise a UsageError if `path` exists without `overwrite`, or is a folder but no Zarr store."""
    with report_write_errors(path):
        exists = path.exists()
    if exists and not overwrite:
        raise UsageError(
            f"{path} exists. Choose another output, or pass overwrite=True (--overwrite)."
        )
    if path.is_dir() and not (path.suffix == ".zarr" and (path / "zarr.json").exists()):
        raise UsageError(f"{path} is a folder, and is not replaced.")


@contextmanager
def staging_folder(folder: Path, size: int = 0) -> Iterator[Path]:
    """Yield a hidden temporary folder inside `folder`, and delete it after the block.

    `folder` and its parents are created if necessary, and removed again if the block fails. Raises
    a ResourceError unless `size` bytes are free, and turns an OSError into a StorageError.
    """
    with report_write_errors(folder):
        new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with report_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(folder).free
            if size > free:
                raise ResourceError(
                    f"The output takes {byte_size(size)}, but {folder} has {byte_size(free)} free."
                )
            with tempfile.TemporaryDirectory(
                prefix=".saving-", dir=folder, ignore_cleanup_errors=True
            ) as staging:
                yield Path(staging).absolute()  # workers may have another working folder
    except BaseException:
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()
        raise


@contextmanager
def atomic_output(path: Path, overwrite: bool, size: int = 0) -> Iterator[Path]:
    """Yield a temporary path to write to, which is renamed to `path` if the block succeeds.

    `size` is the number of bytes that must be free, if it is known. An existing `path` raises a
    UsageError unless `overwrite`, and missing parent folders are created.
    """
    check_output_path(path, overwrite)
    with staging_folder(path.parent, size) as staging, report_write_errors(path):
        yield staging / path.name
        check_output_path(path, overwrite)  # it may have appeared in the meantime
        if path.is_dir():
            # Moving an old Zarr store aside is one step, so a crash cannot leave half of it.
            path.rename(staging / f"old-{path.name}")
        (staging / path.name).replace(path)


@contextmanager
def output_with_sidecar(path: Path, overwrite: bool, provenance: str) -> Iterator[Path]:
    """Yield a path as `atomic_output` does, and save the file's `provenance`, if any, beside it."""
    sidecar = sidecar_of(path)
    with atomic_output(path, overwrite) as draft:
        yield draft
        check_output_path(path, overwrite)
        sidecar.unlink(missing_ok=True)  # so that a crash cannot leave the old one for the new file
    if provenance:
        with atomic_output(sidecar, True) as draft:
            draft.write_text(provenance + "\n", encoding="utf-8")


def save_xarray(result: xr.DataArray | xr.Dataset, path: Path, overwrite: bool) -> None:
    """Save a result as Zarr if `path` ends in .zarr, and otherwise as netCDF.

    A lazy result is computed and written box by box, and the output appears whole or not at all. A
    "/" in a variable's name is saved as "_over_". An existing `path` raises a UsageError unless
    `overwrite`.
    """
    dataset = result.to_dataset(promote_attrs=True) if isinstance(result, xr.DataArray) else result
    dataset = with_saved_names(dataset)
    is_zarr = path.suffix == ".zarr"
    size = 0 if is_zarr else dataset.nbytes  # Zarr is compressed, so its size is not known
    with atomic_output(path, overwrite, size) as draft:
        if is_zarr:
            dataset.to_zarr(draft, consolidated=False)
        else:
            _write_netcdf(dataset, draft)


def _write_netcdf(dataset: xr.Dataset, path: Path) -> None:
    """Write a Dataset to a new netCDF file, also on a file system without locks."""
    if supports_locks(path.parent):
        dataset.to_netcdf(path, engine="h5netcdf")
        return
    # HDF5 locks a file that it opens itself, and xarray has no option to prevent that. An open
    # file cannot be sent to a cluster's workers, so this process computes whatever is lazy.
    with path.open("w+b") as file, dask.config.set(scheduler="threads"):
        dataset.to_netcdf(file, engine="h5netcdf")


def save_figure(figure: "Figure", path: Path, overwrite: bool, dpi: int = 150) -> None:
    """Save a Matplotlib figure in the format that the ending of `path` names.

    The file appears whole or not at all. An existing one raises a UsageError unless `overwrite`.
    """
    with atomic_output(path, overwrite) as draft:
        figure.savefig(draft, dpi=dpi)
