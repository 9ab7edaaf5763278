"""One pass over a box that visits many apertures, on plain arrays.

The pass goes through layers of x slabs, and decodes only the chunks that some aperture touches.
An aperture comes in pieces, one from each layer, so a sum over it needs no more than a layer.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from camels_lake.box.particles.apertures import Apertures
from camels_lake.box.particles.fields import ParticleField, read_rows
from camels_lake.box.particles.membership import Membership
from camels_lake.box.particles.species import Particles
from camels_lake.errors import UsageError
from camels_lake.kernels.spatial.cutouts import (
    merge_row_ranges,
    nearest_image,
    patch_row_ranges,
    patches_from_corners,
    rows_in_aperture,
    rows_of_owner,
)
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.store.manifest import BLOCK_ROWS, CELL_OFFSETS

R = TypeVar("R")

_MARGIN = 1e-9  # of the box: a particle on a cell's face may have been rounded to either side
_ROW_BYTES, _FIELD_BYTES = 128, 32  # in a layer and in a piece, with the steps to derived fields


class AperturePiece(NamedTuple):
    """Some of the particles of one aperture, in stored order. Never empty."""

    number: int  # of the aperture
    rows: np.ndarray  # as stored
    offsets: np.ndarray | None  # (particle, xyz) from the centre: nearest image, in float64
    values: list[np.ndarray]  # of each field


class ApertureScan:
    """The pieces of the apertures, with the values of `fields`. Threads may share one.

    The members of halos are found without positions, and have `offsets` only on request.
    """

    def __init__(
        self,
        particles: Particles,
        apertures: Apertures,
        fields: Sequence[ParticleField] = (),
        *,
        offsets: bool = True,
    ) -> None:
        self.apertures, self._fields = apertures, list(fields)
        table, stored = particles.table, particles._reader
        if table and not table.cells:
            raise UsageError(
                f"{particles.name.capitalize()} have no positions to visit. `cutouts` finds "
                "tracers through their parents."
            )
        self._slab_offsets = particles.slab_offsets
        self._shape = table.cells.shape if table and table.cells else (1, 1, 1)
        self._helpers: dict[str, ParticleField] = {}
        if offsets or apertures.radii is not None:
            self._helpers["positions"] = particles.field("Coordinates", "code")
        if apertures.radii is None:
            assert apertures.kind and apertures.ids is not None
            members = Membership(stored)
            self._helpers["owners"] = members.owners(particles.particle_type)
            self._patches, self._claims = members.whereabouts(apertures.kind, apertures.ids)
        else:
            self._patches = self._cover()
        if wanted := particles.species_mask:
            self._helpers["wanted"] = wanted
        self.layers: list[range] = []
        if any(count for _, _, count in particles.block_ranges()):
            self._offsets = stored.particle_column(particles.particle_type, CELL_OFFSETS)
            self.layers = self._layers()

    def _cover(self) -> np.ndarray:
        apertures = self.apertures
        assert apertures.radii is not None and apertures.half_widths is not None
        reach = np.minimum(apertures.radii[:, None], apertures.half_widths) / apertures.size
        middle, reach = apertures.centers / apertures.size, reach.clip(max=1) + _MARGIN
        low, high = (np.floor((middle + side * reach) * self._shape) for side in (-1, 1))
        return patches_from_corners(low, high, self._shape)

    def per_slab(self, weights: np.ndarray | None = None) -> np.ndarray:
        """How many apertures reach each x slab, or the sum of their weights."""
        slabs, first = self._shape[0], self._patches[:, 0]
        ends = first, first + self._patches[:, 3]
        opened, closed = (np.bincount(end, weights, 2 * slabs) for end in ends)
        return np.cumsum(opened - closed).reshape(2, slabs).sum(axis=0)

    def _layers(self) -> list[range]:
        layers: list[range] = []
        starts = self._slab_offsets
        for slab in np.flatnonzero(self.per_slab()).tolist():
            adjacent = layers and layers[-1].stop == slab
            joins = adjacent and starts[slab + 1] - starts[layers[-1].start] <= BLOCK_ROWS
            layers.append(range(layers.pop().start if joins else slab, slab + 1))
        return layers

    def reaching(self, layer: range) -> np.ndarray:
        """The numbers of the apertures that may have a piece in a layer."""
        slabs, first, count = self._shape[0], self._patches[:, 0], self._patches[:, 3]
        overlap = ((layer.start - first) % slabs < count) | (
            (first - layer.start) % slabs < len(layer)
        )
        return np.flatnonzero(overlap)

    def _spans(self, layer: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        numbers, cells = self.reaching(layer), self._shape[1] * self._shape[2]
        offsets = self._offsets.read(layer.start * cells, layer.stop * cells)
        offsets = np.append(offsets.astype(np.int64), self._slab_offsets[layer.stop])
        return numbers, *patch_row_ranges(self._patches[numbers], self._shape, layer.start, offsets)

    def most_rows(self) -> np.ndarray:
        """For each aperture, the rows in the cells that it touches. Reads no particles."""
        counts = np.zeros(len(self.apertures), np.int64)
        for numbers, spans, edges in thread_map(self._spans, self.layers):
            counts[numbers] += np.diff(np.append(0, np.cumsum(spans[:, 1] - spans[:, 0]))[edges])
        return counts

    def pieces(self, layer: range) -> Iterator[AperturePiece]:
        """Read one of the `layers`."""
        numbers, spans, edges = self._spans(layer)
        rows, spans = merge_row_ranges(spans)
        arrays = read_rows([*self._helpers.values(), *self._fields], rows)
        helpers, arrays = (
            dict(zip(self._helpers, arrays, strict=False)),
            arrays[len(self._helpers) :],
        )
        for number, first, stop in zip(numbers.tolist(), edges[:-1], edges[1:], strict=True):
            picks, offsets = self._select(number, spans[first:stop], helpers)
            if "wanted" in helpers:
                kept = helpers["wanted"][picks]
                picks, offsets = picks[kept], None if offsets is None else offsets[kept]
            if len(picks):
                values = [array.take(picks, axis=0) for array in arrays]
                yield AperturePiece(number, rows.take(picks), offsets, values)

    def _select(
        self, number: int, spans: np.ndarray, helpers: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        apertures = self.apertures
        scale, size, center = apertures.scale, apertures.size, apertures.centers[number]
        if apertures.radii is not None and apertures.half_widths is not None:
            extent = apertures.radii[number], apertures.half_widths[number]
            return rows_in_aperture(spans, helpers["positions"], scale, size, center, *extent)
        picks = rows_of_owner(spans, helpers["owners"], *self._claims[number].tolist())
        if "positions" not in helpers:
            return picks, None
        return picks, offsets_from_center(helpers["positions"][picks], apertures, number)

    def map(self, work: Callable[[AperturePiece], R]) -> Iterator[tuple[int, R]]:
        """Each piece's aperture number with `work(piece)`, computed on all cores.

        The order is always the same, so sums do not depend on the number of threads.
        """
        for results in self.map_layers(work):
            yield from results

    def map_layers(self, work: Callable[[AperturePiece], R]) -> Iterator[list[tuple[int, R]]]:
        """The same, with a list for each of the `layers`."""

        def visit(layer: range) -> list[tuple[int, R]]:
            return [(piece.number, work(piece)) for piece in self.pieces(layer)]

        return thread_map(visit, self.layers, ahead=2 * cores())


def scan_bytes(particles: Particles, fields: int) -> int:
    """The most memory that the layers of a pass take, with so many fields of one number each."""
    layer = max(BLOCK_ROWS, *np.diff(particles.slab_offsets).tolist())
    return min(cores() * layer, particles.stored_rows) * (_ROW_BYTES + fields * _FIELD_BYTES)


def offsets_from_center(positions: np.ndarray, apertures: Apertures, number: int) -> np.ndarray:
    """Stored positions as the nearest images about an aperture's centre, in its units."""
    scaled = np.multiply(positions, apertures.scale, dtype=np.float64)
    return nearest_image(scaled - apertures.centers[number], apertures.size)
