"""One halo catalog of one box, as plain arrays in a chosen unit system."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from camels_lake.box.particles import BOX_ATTRS, Fields, names_of
from camels_lake.box.snapshot import PARAMETERS, Snapshot
from camels_lake.errors import MissingDataError, UsageError, check_choice, listing, unknown
from camels_lake.schema.fields import UNIT_SYSTEMS, Units, scaled
from camels_lake.schema.halos import HALO_FIELDS, KINDS, VECTORS, components_of, halo_quantity
from camels_lake.schema.parameters import PARAMETERS as KNOWN_PARAMETERS
from camels_lake.store.results import ROW
from camels_lake.store.sheets import SheetReader
from camels_lake.store.units import redshift_of

if TYPE_CHECKING:
    import xarray as xr

Rows = slice | np.ndarray
ALL = slice(None)
ID = "id"
NONE = -1
FIRST_SUBHALO = "GroupFirstSub"

_COMPONENT = re.compile(r"(?P<name>.+)\[\s*['\"]?(?P<part>\w+)['\"]?\s*\]")
# A halo reaches its central's fields, and a subhalo its host's: the other kind, and the link.
_RELATIVES = {"halos": ("subhalos", FIRST_SUBHALO), "subhalos": ("halos", "SubhaloGrNr")}


@dataclass(frozen=True)
class Column:
    """A field that is ready to be read. `name` is the whole field's, as the catalogs spell it."""

    name: str
    read: Callable[[Rows], np.ndarray]
    row_shape: tuple[int, ...] = ()
    units: str = "1"
    long_name: str = ""
    bounds: Callable[[], np.ndarray | None] = lambda: None  # least and greatest of each chunk

    @property
    def attrs(self) -> dict[str, str]:
        return {"long_name": self.long_name or self.name, "units": self.units}


class StoredColumn(NamedTuple):
    """Reads a field of a sheet in some units. Unlike a closure, it can be sent to a worker."""

    reader: SheetReader
    name: str
    component: int | None
    scale: float
    retype: Callable[[np.ndarray], np.ndarray] | None

    def __call__(self, rows: Rows) -> np.ndarray:
        values = self.reader.read(self.name, rows, self.component)
        return self.retype(values) if self.retype else scaled(values, self.scale)


class Label(NamedTuple):
    """How a column appears in a Dataset."""

    dims: tuple[str, ...]
    attrs: dict[str, str]
    coords: dict[str, list[str]]


def label_of(column: Column, lead: tuple[str, ...] = (ROW,)) -> Label:
    if len(column.row_shape) != 1:
        extra = (f"{column.name}_component{axis}" for axis in range(len(column.row_shape)))
        return Label((*lead, *extra), column.attrs, {})
    parts = components_of(column.name, column.row_shape[0])
    return Label((*lead, parts.dimension), column.attrs, {parts.dimension: parts.names})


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


def run_number(stored: Snapshot, name: str) -> float | None:
    """The run's h or a parameter, if `name` is one. NaN where nothing gave it."""
    if name == "h":
        return stored.run.simulated("HubbleParam")
    if name not in KNOWN_PARAMETERS and name not in stored.run.parameters:
        return None
    stored.note(PARAMETERS)
    return stored.run.parameters.get(name, np.nan)


