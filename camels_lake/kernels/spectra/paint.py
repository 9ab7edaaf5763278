"""Painting (depositing) x-sorted particles on a mesh, one finished plane at a time.

Each thread paints a stretch of a few slabs into float64 planes of its own, and passes every plane
on as soon as it is complete. No addition is atomic, and the whole mesh is never in memory.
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

# A callback that takes a slice of x, those planes minus their means, and the means. The planes are
# float32 over (x, y, z), and are valid only during the call.
PlaneReceiver = Callable[[slice, np.ndarray, list[float]], None]


def planes_per_call(mesh: int) -> int:
    """Return how many mesh planes to Fourier-transform in one call.

    They are enough to make Python's overhead small, and few enough to fit in the CPU's cache.
    """
    return max(1, min(mesh // 2, _NODES_PER_CALL // mesh**2))


class WeightedPoints(NamedTuple):
    """A block of particle positions, with the weights to paint."""

    positions: np.ndarray  # (n, 3)
    weights: np.ndarray  # (n,), or (1,) if they are all the same
    scale: float = 1.0  # multiplies the weights


@dataclass(frozen=True)
class ParticleStream:
    """A reader of weighted particles in a periodic box, sorted into equal slabs along x."""

    size: float  # the side of the box, in the unit of the positions
    slabs: int
    # Returns the blocks of the slabs from a first one up to, but not including, a last one.
    read: Callable[[int, int], Iterable[LazyBlock[WeightedPoints]]]
    rows: float = math.inf  # the number of particles in all slabs, if known


class _Stretch(NamedTuple):
    """A range of slabs that one thread paints at a time, and the mesh planes that they touch.

    `last_slab` is exclusive, and the planes are not wrapped around the box.
    """

    first_slab: int
    last_slab: int
    first_plane: int
    planes: int


@dataclass(frozen=True)
class MeshPainter:
    """A painter that deposits particles on a periodic mesh of `mesh` nodes a side.

    Node i lies at i / mesh of the box's side. `order` is that of the mass-assignment window, from 1
    (NGP) to 4 (PCS). The particles come sorted into `slabs` equal slabs along x. A stretch is a
    range of slabs that one thread paints at a time.
    """

    mesh: int
    order: int
    slabs: int
    shift: float = 0.0  # added to every particle along each axis, in cells
    stretch_planes: int = 8  # about how many planes a thread paints at a time
    fewest_stretches: int = 16  # stretches are thinned to give this many, if the slabs allow

    @cached_property
    def stretches(self) -> list[_Stretch]:
        """The stretches into which the box's slabs are divided."""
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
        """The offset in cells such that a particle at `u` first touches node floor(u + offset)."""
        return first_node_offset(self.order) + self.shift

    @property
    def _scratch_shape(self) -> tuple[int, int, int]:
        """The shape (x, y, z) of one thread's planes, with margins along y and z."""
        # The margins spare the inner loop from wrapping around the box.
        side = self.mesh + self.order + 2
        return max(stretch.planes for stretch in self.stretches), side, side

    @property
    def bytes_per_thread(self) -> int:
        """The bytes that one thread needs for its planes, shared planes and a particle block."""
        planes, rows, columns = self._scratch_shape
        return (planes + 2 * self.order + 1) * rows * columns * 8 + (32 << 20)

    def paint(self, stream: ParticleStream, receive: PlaneReceiver, threads: int) -> None:
        """Paint the particles on up to `threads` threads, and pass each plane to `receive` once.

        `receive(xs, planes, means)` is called from those threads, in no fixed order. It gets a
        slice of x, those planes minus their means, and the means. The planes are float32 over (x,
        y, z), and are valid only during the call.
        """
        shared_planes = _SharedPlanes(self.stretches, self.mesh)
        retain_freed_blocks()

        def new_scratch() -> tuple[np.ndarray, np.ndarray, ReusedBuffers]:
            """Allocate one thread's float64 planes, its float32 output planes and its buffers."""
            finished = np.empty((planes_per_call(self.mesh), self.mesh, self.mesh), np.float32)
            return np.zeros(self._scratch_shape), finished, ReusedBuffers()

        def paint_stretch(
            stretch: _Stretch, scratch: tuple[np.ndarray, np.ndarray, ReusedBuffers]
        ) -> None:
            """Paint one stretch, and pass on the planes that it completes."""
            planes, finished, buffers = scratch
            own_planes = planes[: stretch.planes]
            for block in stream.read(stretch.first_slab, stretch.last_slab):
                self._deposit(
                    block.read_on_host(buffers), stream.size, stretch.first_plane, own_planes
                )
            complete = {}
            for node, plane in enumerate(own_planes, stretch.first_plane):
                if shared_planes.try_complete(stretch, node, plane):
                    complete[node % self.mesh] = plane
            for xs in _consecutive_runs(sorted(complete), len(finished)):
                means = [_finish_plane(complete[x], finished[x - xs[0]]) for x in xs]
                receive(slice(xs[0], xs[-1] + 1), finished[: len(xs)], means)

        thread_for_each(paint_stretch, self.stretches, threads=threads, scratch=new_scratch)

    def _deposit(
        self, points: WeightedPoints, size: float, first_plane: int, planes: np.ndarray
    ) -> None:
        """Add a block of particles to `planes`, which start at x = `first_plane`."""
        nodes = (0,) * self.order
        _deposit(*points, 1.0 / size, self.mesh, self.offset, nodes, first_plane, planes)


