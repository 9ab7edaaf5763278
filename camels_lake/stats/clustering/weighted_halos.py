"""The rows of a halo catalog as the tracers of a spectrum."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from camels_lake.box import Box, Catalog, Cut, evaluate_expression
from camels_lake.box.physics import hubble_rate
from camels_lake.errors import SourceError, UsageError
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.kernels.spatial.cells import find_cells
from camels_lake.kernels.spectra.paint import ParticleStream, WeightedPoints
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.where import parse


class WeightedHalos(NamedTuple):
    kind: str
    weight: str
    where: str | None

    def weighted(self, box: Box) -> tuple[Catalog, np.ndarray, np.ndarray]:
        """The catalog, the rows that count, and their weights."""
        catalog = box.catalog_columns(self.kind)
        rows = catalog.row_numbers(Cut.from_options(self.where).rows(catalog))
        weights = np.full(
            len(rows), evaluate_expression(catalog, parse(self.weight), rows), np.float64
        )
        check_mean(box, self.weight, weights.sum(), np.abs(weights).sum())
        return catalog, rows, weights

    def cloud(self, box: Box, slabs: int, redshift_space: bool) -> ParticleStream:
        catalog, rows, weights = self.weighted(box)
        position, velocity = CATALOG_KINDS[self.kind].motion_fields
        positions = catalog.read(position, rows).astype(np.float64)
        if redshift_space:
            rate = box.a * hubble_rate(box.a, box.cosmology("Omega0"))
            positions[:, 2] += catalog.read(f"{velocity}[z]", rows).astype(np.float64) / rate
        slab = np.empty(len(rows), np.uint32)
        if find_cells(positions, box.size, (slabs, 1, 1), slab) >= 0:
            raise SourceError(f"{box.label}: a halo's position or velocity is not finite.")
        order = np.argsort(slab, kind="stable")
        starts = slab[order].searchsorted(np.arange(slabs + 1))

        def load(held: np.ndarray, empty: Callable[..., np.ndarray]) -> list[np.ndarray]:
            return [
                column.take(held, 0, empty((len(held), *column.shape[1:]), column.dtype))
                for column in (positions, weights)
            ]

        def read(first_slab: int, last_slab: int) -> Iterator[LazyBlock[WeightedPoints]]:
            if len(held := order[starts[first_slab] : starts[last_slab]]):
                yield LazyBlock(partial(load, held), lambda columns: WeightedPoints(*columns))

        return ParticleStream(box.size, slabs, read)

    def shot_noise(self, box: Box, other: object) -> float:
        """As for particles. Different kinds of object share none."""
        if not isinstance(other, WeightedHalos) or other.kind != self.kind:
            return 0.0
        one, two = self.weighted(box)[2], other.weighted(box)[2]
        return float(one @ two / one.sum() / two.sum()) if one.sum() and two.sum() else math.nan


def check_mean(box: Box, weight: str, total: float, total_of_sizes: float) -> None:
    if not 2 * abs(total) >= total_of_sizes or not math.isfinite(total):
        raise UsageError(
            f"{box.label}: the weight {weight} is not finite, or mostly cancels, "
            "so its density has no mean to be a contrast against."
        )
