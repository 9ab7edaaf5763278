"""Finding the suite and volume that each row of a user's table of halos comes from."""

import numpy as np
import xarray as xr

from camels_lake.box.catalogs.columns import ID
from camels_lake.schema.suites import is_nbody, nbody_name

Source = tuple[str, str]  # a suite, with "_DM" for N-body runs, and a volume


def table_sources(table: xr.Dataset) -> list[tuple[Source, slice]]:
    """Return the suite and volume of each stretch of a table's rows, with the stretch's slice.

    The list is empty if the table does not say. A table of N-body twins has the hydro suites' names
    as its coordinate, and is recognised by its attributes.

    Parameters
    ----------
    table
        A table over `row`, such as a result of `Lake.catalog`.

    Returns
    -------
    list of tuple
        For each stretch, its (suite, volume) and the slice of its rows.

    Examples
    --------
    >>> halos = cl.open_lake("demo/lake").sel(set="CV", z=0).catalog("halos", "GroupMass")
    >>> [suite for (suite, _), _ in cl.box.table_sources(halos)]
    ['IllustrisTNG']
    """
    labels = [table.coords.get(name, table.attrs.get(name)) for name in ("suite", "volume")]
    if any(label is None for label in labels):
        return []
    stated = str(table.attrs.get("suite") or table.attrs.get("suites", ""))
    of_twins = all(map(is_nbody, stated.split(", ")))
    suites, volumes = np.broadcast_arrays(*(np.ravel(label) for label in labels))
    is_first = np.append(True, (suites[1:] != suites[:-1]) | (volumes[1:] != volumes[:-1]))
    starts = np.flatnonzero(is_first[: len(suites)]).tolist()
    return [
        (
            (
                nbody_name(str(suites[start])) if of_twins else str(suites[start]),
                str(volumes[start]),
            ),
            slice(start, stop),
        )
        for start, stop in zip(starts, [*starts[1:], None], strict=False)
    ]


def table_of_ids(ids: xr.DataArray, attrs: dict[str, str]) -> xr.Dataset:
    """Return a catalog's column `id` as a table, with those labels of its boxes that it has."""
    names = [name for name in ("suite", "volume", "run", "snapshot") if name in ids.coords]
    return xr.Dataset({ID: ids.variable}, {name: ids[name].variable for name in names}, attrs)
