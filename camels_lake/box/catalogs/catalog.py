"""Read a halo catalog, of one box or of many, as plain arrays in a chosen unit system."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from camels_lake.box.catalogs.columns import (
    FIRST_SUBHALO,
    ID,
    NO_ID,
    CatalogColumn,
    ScaledColumnReader,
    as_signed,
    column_labels,
    component_column,
    could_have_component,
    id_converter,
    split_component,
    stack_components,
    with_gaps,
)
from camels_lake.box.catalogs.photometry import photometry_column
from camels_lake.box.catalogs.zoom_columns import contamination_column, target_column
from camels_lake.box.field_names import BOX_ATTRS, Fields, field_list
from camels_lake.box.fingerprints import is_fof_only
from camels_lake.box.reader import ZOOM, BoxReader, open_manifests, supply_together
from camels_lake.errors import (
    MissingDataError,
    SourceError,
    UsageError,
    check_choice,
    listing,
    unknown_name,
)
from camels_lake.runtime.memory import memory
from camels_lake.runtime.text_encoding import text_encoding
from camels_lake.schema.fields import UNIT_SYSTEMS, Frame, Units, apply_scale
from camels_lake.schema.halos import (
    CATALOG_KINDS,
    HALO_FIELDS,
    ROCKSTAR_VECTORS,
    halo_quantity,
)
from camels_lake.schema.parameters import KNOWN_NAMES
from camels_lake.schema.photometry import band_units
from camels_lake.schema.products import ROW
from camels_lake.schema.saved_names import saved_name
from camels_lake.schema.suites import known_parameters
from camels_lake.schema.zooms import CONTAMINATION, IS_TARGET
from camels_lake.store.stored_products import redshift_of
from camels_lake.store.tables.row_layout import RowSelection
from camels_lake.store.tables.table_stack import TableStack, common_value

if TYPE_CHECKING:
    import xarray as xr

ALL = slice(None)
_MIN_VALUE_BYTES = 4
# A halo can read its central's fields, and a subhalo its host's. For each kind of catalog, this
# gives the linked kind and the field that contains the ID there.
_LINKS = {"halos": ("subhalos", FIRST_SUBHALO), "subhalos": ("halos", "SubhaloGrNr")}


def run_constant(reader: BoxReader, name: str) -> float | None:
    """Return the run's value of `name` if that is "h" or a parameter, and otherwise None.

    The value is NaN if no table or header gave it.
    """
    if name == "h":
        return reader.run.precise_parameter("HubbleParam")
    if name not in KNOWN_NAMES and name not in reader.run.parameters:
        return None
    return reader.parameter(name)


class Catalog:
    """A halo catalog, of one box or of several end to end, to be read as plain arrays.

    `Box.catalog_columns` and `cl.box.joined_catalog` make one, and read no rows.

    Attributes
    ----------
    kind : str
        The kind of catalog, such as "halos".
    units : str
        The unit system of all its columns.
    rows : int
        The number of rows, in all its boxes together.
    layout : object
        The numbering of the rows. `layout.starts` has each box's first row, followed by `rows`.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> halos = box.catalog_columns("halos")
    >>> halos.read("Group_M_Crit200").shape == (halos.rows,)
    True
    """

    def __init__(
        self, readers: BoxReader | Sequence[BoxReader], kind: str, units: Units = "comoving"
    ) -> None:
        """Check the options, read each box's manifest and record a dependency on it.

        Reads no rows. Raises a MissingDataError if a box lacks this kind of catalog, and a
        BoxesDifferError if the boxes store different tables or only some of them are empty.
        """
        check_choice("kind of catalog", kind, CATALOG_KINDS)
        check_choice("units", units, UNIT_SYSTEMS)
        self._readers = boxes = [readers] if isinstance(readers, BoxReader) else readers
        self._reader, self.kind, self.units = boxes[0], kind, units
        self.product, tables, self._standard_fields, _ = CATALOG_KINDS[kind]
        product = self.product
        supply_together(boxes, product)
        is_slow = open_manifests(boxes, product)
        self._recording_readers = [box for box in boxes if box.recording]
        self._record_dependency(f"{product}/")
        stored_tables = common_value([tuple(box.table_manifest(product).tables) for box in boxes])
        self.table = next((table for table in tables if table in stored_tables), "")
        if not self.table:
            raise MissingDataError(
                f"{self._reader.label} has no {kind}. "
                f"Its stored Rockstar tables are: {listing(stored_tables)}."
            )
        self._open_tables(is_slow)
        # An empty catalog may store no fields, so empty and full ones cannot be read together.
        common_value([table_info.rows > 0 for table_info in self._stack.tables])
        self.layout, self.is_slow = self._stack.layout, self._stack.is_slow
        self.rows, self._frames = self.layout.rows, self._distinct_frames()
        self._stored_columns: dict[str, CatalogColumn] = {}
        self._linked_catalog: Catalog | None = None
        self._box_constants: dict[str, np.ndarray | None] = {}

    def _open_tables(self, is_slow: bool) -> None:
        """Open the boxes' tables as one, with the fields that they store now."""
        tables = [box.table_reader(self.product, self.table) for box in self._readers]
        self._stack = TableStack(tables, is_slow=is_slow)
        self._fields = self._stack.tables[0].fields

    def supply(self, fields: Iterable[str]) -> None:
        """Fetch stored fields in one go, if the lake has a source and lacks them.

        :meta private:
        """
        if self._reader.supplier:
            supply_together(self._readers, self.product, [f"{self.table}/{n}" for n in fields])
            manifests = (box.table_manifest(self.product) for box in self._readers)
            opened = zip(manifests, self._stack.tables, strict=True)
            if any(manifest.tables[self.table] is not table for manifest, table in opened):
                self._open_tables(self.is_slow)

    def _record_dependency(self, name: str) -> None:
        """Record that the result of each box depends on the input `name`."""
        for box in self._recording_readers:
            box.record_dependency(name)

    def field_names(self, fields: Fields = None) -> list[str]:
        """Return the names in `fields` or, if that is None, those of all the source's fields.

        `id` is always left out. An empty catalog that stores no fields has the standard ones.

        :meta private:
        """
        if fields is not None:
            return [name for name in field_list(fields) if name != ID]
        self._record_dependency(f"{self.product}/{self.table}/")
        return [name for name in self._known_fields() if name != ID]

    def _known_fields(self) -> list[str]:
        """Return the names of the first box's source's fields, or else the standard ones."""
        return list(self._stack.tables[0].source_fields or self._standard_fields)

    @property
    def frame(self) -> Frame:
        """The scale factor, h and code units that convert the values of the first box."""
        return self._reader.frame(self.product)

    def read(self, name: str, rows: RowSelection = ALL) -> np.ndarray:
        """Read one column.

        Parameters
        ----------
        name
            Any name that `cl.box.Catalog.column` takes.
        rows
            A slice of the rows, or an array of row numbers in any order. By default, all rows.

        Returns
        -------
        numpy.ndarray
            The values over (row, ...), in the catalog's unit system.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> halos = box.catalog_columns("halos")
        >>> halos.read("GroupPos[x]", np.array([2, 0])).shape
        (2,)
        """
        return self.column(name).read(rows)

    def column(self, name: str) -> CatalogColumn:
        """Open one column, without reading its rows.

        Parameters
        ----------
        name
            A stored field; a component, such as "SubhaloMassType[stars]"; a `Group*` field of a
            subhalo's host; a `Subhalo*` field of a halo's central; a parameter of the run; or one
            of "a", "h", "redshift", "id", "is_central", "is_target" and "contamination".

        Returns
        -------
        cl.box.CatalogColumn
            The column, with its unit and a function that reads it.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> subhalos = box.catalog_columns("subhalos")
        >>> subhalos.column("Group_M_Crit200").units
        'Msun/h'
        """
        column = self._stored_columns.get(name) or self._open_column(name)
        # Only stored columns are kept, since the others refer to this catalog. Such a cycle would
        # let the boxes' manifests pile up until Python's garbage collector ran.
        if isinstance(column.read, ScaledColumnReader):
            self._stored_columns[name] = column
        return column

    def stores(self, name: str) -> bool:
        """Return whether the lake has a field of the source already. Fetches nothing.

        :meta private:
        """
        return name in self._fields

    def preview(self, name: str) -> CatalogColumn:
        """Return a column from which to learn a field's shape and units, but not to read rows.

        A field that is not stored is taken to be as usual. One that is not standard is fetched if
        the lake has a source, and is otherwise taken to be a number.

        :meta private:
        """
        if name in self._fields or name in self._standard_fields:
            return self._stored_column(name, None)
        if self._reader.supplier or not self._stack.tables[0].is_left_out(name):
            return self.column(name)
        return CatalogColumn(name, lambda rows: np.empty(0))

    def detached_readers(self, names: Iterable[str]) -> dict[str, ScaledColumnReader]:
        """Return picklable readers, by name, for those of the columns that are stored fields.

        They can be used later without opening the catalog again.

        :meta private:
        """
        reads = {name: self.column(name).read for name in names}
        return {name: read for name, read in reads.items() if isinstance(read, ScaledColumnReader)}

    def box_constants(self, name: str) -> np.ndarray | None:
        """Return each box's value of a name that is the same for all rows of a box.

        Reads no rows.

        Parameters
        ----------
        name
            Any name of a column. Those that are constant are "a", "h", "redshift" and the run's
            parameters.

        Returns
        -------
        numpy.ndarray or None
            The value for each box, NaN where nothing gave it; or None if `name` is not constant.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> halos = box.catalog_columns("halos")
        >>> halos.box_constants("redshift"), halos.box_constants("GroupMass")
        (array([0.]), None)
        """
        if name not in self._box_constants:
            if name in ("a", "redshift"):
                a = np.array([box.a for box in self._readers])
                self._box_constants[name] = a if name == "a" else redshift_of(a)
            else:
                values = [run_constant(box, name) for box in self._readers]
                is_unknown = common_value([value is None for value in values])
                self._box_constants[name] = None if is_unknown else np.array(values, float)
        return self._box_constants[name]

    def _has_field(self, name: str) -> bool:
        """Return whether the catalog stores a field. An empty one has all the standard fields.

        Records a dependency on the field, whether or not it is there. Raises a NotIngestedError if
        only the source has it.
        """
        self.supply([name])
        self._record_dependency(f"{self.product}/{self.table}/{name}")
        if self._stack.has(name):
            return True
        if common_value([table.is_left_out(name) for table in self._stack.tables]):
            self._reader.check_ingested(self.product, self.table, name)
        return not self.rows and name in self._standard_fields

    def _open_column(self, name: str) -> CatalogColumn:
        """Return the column that `name` stands for, trying each possible meaning in turn.

        Those are a stored field, `id`, `is_central`, a Rockstar vector, a constant of the box, a
        field of the host or central, a component, and a Rockstar field in another letter case.
        Raises a MissingDataError for a standard field that is not stored, and a UsageError for an
        unknown name.
        """
        if self._has_field(name):
            return self._stored_column(name, None)
        if name == "SubhaloGrNr" and self._has_field("SubhaloGroupNr"):  # as Gadget-4 spells it
            return self.column("SubhaloGroupNr")
        if name == ID:
            return CatalogColumn(ID, self._rows_within_box, long_name="row in the source's catalog")
        if name == "is_central" and self.kind in ("subhalos", "rockstar", "rockstar_hlist"):
            return CatalogColumn(name, self._is_central, long_name="is no satellite of another")
        if name in (IS_TARGET, CONTAMINATION) and self.kind in _LINKS:
            return self._zoom_column(name)
        if self.product == "rockstar" and name in ROCKSTAR_VECTORS:
            return stack_components(name, [self.column(axis) for axis in ROCKSTAR_VECTORS[name]])
        if (constants := self.box_constants(name)) is not None:
            return CatalogColumn(name, lambda rows: self.layout.expand_to_rows(constants, rows))
        if self.kind in _LINKS:
            linked_kind, _ = _LINKS[self.kind]
            if self.kind == "subhalos" and band_units(name):
                star_counts = self.column("SubhaloLenType[stars]").read
                return photometry_column(name, self._readers, self.layout, star_counts)
            if name.partition("[")[0] in CATALOG_KINDS[linked_kind].fields or band_units(name):
                return self._linked_column(name)
        if split := split_component(name):
            return self._component_column(*split)
        available = self._known_fields()
        if self.product == "rockstar":  # its versions disagree on letter case, and results rename
            for spelling in available:
                if saved_name(spelling).lower() == saved_name(name).lower():
                    return self.column(spelling)
        if name in self._standard_fields or name == "is_central":
            raise MissingDataError(f"{self._reader.label}: the {self.table} table has no {name}.")
        raise UsageError(
            unknown_name(
                f"field of {self.kind}",
                name,
                [*available, *known_parameters(self._reader.run.suite)],
            )
        )

    def _component_column(self, field: str, component: str) -> CatalogColumn:
        """Return the column of one component of a field. Raise a UsageError if it is unknown."""
        whole, is_own = self.column(field), self._has_field(field)
        if is_own and field not in self._fields and could_have_component(field, component):
            # Without rows, nothing shows which elements the run's other catalogs have.
            return self._stored_column(field, 0)
        try:
            return component_column(
                whole, component, partial(self._stored_column, field) if is_own else None
            )
        except UsageError as error:
            raise UsageError(f"{self._reader.label}: {error}") from None

    def check_subfind_was_run(self) -> None:
        """Raise a MissingDataError if this is a table of subhalos, but Subfind was never run.

        FoF alone leaves that table empty, although the box may be full of galaxies.

        :meta private:
        """
        if self.kind != "subhalos" or self.rows:
            return
        for box in self._readers:
            if is_fof_only(box.table_manifest(self.product)):
                raise MissingDataError(
                    f"{box.label} has a catalog of FoF groups alone, so its subhalos are unknown. "
                    'Use the fields of "halos", or ingest a catalog on which Subfind was run.'
                )

    def _distinct_frames(self) -> tuple[list[Frame], list[int]]:
        """Return the boxes' distinct frames (a, h and code units), and the index of each box's."""
        if self.units == "physical":
            frames = [box.frame(self.product) for box in self._readers]
        else:  # h is then unused, and leaving it out lets the runs of a set share a frame
            frames = [
                Frame(box.a, 1.0, box.table_manifest(self.product).header.unit_ratios)
                for box in self._readers
            ]
        index_of_frame: dict[Frame, int] = {}
        indexes = []
        for frame in frames:
            indexes.append(index_of_frame.setdefault(frame, len(index_of_frame)))
        return list(index_of_frame), indexes

    def _scale(self, name: str, dtype: np.dtype | str) -> float | np.ndarray:
        """Return the factor that converts a stored field's units: one for each box if they vary.

        Raises a MissingDataError if physical units need an h that a box lacks.
        """
        frames, indexes = self._frames
        scales = [halo_quantity(name).scale(self.units, frame) for frame in frames]
        for index, scale in enumerate(scales):
            if math.isnan(scale):
                box = self._readers[indexes.index(index)]
                raise MissingDataError(
                    f"{box.label}: {name} in physical units needs h, which none of its files "
                    'gives. Ingest again with --parameters, or pass units="comoving".'
                )
        if scales.count(scales[0]) == len(scales):
            return scales[0]
        types = [apply_scale(np.empty(0, dtype), scale).dtype for scale in scales]
        common_value([types[index] for index in indexes])  # raises unless the boxes share a dtype
        return np.array(scales)[indexes]

    def _units_of(self, name: str) -> str:
        """Return the label of a stored field's unit. Only code units can vary from box to box.

        Raises a BoxesDifferError if they do.
        """
        frames, indexes = self._frames
        quantity = halo_quantity(name)
        if self.units != "code":
            return quantity.label(self.units, frames[0])
        labels = [quantity.label(self.units, frame) for frame in frames]
        return common_value([labels[index] for index in indexes])

    def _stored_column(self, name: str, component: int | None) -> CatalogColumn:
        """Return the column of a stored field, or of the component with the given index.

        Its values are converted to the catalog's units. For a standard field that an empty catalog
        does not store, the column has no rows.
        """
        long_name = HALO_FIELDS[name].description if name in HALO_FIELDS else name
        units = self._units_of(name)
        if name not in self._fields:
            standard = self._standard_fields[name]
            shape = (standard.width,) if component is None and standard.width > 1 else ()
            empty = np.empty((0, *shape), standard.dtype)
            empty = apply_scale(empty, np.max(self._scale(name, standard.dtype)))
            return CatalogColumn(name, lambda rows: empty, shape, units, long_name)
        stack = self._stack
        reader = stack.field(name, component)
        read = ScaledColumnReader(
            reader, self._scale(name, reader.dtype), id_converter(name, self.units)
        )

        def bounds() -> np.ndarray | None:
            """Return the least and greatest value of each chunk in the chosen units, or None."""
            extremes = None if read.convert_ids else stack.bounds(name, component or 0)
            return (
                None
                if extremes is None
                else read.converted(extremes, stack.layout.expand_to_chunks)
            )

        return CatalogColumn(name, read, reader.row_shape, units, long_name, bounds)

    def row_numbers(self, rows: RowSelection) -> np.ndarray:
        """Return a choice of rows as an array of row numbers.

        Reads no data.

        Parameters
        ----------
        rows
            A slice of the rows, or any other choice of rows that `cl.box.Catalog.read` takes.

        Returns
        -------
        numpy.ndarray
            The number of each row, counted through all the boxes.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> halos = box.catalog_columns("halos")
        >>> halos.row_numbers(slice(1, 4))
        array([1, 2, 3])
        """
        return self.layout.row_numbers(rows)

    def _rows_within_box(self, rows: RowSelection) -> np.ndarray:
        """Return the number of each row within its own box."""
        return self.row_numbers(rows) - self.layout.expand_to_rows(self.layout.starts[:-1], rows)

    def rows_of_ids(self, ids: Iterable[int] | np.ndarray) -> np.ndarray:
        """Return the row of each ID in the catalog of one box.

        A Subfind ID is its own row, and a Rockstar ID is looked up in the `id` column. Raises a
        MissingDataError if an ID is not there, and a UsageError unless the IDs are integers.

        :meta private:
        """
        id_array = np.asarray(ids)
        if id_array.size and id_array.dtype.kind not in "iu":
            raise UsageError(f"IDs are whole numbers, not {listing(id_array.ravel(), 3)}.")
        rows = id_array = id_array.astype(np.int64)
        absent = (id_array < 0) | (id_array >= self.rows)
        if self.product == "rockstar" and self.rows:
            stored_ids = self.read(ID)
            order = np.argsort(stored_ids)
            rows = order[stored_ids.searchsorted(id_array, sorter=order).clip(max=self.rows - 1)]
            absent = stored_ids[rows] != id_array
        if absent.any():
            raise MissingDataError(
                f"{self._reader.label} has {self.rows:,} {self.kind}, and none with ID "
                f"{listing(id_array[absent])}."
            )
        return rows

    def linked_ids(self, rows: RowSelection) -> np.ndarray:
        """Read the ID of each halo's central or of each subhalo's host, or NO_ID if it has none.

        :meta private:
        """
        return as_signed(self.read(_LINKS[self.kind][1], rows)).astype(int)

    def linked_catalog(self) -> "Catalog":
        """Return the subhalos of the same boxes if this catalog has halos, and the reverse.

        :meta private:
        """
        if self._linked_catalog is None:
            self._linked_catalog = Catalog(self._readers, _LINKS[self.kind][0], self.units)
        return self._linked_catalog

    def _linked_rows(self, linked: "Catalog", links: np.ndarray, rows: RowSelection) -> np.ndarray:
        """Return the rows of the `linked` catalog that have the IDs `links`.

        IDs count from 0 in each box, so `rows`, from which they were read, tell the box of each.
        Raises a SourceError if an ID is outside its box's catalog.
        """
        starts = linked.layout.starts
        lengths = self.layout.expand_to_rows(np.diff(starts), rows)
        outside = (links < 0) | (links >= lengths)
        if outside.any():
            first = outside.argmax()
            box_of_row = self.layout.expand_to_rows(np.arange(len(self._readers)), rows)
            box = self._readers[box_of_row[first]]
            raise SourceError(
                f"{box.label}: a {_LINKS[self.kind][1]} is {links[first]:,}, but its catalog "
                f"has {lengths[first]:,} {linked.kind}."
            )
        return links + self.layout.expand_to_rows(starts[:-1], rows)

    def _is_central(self, rows: RowSelection) -> np.ndarray:
        """Return whether each subhalo is its group's first, or each Rockstar halo has no host."""
        if self.product == "rockstar":
            return self.read("pid", rows) == NO_ID
        hosts = self.linked_catalog()
        centrals = hosts.linked_ids(self._linked_rows(hosts, self.linked_ids(rows), rows))
        return centrals == self._rows_within_box(rows)

    def zoom_labels(self) -> list[str]:
        """Return the labels of those of the catalog's boxes that are zooms.

        :meta private:
        """
        is_subfind = self.kind in _LINKS  # only then is its manifest at hand
        return [box.label for box in self._readers if box.is_zoom(ask_catalog=is_subfind)]

    def _zoom_column(self, name: str) -> CatalogColumn:
        """Return the column `contamination`, or `is_target`, which a subhalo has from its host.

        Only a zoom has a target, so `is_target` raises a UsageError for any other box with halos.
        """
        if name == CONTAMINATION:
            return contamination_column(self.column, self.kind)
        self._record_dependency(ZOOM)
        if self.rows and (other := next((b for b in self._readers if not b.is_zoom()), None)):
            raise UsageError(
                f"{other.label} has no target halo, since nothing shows it to be a zoom. Choose "
                'halos by their fields, as with top=1, by="Group_M_Crit200".'
            )
        if self.kind == "subhalos":
            return self._linked_column(name)
        return target_column(self.column, self.layout)

    def _linked_column(self, name: str) -> CatalogColumn:
        """Return a column that gives each subhalo its host's field, or each halo its central's."""
        linked = self.linked_catalog()
        column = linked.column(name)
        linked.check_subfind_was_run()

        def read_hosts(rows: RowSelection) -> np.ndarray:
            """Read the field of the host halo of each subhalo at `rows`."""
            return column.read(self._linked_rows(linked, self.linked_ids(rows), rows))

        def read_centrals(rows: RowSelection) -> np.ndarray:
            """Read the field of each halo's central, with NaN or NO_ID for halos that have none."""
            links = self.linked_ids(rows)
            present = links != NO_ID
            linked_rows = self._linked_rows(linked, links[present], self.row_numbers(rows)[present])
            return with_gaps(column.read(linked_rows), present)

        read = read_centrals if self.kind == "halos" else read_hosts
        relation = "central" if self.kind == "halos" else "host"
        long_name = f"{relation}'s {column.long_name}"
        return CatalogColumn(
            column.name, read, column.row_shape, column.units, long_name, component=column.component
        )

    def read_dataset(self, fields: Fields, rows: RowSelection) -> "xr.Dataset":
        """Read some fields and rows of one box's catalog into a Dataset over `row`.

        It has the coordinate `id`, and attributes that identify the box. Raises a ResourceError if
        the values would not fit in the memory budget.

        :meta private:
        """
        import xarray as xr  # ingestion uses this module, and is spared the import

        variables, reader = {}, self._reader
        coords: dict[str, Any] = {ID: (ROW, self.read(ID, rows))}
        names = self.field_names(fields)
        self.supply(name.partition("[")[0] for name in names)
        value_count = len(coords[ID][1]) * sum(math.prod(self.column(n).row_shape) for n in names)
        advice = "Ask for fewer fields or rows."
        memory.check(
            _MIN_VALUE_BYTES * value_count, f"Reading {self.kind} of {reader.label}", advice
        )
        for name, label in column_labels({name: self.column(name) for name in names}).items():
            variables[name] = xr.Variable(label.dims, self.read(name, rows), label.attrs)
            coords |= {
                dim: (dim, names, {}, text_encoding()) for dim, names in label.coords.items()
            }
        h = run_constant(reader, "h")
        box_values = reader.run.name, reader.snapshot, reader.a, h, reader.size
        attrs = {"kind": self.kind, "suite": reader.run.suite, "volume": reader.run.volume}
        return xr.Dataset(variables, coords, attrs | dict(zip(BOX_ATTRS, box_values, strict=True)))
