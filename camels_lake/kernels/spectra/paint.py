"""Painting x-ordered particles on a mesh, one finished plane at a time.

Each thread paints a few slabs of particles into planes of its own, in float64, and hands every
plane on as soon as it is whole. Nothing is atomic, and the mesh itself is never held.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from camels_lake.kernels.blocks import LazyBlock, ReusedBuffers
from camels_lake.kernels.intrinsics.memory import add_pair, prefetch
from camels_lake.kernels.spatial.cells import box_fraction
from camels_lake.kernels.spectra.windows import first_node_offset, node_weight
from camels_lake.runtime.compiling import kernel, vector_kernel
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import thread_for_each

_BATCH = 1024
_PREFETCH_ROWS = 24
_NODES_PER_CALL = 1 << 19

# Takes a range of x, its planes less their means, and the means. The planes are float32,
# and valid only during the call.
PlaneReceiver = Callable[[slice, np.ndarray, list[float]], None]


def planes_per_call(mesh: int) -> int:
    """How many planes make the Python around one FFT negligible, yet fit in the CPU's cache."""
    return max(1, min(mesh // 2, _NODES_PER_CALL // mesh**2))


class WeightedPoints(NamedTuple):
    positions: np.ndarray  # (n, 3)
    weights: np.ndarray  # (n,), or (1,) if they are all the same
    scale: float = 1.0  # multiplies the weights


@dataclass(frozen=True)
class ParticleStream:
    """Weighted particles in a periodic box, sorted into equal slabs along x."""

    size: float  # in the units of the positions
    slabs: int
    read: Callable[
        [int, int], Iterable[LazyBlock[WeightedPoints]]
    ]  # those from one slab up to another
    rows: float = math.inf  # of all slabs, if that is known


class _Stretch(NamedTuple):
    first_slab: int
    last_slab: int
    first_plane: int
    planes: int


@dataclass(frozen=True)
class MeshPainter:
    """A mesh with node i at i * size / mesh, and the window that assigns particles to it."""

    mesh: int
    order: int
    slabs: int
    shift: float = 0.0  # of every particle, in cells, along each axis
    stretch_planes: int = 8  # about how many are painted at a time
    fewest_stretches: int = 16

    @cached_property
    def stretches(self) -> list[_Stretch]:
        step = -(-self.stretch_planes * self.slabs // self.mesh)
        step = max(1, min(step, self.slabs // self.fewest_stretches))
        stretches = []
        for first in range(0, self.slabs, step):
            last = min(first + step, self.slabs)
            low, high = (slab * self.mesh / self.slabs + self.offset for slab in (first, last))
            start = math.floor(low)
            stretches.append(_Stretch(first, last, start, math.ceil(high) - 1 + self.order - start))
        return stretches

    @property
    def offset(self) -> float:
        return first_node_offset(self.order) + self.shift

    @property
    def _scratch_shape(self) -> tuple[int, int, int]:
        # The margins spare the inner loop from wrapping around the box.
        side = self.mesh + self.order + 2
        return max(stretch.planes for stretch in self.stretches), side, side

    @property
    def bytes_per_thread(self) -> int:
        """Memory a thread: its planes, those waiting for a neighbour, and particles in flight."""
        planes, rows, columns = self._scratch_shape
        return (planes + 2 * self.order + 1) * rows * columns * 8 + (32 << 20)

    def paint(self, cloud: ParticleStream, receive: PlaneReceiver, lanes: int) -> None:
        """Give every plane to `receive` once, in batches, from up to `lanes` threads."""
        seams = _SharedPlanes(self.stretches, self.mesh)
        retain_freed_blocks()

        def new_scratch() -> tuple[np.ndarray, np.ndarray, ReusedBuffers]:
            finished = np.empty((planes_per_call(self.mesh), self.mesh, self.mesh), np.float32)
            return np.zeros(self._scratch_shape), finished, ReusedBuffers()

        def paint_stretch(
            stretch: _Stretch, scratch: tuple[np.ndarray, np.ndarray, ReusedBuffers]
        ) -> None:
            planes, finished, buffers = scratch
            mine = planes[: stretch.planes]
            for block in cloud.read(stretch.first_slab, stretch.last_slab):
                self._deposit(block.read_on_host(buffers), cloud.size, stretch.first_plane, mine)
            whole = {
                node % self.mesh: plane
                for node, plane in enumerate(mine, stretch.first_plane)
                if seams.is_whole(stretch, node, plane)
            }
            for xs in _consecutive_runs(sorted(whole), len(finished)):
                means = [_finish_plane(whole[x], finished[x - xs[0]]) for x in xs]
                receive(slice(xs[0], xs[-1] + 1), finished[: len(xs)], means)

        thread_for_each(paint_stretch, self.stretches, threads=lanes, scratch=new_scratch)

    def _deposit(
        self, points: WeightedPoints, size: float, first_plane: int, planes: np.ndarray
    ) -> None:
        nodes = (0,) * self.order
        _deposit(*points, 1.0 / size, self.mesh, self.offset, nodes, first_plane, planes)


def _consecutive_runs(numbers: list[int], most: int) -> list[list[int]]:
    """Split ascending numbers into runs without gaps, of at most `most` each."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1 and len(runs[-1]) < most:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


class _SharedPlanes:
    """Planes that several stretches touch. Whoever brings the last part finishes the plane."""

    def __init__(self, stretches: list[_Stretch], mesh: int) -> None:
        self._mesh = mesh
        self._needed = Counter(
            (stretch.first_plane + plane) % mesh
            for stretch in stretches
            for plane in range(stretch.planes)
        )
        self._parts: dict[int, dict[tuple[_Stretch, int], np.ndarray]] = {}
        self._plane_locks = {x: threading.Lock() for x, count in self._needed.items() if count > 1}
        self._spare: list[np.ndarray] = []

    def is_whole(self, stretch: _Stretch, node: int, plane: np.ndarray) -> bool:
        """Either complete `plane`, or put its contents aside and clear it."""
        x = node % self._mesh
        if self._needed[x] == 1:
            return True
        with self._plane_locks[x]:
            parts = self._parts.setdefault(x, {})
            if len(parts) < self._needed[x] - 1:
                parts[stretch, node] = self._take(plane)
                return False
            del self._parts[x]
        if len(parts) > 1:  # the order of a longer sum must not depend on which thread came last
            parts[stretch, node] = self._take(plane)
        for key in sorted(parts):
            plane += parts[key]
        self._spare.extend(parts.values())
        return True

    def _take(self, plane: np.ndarray) -> np.ndarray:
        """Move the plane's contents to another array, which is reused if one is spare."""
        try:
            part = self._spare.pop()
        except IndexError:
            part = np.empty_like(plane)
        part[:] = plane
        plane.fill(0)
        return part


@kernel
def _deposit(
    positions: np.ndarray,
    weights: np.ndarray,
    scale: float,
    inverse_size: float,
    mesh: int,
    offset: float,
    nodes: tuple[int, ...],
    first_plane: int,
    planes: np.ndarray,
) -> None:
    """Add particles to planes whose y and z indices start at node -1."""
    order = len(nodes)  # a constant to the compiler, which unrolls the loops over it
    side, last = planes.shape[1], planes.shape[0] - order
    cells, coordinates = planes.reshape(-1), positions.reshape(-1)
    rest, node = np.empty(3 * _BATCH), np.empty(3 * _BATCH, np.int32)
    corners = np.zeros(_BATCH + _PREFETCH_ROWS, np.int64)
    weight_step = 1 if len(weights) > 1 else 0
    for start in range(0, len(positions), _BATCH):
        count = min(_BATCH, len(positions) - start)
        batch = coordinates[3 * start : 3 * (start + count)]
        for index in range(3 * count):  # apart from the loop below, this one is vectorised
            place = box_fraction(batch[index], inverse_size) * mesh + offset
            whole = np.floor(place)
            node[index], rest[index] = np.int32(whole), place - whole
        any_outside = False
        for row in range(count):
            x = node[3 * row] - first_plane
            any_outside |= (x < 0) | (x > last)
            corners[row] = (x * side + node[3 * row + 1] + 1) * side + node[3 * row + 2] + 1
        # Rounding can put a particle on the far face of its slab.
        for row in range(count if any_outside else 0):
            x = node[3 * row] - first_plane
            if x < 0 or x > last:
                inside, rest[3 * row] = (0, 0.0) if x < 0 else (last, 1.0)
                corners[row] += (inside - x) * side * side
        for row in range(count):
            for i in range(order):
                for j in range(order):
                    prefetch(cells, corners[row + _PREFETCH_ROWS] + (i * side + j) * side)
            weight = scale * weights[np.uint64((start + row) * weight_step)]
            rest_x, rest_y, rest_z = rest[3 * row], rest[3 * row + 1], rest[3 * row + 2]
            corner = corners[row]
            for i in range(order):
                weight_x = weight * node_weight(order, i, rest_x)
                for j in range(order):
                    weight_xy = weight_x * node_weight(order, j, rest_y)
                    line = corner + (i * side + j) * side
                    for k in range(0, order - 1, 2):
                        low, high = node_weight(order, k, rest_z), node_weight(order, k + 1, rest_z)
                        add_pair(cells, line + k, weight_xy * low, weight_xy * high)
                    if order % 2:
                        odd = node_weight(order, order - 1, rest_z)
                        cells[np.uint64(line + order - 1)] += weight_xy * odd


@vector_kernel
def _finish_plane(plane: np.ndarray, out: np.ndarray) -> float:
    """Wrap the margins, move the plane less its mean to `out`, clear it and return the mean."""
    mesh, side = len(out), len(plane)
    for y in range(side):
        if y == 0 or y > mesh:
            inner = (y - 1) % mesh + 1
            for z in range(side):
                plane[inner, z] += plane[y, z]
                plane[y, z] = 0.0
    total = 0.0
    for y in range(1, mesh + 1):
        line = plane[y]
        for z in range(side):
            total += line[z]
    mean = total / (mesh * mesh)
    for y in range(mesh):
        line, target = plane[y + 1], out[y]
        line[mesh] += line[0]
        for z in range(mesh + 1, side):
            line[(z - 1) % mesh + 1] += line[z]
        for z in range(mesh):
            target[z] = line[z + 1] - mean
        for z in range(side):
            line[z] = 0.0
    return mean
