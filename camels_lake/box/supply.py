"""`Supplier`, through which a box's reader gets the data that its lake does not store yet.

A *column* is named here as "TABLE/FIELD", such as "PartType0/Masses" or "Group/GroupPos", and
"TABLE/" stands for all of a table's.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from camels_lake.errors import MissingDataError
from camels_lake.schema.fields import PARTICLE_TYPES
from camels_lake.schema.products import SNAPSHOT, STORED_PRODUCTS
from camels_lake.store.log import RunKey
from camels_lake.store.stored_products import RunContents

Expected = Mapping[str | None, frozenset[str]]  # the inputs that each part of a result reads


class AbsentError(MissingDataError):
    """A box lacks a product, and so does its lake's source."""


class Supplier(Protocol):
    """The link from one box, and its twin, to the lake's source. `reader` is a `BoxReader`."""

    @property
    def expected(self) -> Expected:
        """The inputs that each part of a sweep's result is known to read, to be fetched at once."""

    def contents(self, run: RunKey) -> RunContents:
        """Return what the lake stores of a run now."""

    def may_have(self, run: RunKey, product: str, snapshot: int) -> bool:
        """Return whether the source has a product of a box, or is presumed to."""

    def last_output(self, run: RunKey, product: str) -> int | None:
        """Return the latest output at which the source has a product of a run, or None."""

    def supply(self, reader: Any, product: str, columns: frozenset[str]) -> None:
        """Fetch a product's header and `columns` unless they are stored, and update the reader.

        Whatever the source does not have is passed over. Particles are not freed again for as long
        as this supplier lives.
        """

    def lacks(self, reader: Any, product: str, columns: frozenset[str]) -> bool:
        """Return whether `supply` would fetch anything."""

    def previewing(self) -> "Supplier":
        """Return a supplier that describes the box's particles instead of fetching them."""

    def for_task(self) -> AbstractContextManager["Supplier"]:
        """Return a context with a new supplier, whose particles may be freed once it ends."""


def column_of_input(name: str) -> tuple[str, str] | None:
    """Return the product and the column that a result's input stands for, or None for any other."""
    kind, _, path = name.partition("/")
    if kind in PARTICLE_TYPES:
        return SNAPSHOT, name
    # The list of any other table's fields is the source's, and is known from the header.
    return (kind, path) if kind in STORED_PRODUCTS and path.partition("/")[2] else None
