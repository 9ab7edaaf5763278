"""A run's log of star formation, in a chosen unit system."""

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


def _opened(stored: BoxReader) -> PackedTableReader:
    """Any column can tell a restart, so a result depends on them all, and on their list."""
    return stored.table_reader(
        "sfr", "steps", ["", *stored.table_manifest("sfr").sheets["steps"].fields]
    )


class StarFormationLog:
    """A run's `sfr.txt` as plain arrays. `Box.sfr_columns` makes one, and reads no rows."""

    def __init__(self, stored: BoxReader) -> None:
        self._steps = _opened(stored)

    def rates(self) -> tuple[np.ndarray, np.ndarray]:
        """Read the scale factor and the rate in Msun/yr of each step, as last run."""
        a = self._steps.read("a")
        kept = ~_done_again(self._steps, a)
        return a[kept], self._steps.read("sfr")[kept]


def sfr_log(stored: BoxReader, units: Units, repeats: bool) -> xr.Dataset:
    check_choice("units", units, UNIT_SYSTEMS)
    check_flags({"repeats": repeats}, "repeats")
    reader, frame = _opened(stored), Frame(1.0, stored.run.precise_parameter("HubbleParam"))
    columns = {name: reader.read(name) for name in reader.table.fields}
    rows = np.arange(reader.table.rows)
    if not repeats:
        rows = rows[~_done_again(reader, columns["a"])]
    variables = {}
    for name, values in columns.items():
        quantity, about = _COLUMNS.get(name, (UNKNOWN_QUANTITY, name))
        if math.isnan(scale := quantity.scale(units, frame)):
            raise MissingDataError(
                f"Physical masses need h, which nothing in the lake gives for {stored.label}. "
                'Use units="comoving", or ingest one of its catalogs or snapshots.'
            )
        attrs = {"long_name": about, "units": quantity.label(units, frame)}
        variables[name] = ROW, values[rows] * scale, attrs
    coords = {
        "a": variables.pop("a"),
        "z": (ROW, redshift_of(columns["a"][rows]), {"long_name": "redshift", "units": "1"}),
        "source_row": (ROW, rows, {"long_name": "row in the source's log"}),
    }
    return xr.Dataset(variables, coords, {"suite": stored.run.suite, "volume": stored.run.volume})


def _done_again(reader: PackedTableReader, a: np.ndarray) -> np.ndarray:
    """The steps that a later restart went back over."""
    restarts, same = a[1:] < a[:-1], np.flatnonzero(a[1:] == a[:-1])
    # Two short steps can print the same time, so that alone is no restart.
    for name in reader.table.fields:
        same = same[reader.read(name, same) == reader.read(name, same + 1)]
    restarts[same] = True
    resumed_at = np.append(np.where(restarts, a[1:], np.inf), np.inf)
    return a >= np.minimum.accumulate(resumed_at[::-1])[::-1]
