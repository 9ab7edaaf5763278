"""The columns of halo catalogs and merger trees: their units, components, IDs and gaps."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from camels_lake.errors import UsageError, listing
from camels_lake.schema.fields import Units, apply_scale
from camels_lake.schema.halos import MOST_BOUND_ID, component_names, components_of
from camels_lake.schema.products import ROW
from camels_lake.store.tables.row_layout import RowSelection
from camels_lake.store.tables.table_stack import FieldReader

ID = "id"  # the column that identifies each row of a catalog
NO_ID = -1  # stands for no object, among IDs
FIRST_SUBHALO = "GroupFirstSub"

_COMPONENT = re.compile(r"(?P<name>.+)\[\s*['\"]?(?P<part>\w+)['\"]?\s*\]")


def _no_bounds() -> None:
    """Return None, for a column that has no record of each chunk's least and greatest value.

    :meta private:
    """


@dataclass(frozen=True)
class CatalogColumn:
    """One field of a halo catalog, ready to be read.

    `cl.box.Catalog.column` makes one.

    Attributes
    ----------
    name : str
        The name of the field as the catalog spells it, without any component.
    read : callable
        A function that reads the values at a slice of rows, or at row numbers in any order.
    row_shape : tuple of int
        The shape of one row's value: () for a number, and (3,) for a vector.
    units : str
        The unit of the values.
    long_name : str
        A short description of the field.
    bounds : callable
        A function that returns the least and greatest value in each stored chunk, over
        (2, chunk), or None if those are not known.
    component : str
        The name of the component, such as "stars", if the column is one of a field's.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> halos = box.catalog_columns("halos")
    >>> positions = halos.column("GroupPos")
    >>> positions.units, positions.read(slice(0, 2)).shape
    ('cMpc/h', (2, 3))
    """

    name: str
    read: Callable[[RowSelection], np.ndarray]
    row_shape: tuple[int, ...] = ()
    units: str = "1"
    long_name: str = ""
    bounds: Callable[[], np.ndarray | None] = _no_bounds
    component: str = ""

    @property
    def attrs(self) -> dict[str, str]:
        """The column's `long_name` and `units`, as attributes for an xarray variable."""
        return {"long_name": self.long_name or self.name, "units": self.units}


