"""Comparing results whose provenance differs, since they come from two lakes or two commits."""

import xarray as xr

from camels_lake.results.provenance.record import without_provenance


def bare(result):
    """Return a DataArray or Dataset without its provenance, and that of its variables."""
    result = result.copy(deep=False)
    variables = result.variables.values() if isinstance(result, xr.Dataset) else ()
    for holder in (result, *variables):
        holder.attrs = without_provenance(holder.attrs)
    return result


def assert_identical(first, second):
    """Assert that two results are identical in all but their provenance."""
    xr.testing.assert_identical(bare(first), bare(second))
