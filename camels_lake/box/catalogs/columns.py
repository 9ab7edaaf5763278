"""TODO."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from camels_lake.errors import UsageError, listing
from camels_lake.schema.fields import Units, apply_scale
from camels_lake.schema.halos import components_of
from camels_lake.schema.products import ROW
from camels_lake.store.tables.row_layout import RowSelection
from camels_lake.store.tables.table_stack import FieldReader

if TYPE_CHECKING:
    pass
ID = "id"
NO_ID = -1
FIRST_SUBHALO = "GroupFirstSub"

_COMPONENT = re.compile(r"(?P<name>.+)\[\s*['\"]?(?P<part>\w+)['\"]?\s*\]")


def _no_bounds() -> None:
    """:meta private:"""


@dataclass(frozen=True)
class CatalogColumn:
    """A field that is ready to be read. `name` is the whole field's, as the catalogs spell it."""

    name: str
    read: Callable[[RowSelection], np.ndarray]
    row_shape: tuple[int, ...] = ()
    units: str = "1"
    long_name: str = ""
    bounds: Callable[[], np.ndarray | None] = _no_bounds  # least and greatest of each chunk

    @property
    def attrs(self) -> dict[str, str]:
        """Its `long_name` and `units`."""
        return {"long_name": self.long_name or self.name, "units": self.units}


@dataclass(frozen=True)
class ScaledColumnReader:
    """Reads a stored field in some units. Unlike a closure, it can be sent to a worker."""

    reader: FieldReader
    scale: float | np.ndarray  # one for each box, if they differ
    retype: Callable[[np.ndarray], np.ndarray] | None

    def __call__(self, rows: RowSelection) -> np.ndarray:
        values = self.reader.read(rows)
        if self.retype:
            return self.retype(values)
        return self.converted(
            values.T, lambda scale: self.reader.layout.expand_to_rows(scale, rows)
        ).T

    def converted(
        self, values: np.ndarray, spread: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Scale stored values. `spread` lays the boxes' scales along their last axis."""
        if not isinstance(self.scale, np.ndarray):
            return apply_scale(values, self.scale)
        dtype = apply_scale(values[:0], self.scale[0]).dtype
        return np.multiply(values, spread(self.scale.astype(dtype)), dtype=dtype)


class ColumnLabel(NamedTuple):
    """How a column appears in a Dataset."""

    dims: tuple[str, ...]
    attrs: dict[str, str]
    coords: dict[str, list[str]]


def column_label(column: CatalogColumn, lead: tuple[str, ...] = (ROW,)) -> ColumnLabel:
    if len(column.row_shape) != 1:
        extra = (f"{column.name}_component{axis}" for axis in range(len(column.row_shape)))
        return ColumnLabel((*lead, *extra), column.attrs, {})
    parts = components_of(column.name, column.row_shape[0])
    return ColumnLabel((*lead, parts.dimension), column.attrs, {parts.dimension: parts.names})


def split_component(name: str, widths: Callable[[str], tuple[int, ...]]) -> tuple[str, int] | None:
    """The field and index in a name such as `SubhaloMassType[4]` or `SubhaloMassType[stars]`."""
    if not (match := _COMPONENT.fullmatch(name)):
        return None
    whole, part, shape = match["name"], match["part"], widths(match["name"])
    names = components_of(whole, shape[0]).names if len(shape) == 1 else []
    index = int(part) if part.isascii() and part.isdigit() else None
    index = names.index(part) if index is None and part in names else index
    if index is None or index >= len(names):
        raise UsageError(
            f"There is no {name}. The components of {whole} are: {listing(names, 11)}."
        )
    return whole, index


def as_signed(links: np.ndarray) -> np.ndarray:
    """Some files store "none" as the largest unsigned number."""
    return links.view(f"i{links.itemsize}") if links.dtype.kind == "u" else links


def _widened(ids: np.ndarray) -> np.ndarray:
    return ids if ids.itemsize == 8 else ids.astype(np.uint64)


def id_converter(name: str, units: Units) -> Callable[[np.ndarray], np.ndarray] | None:
    """What gives a field of IDs one type, whichever its file chose. Code units are as stored."""
    return None if units == "code" else _RETYPED.get(name)


_RETYPED = {FIRST_SUBHALO: as_signed, "SubhaloIDMostbound": _widened}


def missing_values(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gaps for rows like those of `values`: NaN or, among 64-bit IDs, NONE."""
    is_id = values.dtype.kind in "iu" and values.itemsize == 8
    dtype = np.int64 if is_id else values.dtype if values.dtype.kind == "f" else np.float64
    return np.full(shape + values.shape[1:], NO_ID if is_id else np.nan, dtype)


def with_gaps(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Spread values over the `present` places, among `blank` ones."""
    spread = missing_values(values, present.shape)
    spread[present] = values
    return spread
