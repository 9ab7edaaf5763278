"""One kind of halo catalog, of one box or of many, as plain arrays in a chosen unit system."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from camels_lake.box.catalogs.columns import (
    FIRST_SUBHALO,
    ID,
    NO_ID,
    CatalogColumn,
    ScaledColumnReader,
    as_signed,
    column_label,
    id_converter,
    split_component,
    with_gaps,
)
from camels_lake.box.field_names import BOX_ATTRS, Fields, field_list
from camels_lake.box.reader import BoxReader
from camels_lake.errors import (
    MissingDataError,
    SourceError,
    UsageError,
    check_choice,
    listing,
    unknown_name,
)
from camels_lake.runtime.memory import memory, retain_freed_blocks
from camels_lake.runtime.threads import io_map
from camels_lake.schema.fields import UNIT_SYSTEMS, Frame, Units, apply_scale
from camels_lake.schema.halos import (
    CATALOG_KINDS,
    HALO_FIELDS,
    ROCKSTAR_VECTORS,
    components_of,
    halo_quantity,
)
from camels_lake.schema.parameters import PARAMETERS as KNOWN_PARAMETERS
from camels_lake.schema.products import ROW
from camels_lake.store.stored_products import redshift_of
from camels_lake.store.tables.row_layout import RowSelection
from camels_lake.store.tables.table_stack import TableStack, common_value

if TYPE_CHECKING:
    import xarray as xr

ALL = slice(None)
_LEAST_ITEM_BYTES = 4
# A halo reaches its central's fields, and a subhalo its host's: the other kind, and the link.
_RELATIVES = {"halos": ("subhalos", FIRST_SUBHALO), "subhalos": ("halos", "SubhaloGrNr")}


def run_constant(stored: BoxReader, name: str) -> float | None:
    """The run's h or a parameter, if `name` is one. NaN where nothing gave it."""
    if name == "h":
        return stored.run.precise_parameter("HubbleParam")
    parameters = stored.run.parameters
    if name not in KNOWN_PARAMETERS and name not in parameters:
        return None
    return stored.parameters.get(name, np.nan)


def open_manifests(boxes: Sequence[BoxReader], product: str) -> bool:
    """Have each box read a product's manifest. Returns whether reading proved to be slow."""
    if len(boxes) == 1:
        return False
    unread = [(box, key) for box in boxes if (key := box.unread_manifest_key(product))]
    contents: list[memoryview] = []
    if unread and (folder := boxes[0].storage.readable_folder):
        from camels_lake.kernels.io.files import read_files_until_slow

        retain_freed_blocks()
        contents = read_files_until_slow([f"{folder}/{key}" for _, key in unread])
    for (box, key), data in zip(unread, contents, strict=False):
        box.accept_manifest(product, key, data)
    list(io_map(lambda pair: pair[0].table_manifest(product), unread[len(contents) :]))
    return len(contents) < len(unread)


