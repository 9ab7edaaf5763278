"""What a result depends on: the package's own view of a `Box`, which statistics do not import.

A box records the name and fingerprint of each input as it is read. A stored result is valid for as
long as those inputs have the same fingerprints.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from camels_lake.box.reader import ALL_CATALOGS, FRAME, HAS, NO_TWIN, TWIN, BoxReader, Dependencies
from camels_lake.schema.products import CATALOG_PRODUCTS

if TYPE_CHECKING:
    from camels_lake.box.box import Box

T = TypeVar("T")


class StepCache(Protocol):
    """Where a box stores the costly steps that several statistics share, such as radii."""

    @property
    def stores_steps(self) -> bool:
        """Whether `store_step` does anything."""

    def find_step(self, box: "Box", digest: str) -> np.ndarray | None:
        """Return the array stored under `digest`, and record in `box` what it depends on."""

    def store_step(
        self, box: "Box", digest: str, values: np.ndarray, dependencies: Dependencies
    ) -> None:
        """Store an array if there is room for it."""


def reader_of(box: "Box") -> BoxReader:
    """Return the reader behind a box."""
    return box._reader


def step_cache_of(box: "Box") -> StepCache:
    """Return the cache of the lake that a box came from."""
    return box._steps


def with_empty_trace(box: "Box", *, recording: bool = True) -> "Box":
    """Return the same box with nothing read yet. `recording=False` saves time if nothing is stored.

    The scale factor, h and size count as read, since they convert the units of everything else.
    """
    fresh = type(box)(
        reader_of(box).with_empty_trace(), box._twin and box._twin.with_empty_trace(), box._steps
    )
    reader_of(fresh).recording = recording
    reader_of(fresh).record_dependency(FRAME)
    return fresh


def dependencies_of(box: "Box") -> Dependencies:
    """Return the inputs that have been read so far, with those of the twin."""
    of_twin = box._twin.dependencies.items() if box._twin else ()
    return reader_of(box).dependencies | {TWIN + name: value for name, value in of_twin}


def trace(box: "Box", compute: Callable[["Box"], T]) -> tuple[T, Dependencies]:
    """Return `compute(box)`, and the inputs that this call alone read."""
    fresh = with_empty_trace(box)
    try:
        return compute(fresh), dependencies_of(fresh)
    finally:  # a caller that goes on after a failure depends on what caused it
        add_dependencies(box, dependencies_of(fresh))


def add_dependencies(box: "Box", dependencies: Dependencies) -> None:
    """Record that whatever is computed from `box` depends on these inputs too."""
    for reader, name, value in _by_reader(box, dependencies):
        assert reader is not None
        reader.dependencies[name] = value


def inputs_are_current(box: "Box", dependencies: Dependencies) -> bool:
    """Return whether all these inputs of a box still have the same fingerprints."""
    return all(
        box._twin is None if name == NO_TWIN else reader and reader.fingerprint(name) == value
        for reader, name, value in _by_reader(box, dependencies)
    )


def products_found(dependencies: Iterable[tuple[str, str]]) -> list[str]:
    """Return the products that were asked for and found, among pairs of name and fingerprint."""
    found = (name for name, value in dependencies if value == str(True))
    return [name.removeprefix(f"{HAS}/") for name in found if name.startswith(f"{HAS}/")]


def depends_on_dropped_data(box: "Box", dependencies: Dependencies) -> bool:
    """Return whether a result read a product, of the box or its twin, that has been dropped."""
    for reader, name, value in _by_reader(box, dependencies):
        if reader is None:
            continue
        units = [reader.peek_product(product) for product in products_found([(name, value)])]
        if name == ALL_CATALOGS:
            units += [
                unit
                for product in CATALOG_PRODUCTS
                for unit in reader.run_contents.stored_products(product).values()
            ]
        if any(unit and unit.dropped for unit in units):
            return True
    return False


def stored_bytes(box: "Box", names: Iterable[str]) -> int:
    """Return the size in the lake of those among the named inputs that are columns."""
    inputs = _by_reader(box, dict.fromkeys(names, ""))
    return sum(reader.stored_bytes(name) for reader, name, _ in inputs if reader)


def _by_reader(
    box: "Box", dependencies: Dependencies
) -> Iterator[tuple[BoxReader | None, str, str]]:
    for name, value in dependencies.items():
        reader = box._twin if name.startswith(TWIN) else reader_of(box)
        yield reader, name.removeprefix(TWIN), value
