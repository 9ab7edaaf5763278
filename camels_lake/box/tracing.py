"""Track which inputs a result depends on. Statistics do not import this module.

A box records the name and fingerprint of each input as it is read. A stored result is valid for as
long as those inputs have the same fingerprints.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from camels_lake.box.reader import (
    ALL_CATALOGS,
    FETCHED_CATALOGS,
    FRAME,
    HAS,
    NO_TWIN,
    TWIN,
    BoxReader,
    Dependencies,
)
from camels_lake.box.supply import Supplier, column_of_input
from camels_lake.schema.products import CATALOG_PRODUCTS, SNAPSHOT, STORED_PRODUCTS
from camels_lake.store.leases import Lease
from camels_lake.store.stored_products import StoredProduct

T = TypeVar("T")
B = TypeVar("B", bound="TracedBox")

_TABLE_ROUNDING = 2e-5  # the relative error of an h that a parameter table gives to five decimals


class StepCache(Protocol):
    """The cache of costly intermediate arrays that several statistics share, such as radii.

    Its argument `box` is always a `Box`, a class that this module does not import.
    """

    @property
    def stores_steps(self) -> bool:
        """Whether `store_step` does anything."""

    def find_step(self, box: Any, digest: str) -> np.ndarray | None:
        """Return the array stored under `digest`, or None, and record its inputs in `box`."""

    def store_step(
        self, box: Any, digest: str, values: np.ndarray, dependencies: Dependencies
    ) -> None:
        """Store an array under `digest`, if the cache has space for it."""


class TracedBox:
    """The base class of `Box`: the readers of a box and of its twin, and the cache of steps.

    The modules that `Box` imports use this class, so that they need not import `Box` in turn.
    """

    def __init__(self, reader: BoxReader, twin: BoxReader | None, steps: StepCache) -> None:
        self._reader = reader
        self._twin = twin
        self._steps = steps


def reader_of(box: TracedBox) -> BoxReader:
    """Return the reader of a box's own stored products."""
    return box._reader


def step_cache_of(box: TracedBox) -> StepCache:
    """Return the cache of the lake that a box came from."""
    return box._steps


def with_empty_trace(box: B, *, recording: bool = True) -> B:
    """Return a copy of a box that has recorded no reads yet.

    The scale factor, h and size count as read, since they convert the units of everything else.
    `recording=False` saves time if the result will not be stored.
    """
    reader = box._reader.with_empty_trace()
    reader.recording = recording
    reader.record_dependency(FRAME)
    twin = None if box._twin is None else box._twin.with_empty_trace()
    return type(box)(reader, twin, box._steps)


def with_supplier(box: B, supplier: Supplier | None) -> B:
    """Return a copy of a box that fetches through `supplier`, and records its reads in `box`."""
    twin = box._twin and box._twin.with_supplier(supplier)
    return type(box)(box._reader.with_supplier(supplier), twin, box._steps)


@contextmanager
def in_use(box: B) -> Iterator[B]:
    """Yield a box for one task, whose fetched particles are not freed before the block ends."""
    reader = box._reader
    if reader.supplier:
        with reader.supplier.for_task() as supplier:
            yield with_supplier(box, supplier)
        return
    with ExitStack() as leases:  # Another user of the lake may have a source, and a size limit.
        for each in filter(None, (reader, box._twin)):
            if (stored := each.peek_product(SNAPSHOT)) and stored.freeable_bytes:
                leases.enter_context(Lease(each.storage, each.run.key, each.snapshot, task=True))
        yield box


def catch_up(box: TracedBox) -> None:
    """Bring a box and its twin up to date, if their lake has a source and so may have grown."""
    for reader in filter(None, (box._reader, box._twin)):
        reader.catch_up()


def with_final_frame(box: B, compute: Callable[[B], T]) -> T:
    """Return `compute(box)`, which is called again if its own fetches corrected a, h or the side.

    A published spectrum rounds the time, and some catalogs state a wrong h. The function may have
    used those before it fetched the snapshot, whose header overrules them.
    """
    if not box._reader.supplier:
        return compute(box)

    def frames() -> np.ndarray:
        """Return a, h and the side of the box and of its twin, with NaN for what is unknown."""
        readers = filter(None, (box._reader, box._twin))
        return np.array([(r.a, r.run.precise_parameter("HubbleParam"), r.size) for r in readers])

    before, value = frames(), compute(box)
    catch_up(box)  # Trees may have fetched the catalogs of other outputs.
    if (abs(frames() - before) > _TABLE_ROUNDING * before).any():
        del value
        value = compute(box)
        catch_up(box)
    return value


def fetched_inputs(dependencies: Dependencies) -> frozenset[str]:
    """Return the names of those of a result's inputs that stand for products and their columns."""

    def is_fetched(name: str, value: str) -> bool:
        """Return whether an input is a column, or a product that was found."""
        return value == str(True) if name.startswith(f"{HAS}/") else bool(column_of_input(name))

    return frozenset(
        n for n, value in dependencies.items() if is_fetched(n.removeprefix(TWIN), value)
    )


