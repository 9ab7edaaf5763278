"""The rows of a halo catalog as weighted points, to measure their clustering and shot noise."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from camels_lake.box import Box, Catalog, Cut, evaluate_expression, joined_catalog
from camels_lake.box.physics import hubble_rate
from camels_lake.errors import MissingDataError, SourceError, UsageError, is_positive
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.kernels.spatial.cells import find_cells
from camels_lake.kernels.spectra.paint import ParticleStream, WeightedPoints
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.where import parse


class HaloPoints(NamedTuple):
    """The chosen rows of one box's catalog, as points."""

    positions: np.ndarray  # (n, 3) in comoving Mpc/h: finite float64, not wrapped into the box
    weights: np.ndarray  # float64
    rows: np.ndarray  # each point's row in the box's catalog


class WeightedHalos(NamedTuple):
    """The rows of a catalog whose clustering is measured, with the weight that each carries."""

    kind: str  # of catalog
    weight: str = "1"  # an expression of its fields
    where: str | None = None  # the condition that chooses the rows
    top: int | None = None  # keeps only this many of them in each box, with the largest `by`
    by: str | None = None

    @property
    def cut(self) -> Cut:
        """The parsed choice of rows. Raises a UsageError if `where`, `top` or `by` is invalid."""
        return Cut.from_options(self.where, self.top, self.by)

    def open_fields(self, box: Box, redshift_space: bool) -> Catalog:
        """Open every field that `read_points` will read, and return the catalog. Reads no rows."""
        catalog, cut = box.catalog_columns(self.kind), self.cut
        position_field, velocity_field = CATALOG_KINDS[self.kind].motion_fields
        expressions = filter(None, (cut.where, cut.by, parse(self.weight)))
        for name in [position_field, *(name for each in expressions for name in each.names)]:
            catalog.column(name)
        if redshift_space:
            catalog.column(f"{velocity_field}[z]")
        return catalog

    def read_weights(self, *boxes: Box) -> tuple[Catalog, np.ndarray, np.ndarray]:
        """Return the boxes' joined catalog, the chosen rows' numbers, and their float64 weights.

        Raises a UsageError if the weights of a box are not finite or mostly cancel.
        """
        catalog = joined_catalog(boxes, self.kind)
        catalog.check_subfind_was_run()
        rows = catalog.row_numbers(self.cut.rows(catalog))
        values = evaluate_expression(catalog, parse(self.weight), rows)
        weights = np.full(len(rows), values, np.float64)
        if not is_positive(values):  # a constant needs no check
            for box, part in zip(boxes, _parts_of_boxes(catalog, rows), strict=True):
                own = weights[part]
                check_weights_have_mean(box, self.weight, own.sum(), np.abs(own).sum())
        return catalog, rows, weights

    def read_points(self, boxes: Sequence[Box], redshift_space: bool) -> list[HaloPoints]:
        """Read the catalogs of some boxes together, and return the chosen halos of each.

        With `redshift_space` they are moved along z by v_z / (a H). A position or velocity that is
        not finite raises a SourceError.
        """
        catalog, rows, weights = self.read_weights(*boxes)
        position_field, velocity_field = CATALOG_KINDS[self.kind].motion_fields
        positions = catalog.read(position_field, rows).astype(np.float64)
        if redshift_space:
            rates = catalog.layout.expand_to_rows(np.array(list(map(_expansion_rate, boxes))), rows)
            positions[:, 2] += catalog.read(f"{velocity_field}[z]", rows) / rates
        if not (is_finite := np.isfinite(positions)).all():
            first = rows[is_finite.all(axis=1).argmin()]
            box = boxes[catalog.layout.starts.searchsorted(first, "right") - 1]
            raise SourceError(f"{box.label}: a halo's position or velocity is not finite.")
        parts = zip(_parts_of_boxes(catalog, rows), catalog.layout.starts, strict=False)
        return [HaloPoints(positions[at], weights[at], rows[at] - start) for at, start in parts]

    def stream(self, box: Box, slabs: int, redshift_space: bool) -> ParticleStream:
        """Read the halos, and return them sorted into `slabs` along x for the painting kernels."""
        [(positions, weights, _)] = self.read_points([box], redshift_space)
        slab_numbers = np.empty(len(positions), np.uint32)
        find_cells(positions, box.size, (slabs, 1, 1), slab_numbers)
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


def _parts_of_boxes(catalog: Catalog, rows: np.ndarray) -> list[slice]:
    """Return the slice of `rows` that belongs to each box of a joined catalog."""
    stops = catalog.layout.rows_per_table(rows).cumsum().tolist()
    return list(itertools.starmap(slice, itertools.pairwise([0, *stops])))


def _expansion_rate(box: Box) -> float:
    """Return a H in km/s per comoving Mpc/h, or raise a MissingDataError if Omega0 is unknown."""
    omega_matter = box.cosmology("Omega0")
    if math.isnan(omega_matter):
        raise MissingDataError(
            f"{box.label} states no Omega0, which redshift space needs. Ingest again with "
            "--parameters."
        )
    return box.a * hubble_rate(box.a, omega_matter, box.cosmology("OmegaLambda"))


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
            f"{box.label}: the weight {weight} is not finite, or mostly cancels. The density is "
            "divided by its mean, so choose a finite weight that is mostly of one sign."
        )
