"""Reading the provenance of a result that was saved, in any of the formats that we write."""

import json
from pathlib import Path

import pandas as pd
import xarray as xr

from camels_lake.errors import MissingDataError, UsageError, require_extra
from camels_lake.results.provenance.record import ATTRIBUTE, Provenance
from camels_lake.results.provenance_attributes import provenance_of
from camels_lake.store.storage import Location, local_path

TEXT_HEADER = f"{ATTRIBUTE}: "  # follows "# " in the first line of a text file

_NETCDF_STARTS = b"\x89HDF", b"CDF\x01", b"CDF\x02"
_LONGEST_LINE = 1 << 24


def sidecar_of(path: Path) -> Path:
    """Return the path of the provenance of a file without room for it, such as CSV or `.npy`."""
    return path.with_name(f"{path.name}.{ATTRIBUTE}.json")


def read_provenance(location: Location) -> Provenance | None:
    """Return the provenance of a saved result or training set, or None if it has none.

    Raises `MissingDataError` if there is no such file, and `UsageError` if it cannot be read.
    """
    if "://" in str(location):
        raise UsageError("A result is given by a path on this machine. Open a remote one first.")
    path = local_path(location)
    try:
        return _read_folder(path) if path.is_dir() else _read_file(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        if not path.exists():
            raise MissingDataError(f"There is no result at {path}. Check the path.") from None
        raise UsageError(
            f"Cannot read {path} as a result ({error}). Expected netCDF, Zarr, Parquet, a "
            "training set, or another file that camels_lake wrote."
        ) from error


def _read_folder(path: Path) -> Provenance | None:
    """Return the provenance of a training set or of a Zarr store."""
    if (header := path / "set.json").exists():
        return Provenance.parse(json.loads(header.read_bytes())["source"].get(ATTRIBUTE))
    with xr.open_dataset(path, engine="zarr", consolidated=False) as result:
        return provenance_of(result)


def _read_file(path: Path) -> Provenance | None:
    """Return the provenance of a file, whose format is told from its first bytes."""
    with path.open("rb") as file:
        start = file.read(4)
        if start.startswith((b"#", b"\xef\xbb\xbf#")):
            line = (start + file.readline(_LONGEST_LINE)).decode(errors="replace")
            return Provenance.parse(line.partition(TEXT_HEADER)[2])
        if start in _NETCDF_STARTS:
            file.seek(0)  # HDF5 would lock a file that it opened itself
            with xr.open_dataset(file) as result:
                return provenance_of(result)
    if start == b"PAR1":
        return _read_parquet(path)
    sidecar = sidecar_of(path)
    return Provenance.parse(sidecar.read_text(encoding="utf-8-sig")) if sidecar.exists() else None


def _read_parquet(path: Path) -> Provenance | None:
    """Return the provenance in a Parquet file's metadata, or in the attributes pandas saved."""
    require_extra("parquet", "Reading Parquet", "pyarrow")
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(path).metadata or {}
    if text := metadata.get(ATTRIBUTE.encode()):
        return Provenance.parse(text.decode())
    return provenance_of(pd.read_parquet(path)) if b"PANDAS_ATTRS" in metadata else None
