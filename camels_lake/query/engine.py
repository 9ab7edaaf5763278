"""`xarray.open_dataset(path, engine="camels_lake")`."""

from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint


class LakeEngine(BackendEntrypoint):
    description = "The index of a camels_lake lake"

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        suite: str | None = None,
        volume: str | None = None,
    ) -> xr.Dataset:
        # xarray loads every engine whenever it opens any file, so this one waits until it is used.
        from camels_lake.query.lake import open_lake

        index = open_lake(filename_or_obj, suite=suite, volume=volume).index
        return index.drop_vars(drop_variables or [], errors="ignore")
