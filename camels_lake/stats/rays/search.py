"""Searching the stored gas for the particles that rays cross, a block of rows at a time."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from camels_lake.box import ParticleField, Particles
from camels_lake.errors import UsageError
from camels_lake.kernels.blocks import ROWS_PER_BLOCK, ReusedBuffers, block_ranges
from camels_lake.kernels.sightlines import candidates
from camels_lake.runtime.threads import cores, thread_for_each, thread_map

# The first search reaches this many local particle spacings. Any value gives the same result: a
# larger one tests more particles, and a smaller one needs the second search more often.
FIRST_REACH = 1.15
_CHUNK_ROWS = ROWS_PER_BLOCK["cpu"] // 16  # the fewest rows that are worth skipping
_LARGEST_RADIUS = 4  # in sides of the box; a kernel of a box of a few particles may exceed one
_NO_RADII = np.empty(0)


class Crossings(NamedTuple):
    """The candidates of consecutive rays: ray i has `found[starts[i]:starts[i + 1]]`."""

    found: np.ndarray
    starts: np.ndarray


class _Workspace:
    """One thread's buffers, which grow when a block needs it."""

    def __init__(self) -> None:
        self.buffers, self.fractions = ReusedBuffers(), ReusedBuffers()
        self.resize(ROWS_PER_BLOCK["cpu"])

    def resize(self, rows: int) -> None:
        """Make room for this many candidates."""
        self.out, self.scratch = np.empty((rows, 3)), _envelope_scratch(rows)


