"""`is_current`: whether a result's inputs are still those of a lake."""

import os
from typing import Any

import pandas as pd
import xarray as xr

from camels_lake import stats
from camels_lake.errors import UsageError
from camels_lake.query.lake import Lake
from camels_lake.query.provenance.changes import OfferedRuns, are_unchanged
from camels_lake.query.provenance.files import read_provenance
from camels_lake.results.provenance.record import ATTRIBUTE, Provenance
from camels_lake.results.provenance_attributes import provenance_of
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Location, open_storage


def is_current(result: Any, lake: Lake | Location | list[Lake | Location]) -> bool:
    """Return whether a lake still has the data and parameters that a result was computed from.

    This compares the result's attribute `provenance` with the commit log, and reads no particles
    or catalogs. Ingesting other boxes, adding fields, dropping particles and `gc` change nothing.

    Parameters
    ----------
    result
        A result of a query or of `cl.ensemble`, or a slice of one; a DataFrame from
        `cl.to_pandas`; a training set; or the path at which any of those was saved.
    lake
        A `Lake`, or a lake's folder or URL. It is checked as it is now, whatever is selected,
        unless it was opened at an earlier state. Give a list if the result combines several lakes.

    Returns
    -------
    bool
        False if an input or a parameter differs, or a built-in statistic has been revised. Also
        False if that cannot be told, as for a result without provenance, or for one that was
        combined with others by `xr.concat` or arithmetic instead of by `cl.ensemble`.

    Raises
    ------
    MissingDataError
        If there is no file or no lake at a path that is given.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake")
    >>> power = lake.sel(set="CV", z=0).power_spectrum(mesh=16)
    >>> power.to_netcdf("power.nc")
    >>> cl.is_current(power.sel(run="CV_1"), lake), cl.is_current("power.nc", "demo/lake")
    (True, True)
    """
    record = _record_of(result)
    states = [_state_of(each) for each in (lake if isinstance(lake, list | tuple) else [lake])]
    for term in record.with_terms() if record else [None]:
        if term is None or not (term.inputs or term.terms) or _was_revised(term):
            return False
        for inputs in term.inputs:
            if not any(are_unchanged(inputs, *state) for state in states):
                return False
    return True


def _record_of(result: Any) -> Provenance | None:
    """Return the provenance of anything that `is_current` takes, or None if it has none."""
    if isinstance(result, str | os.PathLike):
        return read_provenance(result)
    if isinstance(result, xr.DataArray | xr.Dataset | pd.DataFrame):
        return provenance_of(result)
    if type(result).__module__.startswith("camels_lake.learn.sets."):  # a layer above this one
        return Provenance.parse(getattr(result, "source", {}).get(ATTRIBUTE))
    raise UsageError(
        "is_current takes a result and then a lake. A result is a DataArray, Dataset, DataFrame, "
        f"training set or path, not a {type(result).__name__}."
    )


def _state_of(lake: Lake | Location) -> tuple[CommitLog, OfferedRuns]:
    """Return the commit log to compare with, and the runs of the lake's source if it has one."""
    if not isinstance(lake, Lake):
        return CommitLog.open(open_storage(lake)), {}
    log = lake._selections[0].log
    offered: OfferedRuns = {}
    if not log.is_fixed:
        log = CommitLog.open(log.storage)
    for offer in {selection.offer for selection in lake._selections if selection.offer}:
        offered |= {key: offer.labelled(key, log) for key in offer.runs}
    return log, offered


def _was_revised(record: Provenance) -> bool:
    """Return whether a record is of a built-in statistic whose numbers have changed since."""
    statistic = getattr(stats, record.statistic, None) if record.built_in else None
    version = getattr(statistic, "version", None)
    return version is not None and record.statistic_version.partition("/")[0] != str(version)