class Catalog:
    """A halo catalog as plain arrays: of one box, or of several, end to end.

    `Box.catalog_columns` and `joined_catalog` make one, and read no rows. `rows` is its length.
    """

    def __init__(
        self, stored: BoxReader | Sequence[BoxReader], kind: str, units: Units = "comoving"
    ) -> None:
        check_choice("kind of catalog", kind, CATALOG_KINDS)
        check_choice("units", units, UNIT_SYSTEMS)
        self._readers = boxes = [stored] if isinstance(stored, BoxReader) else stored
        self._reader, self.kind, self.units = boxes[0], kind, units
        self.product, tables, self._known, _ = CATALOG_KINDS[kind]
        product = self.product
        is_slow = open_manifests(boxes, product)
        self._recorded = [box for box in boxes if box.recording]
        self._record(f"{product}/")
        held = common_value([tuple(box.table_manifest(product).sheets) for box in boxes])
        self.table = next((table for table in tables if table in held), "")
        if not self.table:
            raise MissingDataError(
                f"{self._reader.label} has no {kind}; Rockstar left {listing(held)}."
            )
        self._stack = TableStack(
            [box.table_reader(product, self.table) for box in boxes], is_slow=is_slow
        )
        # An empty catalog may store no fields, and then has the usual ones.
        common_value([sheet.rows > 0 for sheet in self._stack.tables])
        self._fields = self._stack.tables[0].fields
        self.layout, self.is_slow = self._stack.layout, self._stack.is_slow
        self.rows, self._frames = self.layout.rows, self._distinct_frames()
        self._stored_columns: dict[str, CatalogColumn] = {}
        self._relatives: Catalog | None = None
        self._numbers: dict[str, np.ndarray | None] = {}

    def _record(self, name: str) -> None:
        """Record that each box's result depends on an input."""
        for box in self._recorded:
            box.record_dependency(name)

    def field_names(self, fields: Fields = None) -> list[str]:
        """The names asked for; by default all that are stored or, without rows, are usual."""
        if fields is not None:
            return [name for name in field_list(fields) if name != ID]
        self._record(f"{self.product}/{self.table}/")
        return [name for name in self._fields or self._known if name != ID]

    @property
    def frame(self) -> Frame:
        """The a, h and code units that convert the first box's values."""
        return self._reader.frame(self.product)

    def read(self, name: str, rows: RowSelection = ALL) -> np.ndarray:
        """Read a column, at a slice of the rows or at row numbers in any order."""
        return self.column(name).read(rows)

    def column(self, name: str) -> CatalogColumn:
        """A field or a component of one, a host's or central's, a parameter, id or is_central."""
        column = self._stored_columns.get(name) or self._open(name)
        # The others refer to this catalog. Keeping them would make a cycle, and then the boxes'
        # manifests would pile up until Python's garbage collector ran.
        if isinstance(column.read, ScaledColumnReader):
            self._stored_columns[name] = column
        return column

    def detached_readers(self, names: Iterable[str]) -> dict[str, ScaledColumnReader]:
        """Those of the columns that can be read later without opening the catalog again.

        :meta private:
        """
        reads = {name: self.column(name).read for name in names}
        return {name: read for name, read in reads.items() if isinstance(read, ScaledColumnReader)}

    def box_constants(self, name: str) -> np.ndarray | None:
        """Return each box's value of a name that all its rows share, if it is such a name."""
        if name not in self._numbers:
            if name in ("a", "redshift"):
                a = np.array([box.a for box in self._readers])
                self._numbers[name] = a if name == "a" else redshift_of(a)
            else:
                values = [run_constant(box, name) for box in self._readers]
                is_other = common_value([value is None for value in values])
                self._numbers[name] = None if is_other else np.array(values, float)
        return self._numbers[name]

    def _has(self, name: str) -> bool:
        self._record(f"{self.product}/{self.table}/{name}")
        return self._stack.has(name) or (not self.rows and name in self._known)

    def _open(self, name: str) -> CatalogColumn:
        if self._has(name):
            return self._stored(name, None)
        if name == "SubhaloGrNr" and self._has("SubhaloGroupNr"):  # as Gadget-4 spells it
            return self.column("SubhaloGroupNr")
        if name == ID:
            return CatalogColumn(ID, self._positions, long_name="row in the source's catalog")
        if name == "is_central" and self.kind in ("subhalos", "rockstar", "rockstar_hlist"):
            return CatalogColumn(name, self._is_central, long_name="is no satellite of another")
        if self.product == "rockstar" and name in ROCKSTAR_VECTORS:
            parts = [self.column(part) for part in ROCKSTAR_VECTORS[name]]
            stack = lambda rows: np.stack([part.read(rows) for part in parts], axis=1)  # noqa: E731
            return CatalogColumn(name, stack, (len(parts),), parts[0].units, name.lower())
        if (numbers := self.box_constants(name)) is not None:
            return CatalogColumn(name, lambda rows: self.layout.expand_to_rows(numbers, rows))
        whole = name.partition("[")[0]
        if self.kind in _RELATIVES and whole in CATALOG_KINDS[_RELATIVES[self.kind][0]].fields:
            return self._of_relative(name)
        if split := split_component(name, lambda whole: self.column(whole).row_shape):
            if self._has(split[0]):
                return self._stored(*split)
            column, index = self.column(split[0]), split[1]
            return replace(column, read=lambda rows: column.read(rows)[:, index], row_shape=())
        held = [*(self._fields or self._known)]
        if self.product == "rockstar":  # its versions disagree on letter case
            for other in (other for other in held if other.lower() == name.lower()):
                return self.column(other)
        if name in self._known or name == "is_central":
            raise MissingDataError(f"{self._reader.label}: the {self.table} table has no {name}.")
        raise UsageError(unknown_name(f"field of {self.kind}", name, [*held, *KNOWN_PARAMETERS]))

    def _distinct_frames(self) -> tuple[list[Frame], list[int]]:
        """Return the distinct frames of the boxes, and the index of each box's own."""
        if self.units == "physical":
            frames = [box.frame(self.product) for box in self._readers]
        else:  # h is then unused, and leaving it out lets the runs of a set share a frame
            frames = [
                Frame(box.a, 1.0, box.table_manifest(self.product).header.unit_ratios)
                for box in self._readers
            ]
        numbers: dict[Frame, int] = {}
        indexes = [numbers.setdefault(frame, len(numbers)) for frame in frames]
        return list(numbers), indexes

    def _scale(self, name: str, dtype: np.dtype | str) -> float | np.ndarray:
        """Return what converts a stored field's units: for each box, if they differ in that."""
        frames, indexes = self._frames
        scales = [halo_quantity(name).scale(self.units, frame) for frame in frames]
        for index in (index for index, scale in enumerate(scales) if math.isnan(scale)):
            raise MissingDataError(
                f"{self._readers[indexes.index(index)].label}: {name} in physical units needs h, "
                "which none of its files gives. Ingest again with --parameters, or pass "
                'units="comoving".'
            )
        if scales.count(scales[0]) == len(scales):
            return scales[0]
        types = [apply_scale(np.empty(0, dtype), scale).dtype for scale in scales]
        common_value([types[index] for index in indexes])
        return np.array(scales)[indexes]

    def _units_of(self, name: str) -> str:
        """Return a stored field's units. Only code units can differ from box to box."""
        (frames, indexes), quantity = self._frames, halo_quantity(name)
        if self.units != "code":
            return quantity.label(self.units, frames[0])
        labels = [quantity.label(self.units, frame) for frame in frames]
        return common_value([labels[index] for index in indexes])

    def _stored(self, name: str, component: int | None) -> CatalogColumn:
        about = HALO_FIELDS[name].description if name in HALO_FIELDS else name
        units = self._units_of(name)
        if name not in self._fields:
            usual = self._known[name]
            shape = (usual.width,) if component is None and usual.width > 1 else ()
            empty = np.empty((0, *shape), usual.dtype)
            empty = apply_scale(empty, np.max(self._scale(name, usual.dtype)))
            return CatalogColumn(name, lambda rows: empty, shape, units, about)
        stack = self._stack
        reader = stack.field(name, component)
        read = ScaledColumnReader(
            reader, self._scale(name, reader.dtype), id_converter(name, self.units)
        )

        def bounds() -> np.ndarray | None:
            ends = None if read.retype else stack.bounds(name, component or 0)
            return None if ends is None else read.converted(ends, stack.layout.expand_to_chunks)

        if component is not None:
            about += f" ({components_of(name, self._fields[name].width).names[component]})"
        return CatalogColumn(name, read, reader.row_shape, units, about, bounds)

    def row_numbers(self, rows: RowSelection) -> np.ndarray:
        """Return the number of each row, which counts through all the boxes."""
        return self.layout.row_numbers(rows)

    def _positions(self, rows: RowSelection) -> np.ndarray:
        """Return the number of each row within its own box."""
        return self.row_numbers(rows) - self.layout.expand_to_rows(self.layout.starts[:-1], rows)

    def rows_of_ids(self, ids: Iterable[int] | np.ndarray) -> np.ndarray:
        """Return the row of each ID in the catalog of one box. Raises if that lacks one."""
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
                f"{self._reader.label} has {self.rows:,} {self.kind}, and none with ID "
                f"{listing(wanted[absent])}."
            )
        return rows

    def linked_ids(self, rows: RowSelection) -> np.ndarray:
        """The ID of each halo's central or of each subhalo's host; NONE where there is none."""
        return as_signed(self.read(_RELATIVES[self.kind][1], rows)).astype(int)

    def linked_catalog(self) -> "Catalog":
        """Return the subhalos of a catalog of halos, or the other way round."""
        if self._relatives is None:
            self._relatives = Catalog(self._readers, _RELATIVES[self.kind][0], self.units)
        return self._relatives

    def _linked_rows(
        self, relatives: "Catalog", links: np.ndarray, rows: RowSelection
    ) -> np.ndarray:
        """Return the row of `relatives` that each link names, in the box of the row that has it."""
        starts = relatives.layout.starts
        lengths = self.layout.expand_to_rows(np.diff(starts), rows)
        if (outside := (links < 0) | (links >= lengths)).any():
            first = outside.argmax()
            box = self._readers[
                self.layout.expand_to_rows(np.arange(len(self._readers)), rows)[first]
            ]
            raise SourceError(
                f"{box.label}: a {_RELATIVES[self.kind][1]} is {links[first]:,}, but its catalog "
                f"has {lengths[first]:,} {relatives.kind}."
            )
        return links + self.layout.expand_to_rows(starts[:-1], rows)

    def _is_central(self, rows: RowSelection) -> np.ndarray:
        if self.product == "rockstar":
            return self.read("pid", rows) == NO_ID
        hosts = self.linked_catalog()
        centrals = hosts.linked_ids(self._linked_rows(hosts, self.linked_ids(rows), rows))
        return centrals == self._positions(rows)

    def _of_relative(self, name: str) -> CatalogColumn:
        relatives = self.linked_catalog()
        column = relatives.column(name)

        def of_host(rows: RowSelection) -> np.ndarray:
            return column.read(self._linked_rows(relatives, self.linked_ids(rows), rows))

        def of_central(rows: RowSelection) -> np.ndarray:
            links = self.linked_ids(rows)
            present = links != NO_ID
            linked = self._linked_rows(relatives, links[present], self.row_numbers(rows)[present])
            return with_gaps(column.read(linked), present)

        read = of_central if self.kind == "halos" else of_host
        whose = "central" if self.kind == "halos" else "host"
        return CatalogColumn(
            column.name, read, column.row_shape, column.units, f"{whose}'s {column.long_name}"
        )

    def read_dataset(self, fields: Fields, rows: RowSelection) -> "xr.Dataset":
        """Return some rows of one box's catalog, with their labels."""
        import xarray as xr  # which ingestion does without

        variables, stored = {}, self._reader
        coords: dict[str, Any] = {ID: (ROW, self.read(ID, rows))}
        names = self.field_names(fields)
        numbers = len(coords[ID][1]) * sum(math.prod(self.column(n).row_shape) for n in names)
        advice = "Ask for fewer fields or rows."
        memory.check(_LEAST_ITEM_BYTES * numbers, f"Reading {self.kind} of {stored.label}", advice)
        for name in names:
            label = column_label(self.column(name))
            variables[name] = xr.Variable(label.dims, self.read(name, rows), label.attrs)
            coords |= label.coords
        of_box = stored.run.name, stored.snapshot, stored.a, run_constant(stored, "h"), stored.size
        attrs = {"kind": self.kind, "suite": stored.run.suite, "volume": stored.run.volume}
        return xr.Dataset(variables, coords, attrs | dict(zip(BOX_ATTRS, of_box, strict=True)))