class RaySearch:
    """The spatial index of one box's gas, turned to face rays along `axis`.

    Lengths are in sides of the box. `radii` are those of SPH kernels, or None for Voronoi cells.
    """

    def __init__(self, gas: Particles, radii: ParticleField | None, axis: int) -> None:
        """Read the index and any radii, and find how far rays must look in each of its cells."""
        self._gas, self._radii, self._axis = gas, radii, axis
        self._axes = (axis + 1) % 3, (axis + 2) % 3, axis
        starts = gas.cell_starts()
        self._shape = starts.shape
        self._cell_starts = np.append(starts.ravel(), gas.stored_rows)
        counts = np.diff(self._cell_starts).reshape(self._shape)
        if radii is None:
            self._cell_radii, reach = _NO_RADII, _first_reach(counts)
            self._segments = np.full((1, 1), 1.5 * np.cbrt(gas.stored_rows) + 1)
        else:
            self._cell_radii, areas = self._measure_kernels(radii)
            columns = areas.reshape(self._shape).transpose(self._axes).sum(axis=2)
            # Kernels reach into a sparse column of the index from its neighbours.
            self._segments = np.maximum(columns * columns.size, columns.sum() / 2)
            reach = self._cell_radii.reshape(self._shape).max(self._axes[:2], keepdims=True)
        self._reach = reach.transpose(self._axes)
        strides = self._shape[1] * self._shape[2], self._shape[2], 1
        self._index = (
            self._cell_starts,
            self._cell_radii,
            *map(self._turned, (self._shape, strides)),
        )

    def _turned(self, xyz: Sequence[Any]) -> tuple[int, ...]:
        """Return three whole numbers in the order (u, v, w)."""
        return tuple(int(xyz[axis]) for axis in self._axes)

    def _cells_of(self, rows: Sequence[int]) -> np.ndarray:
        """Return the number of the index's cell that each stored row lies in."""
        return self._cell_starts.searchsorted(rows, "right") - 1

    def _measure_kernels(self, radii: ParticleField) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's largest radius, and the summed cross-section of its kernels."""

        def measure(span: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """Return a block's cells, and its largest radius and summed cross-section in each."""
            first, last = self._cells_of([span[0], span[1] - 1])
            cells = first + np.flatnonzero(np.diff(self._cell_starts[first : last + 2]))
            values, starts = radii.read(*span), np.maximum(self._cell_starts[cells] - span[0], 0)
            if not (values.min() > 0 and values.max() < _LARGEST_RADIUS):
                raise UsageError(
                    f"The kernels of {self._gas.label} have radii from {values.min():g} to "
                    f"{values.max():g} sides of the box, but must be positive and below "
                    f'{_LARGEST_RADIUS}. Check its smoothing lengths, or pass kernel="voronoi".'
                )
            areas = math.pi * np.add.reduceat(np.square(values), starts)
            return cells, np.maximum.reduceat(values, starts), areas

        largest, areas = np.zeros((2, math.prod(self._shape)))
        for cells, maxima, sums in thread_map(measure, block_ranges(0, self._gas.stored_rows)):
            largest[cells] = np.maximum(largest[cells], maxima)
            areas[cells] += sums
        return largest, areas

    def expected_segments(self, rays: np.ndarray) -> np.ndarray:
        """Return about how many segments each ray has. Through a halo, it meets more kernels."""
        u, v = (rays * self._segments.shape).astype(int).T
        return self._segments[u, v]

    def storage_order(self, rays: np.ndarray) -> np.ndarray:
        """Return the order of rays in which consecutive ones need nearly the same stored rows."""
        slow, fast = (1, 0) if self._axis == 1 else (0, 1)
        return np.lexsort([rays[:, fast], (rays[:, slow] * self._shape[1]).astype(int)])

    def crossings(self, rays: np.ndarray) -> list[Crossings]:
        """Read the positions near `rays`, and return what they cross, for consecutive groups.

        For Voronoi cells, each ray's envelope is proved complete. Where that fails, the few steps
        at fault are searched again, as far as the proof asks.
        """
        u, v = (rays * self._reach.shape[:2]).astype(int).T
        repeats = self._shape[self._axis] // self._reach.shape[2]
        reach = self._reach[u, v].repeat(repeats, axis=1)
        wider = np.zeros_like(reach)
        edges = np.linspace(0, len(rays), min(len(rays), max(16, 4 * cores())) + 1).astype(int)
        parts = list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))

        def merge(part: slice, blocks: list[Crossings], *earlier: Crossings) -> Crossings:
            """Join what was found for some rays, and keep the envelopes of Voronoi cells."""
            pieces = [Crossings(b.found, b.starts[part.start : part.stop + 1]) for b in blocks]
            found, starts = _joined([*earlier, *pieces], part.stop - part.start)
            if self._radii is None:
                scratch = _envelope_scratch(int(np.diff(starts).max()))
                proofs = is_proved[part], reach[part], wider[part]
                candidates.keep_envelopes(found, starts, *proofs, scratch)
            return Crossings(found[: starts[-1]], starts)

        is_proved = np.zeros(len(rays), bool)
        groups = list(thread_map(partial(merge, blocks=self._search(rays, reach)), parts))
        is_proved[:] = ~wider.any(axis=1)
        if not is_proved.all():
            more = self._search(rays, wider)

            def complete(number: int) -> None:
                """Add what the second search found to one group."""
                if not is_proved[parts[number]].all():
                    groups[number] = merge(parts[number], more, groups[number])

            thread_for_each(complete, range(len(parts)))
        return groups

    def _spans(self, rays: np.ndarray, reach: np.ndarray) -> list[tuple[int, int]]:
        """Return the blocks of stored rows that contain every particle within reach of the rays."""
        lines = np.zeros(self._shape[:2], bool)
        candidates.mark_lines(rays, reach, self._axis, lines)
        line_starts, used = self._cell_starts[:: self._shape[2]], np.flatnonzero(lines)
        used = used[line_starts[used + 1] > line_starts[used]]
        starts, stops = line_starts[used], line_starts[used + 1]
        breaks = np.flatnonzero(starts[1:] - stops[:-1] >= _CHUNK_ROWS)
        runs = zip([*starts[:1], *starts[breaks + 1]], [*stops[breaks], *stops[-1:]], strict=True)
        return [span for start, stop in runs for span in block_ranges(int(start), int(stop))]

    def _search(self, rays: np.ndarray, reach: np.ndarray) -> list[Crossings]:
        """Read the positions within reach of the rays, and return each block's crossings."""
        fields = [self._gas.field("Coordinates", "code"), *filter(None, [self._radii])]
        block_at = self._gas.block_reader(fields, lambda xyz, radii=_NO_RADII: (xyz, radii))
        spans, widest = self._spans(rays, reach), reach.max(axis=1)
        results: dict[tuple[int, int], Crossings] = {}

        def search(span: tuple[int, int], space: _Workspace) -> None:
            """Read one block, and keep its crossings in `results`."""
            positions, radii = block_at(*span).read_on_host(space.buffers)
            space.fractions.release()
            fractions = space.fractions.empty((3, len(positions)), float)
            size = float(self._gas.header.box_size)
            candidates.to_box_fractions(positions, size, self._axes, fractions)
            block = span[0], fractions, radii, *self._bounding_cells(*span)
            starts = np.empty(len(rays) + 1, np.int64)
            inputs: tuple[Any, Any, Any, Any, Any] = rays, reach, widest, self._index, block
            while not candidates.search_block(*inputs, space.scratch, space.out, starts):
                space.resize(4 * len(space.out))
            results[span] = Crossings(space.out[: starts[-1]].copy(), starts)

        thread_for_each(search, spans, scratch=_Workspace)
        return [results[span] for span in spans]

    def _bounding_cells(self, start: int, stop: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the first and the last cell along (u, v, w) that a range of rows may lie in."""
        (x0, x1), (y0, y1), _ = np.unravel_index(self._cells_of([start, stop - 1]), self._shape)
        if x0 != x1:
            y0, y1 = 0, self._shape[1] - 1
        return self._turned((x0, y0, 0)), self._turned((x1, y1, self._shape[2] - 1))


def _first_reach(counts: np.ndarray) -> np.ndarray:
    """Return how far rays first look in each cube of the index, from its cells' particle counts.

    It follows the particle spacing in the emptiest of the neighbouring cubes.
    """
    side = counts.shape[1]
    fewest = counts.reshape(side, -1, side, side).sum(axis=1, dtype=np.float32)
    for axis in range(3):
        fewest = np.minimum(fewest, np.minimum(np.roll(fewest, 1, axis), np.roll(fewest, -1, axis)))
    return (FIRST_REACH / side / np.cbrt(np.maximum(fewest, 0.5))).astype(float)


def _joined(pieces: list[Crossings], rays: int) -> Crossings:
    """Return several searches' crossings of the same rays as one, with a spare row at its end."""
    used = [piece for piece in pieces if piece.starts[-1] > piece.starts[0]]
    starts = sum((piece.starts for piece in used), np.zeros(rays + 1, np.int64))
    starts -= starts[0]
    found, next_rows = np.empty((starts[-1] + 1, 3)), starts[:-1].copy()
    for piece in used:
        candidates.append_to_rays(piece.found, piece.starts, found, next_rows)
    return Crossings(found, starts)


def _envelope_scratch(rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `points`, `links` and `depths` of `lower_envelope`, for this many candidates."""
    return np.empty((rows + 2, 3)), np.empty((5, rows + 2), np.int32), np.empty(rows + 2)
