"""Painting (depositing) particles into float64 mesh planes on the GPU."""

from typing import Any

import numpy as np
from cupyx import jit

from camels_lake.kernels.gpu.translation import GpuKernel
from camels_lake.kernels.spatial.cells import box_fraction
from camels_lake.kernels.spectra.paint import MeshPainter, WeightedPoints
from camels_lake.kernels.spectra.windows import node_weight
from camels_lake.runtime.compiling import inline

_THREADS, _ROWS_PER_BLOCK = 256, 2048
# Particles are stored sorted by cells that are 8 nodes wide on the default mesh. A tile, in shared
# memory, covers one such cell plus the reach of a window.
_TILE_STEP, _TILE = 8, 13
_TILE_NODES = _TILE**3


def deposit(
    painter: MeshPainter, points: WeightedPoints, size: float, first_plane: int, planes: Any
) -> None:
    """Add particles to the output `planes[x - first_plane, y, z]`, which must cover them.

    The arrays are on the GPU, and `size` is the side of the periodic box. A particle beyond the
    planes is silently moved to their edge along x.
    """
    count = len(points.positions)
    _deposit.launch(
        -(-count // _ROWS_PER_BLOCK),
        _THREADS,
        count,
        points.positions.ravel(),
        points.weights,
        points.scale,
        1.0 / size,
        painter.mesh,
        painter.offset,
        np.int32(painter.order),
        first_plane,
        len(planes) - painter.order,
        planes.ravel(),
    )


@inline
def _mesh_coordinate(position: float, inverse_size: float, mesh: int, offset: float) -> float:
    """Return a position in mesh cells, wrapped into the box and then shifted by `offset`."""
    return box_fraction(position, inverse_size) * mesh + offset


@inline
def _tile_start(coordinate: float) -> int:
    """Return the first node, along one axis, of the tile that contains a mesh coordinate."""
    return int(np.floor((coordinate + 1.0) / _TILE_STEP)) * _TILE_STEP - 1


@inline
def _wrapped(node: int, mesh: int) -> int:
    """Return a node's number wrapped into the periodic mesh."""
    while node < 0:
        node += mesh
    while node >= mesh:
        node -= mesh
    return node


@GpuKernel
def _deposit(
    count: int,
    positions: Any,
    weights: Any,
    scale: float,
    inverse_size: float,
    mesh: int,
    offset: float,
    order: int,
    first_plane: int,
    last: int,
    planes: Any,
) -> None:
    """Add `count` weighted particles to the flattened output `planes` (x - first_plane, y, z).

    `last` is the last plane at which a window may start. A block of threads takes consecutive
    particles, which in a dense halo all share one of the cells by which they are sorted. It sums
    those near its middle particle in a tile of shared memory, and adds each node of the tile to the
    mesh once.
    """
    tile = jit.shared_memory(np.float64, _TILE_NODES)
    thread = int(jit.threadIdx.x)
    threads = int(jit.blockDim.x)
    start = int(jit.blockIdx.x) * _ROWS_PER_BLOCK
    stop = min(start + _ROWS_PER_BLOCK, count)
    middle = (start + stop) // 2
    tile_x = (
        _tile_start(_mesh_coordinate(positions[3 * middle], inverse_size, mesh, offset))
        - first_plane
    )
    tile_y = _tile_start(_mesh_coordinate(positions[3 * middle + 1], inverse_size, mesh, offset))
    tile_z = _tile_start(_mesh_coordinate(positions[3 * middle + 2], inverse_size, mesh, offset))
    for node in range(thread, _TILE_NODES, threads):
        tile[node] = 0.0
    jit.syncthreads()
    for row in range(start + thread, stop, threads):
        mesh_x = _mesh_coordinate(positions[3 * row], inverse_size, mesh, offset) - first_plane
        mesh_y = _mesh_coordinate(positions[3 * row + 1], inverse_size, mesh, offset)
        mesh_z = _mesh_coordinate(positions[3 * row + 2], inverse_size, mesh, offset)
        # Rounding can put a particle on the far face of its slab.
        mesh_x = min(max(mesh_x, 0.0), last + 1.0)
        x = min(int(mesh_x), last)
        y = int(np.floor(mesh_y))
        z = int(np.floor(mesh_z))
        weight = scale * weights[row if len(weights) > 1 else 0]
        lowest = min(x - tile_x, y - tile_y, z - tile_z)
        in_tile = lowest >= 0 and max(x - tile_x, y - tile_y, z - tile_z) + order <= _TILE
        for i in range(order):
            weight_x = weight * node_weight(order, i, mesh_x - x)
            for j in range(order):
                weight_xy = weight_x * node_weight(order, j, mesh_y - y)
                tile_line = ((x + i - tile_x) * _TILE + y + j - tile_y) * _TILE + z - tile_z
                line = ((x + i) * mesh + _wrapped(y + j, mesh)) * mesh
                for k in range(order):
                    share = weight_xy * node_weight(order, k, mesh_z - z)
                    if in_tile:
                        jit.atomic_add(tile, tile_line + k, share)
                    else:
                        jit.atomic_add(planes, line + _wrapped(z + k, mesh), share)
    jit.syncthreads()
    for node in range(thread, _TILE_NODES, threads):
        if tile[node] != 0.0:
            x = tile_x + node // (_TILE * _TILE)
            y = _wrapped(tile_y + node // _TILE % _TILE, mesh)
            z = _wrapped(tile_z + node % _TILE, mesh)
            jit.atomic_add(planes, (x * mesh + y) * mesh + z, tile[node])
