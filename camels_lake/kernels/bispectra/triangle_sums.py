"""Sums of the products of three modes over the closed triangles in three shells.

Such a sum is the mean, over the box, of the product of the shells' fields. That product has no wave
of more periods than the sum of the shells' reaches, so any mesh with more nodes a side gives the
mean exactly.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from camels_lake.kernels.bispectra.series import (
    ArrayDevice,
    MeshTransform,
    sums_by_length,
    sums_in_shells,
    up_to,
)
from camels_lake.kernels.bispectra.triangles import Shell

_PLANES_AT_ONCE = 128  # that are held between the transforms along x and along y; a multiple of 4
_LARGEST_FOR_ONE_THREAD = 160  # the side of a mesh; threads share the planes of a larger one
_PAIRS_AT_ONCE = 8  # a small mesh takes many short calls, so more threads would wait for the GIL
# A mesh must be this much smaller than the last to be worth transforming the shells again.
_WORTHWHILE_RATIO = 0.6


class ShellField(NamedTuple):
    """The field that has the modes of a series within a shell, and no others."""

    series: int  # its index in a list of series
    shell: Shell


def exact_mesh(total_reach: Any) -> Any:
    """Return the least multiple of 4 that is an exact mesh's side, for a sum of three reaches."""
    return 4 * (total_reach // 4 + 1)


def sums_by_products(
    series: Sequence[Any], fields: list[ShellField], sides: np.ndarray, device: ArrayDevice
) -> np.ndarray:
    """Return the sum of each triangle, by one product of three fields on a mesh for each.

    `sides` has indices into `fields` over (triangle, side). This suits many triangles of few
    shells. Triangles of about one size share a mesh.
    """
    reaches = np.array([field.shell.reach for field in fields])
    meshes, sums = exact_mesh(reaches[sides].sum(axis=1)), np.zeros(len(sides))
    mesh = meshes.max(initial=0)
    while mesh:
        chosen = (meshes <= mesh) & (meshes > _WORTHWHILE_RATIO * mesh)
        used, rows = np.unique(sides[chosen].ravel(), return_inverse=True)
        own_fields = [fields[index] for index in used]
        sums[chosen] = _mean_products(series, own_fields, rows.reshape(-1, 3), int(mesh), device)
        mesh = meshes[meshes <= _WORTHWHILE_RATIO * mesh].max(initial=0)
    return sums


def _mean_products(
    series: Sequence[Any],
    fields: list[ShellField],
    sides: np.ndarray,
    mesh: int,
    device: ArrayDevice,
) -> np.ndarray:
    """Return the mean product of each triple of fields, on one mesh of this side."""
    transform = MeshTransform(mesh, series[0], device.xp)
    product_sums, total = device.product_sums(sides), np.zeros(len(sides))

    def add_block(xs: slice, values: Any, nodes: int) -> np.ndarray:
        """Return the sums over one block of planes."""
        return product_sums(values, nodes)

    for sums in _map_blocks(add_block, series, fields, transform, device):
        total += sums
    return total / transform.nodes**3


def sums_by_pairs(
    series: Sequence[Any], fields: list[ShellField], sides: np.ndarray, device: ArrayDevice
) -> np.ndarray:
    """Return what `sums_by_products` does, by one product for each pair of first and second sides.

    The product is transformed back and multiplied by the third side's series, which gives every
    third shell at once. This suits triangles that have many third sides for each pair.
    """
    groups: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    for number, (first, second, third) in enumerate(sides.tolist()):
        groups[min(first, second), max(first, second), fields[third].series].append(number)
    sums = np.zeros(len(sides))
    small: list[tuple[tuple[int, int, int], int, int]] = []
    large = small.copy()

    def add_group(key: tuple[int, int, int], reach: int, mesh: int) -> None:
        """Fill in the sums of the triangles that share two sides, and the series of the third."""
        pair = [fields[index] for index in dict.fromkeys(key[:2])]
        by_length = _pair_sums(series, pair, up_to(series[key[2]], reach), mesh, device)
        shells = [fields[index].shell for index in sides[groups[key], 2]]
        sums[groups[key]] = sums_in_shells(by_length, shells)

    reaches = np.array([field.shell.reach for field in fields])
    for key, numbers in groups.items():
        third = int(reaches[sides[numbers, 2]].max())
        mesh = exact_mesh(int(reaches[key[0]] + reaches[key[1]]) + third)
        (small if mesh <= _LARGEST_FOR_ONE_THREAD else large).append((key, third, mesh))
    small.sort(key=lambda job: -job[2])
    few_threads = device._replace(threads=min(device.threads, _PAIRS_AT_ONCE))
    few_threads.for_each(lambda job: add_group(*job), small)
    for job in large:
        add_group(*job)
    return sums


def _pair_sums(
    series: Sequence[Any], pair: list[ShellField], third: Any, mesh: int, device: ArrayDevice
) -> np.ndarray:
    """Return the sums over triangles for each |n|^2 of the series `third`.

    `pair` has the fields of the other two sides, or one field for both.
    """
    parts, count = 2 * len(third), third.shape[-1]
    transform = MeshTransform(mesh, third, device.xp)
    planes = device.xp.empty((transform.nodes, parts, count, parts * count), third.dtype)

    def transform_product(xs: slice, values: Any, nodes: int) -> None:
        """Multiply the two fields on a block of planes, and transform that along y and z."""
        transform.from_values(values[0, :nodes] * values[-1, :nodes], planes[xs])

    list(_map_blocks(transform_product, series, pair, transform, device))
    means = transform.from_planes(planes)
    means *= third
    return sums_by_length(means, device)


def _map_blocks(
    work: Callable[[slice, Any, int], Any],
    series: Sequence[Any],
    fields: list[ShellField],
    transform: MeshTransform,
    device: ArrayDevice,
) -> Iterator[Any]:
    """Yield `work(xs, values, nodes)` for each block of a mesh's planes, in order of x.

    The first `nodes` of each row of `values` are those of one field, on the planes `xs`.
    The calls are made on the device's threads.
    """
    side, plane_nodes = transform.nodes, transform.nodes**2
    step = min(max(1, device.block_nodes // plane_nodes), side, _PLANES_AT_ONCE)
    row_length = -(-step * plane_nodes // 32) * 32 + 16  # aligned, and never a power of two
    new_values = partial(device.empty, (len(fields), row_length), transform.dtype)
    planes: list[Any] = [None] * len(fields)
    results: dict[int, Any] = {}

    def transform_along_x(xs: slice, row: int) -> None:
        """Transform one field along x."""
        planes[row] = None  # which frees the last planes before the next are made
        planes[row] = transform.shell_along_x(series[fields[row].series], fields[row].shell, xs)

    def work_on_block(xs: slice, first: int, values: Any) -> None:
        """Transform every field on the block of `xs` that starts at `first`, and call `work`."""
        last = min(first + step, xs.stop)
        nodes = (last - first) * plane_nodes
        for row, own in enumerate(planes):
            block = own[first - xs.start : last - xs.start]
            transform.to_values(block, values[row, :nodes])
        results[first] = work(slice(first, last), values, nodes)

    largest_first = sorted(range(len(fields)), key=lambda row: -fields[row].shell.stop)
    for start in range(0, side, _PLANES_AT_ONCE):
        xs = slice(start, min(start + _PLANES_AT_ONCE, side))
        firsts = range(xs.start, xs.stop, step)
        device.for_each(partial(transform_along_x, xs), largest_first)
        on_block = partial(work_on_block, xs)
        device.for_each(on_block, firsts, scratch=new_values)
        yield from map(results.pop, firsts)


def products_bytes(
    reaches: np.ndarray, sides: np.ndarray, node_bytes: int, threads: int, block_nodes: int
) -> int:
    """Return the most bytes that `sums_by_products` holds, for fields with these reaches.

    `node_bytes` is the size of the values for each node of the whole mesh: 4 for float32, or 1 for
    an even series in float64.
    """
    mesh = int(exact_mesh(reaches[sides].sum(axis=1).max(initial=0)))
    planes, waves = _planes_held(mesh, node_bytes), 2 * np.sort(reaches)[::-1] + 4
    in_progress = (planes + 2 * waves[:threads]) @ waves[:threads] ** 2
    held = (planes * (waves**2).sum() + in_progress) * node_bytes
    blocks = threads * (len(reaches) + 3) * _block_bytes(mesh, node_bytes, block_nodes)
    return int(held + blocks + (min(mesh, _PLANES_AT_ONCE) + 32) * 8 * len(sides))


def pairs_bytes(
    reaches: np.ndarray, sides: np.ndarray, node_bytes: int, threads: int, block_nodes: int
) -> int:
    """Return the most bytes that `sums_by_pairs` holds, with the arguments of `products_bytes`."""
    largest = int(exact_mesh(reaches[sides].max(axis=0).sum()))

    def of_one_pair(mesh: int, threads: int) -> int:
        """Return the bytes for a pair on a mesh of this side, which `threads` share."""
        waves = min(mesh, 2 * int(reaches.max())) + 4
        planes = 2 * mesh + 3 * _planes_held(mesh, node_bytes) + 3 * waves
        blocks = 6 * threads * _block_bytes(mesh, node_bytes, block_nodes)
        return planes * waves**2 * node_bytes + blocks

    small = of_one_pair(min(largest, _LARGEST_FOR_ONE_THREAD), 1)
    return max(min(threads, _PAIRS_AT_ONCE) * small, of_one_pair(largest, threads)) + 256 * len(
        sides
    )


def _planes_held(mesh: int, node_bytes: int) -> int:
    """Return how many planes `_map_blocks` holds. One of an even series stands for two."""
    return min(mesh, _PLANES_AT_ONCE * (2 if node_bytes == 1 else 1))


def _block_bytes(mesh: int, node_bytes: int, block_nodes: int) -> int:
    """Return the most bytes that one field's values take in a block of `_map_blocks`."""
    return max(4 * mesh**2, min(8 * block_nodes, mesh**3 * node_bytes))
