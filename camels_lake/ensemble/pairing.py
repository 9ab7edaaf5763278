"""Whether the runs that two results have under one name are the same universe."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from camels_lake.errors import UsageError, listing
from camels_lake.query.selections.selection_list import LIST_DIMS
from camels_lake.query.suite_parts import has_run, split_suites, suite_and_volume
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.products import ROW
from camels_lake.schema.suites import hydro_name, released_seed

_COSMOLOGY = [name for name, parameter in PARAMETERS.items() if parameter.cosmological]
_REQUIRED = ["seed", "Omega0", "sigma8"]  # between suites; the others count where both are known
_TOLERANCE = 1e-4  # relative; tables give five decimals, and some headers single precision
_ADVICE = (
    "Select the runs that the two share, such as the CV set, or divide summaries, such as the "
    "medians of `cl.ensemble.bands`."
)


def check_runs_pair(above: Any, below: Any) -> None:
    """Raise a UsageError if dividing two results would pair runs that share only their name.

    A term of a single run is a reference for all the runs of the other, and is not paired by name.
    """
    if not all("run" in term.coords and ROW not in term.dims for term in (above, below)):
        return
    if ("run" in above.dims) != ("run" in below.dims):
        return
    aligned = [dim for dim in LIST_DIMS if dim in above.dims and dim in below.dims]
    for first, second in itertools.product(split_suites(above), split_suites(below)):
        if all(first[dim].item() == second[dim].item() for dim in aligned):
            _check_parts(first, second)


def _check_parts(first: Any, second: Any) -> None:
    """Raise a UsageError unless the runs of one name in two suites or volumes can be paired.

    The runs of one suite and volume always can, and N-body twins count as their hydro suite.
    """
    origins = suite_and_volume(first), suite_and_volume(second)
    suites = {hydro_name(suite.partition(" / ")[0]) for suite, _ in origins} - {""}
    # After `sel(suite=..., drop=True)`, only the runs' own labels can tell two suites apart.
    may_differ = len(suites) > 1 or _has_lost("suite", first, second)
    volumes = {volume for _, volume in origins} - {""}
    if not (may_differ or len(volumes) > 1 or _has_lost("volume", first, second)):
        return
    one, other = _labels_by_run(first).align(_labels_by_run(second), join="inner", axis=0)
    names = " and ".join(" ".join(origin).strip() for origin in origins)
    if not all(map(all, origins)):
        names = "the two terms"
    # A seed gives other phases in a box of another size, so only cosmologies count there.
    for name in ["seed", *_COSMOLOGY] if may_differ else _COSMOLOGY:
        tolerance = 0 if name == "seed" else _TOLERANCE
        differs = abs(one[name] - other[name]) > tolerance * abs(other[name])
        if runs := one.index[differs].tolist():
            values = f"{one[name][runs[0]]:.8g} and {other[name][runs[0]]:.8g}"
            raise UsageError(
                f"In {names}, the runs named {listing(runs, 3)} are different universes: "
                f"{runs[0]} has {name} {values}. {_ADVICE}"
            )
    for name in _REQUIRED if len(suites) > 1 else ():
        if runs := one.index[one[name].isna() | other[name].isna()].tolist():
            raise UsageError(
                f"Runs of {names} are paired only if their seeds and cosmologies agree, but "
                f"{name} is not known for {listing(runs, 3)}. Ingest again with the sets' tables "
                "in --parameters, or divide summaries, such as the medians of `cl.ensemble.bands`."
            )


def _has_lost(dim: str, *parts: Any) -> bool:
    """Return whether any part is from a list of suites or volumes, but no longer says which."""
    return any(f"{dim}s" in part.attrs and dim not in part.coords for part in parts)


def _labels_by_run(part: Any) -> pd.DataFrame:
    """Return the seed and cosmology of each run that a suite and volume has; NaN if unknown."""
    runs = np.atleast_1d(part["run"].values).tolist()
    labels = pd.DataFrame(np.nan, runs, ["seed", *_COSMOLOGY])
    for name in labels:
        if name in part.coords and set(part[name].dims) <= {"run"}:
            labels[name] = part[name].values.astype(float)
    released = [released_seed(*suite_and_volume(part), run) for run in runs]
    labels["seed"] = np.where(labels["seed"].isna(), released, labels["seed"])
    if "run" in part.dims:
        labels = labels[has_run(part)]
    return labels[~labels.index.duplicated()]
