"""The particles of one species, as plain arrays in a chosen unit system."""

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
from camels_lake.box.particles.derivation import derive_field
from camels_lake.box.particles.fields import (
    ParticleField,
    evaluate_fields,
    leaf_fields,
    read_fields,
)
from camels_lake.box.reader import BoxReader
from camels_lake.errors import MissingDataError, UsageError, check_choice, unknown_name
from camels_lake.kernels.blocks import LazyBlock
from camels_lake.runtime.memory import retain_freed_blocks
from camels_lake.runtime.threads import cores, thread_map
from camels_lake.schema.fields import (
    COMMON_FIELDS,
    FIELDS,
    PARTICLE_TYPES,
    SPECIES,
    SPELLINGS,
    UNIT_SYSTEMS,
    WIND_MARKER,
    Units,
    apply_scale,
    description_of,
    dimensions_of,
    quantity_of,
    unit_conflict,
)
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.store.manifest import BLOCK_ROWS, CELL_OFFSETS, SOURCE_ROW

if TYPE_CHECKING:
    import xarray as xr
_MOST_BLOCKS_AHEAD = 4

T = TypeVar("T")

_COMPONENT = re.compile(r"(?P<name>.+)\[(?P<index>\d+)\]")


def _same(values: Any) -> Any:
    return values


def _multiply(first: Any, *others: Any) -> Any:
    product = first.astype(np.float64)
    for factor in others:
        product *= factor
    return product


