"""Phase diagrams: a sum over particles in bins of two of their fields."""

import functools
import math
from typing import Any, Literal

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.errors import UsageError, check_choice
from camels_lake.kernels.phases import ABOVE, BELOW, Ruler, add_pairs, ruler_of
from camels_lake.results.result import Result
from camels_lake.results.statistic import statistic
from camels_lake.schema.fields import Units
from camels_lake.stats.bins import Bins, are_edges, bin_labels, edges_of
from camels_lake.stats.sums import Stream, floats, opening, summing_bytes

_USUAL = {"Overdensity": ((1e-3, 1e9), 240), "Temperature": ((1, 1e9), 180)}  # limits and bins
_USUAL_EDGES = {name: edges_of("bins", count, ends) for name, (ends, count) in _USUAL.items()}
_OUTSIDE = {"drop": "left out", "nearest": "counted in the nearest bin"}


def _axes(
    x: str, y: str, x_bins: Bins | None, y_bins: Bins | None, outside: str, **_: Any
) -> dict[str, np.ndarray]:
    check_choice("outside", outside, _OUTSIDE)
    if x == y:
        raise UsageError(f"A phase diagram takes two different fields, but x and y are both {x}.")
    axes = {}
    for word, name, given in (("x_bins", x, x_bins), ("y_bins", y, y_bins)):
        if given is None and name in _USUAL_EDGES:
            axes[name] = _USUAL_EDGES[name]
            continue
        limits, count = _USUAL.get(name, (None, 0))
        bins = count if given is None else given
        if limits is None and not are_edges(bins):
            raise UsageError(
                f"{name} has no usual bins. Give their edges, as in "
                f"{word}=np.geomspace(low, high, 101)."
            )
        axes[name] = edges_of(word, bins, limits)
    return axes


def _stream(
    box: Box,
    x: str,
    y: str,
    species: str,
    weight: str | None,
    where: str | None,
    units: Units,
    **_: Any,
) -> Stream:
    names = [x, y] if weight is None else [x, y, weight]
    return Stream(box, species, names, where=where, units=units)


def _template(box: Box, **options: Any) -> xr.DataArray | xr.Dataset:
    stream, axes = _stream(box, **options), _axes(**options)
    sums = np.zeros([len(edges) - 1 for edges in axes.values()])
    return _labelled(sums, stream, axes, options).as_xarray()


def _labelled(
    sums: np.ndarray, stream: Stream, axes: dict[str, np.ndarray], options: dict[str, Any]
) -> Result:
    fields, weight = stream.fields, options["weight"]
    coords: dict[str, Any] = {}
    for (name, edges), field in zip(axes.items(), fields, strict=False):
        coords |= bin_labels(name, edges, field.attrs)
    summed = {"long_name": "particles", "units": "1"} if weight is None else fields[2].attrs
    attrs = {
        "long_name": f"{summed.get('long_name', weight)} in the bin",
        "units": summed["units"],
        "species": options["species"],
        "weight": weight or "none",
        "where": options["where"] or "all particles",
        "outside": _OUTSIDE[options["outside"]],
    }
    return Result.labelled(sums, coords, list(axes), "phase_diagram", attrs)


def _bytes(box: Box, **options: Any) -> int:
    return summing_bytes(box, math.prod(map(len, _axes(**options).values())))


@functools.lru_cache(8)
def _ruler(edges: bytes) -> Ruler:
    """Making one takes as long as binning a small box."""
    return ruler_of(np.frombuffer(edges))


@statistic(version=1, needs="snapshot", template=_template, memory=_bytes, inputs=opening(_stream))
def phase_diagram(
    box: Box,
    x: str = "Overdensity",
    y: str = "Temperature",
    *,
    species: str = "gas",
    weight: str | None = "Masses",
    x_bins: Bins | None = None,
    y_bins: Bins | None = None,
    where: str | None = None,
    outside: Literal["drop", "nearest"] = "drop",
    units: Units = "comoving",
) -> Result:
    """The sum of `weight` in bins of two fields, over dimensions named for them.

    By default it is the mass of gas in Msun/h, in bins of 0.05 dex from 1e-3 to 1e9 times the
    run's mean density of baryons and from 1 to 1e9 K. `x_bins` and `y_bins` are another number of
    bins over those ranges, or edges in `units`, which any other field needs.
    `weight=None` counts, and `where` chooses particles. Those `outside` the bins are dropped or
    go to the nearest; NaN is in no bin. Streams the fields that it needs.
    """
    options = dict(locals())
    stream, axes = _stream(**options), _axes(**options)
    across, up = (_ruler(edges.tobytes()) for edges in axes.values())

    def add(sums: np.ndarray, *values: np.ndarray) -> None:
        weights = np.ones(len(values[0]), np.float32) if weight is None else floats(values[2])
        add_pairs(sums, floats(values[0]), floats(values[1]), weights, across, up)

    sums = stream.total(add, (len(across.ends), len(up.ends)))
    for slots in (sums, sums.T) if outside == "nearest" else ():
        slots[BELOW + 1] += slots[BELOW]
        slots[ABOVE - 1] += slots[ABOVE]
    return _labelled(sums[BELOW + 1 : ABOVE, BELOW + 1 : ABOVE].copy(), stream, axes, options)
