"""Saving to the user's own paths: whole or not at all, and never over something unasked."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import xarray as xr

from camels_lake.errors import ResourceError, StorageError, UsageError, byte_size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

XARRAY_SUFFIXES = (".nc", ".zarr")


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_output_path(path: Path, overwrite: bool) -> None:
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
    """A hidden place in `folder` for `size` bytes of drafts. A failure leaves nothing behind."""
    with report_write_errors(folder):
        made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with report_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if size > (free := shutil.disk_usage(folder).free):
                raise ResourceError(
                    f"The output takes {byte_size(size)}, but {folder} has {byte_size(free)} free."
                )
            with tempfile.TemporaryDirectory(
                prefix=".saving-", dir=folder, ignore_cleanup_errors=True
            ) as drafts:
                yield Path(drafts).absolute()  # workers may have another working folder
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise


@contextmanager
def atomic_output(path: Path, overwrite: bool, size: int = 0) -> Iterator[Path]:
    """A place to write, which becomes `path` if the block succeeds."""
    check_output_path(path, overwrite)
    with staging_folder(path.parent, size) as drafts, report_write_errors(path):
        yield drafts / path.name
        check_output_path(path, overwrite)  # it may have appeared in the meantime
        if path.is_dir():
            path.rename(drafts / f"old-{path.name}")  # at once, so that no half is left
        (drafts / path.name).replace(path)


def save_xarray(result: xr.DataArray | xr.Dataset, path: Path, overwrite: bool) -> None:
    """As netCDF or Zarr, by the ending of `path`. A lazy result is written box by box."""
    dataset = result.to_dataset(promote_attrs=True) if isinstance(result, xr.DataArray) else result
    # Both formats take a slash, as in Rockstar's T/|U|, for the way to another group.
    for name in [str(name) for name in dataset.variables if "/" in str(name)]:
        dataset = dataset.assign({name: dataset[name].assign_attrs(source_name=name)})
        dataset = dataset.rename({name: name.replace("/", "_over_")})
    compressed = path.suffix == ".zarr"
    with atomic_output(path, overwrite, 0 if compressed else dataset.nbytes) as draft:
        if compressed:
            dataset.to_zarr(draft, consolidated=False)
        else:
            dataset.to_netcdf(draft, engine="h5netcdf")


def save_figure(figure: "Figure", path: Path, overwrite: bool, dpi: int = 150) -> None:
    with atomic_output(path, overwrite) as draft:
        figure.savefig(draft, dpi=dpi)
