"""Tracing rays through the gas of a box: their segments, with any fields of the gas."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from camels_lake.box import Box, ParticleField
from camels_lake.kernels.blocks import ROWS_PER_BLOCK, ReusedBuffers
from camels_lake.kernels.sightlines.envelope import ROW
from camels_lake.kernels.sightlines.segments import (
    Segments,
    fill_cell_segments,
    fill_kernel_segments,
)
from camels_lake.kernels.sightlines.sph_kernels import EVEN_SHARES, kernel_tables
from camels_lake.kernels.spatial.cells import rank_in_place, scatter_rows
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_for_each, thread_map
from camels_lake.stats.rays.cubes import CUBE_RADIUS, are_crossed, exact_cubes
from camels_lake.stats.rays.gas_kernels import CUBE, open_kernel
from camels_lake.stats.rays.search import Crossings, RaySearch

SEGMENTS_PER_BATCH = 4_000_000
_RAYS_PER_BATCH = 1 << 15  # each has a reach for every step, and a count for every block
_SEGMENT_BYTES = 160  # with its candidates, but without fields
_BLOCK_ROW_BYTES = 160  # of a thread's block of particles, and of its candidates
_FEWEST_STEPS = 128  # of the spatial index, along x
_CUBES_AT_ONCE = 1 << 16  # for each thread
_KERNELS_PER_CELL = 25  # how many more SPH kernels than Voronoi cells a ray meets, at most


class RayTracer:
    """Finds the segments of rays through one box's gas, and reads fields for them.

    Making it opens everything that it will read, and reads no particles. `kernel` is then the name
    of the gas's kernel, or of its cells' shape.
    """

    def __init__(self, box: Box, fields: Sequence[ParticleField], kernel: str | None) -> None:
        """Take `fields` of the gas, and the user's option `kernel`."""
        self._box, self._fields, self._gas = box, list(fields), box.species("gas")
        self._centers = self._gas.field("Coordinates", "code")
        self.kernel, self._radii = open_kernel(box, kernel)
        self._geometry = [self._radii, self._gas.field("Volume", "comoving")] if self._radii else []

    def memory(self, rays: int) -> int:
        """Return the bytes that tracing this many rays takes, with the batch that is in use."""
        rows = self._gas.stored_rows
        per_ray = (1.5 * math.cbrt(rows) + 8) * (_KERNELS_PER_CELL if self._radii else 1)
        per_segment = _SEGMENT_BYTES + 2 * sum(field.row_bytes for field in self._fields)
        threads = min(cores(), -(-rows // ROWS_PER_BLOCK["cpu"]))
        blocks = threads * min(rows, ROWS_PER_BLOCK["cpu"]) * _BLOCK_ROW_BYTES
        batch = min(rays, SEGMENTS_PER_BATCH / per_ray + 1, _RAYS_PER_BATCH)
        reaches = 16 * max(_FEWEST_STEPS, math.cbrt(rows) / 2) + 8 * rows / ROWS_PER_BLOCK["cpu"]
        return int(batch * (per_ray * per_segment + reaches)) + blocks + rows

    def trace(
        self, positions: np.ndarray, axis: int
    ) -> Iterator[tuple[Segments, list[np.ndarray]]]:
        """Yield the segments of batches of rays along `axis`, and each field's values over them.

        `positions` are (n, 2), in comoving Mpc/h and the image axes of maps. A batch's rays lie
        together, so it reads only its own part of the box. Without gas there is no batch.
        """
        if not (len(positions) and self._gas.stored_rows):
            return
        retain_freed_blocks()
        search = RaySearch(self._gas, self._radii, axis)
        fractions = np.asarray(positions, float) / self._box.size % 1 % 1  # -1e-20 % 1 is 1
        order = search.storage_order(fractions)
        build = self._kernel_segments if self._radii else self._cell_segments
        for rays in _batches(order, search.expected_segments(fractions[order])):
            groups = search.crossings(fractions[rays])
            if self.kernel == CUBE:
                yield self._cube_segments(rays, groups, fractions[rays], axis)
            else:
                yield build(rays, groups)

    def _cell_segments(
        self, rays: np.ndarray, groups: list[Crossings]
    ) -> tuple[Segments, list[np.ndarray]]:
        """Return the segments of rays through Voronoi cells, and the fields' values."""
        starts, firsts = _segment_starts(groups, extra=1)
        rows, (center, entry, length) = np.empty(starts[-1], np.uint32), np.empty((3, starts[-1]))
        impact = np.zeros(starts[-1])
        segments = Segments(rays, starts, rows, center, entry, length, length, impact, EVEN_SHARES)
        size = float(self._box.size)
        thread_for_each(
            lambda n: fill_cell_segments(*groups[n], size, firsts[n], segments), range(len(groups))
        )
        groups.clear()
        return segments, self._read_at(self._fields, rows)

    def _cube_segments(
        self, rays: np.ndarray, groups: list[Crossings], positions: np.ndarray, axis: int
    ) -> tuple[Segments, list[np.ndarray]]:
        """Return the segments through cubes of rays at `positions`, and the fields' values."""
        starts, _ = _segment_starts(groups, extra=0)
        rows = _rows_of(groups)
        groups.clear()
        radii, centers = self._read_at([self._geometry[0], self._centers], rows)
        owners = np.arange(len(rays), dtype=np.int32).repeat(np.diff(starts))
        entry, length = np.empty((2, len(rows)))
        stored_size, size = float(self._gas.header.box_size), float(self._box.size)

        def cross(first: int) -> np.ndarray:
            """Fill `entry` and `length` for some cubes, and return which of them are crossed."""
            part = slice(first, first + _CUBES_AT_ONCE)
            uvw = np.roll(centers[part], -1 - axis, axis=1).astype(float) / stored_size
            corners, sides = exact_cubes(uvw, radii[part] / CUBE_RADIUS)
            entry[part], length[part] = corners[:, 2] * size, sides * size
            return first + np.flatnonzero(
                are_crossed(corners[:, :2], sides, positions[owners[part]])
            )

        kept = np.concatenate(list(thread_map(cross, range(0, len(rows) or 1, _CUBES_AT_ONCE))))
        starts, rows, entry, length = (
            kept.searchsorted(starts),
            rows[kept],
            entry[kept],
            length[kept],
        )
        center, impact = entry + length / 2, np.zeros(len(rows))
        segments = Segments(rays, starts, rows, center, entry, length, length, impact, EVEN_SHARES)
        return segments, self._read_at(self._fields, rows)

    def _kernel_segments(
        self, rays: np.ndarray, groups: list[Crossings]
    ) -> tuple[Segments, list[np.ndarray]]:
        """Return the segments of rays through SPH kernels, and the fields' values."""
        starts, firsts = _segment_starts(groups, extra=0)
        rows = _rows_of(groups)
        radii, volumes, *values = self._read_at([*self._geometry, *self._fields], rows)
        columns, shares = kernel_tables(self.kernel)
        segments = Segments(rays, starts, rows, *np.empty((5, len(rows))), shares)  # type: ignore[call-arg]
        inputs = radii, volumes.astype(float), columns, float(self._box.size)
        thread_for_each(
            lambda n: fill_kernel_segments(groups[n].found, *inputs, firsts[n], segments),
            range(len(groups)),
        )
        return segments, values

    def _read_at(self, fields: list[ParticleField], rows: np.ndarray) -> list[np.ndarray]:
        """Read fields at stored rows, which may repeat and come in any order."""
        values = [np.empty((len(rows), *field.row_shape), field.dtype) for field in fields]
        if not fields:
            return values
        ranks = rows // np.uint32(ROWS_PER_BLOCK["cpu"])
        offsets = rank_in_place(ranks, self._gas.stored_rows // ROWS_PER_BLOCK["cpu"] + 1)
        by_block = np.empty(len(rows), np.uint32)
        scatter_rows(np.arange(len(rows), dtype=np.uint32), ranks, by_block)
        block_at = self._gas.block_reader(fields, lambda *arrays: arrays)

        def read(number: int, buffers: ReusedBuffers) -> None:
            """Fill `values` for the rows that lie in one block."""
            targets = by_block[offsets[number] : offsets[number + 1]]
            wanted = rows.take(targets).astype(np.intp)
            first = int(wanted.min())
            block = block_at(first, int(wanted.max()) + 1)
            buffers.release()
            wanted -= first
            columns = block.load(buffers.empty)
            if len(wanted) < len(columns[0]):
                arrays = block.make([column.take(wanted, axis=0) for column in columns])
            else:  # Each particle lies on many rays.
                arrays = tuple(array.take(wanted, axis=0) for array in block.make(columns))
            for array, out in zip(arrays, values, strict=True):
                scatter_rows(np.ascontiguousarray(array, out.dtype), targets, out)

        thread_for_each(read, np.flatnonzero(np.diff(offsets)), scratch=ReusedBuffers)
        return values


def _batches(rays: np.ndarray, segments: np.ndarray) -> list[np.ndarray]:
    """Split rays into the fewest equal batches that fit, given each one's number of segments."""
    shares = np.maximum(segments / SEGMENTS_PER_BATCH, 1 / _RAYS_PER_BATCH)
    before, total = shares.cumsum() - shares, shares.sum()
    numbers = (before * (math.ceil(total) / total)).astype(int)
    return np.split(rays, np.flatnonzero(np.diff(numbers)) + 1)


def _rows_of(groups: list[Crossings]) -> np.ndarray:
    """Return the stored row of each crossing."""
    return np.concatenate([g.found[:, ROW] for g in groups], dtype=np.uint32, casting="unsafe")


def _segment_starts(groups: list[Crossings], extra: int) -> tuple[np.ndarray, list[int]]:
    """Return the first segment of each ray and then their number, and the first of each group.

    A ray has `extra` more segments than crossings.
    """
    counts = [np.diff(group.starts) + extra for group in groups]
    totals = np.cumsum([0, *map(np.sum, counts)])
    return np.concatenate([[0], *counts]).cumsum(), totals.tolist()
