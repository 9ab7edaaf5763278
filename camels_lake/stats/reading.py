"""Handing the fields of a species to the kernels, a block of rows at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from camels_lake.box.fields import Field, evaluate, leaves_of
from camels_lake.box.particles import Particles
from camels_lake.kernels.blocks import ROWS, Block
from camels_lake.resources import cores

T = TypeVar("T")


def staging_bytes(rows: int, row_bytes: int) -> int:
    """The host memory of the blocks on their way to a GPU. Pinned sizes are powers of two."""
    return 2 * row_bytes * min(rows, (cores() + 4) * ROWS["gpu"])


def block_maker(
    particles: Particles, fields: Sequence[Field], finish: Callable[..., T]
) -> Callable[[int, int], Block[T]]:
    """For a range of stored rows, the block that is `finish` of the species' values of `fields`."""
    membership = particles.membership
    wanted = [*fields, membership] if membership else fields
    leaves = leaves_of(wanted)

    def load(start: int, stop: int, empty: Callable[..., Any]) -> list[Any]:
        return [leaf.make(start, stop, empty) for leaf in leaves]

    def make(columns: list[Any]) -> T:
        values = evaluate(wanted, dict(zip(leaves, columns, strict=True)))
        return finish(*((array[values[-1]] for array in values[:-1]) if membership else values))

    return lambda start, stop: Block(partial(load, start, stop), make)