@dataclass(frozen=True)
class ScaledColumnReader:
    """A function that reads rows of a stored field and converts their units.

    Unlike a closure, it can be pickled and sent to a worker.
    """

    reader: FieldReader
    scale: float | np.ndarray  # an array with a factor for each box, if the boxes differ
    convert_ids: Callable[[np.ndarray], np.ndarray] | None

    def __call__(self, rows: RowSelection) -> np.ndarray:
        """Read the field at `rows`, and apply `convert_ids` if there is one, or else `scale`."""
        values = self.reader.read(rows)
        if self.convert_ids:
            return self.convert_ids(values)
        layout = self.reader.layout
        return self.converted(values.T, lambda scales: layout.expand_to_rows(scales, rows)).T

    def converted(
        self, values: np.ndarray, repeat_scales: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Return stored values multiplied by `scale`.

        If the boxes differ in scale, `repeat_scales` must turn their factors into one for each
        element along the last axis of `values`.
        """
        if not isinstance(self.scale, np.ndarray):
            return apply_scale(values, self.scale)
        dtype = apply_scale(values[:0], self.scale[0]).dtype
        return np.multiply(values, repeat_scales(self.scale.astype(dtype)), dtype=dtype)


class ColumnLabel(NamedTuple):
    """The dimensions, attributes and component names of a column in a Dataset."""

    dims: tuple[str, ...]
    attrs: dict[str, str]
    coords: dict[str, list[str]]


def column_labels(
    columns: dict[str, CatalogColumn], leading_dims: tuple[str, ...] = (ROW,)
) -> dict[str, ColumnLabel]:
    """Return the labels of a Dataset's columns, over `leading_dims` and then their components.

    Columns share a dimension such as `element` only if their components have the same names.
    Otherwise the later column gets a dimension of its own.
    """
    labels: dict[str, ColumnLabel] = {}
    names_along: dict[str, list[str]] = {}
    for key, column in columns.items():
        if len(column.row_shape) != 1:
            extra = (f"{column.name}_component{axis}" for axis in range(len(column.row_shape)))
            labels[key] = ColumnLabel((*leading_dims, *extra), column.attrs, {})
            continue
        dimension, names = components_of(column.name, column.row_shape[0])
        if names_along.setdefault(dimension, names) != names:
            dimension = f"{column.name}_component"
        labels[key] = ColumnLabel((*leading_dims, dimension), column.attrs, {dimension: names})
    return labels


def split_component(name: str) -> tuple[str, str] | None:
    """Split a name such as `SubhaloMassType[stars]` into field and component, or return None."""
    match = _COMPONENT.fullmatch(name)
    return (match["name"], match["part"]) if match else None


def _component_index(component: str, names: list[str]) -> int | None:
    """Return the index among `names` of a component given by name or number, or else None."""
    if component.isascii() and component.isdigit():
        return int(component) if int(component) < len(names) else None
    return names.index(component) if component in names else None


def component_column(
    whole: CatalogColumn, component: str, open_stored: Callable[[int], CatalogColumn] | None
) -> CatalogColumn:
    """Return the column of one component, given by name or number, of the column `whole`.

    `open_stored(index)` opens one stored component alone. If it is None, the whole field is read.
    A particle type beyond the field's width is zero. Any other unknown one raises a UsageError.
    """
    field, known = whole.name, component_names(whole.name)
    width = whole.row_shape[0] if len(whole.row_shape) == 1 else 0
    names = components_of(field, width).names
    if known.any_width and width:
        names = max(names, *known.names, key=len)
    if (index := _component_index(component, names)) is None:
        raise UsageError(
            f"There is no {field}[{component}]. The components of {field} are: "
            f"{listing(names, 11)}."
        )
    stored = index if index < width else 0
    if open_stored:
        column = open_stored(stored)
    else:
        column = replace(whole, read=lambda rows: whole.read(rows)[:, stored], row_shape=())
    if index >= width:
        read_first = column.read
        column = replace(
            column, read=lambda rows: np.zeros_like(read_first(rows)), bounds=_no_bounds
        )
    return replace(column, long_name=f"{whole.long_name} ({names[index]})", component=names[index])


def could_have_component(field: str, component: str) -> bool:
    """Return whether a field has a component, given by name or number, in any simulation code."""
    layouts = component_names(field).names
    return any(_component_index(component, names) is not None for names in layouts)


def stack_components(name: str, components: list[CatalogColumn]) -> CatalogColumn:
    """Return the column of a vector that Rockstar stores as a separate column for each axis."""

    def read(rows: RowSelection) -> np.ndarray:
        """Read every component at `rows`, and stack them over (row, component)."""
        return np.stack([component.read(rows) for component in components], axis=1)

    return CatalogColumn(name, read, (len(components),), components[0].units, name.lower())


def as_signed(ids: np.ndarray) -> np.ndarray:
    """Return IDs as signed integers, since some files store -1 as the largest unsigned number."""
    return ids.view(f"i{ids.itemsize}") if ids.dtype.kind == "u" else ids


def _as_64_bit(ids: np.ndarray) -> np.ndarray:
    """Return 64-bit IDs unchanged, and narrower ones as uint64.

    Some files declare 32-bit IDs as signed, so that those from 2^31 on look negative.
    """
    return ids if ids.itemsize == 8 else ids.astype(f"u{ids.itemsize}").astype(np.uint64)


def id_converter(name: str, units: Units) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return the function that gives a field of IDs the same dtype in all files, or None.

    Only `GroupFirstSub` and `SubhaloIDMostbound` need one. In code units there is none, since
    values are then served as stored.
    """
    return None if units == "code" else _ID_CONVERTERS.get(name)


_ID_CONVERTERS = {FIRST_SUBHALO: as_signed, MOST_BOUND_ID: _as_64_bit}


def missing_values(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of placeholders over `shape`, for rows like those of `values`.

    The placeholder is NaN, or NO_ID for 64-bit integers, which a float cannot represent exactly.
    Narrower integers and booleans become float64.
    """
    full_shape = shape + values.shape[1:]
    if values.dtype.kind in "iu" and values.itemsize == 8:
        return np.full(full_shape, NO_ID, np.int64)
    return np.full(full_shape, np.nan, values.dtype if values.dtype.kind == "f" else np.float64)


def with_gaps(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return an array with `values` where `present` is true, and `missing_values` elsewhere.

    `values` has one row for each true element of `present`.
    """
    result = missing_values(values, present.shape)
    result[present] = values
    return result
