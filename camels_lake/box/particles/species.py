"""Open the fields of one species of particles, as plain arrays in a chosen unit system."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from camels_lake.box.derived_fields import BUILT_IN_FIELDS
from camels_lake.box.field_names import BOX_ATTRS, ID_FIELDS, Fields, field_list, split_product
from camels_lake.box.particles.derivation import counts_as_zero, derive_field, element_field
from camels_lake.box.particles.fields import (
    ParticleField,
    evaluate_fields,
    leaf_fields,
    read_fields,
)
from camels_lake.box.particles.membership import catalog_with_field, halo_field
from camels_lake.box.particles.tracers import PARENT_TYPES, tracer_field
from camels_lake.box.reader import ABUNDANCES, BoxReader
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    MissingDataError,
    NotIngestedError,
    UsageError,
    check_choice,
    unknown_name,
)
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.codes import ELEMENTS, CodeFormula, is_signed_32_bit_id
from camels_lake.schema.fields import (
    COMMON_FIELDS,
    FIELDS,
    PARTICLE_TYPES,
    SPECIES,
    SPELLINGS,
    UNIT_SYSTEMS,
    WIND_MARKER,
    Quantity,
    Units,
    apply_scale,
    description_of,
    dimensions_of,
    unit_conflict,
)
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.products import SNAPSHOT
from camels_lake.store.manifest import (
    BLOCK_ROWS,
    CELL_OFFSETS,
    SOURCE_ROW,
    CellIndex,
    ParticleTable,
)

if TYPE_CHECKING:
    import xarray as xr
_MAX_BLOCKS_AHEAD = 4

T = TypeVar("T")

_COMPONENT = re.compile(r"(?P<name>.+)\[(?P<index>\d+)\]")
_ELEMENT = re.compile(r"(?P<name>.+)\[(?P<element>[A-Za-z]+)\]")


def _identity(values: Any) -> Any:
    """Return the values unchanged."""
    return values


def _multiply(first: Any, *others: Any) -> Any:
    """Return the product of arrays as a new float64 array."""
    product = first.astype(np.float64)
    for factor in others:
        product *= factor
    return product


class Particles:
    """The particles of one species in one box, to be read as plain arrays.

    `Box.species` makes one, and reads no particles. Rows are those of the stored table, which is
    sorted into slabs along x. Stars and winds share a table: `species_rows` picks out the rows of
    the species, and `block_reader` does so by itself.

    Attributes
    ----------
    name : str
        The species, such as "gas".
    particle_type : str
        Its particle type, such as "PartType0".
    stored_rows : int
        The length of the stored table.
    header : Header
        The snapshot's header, as in `Box.header`.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> dm = box.species("dm")
    >>> dm.particle_type, dm.stored_rows
    ('PartType1', 110592)
    """

    def __init__(self, reader: BoxReader, species: str) -> None:
        """Read the snapshot's manifest, and find the table of a species or a particle type.

        Raises a UsageError for an unknown name, and a MissingDataError if no snapshot was ingested.
        A species that the box lacks has no rows, and its `table` is None.
        """
        if species not in PARTICLE_TYPES:
            check_choice("species", species, SPECIES)
        self._reader = reader
        self._species = species
        self.particle_type = SPECIES.get(species, species)
        self.header = reader.header
        self.stored_rows = self.table.rows if self.table else 0
        self.name = next((key for key, kind in SPECIES.items() if species in (key, kind)), species)
        self._source_fields = self.table.source_fields if self.table else []
        self._fields: dict[tuple[str, Units], ParticleField] = {}

    @property
    def table(self) -> ParticleTable | None:
        """The description of the stored table, which a fetch may extend; None without particles.

        :meta private:
        """
        return self._reader.manifest.tables.get(self.particle_type)

    @property
    def slab_offsets(self) -> list[int]:
        """The first stored row of each x slab, followed by the number of rows."""
        cells = self.cell_index
        return cells.slab_offsets if cells else [0, 0]

    @property
    def cell_index(self) -> CellIndex | None:
        """The spatial index, or None if there are no particles or the source has no positions.

        Raises a NotIngestedError if the positions were not ingested.

        :meta private:
        """
        if self.table and self.table.has_positions and not self.table.cells:
            self._stored_field("Coordinates")
        return self.table.cells if self.table else None

    @property
    def label(self) -> str:
        """The box's name in messages."""
        return self._reader.label

    def cell_starts(self) -> np.ndarray:
        """Read the spatial index: the first stored row of each cell of a regular grid.

        Returns
        -------
        numpy.ndarray
            The row numbers, over the cells' (x, y, z). Without positions there is a single cell.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> dm = box.species("dm")
        >>> dm.cell_starts().ndim
        3
        """
        if not (cells := self.cell_index):
            return np.zeros((1, 1, 1), np.int64)
        shape = cells.shape
        starts = self._reader.particle_column(self.particle_type, CELL_OFFSETS).read(
            0, math.prod(shape)
        )
        return starts.astype(np.int64).reshape(shape)

    @property
    def mass_sums(self) -> tuple[float, float]:
        """The sums of m and of m^2 over the stored table, with the masses m in Msun/h.

        They come from the lake's index. Raises a MissingDataError if the masses were not ingested.
        """
        name = self._stored_name("Masses")
        self._reader.record_dependency(f"{self.particle_type}/{name}")
        if self.table and self.table.has_positions and name in self._source_fields:
            self._stored_field(name)
        stored, number = self._reader.snapshot_product, PARTICLE_TYPES.index(self.particle_type)
        return stored.mass[number], stored.squared_mass[number]

    @property
    def table_mass(self) -> float:
        """The mass that the header gives all these particles, in code units; 0 if masses vary."""
        has_own_masses = self._stored_name("Masses") in self._source_fields
        return (
            0.0
            if has_own_masses
            else self.header.mass_table[PARTICLE_TYPES.index(self.particle_type)]
        )

    @property
    def is_matter(self) -> bool:
        """Whether the box has particles of this type, and they have positions and masses.

        Type 3 is massless tracers in CAMELS, but has mass in a zoom simulation.
        """
        if self.table is None or self.particle_type != SPECIES["tracers"]:
            return self.table is not None
        self._reader.record_dependency(f"{self.particle_type}/Coordinates")
        self._reader.record_dependency(f"{self.particle_type}/Masses")
        fields = self.table.source_fields
        return "Coordinates" in fields and ("Masses" in fields or self.table_mass > 0)

    @property
    def are_tracers(self) -> bool:
        """Whether these particles are tracers, which have no mass or position of their own.

        :meta private:
        """
        return self.particle_type == SPECIES["tracers"] and not self.is_matter

    @property
    def marks_star_formation(self) -> bool:
        """False if the simulation code stores no rates, so that no cell counts as star-forming.

        :meta private:
        """
        return not counts_as_zero(self, "StarFormationRate")

    def source_has(self, name: str) -> bool:
        """Return whether the source stores a field of this name, whether or not it was ingested.

        :meta private:
        """
        self._reader.record_dependency(f"{self.particle_type}/{name}")
        return name in self._source_fields

    def parent_types(self) -> list["Particles"]:
        """Return the particle types that may carry these tracers, or [] if these are not tracers.

        They are those of gas, stars and black holes that the box has, or gas alone if it has none.

        :meta private:
        """
        if not self.are_tracers:
            return []
        present = [name for name in PARENT_TYPES if name in self._reader.manifest.tables]
        return [Particles(self._reader, name) for name in present or PARENT_TYPES[:1]]

    def _stored_name(self, name: str) -> str:
        """Return the source's own name for a field, such as SWIFT's `Densities` for `Density`."""
        return self._reader.code.stored_name(name, self._source_fields)

    def quantity(self, name: str) -> Quantity:
        """Return the rule that converts a field's values from code units, for this simulation code.

        :meta private:
        """
        stored = self._stored_name(name)
        attributes = self.table.attributes.get(stored, {}) if self.table else {}
        return self._reader.code.quantity(stored, attributes, self.header.frame)

    def _field_names(self, fields: Fields = None) -> list[str]:
        """Return the names in `fields` or, if that is None, those of all ingested fields.

        `source_row` is left out. "All" includes `Masses` if only the header gives them.
        """
        if fields is not None:
            return [name for name in field_list(fields) if name != SOURCE_ROW]
        self._reader.record_dependency(f"{self.particle_type}/")
        has_mass = not self.are_tracers
        if self.table is None:
            manifest = self._reader.manifest
            ingested = manifest.fields | {"Masses"}
            if self._reader.supplier:
                ingested.update(*(table.source_fields for table in manifest.tables.values()))
            return [name for name in COMMON_FIELDS if name in ingested] if has_mass else []
        implied = ["Masses"] if has_mass and self.table_mass else []
        return self.table.fields + implied

    @fill_docstring
    def field(self, name: str, units: Units, needed_for: tuple[str, ...] = ()) -> ParticleField:
        """Open a stored or derived field, or one component of it.

        Reads no particles.

        Parameters
        ----------
        name
            The name of the field, such as "Masses", "Temperature", "Velocities[2]" or
            "GFM_Metals[Fe]".
        {particles.UNITS}
        needed_for
            The names of the fields or maps that need this one, outermost first, for error messages.

        Returns
        -------
        cl.box.ParticleField
            The field, ready to be read.

        Raises
        ------
        MissingDataError
            If the field, or an input of it, is not in the source or was not ingested.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> gas = box.species("gas")
        >>> gas.field("Masses", "physical").attrs["units"]
        'Msun'
        """
        check_choice("units", units, UNIT_SYSTEMS)
        if (name, units) not in self._fields:
            self._fields[name, units] = self._open_field(name, units, needed_for)
        return self._fields[name, units]

    @fill_docstring
    def field_product(
        self, expression: str, needed_for: tuple[str, ...] = (), units: Units = "comoving"
    ) -> ParticleField:
        """Open a product of fields that each have one number for each particle.

        Reads no particles.

        Parameters
        ----------
        expression
            One name, or several joined by `*`, such as "Masses*Velocities[2]".
        needed_for
            The names of the fields or maps that need this one, outermost first, for error messages.
        {particles.UNITS}

        Returns
        -------
        cl.box.ParticleField
            The product, ready to be read. A product of several fields is in float64.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> gas = box.species("gas")
        >>> gas.field_product("Masses*Temperature").attrs["units"]
        '(Msun/h) (K)'
        """
        if not isinstance(expression, str):
            raise UsageError(f"Expected a field or a product of fields, not {expression!r}.")
        factors = {
            name: self.field(name, self._reader.code.input_units(name, units), needed_for)
            for name in split_product(expression)
        }
        for name, factor in factors.items():
            if name == SOURCE_ROW:
                raise UsageError(f"{name} labels particles, and is not a field to sum.")
            if factor.row_shape:
                raise UsageError(f"{name} has several components. Choose one, as in {name}[0].")
        inputs = [factors[name] for name in split_product(expression)]
        if len(inputs) == 1:
            return inputs[0]
        labels = [item.attrs["units"] for item in inputs if item.attrs["units"] != "1"] or ["1"]
        label = labels[0] if len(labels) == 1 else " ".join(f"({unit})" for unit in labels)
        return ParticleField.computed(_multiply, inputs, {"units": label})

    def _open_field(self, name: str, units: Units, needed_for: tuple[str, ...]) -> ParticleField:
        """Open `name` in `units`: a component, a stored or derived field, or a `_joined_field`.

        A field of the source takes precedence over a formula, even if it was not ingested. The
        exception is one that its code is known to store wrongly. A user's derived field keeps its
        own unit.
        """
        code = self._reader.code
        if (stored_name := self._stored_name(name)) != name:
            self._reader.record_dependency(f"{self.particle_type}/{name}")
            stored = self.field(stored_name, units, (*needed_for, name))
            return self._without_negatives(stored_name, stored) if units == "code" else stored
        if (match := _ELEMENT.fullmatch(name)) and code.common_name(match["name"]) in ELEMENTS:
            return element_field(self, match["name"], match["element"], units, needed_for)
        if formula := self._code_formula(name, units):
            if units != "comoving":
                return self.field(name, "comoving", needed_for)  # abundances have no unit
            return self._convert_units(
                name, derive_field(self, name, needed_for, formula), units, units
            )
        is_stored = self.table is not None and name in self.table.columns
        if not is_stored and (match := _COMPONENT.fullmatch(name)):
            vector, index = self.field(match["name"], units, needed_for), int(match["index"])
            if len(vector.row_shape) != 1 or index >= vector.row_shape[0]:
                raise UsageError(f"There is no {name}: its rows have shape {vector.row_shape}.")
            return ParticleField.computed(lambda values: values[:, index], [vector], vector.attrs)
        is_users = name in self._reader.user_fields
        # The source's column wins even if it was left out, so values never depend on ingestion.
        in_source = is_stored or (self.table is not None and name in self.table.source_fields)
        is_derived = not in_source and (is_users or name in BUILT_IN_FIELDS or name in SPELLINGS)
        is_known = in_source or is_derived or name == SOURCE_ROW or name in FIELDS
        if not is_known and (joined := self._joined_field(name, units)):
            return joined
        # A field is opened once in its native unit system, and the other systems scale that.
        native_units: Units = "comoving" if is_derived else "code"
        if units != native_units:
            native = self._without_negatives(name, self.field(name, native_units, needed_for))
        elif is_derived:
            native = derive_field(self, name, needed_for)
        else:
            native = self._stored_field(name, needed_for)
        if name == SOURCE_ROW or (is_users and not is_stored):
            return native
        return self._convert_units(name, native, native_units, units)

    def _code_formula(self, name: str, units: Units) -> CodeFormula | None:
        """Return the formula that this simulation code needs for a field, or None if it needs none.

        A stored field is not corrected in code units, or if the query asks for stored abundances.
        """
        formula = self._reader.code.formula(name, self._source_fields)
        if formula is None or name not in self._source_fields:
            return formula
        if units == "code":
            return None
        self._reader.record_dependency(ABUNDANCES)
        return None if self._reader.stored_abundances else formula

    def _without_negatives(self, name: str, field: ParticleField) -> ParticleField:
        """Return a stored field, with 0 for negative values if its code gives those another use."""
        convention = self._reader.code.fields.get(name)
        if convention is None or not convention.negative_is_zero:
            return field
        return ParticleField.computed(lambda values: np.maximum(values, 0), [field], field.attrs)

    def _joined_field(self, name: str, units: Units) -> ParticleField | None:
        """Return a field of each particle's halo, subhalo or parent; None if `name` is not one."""
        # The result would change if a field of this name were stored, or the user defined one.
        self._reader.record_dependency(f"{self.particle_type}/{name}")
        self._reader.derived_field(name)
        if parents := self.parent_types():
            return tracer_field(self, parents, name, units)
        if catalog_with_field(name):
            return halo_field(self._reader, self.particle_type, name, units)
        return None

    def _convert_units(
        self, name: str, native: ParticleField, native_units: Units, units: Units
    ) -> ParticleField:
        """Return the field `native` converted from `native_units` to `units`, and labelled."""
        quantity, frame = self.quantity(name), self.header.frame
        scale = quantity.scale(units, frame) / quantity.scale(native_units, frame)
        attrs = native.attrs | {"units": quantity.label(units, frame)}
        if scale != 1:
            return ParticleField.computed(
                lambda values: apply_scale(values, scale), [native], attrs
            )
        if units == native_units:
            return replace(native, attrs=attrs)
        # With `native` as its input, a block that needs both fields reads the column once.
        return ParticleField.computed(_identity, [native], attrs)

    def _stored_field(self, name: str, needed_for: tuple[str, ...] = ()) -> ParticleField:
        """Return a field in code units, from a stored column or the header's table of masses.

        A species without particles gets an empty field. Records a dependency, and raises the error
        from `_missing_field_error` if the field is not available.
        """
        # This is recorded first, since a result may depend on the field's absence too.
        self._reader.record_dependency(f"{self.particle_type}/{name}")
        description = description_of(self._reader.code.common_name(name))
        attrs = {"long_name": "row in the source" if name == SOURCE_ROW else description}
        if self.table and name in self.table.columns:
            reader = self._reader.particle_column(self.particle_type, name)
            if conflict := unit_conflict(name, self.table.attributes.get(name, {})):
                attrs["unit_conflict"] = conflict
            dtype = np.dtype(reader.column.dtype)
            stored = ParticleField(reader.read, dtype, reader.column.shape[1:], attrs)
            if is_signed_32_bit_id(name, dtype):
                return ParticleField.computed(lambda ids: ids.view(np.uint32), [stored], attrs)
            return stored
        if name == "Masses" and self.table and self.table_mass:
            mass = self.table_mass
            return ParticleField.generated(lambda start, stop: mass, np.dtype(float), (), attrs)
        if self.table is None and (empty := self._empty_column(name)) is not None:
            return ParticleField.generated(
                lambda start, stop: empty, empty.dtype, empty.shape[1:], attrs
            )
        raise self._missing_field_error(name, needed_for)

    def _empty_column(self, name: str) -> np.ndarray | None:
        """Return a field's values for a species without particles, or None for an unknown field.

        The array has no rows, and the dtype and components that the field has in other species.
        """
        for table in self._reader.manifest.tables.values():
            if column := table.columns.get(name):
                return np.empty((0, *column.shape[1:]), column.dtype)
        if known := FIELDS.get(self._reader.code.common_name(name)):
            return np.empty((0, known.width) if known.width > 1 else 0, known.dtype)
        return None

    def _missing_field_error(self, name: str, needed_for: tuple[str, ...] = ()) -> Exception:
        """Return the error that says why a field is not available, and how to get it."""
        purpose = f"{needed_for[0]} needs {name}, but " if needed_for else ""
        context = f"{self._reader.label}: {purpose}"
        if self.table and name in self.table.source_fields:
            # The advice must name a field or map that the command line knows, not a user's own.
            to_ingest = next(
                (needer for needer in needed_for if needer in FIELDS | MAP_FIELDS), name
            )
            return NotIngestedError(
                f"{context}{name} of {self.name} was not ingested. "
                f"Add it with `camels-lake ingest SOURCE LAKE --fields {shlex.quote(to_ingest)}`."
            )
        if self.table and name == SOURCE_ROW:  # no field of this type was ingested
            return self._missing_field_error(self.table.source_fields[0])
        if self.table and name in FIELDS:
            return MissingDataError(f"{context}the source has no {name} for {self.name}.")
        derived = [*BUILT_IN_FIELDS, *self._reader.user_fields, *ID_FIELDS.values()]
        served = sorted(self._reader.code.served_names(self._source_fields))
        choices = [*served, *derived] if self.table else FIELDS
        return UsageError(context + unknown_name(f"field of {self.name}", name, choices))

    @cached_property
    def _wind_marker(self) -> ParticleField | None:
        """The field that tells stars from winds: the scale factor of birth, at most 0 for a wind.

        It is None for other species, and if the table has no winds.
        """
        if self._species not in ("stars", "wind") or self.table is None:
            return None
        self._reader.record_dependency(f"{self.particle_type}/{WIND_MARKER}")
        if self.table.has_uncounted_winds:
            self._stored_field(WIND_MARKER)
        return self._stored_field(WIND_MARKER) if any(self.table.wind_rows) else None

    def species_rows(self, start: int, stop: int) -> np.ndarray | slice:
        """Return an index that picks this species out of a range of stored rows.

        Only stars and winds need it, since they share a table, and only for them is data read.

        Parameters
        ----------
        start, stop
            The first row, and the row after the last.

        Returns
        -------
        numpy.ndarray or slice
            A boolean mask, or a slice that takes all rows, for the values of that range.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> stars = box.species("stars")
        >>> masses = stars.field("Masses", "comoving").read(0, stars.stored_rows)
        >>> len(masses[stars.species_rows(0, stars.stored_rows)]) == box.count("stars")
        True
        """
        mask = self.species_mask
        return mask.read(start, stop) if mask else slice(None)

    @property
    def species_mask(self) -> ParticleField | None:
        """A boolean field that marks this species' rows, or None if all of them belong to it.

        :meta private:
        """
        marker, is_wind = self._wind_marker, self._species == "wind"
        if marker is None:
            no_rows = ParticleField.generated(lambda start, stop: False, np.dtype(bool), (), {})
            return no_rows if is_wind else None
        return ParticleField.computed(lambda birth_a: (birth_a <= 0) == is_wind, [marker], {})

    def block_ranges(self) -> list[tuple[int, int, int]]:
        """Divide the stored table into blocks of about a million rows.

        Reads no particles.

        Returns
        -------
        list of (int, int, int)
            For each block: its first row, the row after its last, and how many of its rows are of
            this species. There is always at least one block.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.species("dm").block_ranges()
        [(0, 110592, 110592)]
        """
        blocks = []
        for number, start in enumerate(range(0, max(1, self.stored_rows), BLOCK_ROWS)):
            stop = min(start + BLOCK_ROWS, self.stored_rows)
            winds = self.table.wind_rows[number] if self.table and self._wind_marker else 0
            blocks.append((start, stop, winds if self._species == "wind" else stop - start - winds))
        return blocks

    def block_reader(
        self, fields: Sequence[ParticleField], finish: Callable[..., T]
    ) -> Callable[[int, int], LazyBlock[T]]:
        """Return a function that prepares a range of stored rows for the CPU or a GPU.

        Nothing is read until a block is used. The columns are then decoded on the CPU, and derived
        fields and `finish` are computed on whichever device uses the block.

        Parameters
        ----------
        fields
            The fields to read, from `cl.box.Particles.field`.
        finish
            A function that takes each field's values, for the rows of this species only, and
            returns the block's contents. On a GPU it receives CuPy arrays.

        Returns
        -------
        callable
            A function of (start, stop) that returns a block, whose `read_on_host()` reads it.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> dm = box.species("dm")
        >>> block_at = dm.block_reader([dm.field("Velocities", "comoving")], np.shape)
        >>> block_at(0, 100).read_on_host()
        (100, 3)
        """
        mask = self.species_mask
        all_fields = [*fields, mask] if mask else fields
        leaves = leaf_fields(all_fields)

        def load(start: int, stop: int, empty: Callable[..., Any]) -> list[Any]:
            """Read a range of rows of each input-free field, into arrays that `empty` allocates."""
            return [leaf.make(start, stop, empty) for leaf in leaves]

        def make(columns: list[Any]) -> T:
            """Derive the fields from their leaves, drop other species, and call `finish`."""
            values = evaluate_fields(all_fields, dict(zip(leaves, columns, strict=True)))
            if mask is None:
                return finish(*values)
            *arrays, is_of_species = values
            return finish(*(array[is_of_species] for array in arrays))

        return lambda start, stop: LazyBlock(partial(load, start, stop), make)

    def as_dataset(self, fields: dict[str, ParticleField], arrays: dict[str, Any]) -> "xr.Dataset":
        """Return the values of fields, NumPy or Dask arrays, as a Dataset over `particle`.

        :meta private:
        """
        import xarray as xr  # ingestion uses this module, and is spared the import

        variables = {
            name: xr.Variable(dimensions_of(name, field.row_shape), arrays[name], field.attrs)
            for name, field in fields.items()
        }
        run, frame = self._reader.run, self.header.frame
        attrs = {"species": self._species, "suite": run.suite, "volume": run.volume}
        box_values = run.name, self._reader.snapshot, frame.a, frame.h, self.header.size
        box_attrs = dict(zip(BOX_ATTRS, box_values, strict=True))
        coords = {SOURCE_ROW: variables.pop(SOURCE_ROW)}
        return xr.Dataset(variables, coords, attrs | box_attrs)

    def open_fields(self, fields: Fields, units: Units) -> dict[str, ParticleField]:
        """Open the named fields (by default all that were ingested) and `source_row`, by name.

        :meta private:
        """
        names = [*self._field_names(fields), SOURCE_ROW]
        if self._reader.supplier:  # One fetch of them all saves requests.
            stored = map(self._stored_name, names)
            self._reader.supply(SNAPSHOT, [f"{self.particle_type}/{name}" for name in stored])
        return {name: self.field(name, units) for name in names}

    def read_blocks(self, fields: dict[str, ParticleField]) -> Iterator["xr.Dataset"]:
        """Return an iterator over a Dataset for each block, which reads the next few meanwhile.

        Few functions use `source_row`, so it is decoded on demand, except for stars and winds.

        :meta private:
        """
        from camels_lake.box.particles.lazy_rows import lazy_rows

        retain_freed_blocks()
        ahead = min(cores() + 1, _MAX_BLOCKS_AHEAD)
        if not self.stored_rows or self._species in ("stars", "wind"):
            return thread_map(
                lambda block: self.read_dataset(fields, *block[:2]),
                self.block_ranges(),
                ahead=ahead,
            )
        eager = {name: field for name, field in fields.items() if name != SOURCE_ROW}
        source_rows = self._reader.particle_column(self.particle_type, SOURCE_ROW)

        def load(block: tuple[int, int, int]) -> "xr.Dataset":
            """Read one block into a Dataset whose `source_row` is lazy."""
            start, stop, _ = block
            arrays = dict(zip(eager, read_fields([*eager.values()], start, stop), strict=True))
            return self.as_dataset(
                fields, arrays | {SOURCE_ROW: lazy_rows(source_rows, start, stop)}
            )

        return thread_map(load, self.block_ranges(), ahead=ahead)

    def read_dataset(self, fields: dict[str, ParticleField], start: int, stop: int) -> "xr.Dataset":
        """Read this species' particles within a range of stored rows into a Dataset.

        :meta private:
        """
        species_rows = self.species_rows(start, stop)
        values = read_fields(list(fields.values()), start, stop)
        arrays = {name: array[species_rows] for name, array in zip(fields, values, strict=True)}
        return self.as_dataset(fields, arrays)