class Particles:
    """One species of a box, as plain arrays. `Box.species` makes one, and reads no particles.

    Rows are those of the stored table, which is sorted into slabs along x. Stars and winds share
    a table: `members` picks the species' rows, and `block_maker` does so by itself.

    Attributes
    ----------
    name, kind
        The species and its particle type, such as "gas" and "PartType0".
    stored_rows
        The length of the table.
    header
        The same as `Box.header`.
    """

    def __init__(self, snapshot: BoxReader, species: str) -> None:
        if species not in PARTICLE_TYPES:
            check_choice("species", species, SPECIES)
        self._reader = snapshot
        self.species = species
        self.particle_type = SPECIES.get(species, species)
        self.header = snapshot.manifest.header
        self.table = snapshot.manifest.tables.get(self.particle_type)
        self.stored_rows = self.table.rows if self.table else 0
        self.name = next((key for key, kind in SPECIES.items() if species in (key, kind)), species)
        self._fields: dict[tuple[str, Units], ParticleField] = {}

    @property
    def slab_offsets(self) -> list[int]:
        """The first stored row of each x slab, then the number of rows."""
        return self.table.cells.slab_offsets if self.table and self.table.cells else [0, 0]

    @property
    def label(self) -> str:
        """The box's name in messages."""
        return self._reader.label

    def cell_starts(self) -> np.ndarray:
        """Read the first stored row of each cell of the spatial index, over (x, y, z)."""
        if not (self.table and self.table.cells):
            return np.zeros((1, 1, 1), np.int64)
        shape = self.table.cells.shape
        starts = self._reader.particle_column(self.particle_type, CELL_OFFSETS).read(
            0, math.prod(shape)
        )
        return starts.astype(np.int64).reshape(shape)

    @property
    def mass_sums(self) -> tuple[float, float]:
        """The sums of m and of m^2 over the table, with m in Msun/h. Reads no particles.

        They are zero if the masses were not ingested.
        """
        self._reader.record_dependency(f"{self.particle_type}/Masses")
        unit, number = self._reader.snapshot_product, PARTICLE_TYPES.index(self.particle_type)
        return unit.mass[number], unit.squared_mass[number]

    @property
    def table_mass(self) -> float:
        """The mass that all these particles share, in code units; zero if each has its own."""
        listed = self.table is not None and "Masses" in self.table.source_fields
        return 0.0 if listed else self.header.mass_table[PARTICLE_TYPES.index(self.particle_type)]

    @property
    def is_matter(self) -> bool:
        """Whether there is anything to paint. Type 3 is tracers in CAMELS, but mass in a zoom."""
        if self.table is None or self.particle_type != SPECIES["tracers"]:
            return self.table is not None
        self._reader.record_dependency(f"{self.particle_type}/Coordinates")
        self._reader.record_dependency(f"{self.particle_type}/Masses")
        fields = self.table.source_fields
        return "Coordinates" in fields and ("Masses" in fields or self.table_mass > 0)

    @property
    def are_tracers(self) -> bool:
        """Whether these are tracers, which have no mass or position of their own."""
        return self.particle_type == SPECIES["tracers"] and not self.is_matter

    def _field_names(self, fields: Fields = None) -> list[str]:
        """The names asked for, or by default all that were ingested."""
        if fields is not None:
            return [name for name in field_list(fields) if name != SOURCE_ROW]
        self._reader.record_dependency(f"{self.particle_type}/")
        massive = not self.are_tracers
        if self.table is None:
            held = self._reader.manifest.fields | {"Masses"}
            return [name for name in COMMON_FIELDS if name in held] if massive else []
        implied = ["Masses"] if massive and self.table_mass else []
        return self.table.fields + implied

    def field(self, name: str, units: Units, needed_for: tuple[str, ...] = ()) -> ParticleField:
        """A stored or derived field, or one component of it, such as `Velocities[2]`."""
        check_choice("units", units, UNIT_SYSTEMS)
        if (name, units) not in self._fields:
            self._fields[name, units] = self._open(name, units, needed_for)
        return self._fields[name, units]

    def field_product(
        self, expression: str, needed_for: tuple[str, ...] = (), units: Units = "comoving"
    ) -> ParticleField:
        """One number for each particle, such as `Masses*Velocities[2]`."""
        if not isinstance(expression, str):
            raise UsageError(f"Expected a field or a product of fields, not {expression!r}.")
        factors = {name: self.field(name, units, needed_for) for name in split_product(expression)}
        for name, factor in factors.items():
            if name == SOURCE_ROW:
                raise UsageError(f"{name} labels particles, and is not a field to sum.")
            if factor.row_shape:
                raise UsageError(f"{name} has several components. Choose one, as in {name}[0].")
        inputs = [factors[name] for name in split_product(expression)]
        parts = [item.attrs["units"] for item in inputs if item.attrs["units"] != "1"] or ["1"]
        label = parts[0] if len(parts) == 1 else " ".join(f"({unit})" for unit in parts)
        return (
            inputs[0]
            if len(inputs) == 1
            else ParticleField.computed(_multiply, inputs, {"units": label})
        )

    def _open(self, name: str, units: Units, needed_for: tuple[str, ...]) -> ParticleField:
        stored = self.table is not None and name in self.table.columns
        if not stored and (match := _COMPONENT.fullmatch(name)):
            whole, index = self.field(match["name"], units, needed_for), int(match["index"])
            if len(whole.row_shape) != 1 or index >= whole.row_shape[0]:
                raise UsageError(f"There is no {name}: its rows have shape {whole.row_shape}.")
            return ParticleField.computed(lambda values: values[:, index], [whole], whole.attrs)
        own = name in self._reader.user_fields
        # The source's column wins even if it was left out, so values never depend on ingestion.
        in_source = stored or (self.table is not None and name in self.table.source_fields)
        derived = not in_source and (own or name in BUILT_IN_FIELDS or name in SPELLINGS)
        if not (in_source or derived or name == SOURCE_ROW or name in FIELDS):
            from camels_lake.box.particles.tracer_cutouts import (
                joined_field,  # which builds on this module
            )

            self._reader.record_dependency(f"{self.particle_type}/{name}")
            self._reader.derived_field(name)  # the user may yet define it
            if joined := joined_field(self, name, units):
                return joined
        system: Units = "comoving" if derived else "code"
        if units != system:
            base = self.field(name, system, needed_for)
        else:
            base = (
                derive_field(self, name, needed_for) if derived else self._stored(name, needed_for)
            )
        if name == SOURCE_ROW or (own and not stored):
            return base
        quantity, frame = quantity_of(name), self.header.frame
        scale = quantity.scale(units, frame) / quantity.scale(system, frame)
        attrs = base.attrs | {"units": quantity.label(units, frame)}
        if scale == 1:
            return (
                replace(base, attrs=attrs)
                if units == system
                else ParticleField.computed(_same, [base], attrs)
            )
        return ParticleField.computed(lambda values: apply_scale(values, scale), [base], attrs)

    def _stored(self, name: str, needed_for: tuple[str, ...] = ()) -> ParticleField:
        self._reader.record_dependency(
            f"{self.particle_type}/{name}"
        )  # a result may depend on its absence, too
        attrs = {"long_name": "row in the source" if name == SOURCE_ROW else description_of(name)}
        if self.table and name in self.table.columns:
            reader = self._reader.particle_column(self.particle_type, name)
            if conflict := unit_conflict(name, self.table.attributes.get(name, {})):
                attrs["unit_conflict"] = conflict
            return ParticleField(
                reader.read, np.dtype(reader.column.dtype), reader.column.shape[1:], attrs
            )
        if name == "Masses" and self.table and self.table_mass:
            mass = self.table_mass
            return ParticleField.generated(lambda start, stop: mass, np.dtype(float), (), attrs)
        if self.table is None and (empty := self._empty(name)) is not None:
            return ParticleField.generated(
                lambda start, stop: empty, empty.dtype, empty.shape[1:], attrs
            )
        raise self._missing_field_error(name, needed_for)

    def _empty(self, name: str) -> np.ndarray | None:
        """A field of a species without particles, shaped as in the other species."""
        for table in self._reader.manifest.tables.values():
            if column := table.columns.get(name):
                return np.empty((0, *column.shape[1:]), column.dtype)
        if known := FIELDS.get(name):
            return np.empty((0, known.width) if known.width > 1 else 0, known.dtype)
        return None

    def _missing_field_error(self, name: str, needed_for: tuple[str, ...] = ()) -> Exception:
        """:meta private:"""
        purpose = f"{needed_for[0]} needs {name}, but " if needed_for else ""
        where = f"{self._reader.label}: {purpose}"
        if self.table and name in self.table.source_fields:
            # The command line knows neither products nor the user's own fields.
            wanted = next((word for word in needed_for if word in FIELDS | MAP_FIELDS), name)
            return MissingDataError(
                f"{where}{name} of {self.name} was not ingested. "
                f"Add it with `camels-lake ingest SOURCE LAKE --fields {shlex.quote(wanted)}`."
            )
        if self.table and name == SOURCE_ROW:  # no field of this type was ingested
            return self._missing_field_error(self.table.source_fields[0])
        if self.table and name in FIELDS:
            return MissingDataError(f"{where}the source has no {name} for {self.name}.")
        derived = [*BUILT_IN_FIELDS, *self._reader.user_fields, *ID_FIELDS.values()]
        choices = [*self.table.source_fields, *derived] if self.table else FIELDS
        return UsageError(where + unknown_name(f"field of {self.name}", name, choices))

    @cached_property
    def _wind_marker(self) -> ParticleField | None:
        if self.species not in ("stars", "wind") or self.table is None:
            return None
        self._reader.record_dependency(f"{self.particle_type}/{WIND_MARKER}")
        return self._stored(WIND_MARKER) if any(self.table.wind_rows) else None

    def species_rows(self, start: int, stop: int) -> np.ndarray | slice:
        """Which of these stored rows are of this species, since stars and winds share a table."""
        if membership := self.species_mask:
            return membership.read(start, stop)
        return slice(0 if self.species == "wind" else None)

    @property
    def species_mask(self) -> ParticleField | None:
        """The same as a field, for a species that is picked out by the wind marker."""
        marker, wind = self._wind_marker, self.species == "wind"
        return marker and ParticleField.computed(lambda born: (born <= 0) == wind, [marker], {})

    def block_ranges(self) -> list[tuple[int, int, int]]:
        """Ranges of stored rows, each with how many of them are of this species."""
        blocks = []
        for number, start in enumerate(range(0, max(1, self.stored_rows), BLOCK_ROWS)):
            stop = min(start + BLOCK_ROWS, self.stored_rows)
            winds = self.table.wind_rows[number] if self.table and self._wind_marker else 0
            blocks.append((start, stop, winds if self.species == "wind" else stop - start - winds))
        return blocks

    def block_reader(
        self, fields: Sequence[ParticleField], finish: Callable[..., T]
    ) -> Callable[[int, int], LazyBlock[T]]:
        """Return a function from a range of stored rows to a block for either device.

        A block is read when it is used, and is `finish(*values)` of the species' rows of `fields`.
        """
        membership = self.species_mask
        wanted = [*fields, membership] if membership else fields
        leaves = leaf_fields(wanted)

        def load(start: int, stop: int, empty: Callable[..., Any]) -> list[Any]:
            return [leaf.make(start, stop, empty) for leaf in leaves]

        def make(columns: list[Any]) -> T:
            values = evaluate_fields(wanted, dict(zip(leaves, columns, strict=True)))
            chosen = (array[values[-1]] for array in values[:-1]) if membership else values
            return finish(*chosen)

        return lambda start, stop: LazyBlock(partial(load, start, stop), make)

    def as_dataset(self, fields: dict[str, ParticleField], arrays: dict[str, Any]) -> "xr.Dataset":
        """Label the arrays of `fields`, eager or lazy."""
        import xarray as xr  # which ingestion does without

        variables = {
            name: xr.Variable(dimensions_of(name, field.row_shape), arrays[name], field.attrs)
            for name, field in fields.items()
        }
        run, frame = self._reader.run, self.header.frame
        attrs = {"species": self.species, "suite": run.suite, "volume": run.volume}
        of_box = run.name, self._reader.snapshot, frame.a, frame.h, self.header.size
        attrs_of_box = dict(zip(BOX_ATTRS, of_box, strict=True))
        coords = {SOURCE_ROW: variables.pop(SOURCE_ROW)}
        return xr.Dataset(variables, coords, attrs | attrs_of_box)

    def open_fields(self, fields: Fields, units: Units) -> dict[str, ParticleField]:
        """The fields asked for, then `source_row`.

        :meta private:
        """
        return {name: self.field(name, units) for name in [*self._field_names(fields), SOURCE_ROW]}

    def read_blocks(self, fields: dict[str, ParticleField]) -> Iterator["xr.Dataset"]:
        """Each block in turn. The next few are read and derived meanwhile.

        Few functions use `source_row`, so it is decoded on demand, except for stars and winds.

        :meta private:
        """
        from camels_lake.box.particles.lazy_rows import lazy_rows

        retain_freed_blocks()
        ahead = min(cores() + 1, _MOST_BLOCKS_AHEAD)
        if not self.stored_rows or self.species in ("stars", "wind"):
            return thread_map(
                lambda block: self.read_dataset(fields, *block[:2]),
                self.block_ranges(),
                ahead=ahead,
            )
        eager = {name: field for name, field in fields.items() if name != SOURCE_ROW}
        source_rows = self._reader.particle_column(self.particle_type, SOURCE_ROW)

        def load(block: tuple[int, int, int]) -> "xr.Dataset":
            start, stop, _ = block
            arrays = dict(zip(eager, read_fields([*eager.values()], start, stop), strict=True))
            return self.as_dataset(
                fields, arrays | {SOURCE_ROW: lazy_rows(source_rows, start, stop)}
            )

        return thread_map(load, self.block_ranges(), ahead=ahead)

    def read_dataset(self, fields: dict[str, ParticleField], start: int, stop: int) -> "xr.Dataset":
        """:meta private:"""
        members = self.species_rows(start, stop)
        values = read_fields(list(fields.values()), start, stop)
        arrays = {name: array[members] for name, array in zip(fields, values, strict=True)}
        return self.as_dataset(fields, arrays)
