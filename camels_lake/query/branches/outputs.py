"""The outputs at which branches are followed."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.catalogs.columns import ID, NO_ID
from camels_lake.box.physics import cosmic_age
from camels_lake.errors import MissingDataError, listing
from camels_lake.query.branches.branch_sweep import branch_groups
from camels_lake.query.coordinates import known_scale_factors
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.schema.choices import as_list, slice_bounds
from camels_lake.schema.products import SNAPSHOT, WHOLE_RUN
from camels_lake.store.stored_products import redshift_of

_WITHOUT_NODE = {ID: NO_ID, "subhalo_id": NO_ID, "is_central": False, "nominal_time": False}


def at_outputs(branches: xr.Dataset, choice: Any) -> xr.Dataset:
    """Return branches at the outputs that a number, a list or a slice chooses. None chooses all.

    Raises a MissingDataError for a number that they lack, or if nothing is chosen.
    """
    numbers, is_absent = branches.snapshot.values, False
    if isinstance(choice, slice | None):
        low, high = slice_bounds("snapshot", choice or slice(None))
        is_chosen = (low <= numbers) & (numbers <= high)
    else:
        named = as_list("snapshot", choice, Integral, "a whole number")
        is_chosen, is_absent = np.isin(numbers, named), not np.isin(named, numbers).all()
    if is_absent or not is_chosen.any():
        raise MissingDataError(
            f"snapshot={choice!r:.200} is not among the outputs of the trees: {listing(numbers)}."
        )
    return branches.isel(snapshot=is_chosen)


def with_all_snapshots(listed: SelectionList, branches: xr.Dataset) -> xr.Dataset:
    """Return branches with the further outputs at which their runs have snapshots, and their times.

    Trees begin with the first halo, but its particles are in every snapshot.
    """
    numbers = set(branches.snapshot.values.tolist())
    for group in branch_groups(listed, branches):
        every_output = replace(group.selection, chosen_snapshots=None, named_snapshots=False)
        with_particles = every_output.requiring((SNAPSHOT,))
        numbers.update(with_particles.grid.snapshots[with_particles.grid.present.any(0)].tolist())
    branches = branches.reindex(snapshot=sorted(numbers), fill_value=_WITHOUT_NODE)
    redshifts, ages = branches.redshift.values, branches.age.values
    for group in branch_groups(listed, branches):
        selection = group.selection
        by_run = selection.runs, group.rows_by_run(), known_scale_factors(selection)
        for run, rows, a in zip(*by_run, strict=True):
            if (is_new := np.isnan(redshifts[rows]).any(axis=0) & ~np.isnan(a)).any():
                cosmology = selection.reader(run.key, WHOLE_RUN).cosmology
                parameters = map(cosmology, ("HubbleParam", "Omega0", "OmegaLambda"))
                redshifts[np.ix_(rows, is_new)] = redshift_of(a[is_new])
                ages[np.ix_(rows, is_new)] = cosmic_age(a[is_new], *parameters)
    return branches