def columns_of_inputs(
    box: TracedBox, names: Iterable[str]
) -> list[tuple[BoxReader, str, frozenset[str]]]:
    """Return each reader, product and set of columns that some `fetched_inputs` of a box name.

    Halo membership comes last, since it is made from the others.
    """
    columns: dict[tuple[BoxReader, str], set[str]] = defaultdict(set)
    for reader, name, _ in _with_readers(box, dict.fromkeys(sorted(names), "")):
        product, *column = column_of_input(name) or [name.removeprefix(f"{HAS}/")]
        if reader:
            columns[reader, product].update(column)
    in_order = sorted(columns, key=lambda key: list(STORED_PRODUCTS).index(key[1]))
    return [(reader, product, frozenset(columns[reader, product])) for reader, product in in_order]


def supply_inputs(box: TracedBox, names: Iterable[str]) -> None:
    """Fetch some `fetched_inputs` of a box, with all the columns of a product together."""
    for reader, product, columns in columns_of_inputs(box, names):
        reader.supply(product, columns)


def dependencies_of(box: TracedBox) -> Dependencies:
    """Return the inputs that have been read from a box so far, including those of its twin."""
    twin_inputs = box._twin.dependencies.items() if box._twin else ()
    return box._reader.dependencies | {TWIN + name: value for name, value in twin_inputs}


def trace(box: B, compute: Callable[[B], T]) -> tuple[T, Dependencies]:
    """Return `compute(box)`, and the inputs that this call alone read.

    Those inputs are recorded in `box` as well. That happens even if `compute` raises.
    """
    traced = with_empty_trace(box)
    try:
        return compute(traced), dependencies_of(traced)
    finally:  # a caller that goes on after a failure depends on what caused it
        add_dependencies(box, dependencies_of(traced))


def add_dependencies(box: TracedBox, dependencies: Dependencies) -> None:
    """Record that whatever is computed from `box` depends on these inputs too."""
    for reader, name, value in _with_readers(box, dependencies):
        assert reader is not None
        reader.dependencies[name] = value


def inputs_are_current(box: TracedBox, dependencies: Dependencies) -> bool:
    """Return whether all these inputs of a box still have the same fingerprints."""
    for reader, name, value in _with_readers(box, dependencies):
        if name == NO_TWIN:
            if box._twin is not None:
                return False
        elif reader is None or not reader.is_current(name, value):
            return False
        elif name == ALL_CATALOGS and reader.supplier:
            # Trees that are read without a source make do with the catalogs that the lake has.
            prefix = TWIN if reader is box._twin else ""
            if prefix + FETCHED_CATALOGS not in dependencies:
                return False
    return True


def products_found(dependencies: Iterable[tuple[str, str]]) -> list[str]:
    """Return the products that a result asked for and found, given its (input, fingerprint) pairs.

    Products of the twin are left out.
    """
    prefix = f"{HAS}/"
    return [
        name.removeprefix(prefix)
        for name, value in dependencies
        if value == str(True) and name.startswith(prefix)
    ]


def stored_products_read(
    reader: BoxReader, dependencies: Dependencies
) -> list[tuple[str, StoredProduct]]:
    """Return the name and index entry of each stored product of one run that a result read.

    Inputs of the twin are ignored. A result that used merger trees read all the run's catalogs.
    """
    products = []
    for product in products_found(dependencies.items()):
        if stored := reader.peek_product(product):
            products.append((product, stored))
    if ALL_CATALOGS in dependencies:
        for product in CATALOG_PRODUCTS:
            by_output = reader.run_contents.stored_products(product)
            products += [(product, stored) for stored in by_output.values()]
    return products


def depends_on_dropped_data(box: TracedBox, dependencies: Dependencies) -> bool:
    """Return whether a result read a product, of the box or its twin, that has been dropped."""
    products = stored_products_read(box._reader, dependencies)
    if box._twin is not None:
        twin_inputs = {
            name.removeprefix(TWIN): value
            for name, value in dependencies.items()
            if name.startswith(TWIN)
        }
        products += stored_products_read(box._twin, twin_inputs)
    return any(stored.dropped for _, stored in products)


def stored_bytes(box: TracedBox, names: Iterable[str]) -> int:
    """Return the total compressed size, in bytes, of those of the named inputs that are columns."""
    inputs = _with_readers(box, dict.fromkeys(names, ""))
    return sum(reader.stored_bytes(name) for reader, name, _ in inputs if reader)


def _with_readers(
    box: TracedBox, dependencies: Dependencies
) -> Iterator[tuple[BoxReader | None, str, str]]:
    """Yield each input's reader, its name without the twin's prefix, and its fingerprint.

    The reader is None for an input of a twin that the box does not have.
    """
    for name, value in dependencies.items():
        reader = box._twin if name.startswith(TWIN) else box._reader
        yield reader, name.removeprefix(TWIN), value
