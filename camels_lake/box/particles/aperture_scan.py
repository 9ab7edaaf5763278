"""Read the particles of many apertures in one pass through a box, as plain arrays.

The pass goes through layers of x slabs, and decodes only the chunks that some aperture touches.
An aperture comes in pieces, one from each layer, so a sum over it needs memory for only one layer.

A patch is a periodic cuboid of cells of the spatial index: its first cell along x, y and z, then
its number of cells along each. A span is a range of stored rows, as (start, stop).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from camels_lake.box.particles.apertures import Apertures
from camels_lake.box.particles.crowded_layers import (
    LayerIndex,
    OwnerIndex,
    PositionIndex,
    is_crowded,
)
from camels_lake.box.particles.fields import ParticleField, evaluate_fields, leaf_fields, read_rows
from camels_lake.box.particles.membership import Membership
from camels_lake.box.particles.species import Particles
from camels_lake.errors import UsageError
from camels_lake.kernels.blocks import ReusedBuffers
from camels_lake.kernels.spatial.cutouts import (
    covering_patches,
    merge_row_ranges,
    nearest_image,
    patch_row_ranges,
    rows_in_aperture,
    rows_of_owner,
)
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.store.manifest import BLOCK_ROWS, CELL_OFFSETS

R = TypeVar("R")

# The memory for each particle, and for each of its fields, in a layer and a piece together.
# This includes the temporaries of derived fields.
_ROW_BYTES, _FIELD_BYTES = 128, 32


class CandidateBlock(NamedTuple):
    """Consecutive stored rows, and the spans of them that lie in the cells of each aperture."""

    positions: np.ndarray  # (row, xyz), in code units
    values: list[np.ndarray]  # of each scalar field; 0 for a particle of another species
    numbers: np.ndarray  # the aperture of each span, in ascending order
    spans: np.ndarray  # (span, 2), as indices into these arrays


class AperturePiece(NamedTuple):
    """The particles of one aperture that lie in one layer of the box, in stored order.

    `cl.box.ApertureScan.map` passes these to your function. A piece is never empty.

    Attributes
    ----------
    number : int
        The index of the aperture in the request.
    rows : numpy.ndarray
        The stored row of each particle.
    offsets : numpy.ndarray or None
        The nearest periodic image of each particle relative to the centre, over (particle, xyz),
        in float64 and the apertures' unit of length. None if positions were not read.
    values : list of numpy.ndarray
        The values of each field, over (particle, ...).

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> scan = box.visit("gas", "Masses", halo=0, radius=2)
    >>> piece = next(scan.pieces(scan.layers[0]))
    >>> piece.number, piece.offsets.shape[1], len(piece.values)
    (0, 3, 1)
    """

    number: int
    rows: np.ndarray
    offsets: np.ndarray | None
    values: list[np.ndarray]


class ApertureScan:
    """One pass through a box that hands out the particles of many apertures, in pieces.

    `Box.visit` makes one. Make one yourself to pass fields that you have computed. Particles are
    read only by `map`, `map_layers` and `pieces`. Several threads may share a scan.

    Parameters
    ----------
    particles
        The species, from `Box.species`.
    apertures
        The spheres, cuboids or halos, from `Box.apertures`.
    fields
        The fields of that species for each piece's `values`. By default, none.
    offsets
        Whether the pieces of halos' members get `offsets`, for which positions must be read.
        Pieces of spheres and cuboids always have them.
    only
        A boolean for each stored row, which says whether it may be in a piece. By default, all may.

    Attributes
    ----------
    apertures : Apertures
        The apertures that are scanned.
    layers : list of range
        The ranges of adjacent x slabs that are read together, in order. They cover only the
        slabs that some aperture reaches.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> dm, spheres = box.species("dm"), box.apertures(halo=[0, 1], radius=2)
    >>> scan = cl.box.ApertureScan(dm, spheres, [dm.field("Speed", "comoving")])
    >>> sorted({index for index, fastest in scan.map(lambda piece: piece.values[0].max())})
    [0, 1]
    """

    def __init__(
        self,
        particles: Particles,
        apertures: Apertures,
        fields: Sequence[ParticleField] = (),
        *,
        offsets: bool = True,
        only: np.ndarray | None = None,
    ) -> None:
        """Find the cells that each aperture covers, and group their x slabs into `layers`.

        Reads no particles. Raises a UsageError for a species without positions and, for the members
        of halos, a MissingDataError if membership was not assigned.
        """
        self.apertures, self._fields, self._only = apertures, list(fields), only
        table, reader = particles.table, particles._reader
        if only is not None and (only.dtype, only.shape) != (bool, (particles.stored_rows,)):
            raise UsageError(
                f"only= takes {particles.stored_rows:,} booleans, one for each stored row, not "
                f"{only.dtype} of shape {only.shape}."
            )
        cells = particles.cell_index
        if table and not cells:
            raise UsageError(
                f"{particles.name.capitalize()} have no positions, so they cannot be visited. "
                "Use `Box.cutouts`, which finds tracers through their parents."
            )
        self._slab_offsets = particles.slab_offsets
        self._grid_shape = cells.shape if cells else (1, 1, 1)
        # The fields that decide which particles are in an aperture, and of the species.
        self._selectors: dict[str, ParticleField] = {}
        if offsets or apertures.radii is not None:
            self._selectors["positions"] = particles.field("Coordinates", "code")
        if apertures.radii is None:
            assert apertures.kind and apertures.ids is not None
            membership = Membership(reader)
            self._selectors["owners"] = membership.owner_field(particles.particle_type)
            self._patches, self._owner_ranges = membership.locate(apertures.kind, apertures.ids)
        else:
            extents = apertures.centers, apertures.bounding_half_widths
            self._patches = covering_patches(*extents, apertures.size, self._grid_shape)
        if species_mask := particles.species_mask:
            self._selectors["species_mask"] = species_mask
        self.layers: list[range] = []
        if any(count for _, _, count in particles.block_ranges()):
            self._cell_offsets = reader.particle_column(particles.particle_type, CELL_OFFSETS)
            self.layers = self._group_slabs()

    def per_slab(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the number of apertures that reach each x slab, or the sum of their weights.

        Reads no data.

        Parameters
        ----------
        weights
            A number for each aperture. By default, each counts as 1.

        Returns
        -------
        numpy.ndarray
            The count or sum for each slab in which particles are stored.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> int(box.visit("gas", center=[[5, 5, 5], [5, 9, 9]], radius=1).per_slab().max())
        2
        """
        slabs, first = self._grid_shape[0], self._patches[:, 0]
        # A patch may wrap around, so its ends are counted over two periods, which are then added.
        ends = first, first + self._patches[:, 3]
        opened, closed = (np.bincount(end, weights, 2 * slabs) for end in ends)
        return np.cumsum(opened - closed).reshape(2, slabs).sum(axis=0)

    def _group_slabs(self) -> list[range]:
        """Return the slabs that apertures reach, grouped into layers of about a block of rows."""
        layers: list[range] = []
        starts = self._slab_offsets
        for slab in np.flatnonzero(self.per_slab()).tolist():
            is_adjacent = bool(layers) and layers[-1].stop == slab
            if is_adjacent and starts[slab + 1] - starts[layers[-1].start] <= BLOCK_ROWS:
                layers[-1] = range(layers[-1].start, slab + 1)
            else:
                layers.append(range(slab, slab + 1))
        return layers

    def reaching(self, layer: range) -> np.ndarray:
        """Return the indices of the apertures that may have a piece in a layer.

        Reads no data.

        Parameters
        ----------
        layer
            One of the scan's `layers`.

        Returns
        -------
        numpy.ndarray
            The indices, in ascending order.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> scan = box.visit("gas", center=[[5, 5, 5], [5, 9, 9]], radius=1)
        >>> scan.reaching(scan.layers[0])
        array([0, 1])
        """
        slabs, first, count = self._grid_shape[0], self._patches[:, 0], self._patches[:, 3]
        covers_start = (layer.start - first) % slabs < count
        starts_inside = (first - layer.start) % slabs < len(layer)
        return np.flatnonzero(covers_start | starts_inside)

    def _spans(self, layer: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the apertures that reach a layer, and the spans of rows in the cells they touch.

        The arrays are the apertures' indices; the spans, over (span, 2); and the index of each
        aperture's first span, followed by the number of spans.
        """
        numbers, cells = self.reaching(layer), self._grid_shape[1] * self._grid_shape[2]
        offsets = self._cell_offsets.read(layer.start * cells, layer.stop * cells)
        offsets = np.append(offsets.astype(np.int64), self._slab_offsets[layer.stop])
        return numbers, *patch_row_ranges(
            self._patches[numbers], self._grid_shape, layer.start, offsets
        )

    def most_rows(self) -> np.ndarray:
        """Return an upper limit on the number of particles in each aperture.

        Reads the spatial index, and no particles.

        Returns
        -------
        numpy.ndarray
            For each aperture, the number of stored rows in the cells that it touches.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.visit("gas", halo=[0, 1, 2], radius=1).most_rows().shape
        (3,)
        """
        counts = np.zeros(len(self.apertures), np.int64)
        for numbers, spans, edges in thread_map(self._spans, self.layers):
            counts[numbers] += _rows_per_aperture(spans, edges)
        return counts

    def pieces(self, layer: range) -> Iterator[AperturePiece]:
        """Read one layer, and yield the piece of each aperture that has particles in it.

        Parameters
        ----------
        layer
            One of the scan's `layers`.

        Yields
        ------
        cl.box.AperturePiece
            The pieces, in the order of the apertures.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> scan = box.visit("gas", center=[[5, 5, 5], [5, 9, 9]], radius=3)
        >>> [piece.number for piece in scan.pieces(scan.layers[0])]
        [0, 1]
        """
        numbers, spans, edges = self._spans(layer)
        rows, spans = merge_row_ranges(spans)
        if self._only is not None:
            kept = np.flatnonzero(self._only.take(rows))
            rows, spans = rows.take(kept), kept.searchsorted(spans)
        arrays = read_rows([*self._selectors.values(), *self._fields], rows)
        selectors = dict(zip(self._selectors, arrays, strict=False))
        arrays = arrays[len(selectors) :]
        tests = _rows_per_aperture(spans, edges)
        index = self._index_layer(numbers, selectors) if is_crowded(tests, len(rows)) else None
        for at, number in enumerate(numbers.tolist()):
            candidates = index.candidates(number, tests[at]) if index else None
            if candidates is None:
                indices, offsets = self._select(number, spans[edges[at] : edges[at + 1]], selectors)
            else:
                nearby = {name: array.take(candidates, 0) for name, array in selectors.items()}
                indices, offsets = self._select(number, np.array([[0, len(candidates)]]), nearby)
                indices = candidates.take(indices)
            if "species_mask" in selectors:
                kept = selectors["species_mask"][indices]
                indices, offsets = indices[kept], None if offsets is None else offsets[kept]
            if len(indices):
                values = [array.take(indices, axis=0) for array in arrays]
                yield AperturePiece(number, rows.take(indices), offsets, values)

    def blocks(self, layer: range, rows: int) -> Iterator[CandidateBlock]:
        """Read one layer in blocks of at most `rows` rows, without choosing or copying particles.

        This suits large apertures that overlap, for a kernel that tests the positions itself.
        Rows that no aperture touches are skipped, and `only` is not applied. Each block overwrites
        the one before.

        :meta private:
        """
        numbers, spans, edges = self._spans(layer)
        owners, fields = numbers.repeat(np.diff(edges)), [*self._selectors.values(), *self._fields]
        leaves, buffers = leaf_fields(fields), ReusedBuffers()
        retain_freed_blocks()
        for first in range(
            self._slab_offsets[layer.start] // rows * rows, spans.max(initial=0), rows
        ):
            inside = np.flatnonzero((spans[:, 0] < first + rows) & (spans[:, 1] > first))
            if not len(inside):
                continue
            clipped = spans[inside].clip(first, first + rows)
            start, stop = int(clipped.min()), int(clipped.max())
            buffers.release()
            columns = {leaf: leaf.make(start, stop, buffers.empty) for leaf in leaves}
            arrays = evaluate_fields(fields, columns)
            selectors = dict(zip(self._selectors, arrays, strict=False))
            values = arrays[len(selectors) :]
            if "species_mask" in selectors:
                values = [np.where(selectors["species_mask"], array, 0) for array in values]
            yield CandidateBlock(selectors["positions"], values, owners[inside], clipped - start)

    def _index_layer(self, numbers: np.ndarray, selectors: dict[str, np.ndarray]) -> LayerIndex:
        """Return an index of a layer's positions or owners, for the apertures `numbers`."""
        if self.apertures.radii is None:
            return OwnerIndex(selectors["owners"], self._owner_ranges)
        return PositionIndex(selectors["positions"], self.apertures, numbers)

    def _select(
        self, number: int, spans: np.ndarray, selectors: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the indices of one aperture's particles in a layer's arrays, and their offsets.

        `spans` are the ranges of indices to search. `selectors` has the positions or the owners.
        The offsets are from the aperture's centre, over (particle, xyz), or None without positions.
        """
        apertures = self.apertures
        scale, size, center = apertures.scale, apertures.size, apertures.centers[number]
        if apertures.radii is not None and apertures.half_widths is not None:
            extent = apertures.radii[number], apertures.half_widths[number]
            return rows_in_aperture(spans, selectors["positions"], scale, size, center, *extent)
        indices = rows_of_owner(spans, selectors["owners"], *self._owner_ranges[number].tolist())
        if "positions" not in selectors:
            return indices, None
        return indices, offsets_from_center(selectors["positions"][indices], apertures, number)

    def map(self, work: Callable[[AperturePiece], R]) -> Iterator[tuple[int, R]]:
        """Read all pieces, and call a function on each, on all cores.

        The order of the results is always the same, so sums do not depend on the number of threads.

        Parameters
        ----------
        work
            A function of one `cl.box.AperturePiece`.

        Yields
        ------
        tuple
            The index of the piece's aperture, and the result of `work(piece)`.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> pairs = box.visit("dm", center=[5, 5, 5], width=25).map(lambda piece: len(piece.rows))
        >>> sum(count for index, count in pairs)
        110592
        """
        for results in self.map_layers(work):
            yield from results

    def map_layers(self, work: Callable[[AperturePiece], R]) -> Iterator[list[tuple[int, R]]]:
        """Read all pieces and call a function on each, as `map` does, but group results by layer.

        Parameters
        ----------
        work
            A function of one `cl.box.AperturePiece`.

        Returns
        -------
        iterator of list
            For each of the `layers`, a list of (aperture index, result of `work`) for its pieces.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> scan = box.visit("dm", halo=[0, 1], radius=2)
        >>> len(list(scan.map_layers(lambda piece: len(piece.rows)))) == len(scan.layers)
        True
        """

        def visit(layer: range) -> list[tuple[int, R]]:
            """Read one layer, and return (aperture index, `work(piece)`) for each of its pieces."""
            return [(piece.number, work(piece)) for piece in self.pieces(layer)]

        return thread_map(visit, self.layers, ahead=2 * cores())


def _rows_per_aperture(spans: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the number of rows in each aperture's spans, which start at its entry of `edges`."""
    return np.diff(np.append(0, np.cumsum(spans[:, 1] - spans[:, 0]))[edges])


def scan_bytes(particles: Particles, field_count: int) -> int:
    """Return the most memory that a `cl.box.ApertureScan` needs, for a statistic's `memory`.

    Reads no particles.

    Parameters
    ----------
    particles
        The species to be scanned, from `Box.species`.
    field_count
        The number of fields, counting each component of a vector as one.

    Returns
    -------
    int
        The bytes of all the layers that are in memory at once.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> cl.box.scan_bytes(box.species("gas"), 2) < 100e6
    True
    """
    layer_rows = max(BLOCK_ROWS, *np.diff(particles.slab_offsets).tolist())
    rows = min(cores() * layer_rows, particles.stored_rows)
    return rows * (_ROW_BYTES + field_count * _FIELD_BYTES)


def offsets_from_center(positions: np.ndarray, apertures: Apertures, number: int) -> np.ndarray:
    """Return the nearest periodic images of positions, relative to the centre of aperture `number`.

    `positions` are in code units, over (particle, xyz). The result is in the apertures' unit.
    """
    scaled = np.multiply(positions, apertures.scale, dtype=np.float64)
    return nearest_image(scaled - apertures.centers[number], apertures.size)
