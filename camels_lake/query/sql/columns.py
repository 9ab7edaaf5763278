"""The columns that a catalog has in SQL and Polars: one number each, in a type of 64 bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import ID, CatalogColumn, split_component
from camels_lake.query.products.catalogs import open_columns
from camels_lake.schema.halos import component_names, components_of


class Column(NamedTuple):
    """The type and units of a column, and the name of its component if it is one."""

    dtype: np.dtype
    units: str = "1"
    component: str = ""

    def widened_for(self, other: "Column") -> "Column":
        """Return this column in a type that also suits another suite's values of it."""
        if {self.dtype.kind, other.dtype.kind} == {"i", "u"}:  # IDs, which a float would round
            return self._replace(dtype=np.dtype(np.uint64))
        return self._replace(dtype=np.promote_types(self.dtype, other.dtype))


def _wide_type(dtype: np.dtype) -> np.dtype:
    """Return the type in which DuckDB and Polars get values that are read as `dtype`.

    They would round a threshold to a column's single precision, and overflow in arithmetic on
    narrow integers. `where=` does neither.
    """
    if dtype.kind == "b" or dtype == np.uint64:
        return dtype
    return np.dtype(np.float64 if dtype.kind == "f" else np.int64)


def component_labels(field: str, width: int | None) -> list[str]:
    """Return the components that `catalog` accepts for a field of this width.

    If the width is None, they are those that the field has in any simulation code.
    """
    known = component_names(field)
    if width is None:
        return list(dict.fromkeys(name for names in known.names for name in names))
    stored = components_of(field, width).names
    return max(stored, *known.names, key=len) if known.any_width else stored


def _flatten(name: str, column: CatalogColumn, is_stored: bool) -> dict[str, Column]:
    """Return a field's column, or one for each of its components, by the names of `catalog`.

    A field with a matrix in each row has none, since `catalog` has no names for its components.
    """
    dtype = _wide_type(column.read(slice(0, 0)).dtype)
    if not column.row_shape:
        return {name: Column(dtype, column.units, column.component)}
    if len(column.row_shape) > 1:
        return {}
    is_width_known = is_stored or len(component_names(name).names) < 2
    labels = component_labels(name, column.row_shape[0] if is_width_known else None)
    return {f"{name}[{label}]": Column(dtype, column.units, label) for label in labels}


def own_columns(example: Catalog) -> dict[str, Column]:
    """Return the columns of all the fields of one box's catalog, starting with `id`.

    No field is fetched, unless it is not a standard one, so that only its data tell its shape.
    """
    columns: dict[str, Column] = {}
    for name in [ID, *example.field_names()]:
        columns |= _flatten(name, example.preview(name), example.stores(name))
    return columns


def extra_columns(examples: list[Catalog], names: Sequence[str]) -> list[dict[str, Column]]:
    """Return the columns that each catalog has of further names, such as the fields of hosts."""
    all_columns: list[dict[str, Column]] = [{} for _ in examples]
    for columns, opened in zip(all_columns, open_columns(examples, names), strict=True):
        for name, column in opened.items():
            columns |= _flatten(name, column, is_stored=True)
    return all_columns


def lacks_element(catalog: Catalog, name: str) -> bool:
    """Return whether a name is that of an element which only other simulation codes list."""
    field, component = split_component(name) or (name, "")
    if len(component_names(field).names) < 2 or component not in component_labels(field, None):
        return False
    shape = catalog.column(field).row_shape
    return len(shape) == 1 and component not in component_labels(field, shape[0])
