"""Phase diagrams: a sum over particles in bins of two of their fields."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, cast

import numpy as np
import xarray as xr

from camels_lake.box import Box, FieldStream, stream_bytes
from camels_lake.errors import UsageError, check_choice
from camels_lake.kernels.reductions.histograms import (
    SLOT_ABOVE,
    SLOT_BELOW,
    BinLookup,
    add_weighted_pairs,
    make_bin_lookup,
)
from camels_lake.results import Result, statistic
from camels_lake.schema.fields import Units
from camels_lake.stats.arrays import floats
from camels_lake.stats.bins import Bins, are_edges, bin_edges, bin_labels

_USUAL = {"Overdensity": ((1e-3, 1e9), 240), "Temperature": ((1, 1e9), 180)}  # limits and bins
_USUAL_EDGES = {name: bin_edges("bins", count, ends) for name, (ends, count) in _USUAL.items()}
_OUTSIDE = {"drop": "left out", "nearest": "counted in the nearest bin"}


def _edges(word: str, name: str, given: Bins | None) -> np.ndarray:
    if given is None and name in _USUAL_EDGES:
        return _USUAL_EDGES[name]
    limits, count = _USUAL.get(name, (None, 0))
    bins = count if given is None else given
    if limits is None and not are_edges(bins):
        raise UsageError(
            f"{name} has no usual bins. Give their edges, as in "
            f"{word}=np.geomspace(low, high, 101)."
        )
    return bin_edges(word, bins, limits)


@functools.lru_cache(8)
def _ruler(edges: bytes) -> BinLookup:
    """Making one takes as long as binning a small box."""
    return make_bin_lookup(np.frombuffer(edges))


@dataclass(frozen=True)
class PhaseDiagram:
    """The sum of `weight` in bins of two fields, over dimensions named for them.

    By default it is the mass of gas in Msun/h, in bins of 0.05 dex from 1e-3 to 1e9 times the
    run's mean density of baryons and from 1 to 1e9 K. `x_bins` and `y_bins` are another number of
    bins over those ranges, or edges in `units`, which any other field needs.
    `weight=None` counts, and `where` chooses particles. Those `outside` the bins are dropped or
    go to the nearest; NaN is in no bin. Streams the fields that it needs.
    """

    x: str = "Overdensity"
    y: str = "Temperature"
    _: KW_ONLY
    species: str = "gas"
    weight: str | None = "Masses"
    x_bins: Bins | None = None
    y_bins: Bins | None = None
    where: str | None = None
    outside: Literal["drop", "nearest"] = "drop"
    units: Units = "comoving"

    @functools.cached_property
    def _axes(self) -> dict[str, np.ndarray]:
        x, y = self.x, self.y
        check_choice("outside", self.outside, _OUTSIDE)
        if x == y:
            raise UsageError(
                f"A phase diagram takes two different fields, but x and y are both {x}."
            )
        return {x: _edges("x_bins", x, self.x_bins), y: _edges("y_bins", y, self.y_bins)}

    def _stream(self, box: Box) -> FieldStream:
        names = [self.x, self.y] if self.weight is None else [self.x, self.y, self.weight]
        return box.stream(self.species, names, where=self.where, units=self.units)

    def template(self, box: Box) -> xr.DataArray:
        stream, sums = (
            self._stream(box),
            np.zeros([len(edges) - 1 for edges in self._axes.values()]),
        )
        return cast(xr.DataArray, self._labelled(sums, stream).as_xarray())

    def memory(self, box: Box) -> int:
        return stream_bytes(box.row_counts(), math.prod(map(len, self._axes.values())))

    def inputs(self, box: Box) -> int:
        self._stream(box)
        return 0

    def compute(self, box: Box) -> Result:
        stream = self._stream(box)
        across, up = (_ruler(edges.tobytes()) for edges in self._axes.values())

        def add(sums: np.ndarray, x: np.ndarray, y: np.ndarray, *given: np.ndarray) -> None:
            weights = floats(given[0]) if given else np.ones(len(x), np.float32)
            add_weighted_pairs(sums, floats(x), floats(y), weights, across, up)

        sums = stream.total(add, (len(across.ends), len(up.ends)))
        for slots in (sums, sums.T) if self.outside == "nearest" else ():
            slots[SLOT_BELOW + 1] += slots[SLOT_BELOW]
            slots[SLOT_ABOVE - 1] += slots[SLOT_ABOVE]
        return self._labelled(
            sums[SLOT_BELOW + 1 : SLOT_ABOVE, SLOT_BELOW + 1 : SLOT_ABOVE].copy(), stream
        )

    def _labelled(self, sums: np.ndarray, stream: FieldStream) -> Result:
        fields, weight = stream.fields, self.weight
        coords: dict[str, Any] = {}
        for (name, edges), field in zip(self._axes.items(), fields, strict=False):
            coords |= bin_labels(name, edges, field.attrs)
        summed = {"long_name": "particles", "units": "1"} if weight is None else fields[2].attrs
        attrs = {
            "long_name": f"{summed.get('long_name', weight)} in the bin",
            "units": summed["units"],
            "species": self.species,
            "weight": weight or "none",
            "where": self.where or "all particles",
            "outside": _OUTSIDE[self.outside],
        }
        return Result.labelled(sums, coords, list(self._axes), "phase_diagram", attrs)


phase_diagram = statistic(PhaseDiagram, id="phase_diagram", version=1, needs="snapshot")
