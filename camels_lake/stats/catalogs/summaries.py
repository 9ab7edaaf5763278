"""The base of all relations: the median, mean or percentiles of some quantity in each bin."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box import Box, Catalog, values_in_range
from camels_lake.errors import UsageError, check_choice
from camels_lake.kernels.reductions.histograms import sort_into_bins
from camels_lake.limits import PERCENTILES
from camels_lake.stats.arrays import percentiles_of_segments
from camels_lake.stats.bins import checked_increasing
from camels_lake.stats.catalogs.binned import BinnedStatistic, QuantityLabel
from camels_lake.where import parse


@dataclass(frozen=True, kw_only=True)
class BinnedSummary(BinnedStatistic):
    """A quantity summarised in bins of `x`. A subclass adds `row_values` and `describe_values`."""

    summary: str | float | Sequence[float] = "median"

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid."""
        super().__post_init__()
        if not 0 <= self.percentiles[0] <= self.percentiles[-1] <= 100:
            raise UsageError(f"summary= takes percentiles between 0 and 100, not {self.summary!r}.")

    @functools.cached_property
    def percentiles(self) -> np.ndarray:
        """The percentiles that `summary` asks for: [50] for "median". "mean" ignores them."""
        if isinstance(self.summary, str):
            check_choice("summary", self.summary, ("median", "mean"))
            return np.array([50.0])
        listed = [self.summary] if isinstance(self.summary, numbers.Real) else self.summary
        return checked_increasing("The percentiles in summary=", listed, 1, PERCENTILES.most)

    @property
    def _has_percentile_dim(self) -> bool:
        """Whether `summary` is a list, which gives the result the dimension `percentile`."""
        return not isinstance(self.summary, str | numbers.Real)

    @property
    def extra_coords(self) -> dict[str, Any]:
        """The coordinate of a second axis of `row_values`, such as redshift, by name; else {}."""
        return {}

    def describe_values(self, catalog: Catalog) -> tuple[QuantityLabel, dict[str, Any]]:
        """Return the label of the summarised quantity, and attributes that define it."""
        raise NotImplementedError

    def row_values(self, box: Box, catalog: Catalog, rows: np.ndarray) -> np.ndarray:
        """Return the quantity to summarise, for each of the `rows`. A subclass implements this.

        `box` is the catalog's first box. It is the only one, unless the statistic is declared with
        `brief=True`.
        """
        raise NotImplementedError

    def template(self, box: Box) -> xr.Dataset:
        """Return a Dataset of `value` and `counts` with all its labels, and zeros for values."""
        catalog = self.open_catalog(box)
        dim, coords, attrs = self.describe_bins(catalog)
        label, definition = self.describe_values(catalog)
        if isinstance(self.summary, str):
            summary = self.summary
        else:
            summary = "percentile " + ", ".join(f"{rank:g}" for rank in self.percentiles)
        attrs |= definition | {"summary": summary}
        coords |= self.extra_coords
        value_dims = count_dims = (dim, *self.extra_coords)
        if self._has_percentile_dim:
            value_dims = (*count_dims, "percentile")
            coords["percentile"] = "percentile", self.percentiles
        shape = [len(coords[name][1]) for name in value_dims]
        count_attrs = {"long_name": f"{self.kind} in the bin", "units": "1"}
        variables = {
            "value": (value_dims, np.zeros(shape), attrs | label._asdict()),
            "counts": (count_dims, np.zeros(shape[: len(count_dims)], int), count_attrs),
        }
        return xr.Dataset(variables, coords, attrs)

    def compute_many(self, boxes: Sequence[Box]) -> list[dict[str, np.ndarray]]:
        """Read the boxes' catalogs, and return each box's arrays `value` and `counts`.

        `value` is the median, mean or percentiles of `row_values` in each bin of `x`, and `counts`
        is the number of values that went into it.
        """
        catalog, edges, x = self.open_catalog(*boxes), self.edges_per_box(boxes), parse(self.x)
        results = []
        blocks = values_in_range(catalog, x, edges[:, 0], edges[:, -1], self.condition)
        for block, x_values in blocks:
            inside, order, sizes = sort_into_bins(x_values, block.starts, edges[block.boxes])
            values = self.row_values(
                boxes[0], catalog, catalog.layout.row_numbers(block.rows, inside)
            )
            summaries, counts = self._summarise(values[order].astype(np.float64), sizes.ravel())
            by_box = (part.reshape(sizes.shape + part.shape[1:]) for part in (summaries, counts))
            results += [{"value": value, "counts": n} for value, n in zip(*by_box, strict=True)]
        return results

    def _summarise(self, values: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the summary of each bin, and how many of its values are neither NaN nor +inf.

        The summary is the mean or the percentiles of those values, and NaN if there are none.
        `values` are sorted by bin along their first axis, and each bin has `sizes` of them. They
        are overwritten.
        """
        # Minus infinity stays: it is the logarithm of a zero, and dropping it would lift medians.
        values[values == np.inf] = np.nan
        # The table has a row for each index of the second axis, if any, with the bins end to end.
        table = np.ascontiguousarray(np.atleast_2d(values.T))
        starts, is_known = sizes.cumsum() - sizes, ~np.isnan(table)

        def sum_per_bin(terms: np.ndarray) -> np.ndarray:
            """Sum an array of the table's shape within each bin, and put the bins first."""
            sums = np.zeros((len(table), len(sizes)), terms.dtype)
            sums[:, sizes > 0] = np.add.reduceat(terms, starts[sizes > 0], axis=1)
            return sums.T.reshape(len(sizes), *values.shape[1:])

        counts = sum_per_bin(is_known.astype(int))
        if isinstance(self.summary, str) and self.summary == "mean":
            sums = sum_per_bin(np.where(is_known, table, 0))
            return sums / np.where(counts, counts, np.nan), counts
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            table[:, start : start + size].sort()  # NaN comes last
        flat_starts = starts[:, None] + table.shape[1] * np.arange(len(table))
        summaries = percentiles_of_segments(
            table.ravel(), flat_starts.reshape(counts.shape), counts, self.percentiles
        )
        return (summaries if self._has_percentile_dim else summaries[..., 0]), counts