class Catalog:
    def __init__(self, stored: Snapshot, kind: str, units: Units = "comoving") -> None:
        check_choice("kind of catalog", kind, KINDS)
        check_choice("units", units, UNIT_SYSTEMS)
        self.stored, self.kind, self.units = stored, kind, units
        self.product, tables, self._known, _ = KINDS[kind]
        sheets = stored.sheets(self.product).sheets
        stored.note(f"{self.product}/")
        self.table = next((table for table in tables if table in sheets), "")
        if not self.table:
            raise MissingDataError(
                f"{stored.label} has no {kind}; Rockstar left {listing(sheets)}."
            )
        self._reader = stored.sheet(self.product, self.table)
        self.rows, self.chunk_rows = self._reader.sheet.rows, self._reader.sheet.chunk_rows
        self._columns: dict[str, Column] = {}
        self._frame = stored.frame(self.product)

    def field_names(self, fields: Fields = None) -> list[str]:
        """The names asked for; by default all that are stored or, without rows, are usual."""
        if fields is not None:
            return [name for name in names_of(fields) if name != ID]
        self.stored.note(f"{self.product}/{self.table}/")
        return [name for name in self._reader.sheet.fields or self._known if name != ID]

    def read(self, name: str, rows: Rows = ALL) -> np.ndarray:
        return self.column(name).read(rows)

    def column(self, name: str) -> Column:
        """A field or a component of one, a host's or central's, a parameter, id or is_central."""
        if name not in self._columns:
            self._columns[name] = self._open(name)
        return self._columns[name]

    def detached(self, names: Iterable[str]) -> dict[str, StoredColumn]:
        """Those of the columns that can be read later without opening the catalog again."""
        reads = {name: self.column(name).read for name in names}
        stored = {name: read for name, read in reads.items() if isinstance(read, StoredColumn)}
        reader = self._reader.only(read.name for read in stored.values())
        return {name: StoredColumn(reader, *read[1:]) for name, read in stored.items()}

    def number(self, name: str) -> float | None:
        """The value of a name that all rows share, if it is one."""
        if name in ("a", "redshift"):
            return self.stored.a if name == "a" else float(redshift_of(self.stored.a))
        return run_number(self.stored, name)

    def _has(self, name: str) -> bool:
        self.stored.note(f"{self.product}/{self.table}/{name}")
        return name in self._reader.sheet.fields or (not self.rows and name in self._known)

    def _open(self, name: str) -> Column:
        if self._has(name):
            return self._stored(name, None)
        if name == "SubhaloGrNr" and self._has("SubhaloGroupNr"):  # as Gadget-4 spells it
            return self.column("SubhaloGroupNr")
        if name == ID:
            return Column(ID, self.row_numbers, long_name="row in the source's catalog")
        if name == "is_central" and self.kind in ("subhalos", "rockstar", "rockstar_hlist"):
            return Column(name, self._is_central, long_name="is no satellite of another")
        if self.product == "rockstar" and name in VECTORS:
            parts = [self.column(part) for part in VECTORS[name]]
            stack = lambda rows: np.stack([part.read(rows) for part in parts], axis=1)  # noqa: E731
            return Column(name, stack, (len(parts),), parts[0].units, name.lower())
        if (number := self.number(name)) is not None:
            fill = lambda rows: np.full(len(self.row_numbers(rows)), number)  # noqa: E731
            return Column(name, fill)
        whole = name.partition("[")[0]
        if self.kind in _RELATIVES and whole in KINDS[_RELATIVES[self.kind][0]].fields:
            return self._of_relative(name)
        if split := split_component(name, lambda whole: self.column(whole).row_shape):
            if self._has(split[0]):
                return self._stored(*split)
            column, index = self.column(split[0]), split[1]
            return replace(column, read=lambda rows: column.read(rows)[:, index], row_shape=())
        held = [*(self._reader.sheet.fields or self._known)]
        if self.product == "rockstar":  # its versions disagree on letter case
            for other in (other for other in held if other.lower() == name.lower()):
                return self.column(other)
        if name in self._known or name == "is_central":
            raise MissingDataError(f"{self.stored.label}: the {self.table} table has no {name}.")
        raise UsageError(unknown(f"field of {self.kind}", name, [*held, *KNOWN_PARAMETERS]))

    def _stored(self, name: str, component: int | None) -> Column:
        quantity, frame = halo_quantity(name), self._frame
        scale, reader = quantity.scale(self.units, frame), self._reader
        if math.isnan(scale):
            raise MissingDataError(
                f"{self.stored.label}: {name} in physical units needs h, which none of its files "
                'gives. Ingest again with --parameters, or pass units="comoving".'
            )
        retype = retyping(name, self.units)
        if field := reader.sheet.fields.get(name):
            shape = field.row_shape if component is None else ()
            read: Any = StoredColumn(reader, name, component, scale, retype)
        else:
            usual = self._known[name]
            shape = (usual.width,) if component is None and usual.width > 1 else ()

            def read(rows: Rows) -> np.ndarray:
                return scaled(np.empty((0, *shape), usual.dtype), scale)

        def bounds() -> np.ndarray | None:
            stored = reader.bounds(name, component or 0) if field and not retype else None
            return None if stored is None else scaled(stored, scale)

        about = HALO_FIELDS[name].description if name in HALO_FIELDS else name
        if component is not None and field:
            about += f" ({components_of(name, field.width).names[component]})"
        return Column(name, read, shape, quantity.label(self.units, frame), about, bounds)

    def row_numbers(self, rows: Rows) -> np.ndarray:
        return np.arange(*rows.indices(self.rows)) if isinstance(rows, slice) else rows.astype(int)

    def rows_of(self, ids: Iterable[int] | np.ndarray) -> np.ndarray:
        """The row of each ID. Raises if the catalog lacks one."""
        wanted = np.asarray(ids)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise UsageError(f"IDs are whole numbers, not {listing(wanted.ravel(), 3)}.")
        rows = wanted = wanted.astype(np.int64)
        absent = (wanted < 0) | (wanted >= self.rows)
        if self.product == "rockstar" and self.rows:
            held = self.read(ID)
            order = np.argsort(held)
            rows = order[held.searchsorted(wanted, sorter=order).clip(max=self.rows - 1)]
            absent = held[rows] != wanted
        if absent.any():
            raise MissingDataError(
                f"{self.stored.label} has {self.rows:,} {self.kind}, and none with ID "
                f"{listing(wanted[absent])}."
            )
        return rows

    def links(self, rows: Rows) -> np.ndarray:
        """The ID of each halo's central or of each subhalo's host; NONE where there is none."""
        return signed(self.read(_RELATIVES[self.kind][1], rows)).astype(int)

    def relatives(self) -> "Catalog":
        return Catalog(self.stored, _RELATIVES[self.kind][0], self.units)

    def _is_central(self, rows: Rows) -> np.ndarray:
        if self.product == "rockstar":
            return self.read("pid", rows) == NONE
        return self.relatives().links(self.links(rows)) == self.row_numbers(rows)

    def _of_relative(self, name: str) -> Column:
        column = self.relatives().column(name)

        def of_central(rows: Rows) -> np.ndarray:
            links = self.links(rows)
            return with_gaps(column.read(links[links != NONE]), links != NONE)

        read = of_central if self.kind == "halos" else lambda rows: column.read(self.links(rows))
        whose = "central" if self.kind == "halos" else "host"
        return Column(
            column.name, read, column.row_shape, column.units, f"{whose}'s {column.long_name}"
        )

    def dataset(self, fields: Fields, rows: Rows) -> "xr.Dataset":
        import xarray as xr  # which ingestion does without

        variables, stored = {}, self.stored
        coords: dict[str, Any] = {ID: (ROW, self.read(ID, rows))}
        for name in self.field_names(fields):
            label = label_of(self.column(name))
            variables[name] = xr.Variable(label.dims, self.read(name, rows), label.attrs)
            coords |= label.coords
        of_box = stored.run.name, stored.number, stored.a, self.number("h"), stored.size
        attrs = {"kind": self.kind, "suite": stored.run.suite, "volume": stored.run.volume}
        return xr.Dataset(variables, coords, attrs | dict(zip(BOX_ATTRS, of_box, strict=True)))


def signed(links: np.ndarray) -> np.ndarray:
    """Some files store "none" as the largest unsigned number."""
    return links.view(f"i{links.itemsize}") if links.dtype.kind == "u" else links


def _widened(ids: np.ndarray) -> np.ndarray:
    return ids if ids.itemsize == 8 else ids.astype(np.uint64)


def retyping(name: str, units: Units) -> Callable[[np.ndarray], np.ndarray] | None:
    """What gives a field of IDs one type, whichever its file chose. Code units are as stored."""
    return None if units == "code" else _RETYPED.get(name)


_RETYPED = {FIRST_SUBHALO: signed, "SubhaloIDMostbound": _widened}


def blank(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gaps for rows like those of `values`: NaN or, among 64-bit IDs, NONE."""
    is_id = values.dtype.kind in "iu" and values.itemsize == 8
    dtype = np.int64 if is_id else values.dtype if values.dtype.kind == "f" else np.float64
    return np.full(shape + values.shape[1:], NONE if is_id else np.nan, dtype)


def with_gaps(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Spread values over the `present` places, among `blank` ones."""
    spread = blank(values, present.shape)
    spread[present] = values
    return spread
