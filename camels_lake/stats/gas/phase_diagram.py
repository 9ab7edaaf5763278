"""Phase diagrams: a sum over particles in bins of two of their fields."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, cast

import numpy as np
import xarray as xr

from camels_lake.box import Box, FieldStream
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice, check_units
from camels_lake.kernels.reductions.histograms import (
    SLOT_ABOVE,
    SLOT_BELOW,
    BinLookup,
    add_weighted_pairs,
    make_bin_lookup,
)
from camels_lake.results import Result, statistic
from camels_lake.schema.fields import Units
from camels_lake.stats.arrays import as_floats
from camels_lake.stats.bins import Bins, are_edges, bin_edges, bin_labels, logarithms_error
from camels_lake.stats.gas.streamed import StreamedStatistic
from camels_lake.stats.species import check_summable
from camels_lake.stats.whole_box import check_whole_box

_DEFAULT_LIMITS = {"Overdensity": (1e-3, 1e9), "Temperature": (1, 1e9)}
_DEFAULT_EDGES = {  # 0.05 dex apart
    "Overdensity": bin_edges("bins", 240, _DEFAULT_LIMITS["Overdensity"]),
    "Temperature": bin_edges("bins", 180, _DEFAULT_LIMITS["Temperature"]),
}
_ZOOM_ADVICE = 'Choose particles, as with where="is_target" for the members of the target halo.'
_OUTSIDE = {"drop": "left out", "nearest": "counted in the nearest bin"}


@fill_docstring
@dataclass(frozen=True)
class PhaseDiagram(StreamedStatistic):
    """Sum a weight over the particles in bins of two fields.

    By default it is the mass of gas against overdensity and temperature. Star-forming cells lie on
    their effective equation of state. Reads the fields of all particles, a block at a time.

    Parameters
    ----------
    {statistics.BOX}
    x
        The field along the first dimension: a stored or derived field, a component such as
        ``"Velocities[2]"``, or a product such as ``"Masses*Speed"``. "Overdensity" is the density
        over the run's own mean density of baryons.
    y
        The field along the second dimension, with the same choices.
    species
        The particles to sum over, such as "gas" or "stars".
    weight
        The field or product of fields that is summed. None counts particles.
    x_bins
        The rising edges of the bins of `x`, in `units`. A bin includes its lower edge, and the last
        bin its upper edge too. Two fields have a default of bins 0.05 dex wide: "Overdensity" from
        1e-3 to 1e9, and "Temperature" from 1 to 1e9 K. For those, a number divides the same range
        into so many bins.
    y_bins
        The bins of `y`, with the same choices.
    where
        A condition that chooses the particles, such as ``"StarFormationRate == 0"``. By default
        all count.
    outside
        What becomes of values beyond the edges: "drop" leaves them out, and "nearest" counts them
        in the outermost bins. NaN is in no bin either way.
    units
        The units of the fields, edges, weight and condition: "comoving" (Msun/h and comoving
        Mpc/h), "physical" (Msun and Mpc) or "code" (as stored).

    Returns
    -------
    xarray.DataArray
        The sum in each bin, in the weight's units and not divided by the bin's size. The two
        dimensions are named for the fields, and hold the bins' centres. Coordinates such as
        ``Temperature_low`` and ``Temperature_high`` are the edges.

    See Also
    --------
    cl.plot.phase_diagram : Draws the result.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> diagram = cl.stats.phase_diagram(box)
    >>> dict(diagram.sizes), diagram.units
    ({'Overdensity': 240, 'Temperature': 180}, 'Msun/h')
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
    def _edges(self) -> dict[str, np.ndarray]:
        """The bin edges of `x` and `y`, by field name.

        Raises a UsageError if the bins or `outside` are invalid, or if both fields are the same.
        """
        x, y = self.x, self.y
        check_choice("outside", self.outside, _OUTSIDE)
        if x == y:
            raise UsageError(
                f"A phase diagram takes two different fields, but x and y are both {x}."
            )
        return {x: _edges_for("x_bins", x, self.x_bins), y: _edges_for("y_bins", y, self.y_bins)}

    @property
    def sum_count(self) -> int:
        """Roughly the number of cells in the two-dimensional histogram, for `memory`."""
        return math.prod(map(len, self._edges.values()))

    def stream(self, box: Box) -> FieldStream:
        """Open the two binned fields, and the weight if there is one. A zoom needs `where`."""
        if self.where is None:
            check_whole_box(box, "a phase diagram of its whole box", _ZOOM_ADVICE)
        if self.weight is not None:
            check_summable(self.weight, self.species)
        names = [self.x, self.y] if self.weight is None else [self.x, self.y, self.weight]
        return box.stream(self.species, names, where=self.where, units=self.units)

    def template(self, box: Box) -> xr.DataArray:
        """Return a diagram that has all its labels, and zeros for its values."""
        stream = self.stream(box)
        zeros = np.zeros([len(edges) - 1 for edges in self._edges.values()])
        return cast(xr.DataArray, self._labelled(zeros, stream).as_xarray())

    def compute(self, box: Box) -> Result:
        """Read the particles, and return the labelled diagram."""
        stream = self.stream(box)
        x_lookup, y_lookup = (_bin_lookup(edges.tobytes()) for edges in self._edges.values())

        def add_block(
            sums: np.ndarray, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
        ) -> None:
            """Add one block's weights, or 1 for each particle, to the histogram `sums`."""
            weights = np.ones(len(x), np.float32) if weights is None else as_floats(weights)
            add_weighted_pairs(sums, as_floats(x), as_floats(y), weights, x_lookup, y_lookup)

        # Along each axis the sums have further slots: below the bins, above them, and for NaN.
        sums = stream.total(add_block, (len(x_lookup.ends), len(y_lookup.ends)))
        if self.outside == "nearest":
            for slots in (sums, sums.T):
                slots[SLOT_BELOW + 1] += slots[SLOT_BELOW]
                slots[SLOT_ABOVE - 1] += slots[SLOT_ABOVE]
        bins = slice(SLOT_BELOW + 1, SLOT_ABOVE)
        return self._labelled(sums[bins, bins].copy(), stream)

    def _labelled(self, sums: np.ndarray, stream: FieldStream) -> Result:
        """Attach coordinates and attributes to the sums, with the units of the stream's fields."""
        fields, weight = stream.fields, self.weight
        coords: dict[str, Any] = {}
        options = zip(("x_bins", "y_bins"), self._edges.items(), fields, strict=False)
        for option, (name, edges), field in options:
            check_units(option, getattr(self, option), field.attrs["units"])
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
        return Result.labelled(sums, coords, list(self._edges), "phase_diagram", attrs)


phase_diagram = statistic(PhaseDiagram, id="phase_diagram", version=1, needs="snapshot")


def _edges_for(option: str, field: str, bins: Bins | None) -> np.ndarray:
    """Return the edges of a field's bins from the option `x_bins` or `y_bins`, or by default.

    Only Overdensity and Temperature have a default range. Any other field raises a UsageError
    unless `bins` lists the edges.
    """
    if bins is None and field in _DEFAULT_EDGES:
        return _DEFAULT_EDGES[field]
    if bins is None or (field not in _DEFAULT_LIMITS and not are_edges(bins)):
        raise UsageError(
            f"{field} has no usual bins. Give their edges, as in "
            f"{option}=np.geomspace(low, high, 101)."
        )
    edges = bin_edges(option, bins, _DEFAULT_LIMITS.get(field))
    if field in _DEFAULT_LIMITS and edges[0] < 0:
        raise logarithms_error(option, edges, f"{field} is never negative")
    return edges


@functools.lru_cache(8)
def _bin_lookup(edges: bytes) -> BinLookup:
    """Return the table that finds a value's bin, given the bytes of the float64 edges.

    It is cached, since making one takes as long as binning a small box.
    """
    return make_bin_lookup(np.frombuffer(edges))
