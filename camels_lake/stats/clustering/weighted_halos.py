"""The rows of a halo catalog as weighted points for a power spectrum, and their shot noise."""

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
    """The rows of a catalog whose spectrum is measured, with the weight that each carries."""

    kind: str  # of catalog
    weight: str  # an expression of its fields
    where: str | None  # the condition that chooses the rows

    def read_weights(self, box: Box) -> tuple[Catalog, np.ndarray, np.ndarray]:
        """Return the box's catalog, the numbers of the chosen rows, and their float64 weights.

        Raises a UsageError if the weights are not finite or mostly cancel.
        """
        catalog = box.catalog_columns(self.kind)
        catalog.check_subfind_was_run()
        rows = catalog.row_numbers(Cut.from_options(self.where).rows(catalog))
        weights = np.full(
            len(rows), evaluate_expression(catalog, parse(self.weight), rows), np.float64
        )
        check_weights_have_mean(box, self.weight, weights.sum(), np.abs(weights).sum())
        return catalog, rows, weights

    def stream(self, box: Box, slabs: int, redshift_space: bool) -> ParticleStream:
        """Read the halos, and return them sorted into `slabs` along x for the painting kernels.

        With `redshift_space` they are moved along z by v_z / (a H). A position or velocity that is
        not finite raises a SourceError.
        """
        catalog, rows, weights = self.read_weights(box)
        position_field, velocity_field = CATALOG_KINDS[self.kind].motion_fields
        positions = catalog.read(position_field, rows).astype(np.float64)
        if redshift_space:
            rate = box.a * hubble_rate(box.a, box.cosmology("Omega0"), box.cosmology("OmegaLambda"))
            positions[:, 2] += catalog.read(f"{velocity_field}[z]", rows).astype(np.float64) / rate
        slab_numbers = np.empty(len(rows), np.uint32)
        if find_cells(positions, box.size, (slabs, 1, 1), slab_numbers) >= 0:
            raise SourceError(f"{box.label}: a halo's position or velocity is not finite.")
        order = np.argsort(slab_numbers, kind="stable")
        scale = weight_scale(weights.sum())
        starts = slab_numbers[order].searchsorted(np.arange(slabs + 1))

        def load(halos: np.ndarray, empty: Callable[..., np.ndarray]) -> list[np.ndarray]:
            """Copy the positions and weights of some halos into arrays made by `empty`."""
            return [
                column.take(halos, 0, empty((len(halos), *column.shape[1:]), column.dtype))
                for column in (positions, weights)
            ]

        def as_points(columns: list[np.ndarray]) -> WeightedPoints:
            """Return loaded positions and weights as points to paint."""
            return WeightedPoints(columns[0], columns[1], scale)

        def read_slabs(first_slab: int, last_slab: int) -> Iterator[LazyBlock[WeightedPoints]]:
            """Yield the halos of a range of slabs as one block, if there are any."""
            halos = order[starts[first_slab] : starts[last_slab]]
            if len(halos):
                yield LazyBlock(partial(load, halos), as_points)

        return ParticleStream(box.size, slabs, read_slabs)

    def shot_noise(self, box: Box, other: object) -> float:
        """Return the shot noise of the spectrum with `other`, in units of the box's volume.

        It is sum(w1 w2) / (sum(w1) sum(w2)), or 0 if `other` is another kind of object. It is NaN
        if either sum of weights is zero.
        """
        if not isinstance(other, WeightedHalos) or other.kind != self.kind:
            return 0.0
        first, second = self.read_weights(box)[2], other.read_weights(box)[2]
        if not (first.sum() and second.sum()):
            return math.nan
        return float(first @ second / first.sum() / second.sum())


def weight_scale(total: float) -> float:
    """Return the power of two that brings a sum of weights close to 1.

    A mesh is transformed in float32, which a luminosity in erg/s would overflow. A spectrum does
    not depend on the scale of its weights, and a power of two changes none of its digits.
    """
    return math.ldexp(1.0, -max(math.frexp(total)[1], -1000))


def check_weights_have_mean(box: Box, weight: str, total: float, absolute_total: float) -> None:
    """Raise a UsageError if the sum of the weights is not finite, or is under half of sum(|w|)."""
    if not 2 * abs(total) >= absolute_total or not math.isfinite(total):
        raise UsageError(
            f"{box.label}: the weight {weight} is not finite, or mostly cancels. A spectrum "
            "divides the density by its mean, so choose a finite weight that is mostly of one sign."
        )
