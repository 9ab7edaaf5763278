"""CMD's label files, and the sidecar that says what their rows and columns are."""

import json

import numpy as np
import xarray as xr

from camels_lake.errors import MissingDataError, listing
from camels_lake.schema.maps import SETS_OF_SIX, SIX_LABELS

_NOT_PARAMETERS = ("run", "set", "seed", "snapshot", "redshift")


def label_texts(index: xr.Dataset, runs: list[str]) -> dict[str, str]:
    """The two files of these runs of one set's index, by their endings."""
    rows = [np.atleast_1d(index.run).tolist().index(run) for run in runs]
    set_name = str(np.atleast_1d(index.set)[0])
    values = {
        str(name): np.atleast_1d(coord)[rows]
        for name, coord in index.coords.items()
        if name not in _NOT_PARAMETERS
    }
    # No header holds sigma8, so it stays among the columns to show a run that has no table row.
    known = [name for name, row in values.items() if name == "sigma8" or np.isfinite(row).any()]
    columns = _columns(known, set_name)
    table = np.column_stack([values[name] for name in columns])
    if unlabelled := np.array(runs)[np.isnan(table).any(axis=1)].tolist():
        raise MissingDataError(
            f"No parameter table gave all the labels of {listing(unlabelled)}. Ingest again with "
            "--parameters, or save maps without labels with `camels-lake maps`."
        )
    sidecar = {name: index.attrs[name] for name in ("suite", "volume")}
    sidecar |= {"set": set_name, "columns": columns, "runs": runs}
    return {
        ".txt": "".join(" ".join(map(repr, row)) + "\n" for row in table.tolist()),
        ".json": json.dumps(sidecar, indent=1) + "\n",
    }


def _columns(known: list[str], set_name: str) -> list[str]:
    if not set(SIX_LABELS) <= set(known):
        return known
    return SIX_LABELS if set_name in SETS_OF_SIX else list(dict.fromkeys(SIX_LABELS + known))
