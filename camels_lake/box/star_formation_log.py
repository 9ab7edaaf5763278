"""Read a run's log of star formation, `sfr.txt`, in a chosen unit system."""

import math

import numpy as np
import xarray as xr

from camels_lake.box.reader import BoxReader
from camels_lake.errors import MissingDataError, check_choice, check_flags
from camels_lake.schema.fields import (
    QUANTITIES,
    UNIT_SYSTEMS,
    UNKNOWN_QUANTITY,
    Frame,
    Quantity,
    Units,
)
from camels_lake.schema.products import ROW
from camels_lake.store.stored_products import redshift_of
from camels_lake.store.tables.table_reader import PackedTableReader

_MASS, _RATE = QUANTITIES["mass"], Quantity(("Msun/yr",))
_COLUMNS = {
    "a": (QUANTITIES["number"], "scale factor"),
    "expected_mass": (_MASS, "stellar mass expected to form in the step"),
    "sfr": (_RATE, "star-formation rate of all gas"),
    "step_rate": (_RATE, "star-formation rate of the step"),
    "formed_mass": (_MASS, "stellar mass formed in the step"),
    "cumulative_mass": (_MASS, "the code's running total of stellar mass formed"),
}


def _open_log(reader: BoxReader) -> PackedTableReader:
    """Return the reader of the log's table, and record a dependency on all of its columns.

    Any column can reveal a restart, so the result depends on them all, and on their list.
    """
    return reader.table_reader(
        "sfr", "steps", ["", *reader.table_manifest("sfr").tables["steps"].fields]
    )


class StarFormationLog:
    """A run's log of star formation, `sfr.txt`, to be read as plain arrays.

    `Box.sfr_columns` makes one, and reads no rows.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> a, rate = box.sfr_columns().rates()
    >>> bool(a[0] < a[-1])
    True
    """

    def __init__(self, reader: BoxReader) -> None:
        """Open the log's table and record a dependency on all its columns. Reads no rows.

        Raises a MissingDataError if the log was not ingested.
        """
        self._steps = _open_log(reader)

    def rates(self) -> tuple[np.ndarray, np.ndarray]:
        """Read the scale factor and the star-formation rate of each time step.

        A step that was run again after a restart appears once, with the values of its last run.

        Returns
        -------
        a : numpy.ndarray
            The scale factor of each step.
        rate : numpy.ndarray
            The star-formation rate of the whole box at each step, in Msun/yr.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> a, rate = box.sfr_columns().rates()
        >>> a.ndim, rate.ndim
        (1, 1)
        """
        a = self._steps.read("a")
        kept = ~_superseded_steps(self._steps, a)
        return a[kept], self._steps.read("sfr")[kept]


def sfr_log(reader: BoxReader, units: Units, repeats: bool) -> xr.Dataset:
    """Read a run's `sfr.txt` into a Dataset over `row`, with the coordinates `a` and `z`.

    Unless `repeats` is true, steps that a restart superseded are left out. Masses are in `units`,
    and physical ones raise a MissingDataError if h is unknown.
    """
    check_choice("units", units, UNIT_SYSTEMS)
    check_flags({"repeats": repeats}, "repeats")
    steps = _open_log(reader)
    frame = Frame(1.0, reader.run.precise_parameter("HubbleParam"))
    columns = {name: steps.read(name) for name in steps.table.fields}
    rows = np.arange(steps.table.rows)
    if not repeats:
        rows = rows[~_superseded_steps(steps, columns["a"])]
    variables = {}
    for name, values in columns.items():
        quantity, long_name = _COLUMNS.get(name, (UNKNOWN_QUANTITY, name))
        if math.isnan(scale := quantity.scale(units, frame)):
            raise MissingDataError(
                f"Physical masses need h, which nothing in the lake gives for {reader.label}. "
                'Use units="comoving", or ingest one of its catalogs or snapshots.'
            )
        attrs = {"long_name": long_name, "units": quantity.label(units, frame)}
        variables[name] = ROW, values[rows] * scale, attrs
    coords = {
        "a": variables.pop("a"),
        "z": (ROW, redshift_of(columns["a"][rows]), {"long_name": "redshift", "units": "1"}),
        "source_row": (ROW, rows, {"long_name": "row in the source's log"}),
    }
    return xr.Dataset(variables, coords, {"suite": reader.run.suite, "volume": reader.run.volume})


def _superseded_steps(steps: PackedTableReader, a: np.ndarray) -> np.ndarray:
    """Return a mask of the time steps that were run again after a later restart."""
    restarts, repeats = a[1:] < a[:-1], np.flatnonzero(a[1:] == a[:-1])
    # Two short steps can print the same time, so only a repeat of the whole line is a restart.
    for name in steps.table.fields:
        repeats = repeats[steps.read(name, repeats) == steps.read(name, repeats + 1)]
    restarts[repeats] = True
    resumed_at = np.append(np.where(restarts, a[1:], np.inf), np.inf)
    return a >= np.minimum.accumulate(resumed_at[::-1])[::-1]
