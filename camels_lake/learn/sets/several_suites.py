"""Making one training set from a selection of several suites or volumes."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from camels_lake.errors import UsageError
from camels_lake.learn.sets.base import TrainingSet
from camels_lake.learn.sets.split import check_no_leakage
from camels_lake.query.lake import Lake
from camels_lake.results.provenance.record import ATTRIBUTE, Provenance
from camels_lake.results.provenance_attributes import joined_record

SetType = TypeVar("SetType", bound=TrainingSet)


def samples_of_suites(
    lake: Lake, like: SetType | None, make: Callable[[Lake, SetType | None], SetType]
) -> SetType:
    """Return the samples of every suite and volume of `lake` as one set, not yet normalised.

    `make(part, like)` returns those of one. Each is made like the first, unless `like` is given, so
    they agree in labels, split and geometry, and only cosmological labels can span suites. A set of
    several has the columns `suite` and `volume`.
    """
    if not isinstance(lake, Lake):
        raise UsageError(f"A training set is made from a Lake, not a {type(lake).__name__}.")
    first, *others = lake.split()
    sets = [make(first, like)]
    if not others:
        return sets[0]
    sets += [make(part, sets[0] if like is None else like) for part in others]
    check_no_leakage(*(data.columns for data in sets))
    joined = sets[0]._followed_by(sets[1:])
    sizes, source = list(map(len, sets)), dict(joined.source)
    origins = {
        name: np.repeat([data.source[name] for data in sets], sizes) for name in ("suite", "volume")
    }
    for name in origins:
        source[name] = ", ".join(dict.fromkeys(data.source[name] for data in sets))
    source["runs"] = "; ".join("{suite} {volume}: {runs}".format(**data.source) for data in sets)
    source[ATTRIBUTE] = joined_record([Provenance.parse(s.source[ATTRIBUTE]) for s in sets]).text
    return replace(joined, columns=joined.columns | origins, source=source)