def _consecutive_runs(numbers: list[int], max_length: int) -> list[list[int]]:
    """Split ascending numbers into lists of consecutive ones, each of at most `max_length`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1 and len(runs[-1]) < max_length:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


class _SharedPlanes:
    """The partial sums of planes that several stretches touch, until the last part arrives."""

    def __init__(self, stretches: list[_Stretch], mesh: int) -> None:
        """Count the parts that each plane needs, and make a lock for each shared plane."""
        self._mesh = mesh
        self._needed = Counter(
            (stretch.first_plane + plane) % mesh
            for stretch in stretches
            for plane in range(stretch.planes)
        )
        self._parts: dict[int, dict[tuple[_Stretch, int], np.ndarray]] = {}
        self._plane_locks = {x: threading.Lock() for x, count in self._needed.items() if count > 1}
        self._spare: list[np.ndarray] = []

    def try_complete(self, stretch: _Stretch, node: int, plane: np.ndarray) -> bool:
        """Add the other stretches' parts to `plane` and return True, if all have arrived.

        Otherwise keep the contents of `plane` for later, set it to zero, and return False. `node`
        is the plane's x, before it is wrapped around the box.
        """
        x = node % self._mesh
        if self._needed[x] == 1:
            return True
        with self._plane_locks[x]:
            parts = self._parts.setdefault(x, {})
            if len(parts) < self._needed[x] - 1:
                parts[stretch, node] = self._move_out(plane)
                return False
            del self._parts[x]
        if len(parts) > 1:  # the order of a longer sum must not depend on which thread came last
            parts[stretch, node] = self._move_out(plane)
        for key in sorted(parts):
            plane += parts[key]
        self._spare.extend(parts.values())
        return True

    def _move_out(self, plane: np.ndarray) -> np.ndarray:
        """Return a copy of the plane, in a spare array if there is one, and zero the plane."""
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
    """Add weighted particles (n, 3) to the output `planes`, over (x - first_plane, y + 1, z + 1).

    The length of `nodes` is the order of the window. `weights` has one value or n, and `scale`
    multiplies it. Along y and z the planes have margins, which `_finish_plane` wraps around the
    box.
    """
    order = len(nodes)  # a constant to the compiler, which unrolls the loops over it
    side, last = planes.shape[1], planes.shape[0] - order
    cells, coordinates = planes.reshape(-1), positions.reshape(-1)
    rest, node = np.empty(3 * _BATCH), np.empty(3 * _BATCH, np.int32)
    corners = np.zeros(_BATCH + _PREFETCH_ROWS, np.int64)
    weight_step = 1 if len(weights) > 1 else 0
    for start in range(0, len(positions), _BATCH):
        count = min(_BATCH, len(positions) - start)
        batch = coordinates[3 * start : 3 * (start + count)]
        for index in range(3 * count):  # a separate loop, so that it is vectorised
            coordinate = box_fraction(batch[index], inverse_size) * mesh + offset
            floor = np.floor(coordinate)
            node[index], rest[index] = np.int32(floor), coordinate - floor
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
    """Write a painted plane minus its mean to `out` (mesh, mesh), and return the mean.

    The plane's margins are wrapped around the box first, and the plane is left at zero for reuse.
    """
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
