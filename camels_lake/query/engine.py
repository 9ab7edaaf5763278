"""The xarray backend that makes `xr.open_dataset(path, engine="camels_lake")` work."""

from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint


class LakeEngine(BackendEntrypoint):
    """An xarray backend that opens a lake's index, as `Lake.index` gives it."""

    description = "The index of a camels_lake lake"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        suite: str | Iterable[str] | None = None,
        volume: str | Iterable[str] | None = None,
        at: str | int | None = None,
    ) -> xr.Dataset:
        """Return the index of the lake at a path or URL, for the given suites and volumes."""
        # xarray loads every backend whenever it opens any file, so this import waits until needed.
        from camels_lake.query.lake import open_lake

        index = open_lake(filename_or_obj, suite=suite, volume=volume, at=at).index
        return index.drop_vars(drop_variables or [], errors="ignore")
