"""The particles of one species, as plain arrays in a chosen unit system."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.snapshot import Snapshot
from camels_lake.errors import MissingDataError, UsageError, check_choice, unknown
from camels_lake.schema.fields import (
    COMMON_FIELDS,
    FIELDS,
    PARTICLE_TYPES,
    SPECIES,
    UNIT_SYSTEMS,
    WIND_MARKER,
    Units,
    description_of,
    dimensions_of,
    quantity_of,
    unit_conflict,
)
from camels_lake.store.manifest import BLOCK_ROWS, SOURCE_ROW

# Past this factor, squaring a float32 value overflows.
_LARGEST_FLOAT32_SCALE = 1e12

# The attributes of a Dataset of particles that hold for its box alone.
BOX_ATTRS = ("run", "snapshot", "a", "h", "box_size_Mpc_h")

Fields = str | Iterable[str] | None
Read = Callable[[int, int], np.ndarray]


@dataclass(frozen=True)
class Field:
    """One field of one species. `read` gives a range of stored rows, winds and stars alike."""

    read: Read
    dtype: np.dtype
    row_shape: tuple[int, ...]
    attrs: dict[str, Any]


class Particles:
    """One species of a snapshot. A particle type, such as `PartType4`, gives all of its rows."""

    def __init__(self, snapshot: Snapshot, species: str) -> None:
        if species not in PARTICLE_TYPES:
            check_choice("species", species, SPECIES)
        self.snapshot = snapshot
        self.species = species
        self.kind = SPECIES.get(species, species)
        self.header = snapshot.manifest.header
        self.table = snapshot.manifest.tables.get(self.kind)
        self.stored_rows = self.table.rows if self.table else 0

    @property
    def table_mass(self) -> float:
        """The mass that all these particles share, in code units; zero if each has its own."""
        listed = self.table is not None and "Masses" in self.table.source_fields
        return 0.0 if listed else self.header.mass_table[PARTICLE_TYPES.index(self.kind)]

    def field_names(self, fields: Fields = None) -> list[str]:
        """The names asked for, or by default all that were ingested."""
        if fields is not None:
            several = isinstance(fields, Iterable) and not isinstance(fields, str)
            names: list[Any] = list(fields) if several else [fields]
            if not all(isinstance(name, str) for name in names):
                raise UsageError(f"fields is a name or a list of names, not {fields!r}.")
            return [str(name) for name in dict.fromkeys(names) if name != SOURCE_ROW]
        self.snapshot.note(f"{self.kind}/")
        massive = self.kind != SPECIES["tracers"]
        if self.table is None:
            held = self.snapshot.manifest.fields | {"Masses"}
            return [name for name in COMMON_FIELDS if name in held] if massive else []
        implied = ["Masses"] if massive and self.table_mass else []
        return self.table.fields + implied

    def field(self, name: str, units: Units) -> Field:
        check_choice("units", units, UNIT_SYSTEMS)
        stored = self._stored(name)
        if name == SOURCE_ROW:
            return stored
        quantity = quantity_of(name)
        scale = quantity.scale(units, self.header.frame)
        attrs = stored.attrs | {"units": quantity.label(units, self.header.frame)}
        if scale == 1:
            return Field(stored.read, stored.dtype, stored.row_shape, attrs)
        single = stored.dtype == np.float32 and scale <= _LARGEST_FLOAT32_SCALE
        dtype = np.dtype(np.float32 if single else np.float64)

        def read(start: int, stop: int) -> np.ndarray:
            values = stored.read(start, stop).astype(dtype, copy=False)
            return np.multiply(values, scale, out=values)

        return Field(read, dtype, stored.row_shape, attrs)

    def _stored(self, name: str) -> Field:
        self.snapshot.note(f"{self.kind}/{name}")  # a result may depend on its absence, too
        attrs = {"long_name": "row in the source" if name == SOURCE_ROW else description_of(name)}
        if self.table and name in self.table.columns:
            reader = self.snapshot.column(self.kind, name)
            if conflict := unit_conflict(name, self.table.attributes.get(name, {})):
                attrs["unit_conflict"] = conflict
            return Field(reader.read, np.dtype(reader.column.dtype), reader.column.shape[1:], attrs)
        if name == "Masses" and self.table and self.table_mass:
            mass = self.table_mass
            return Field(
                lambda start, stop: np.full(stop - start, mass), np.dtype(float), (), attrs
            )
        if self.table is None and (empty := self._empty(name)) is not None:
            return Field(lambda start, stop: empty.copy(), empty.dtype, empty.shape[1:], attrs)
        raise self._lacks(name)

    def _empty(self, name: str) -> np.ndarray | None:
        """A field of a species without particles, shaped as in the other species."""
        for table in self.snapshot.manifest.tables.values():
            if column := table.columns.get(name):
                return np.empty((0, *column.shape[1:]), column.dtype)
        if known := FIELDS.get(name):
            return np.empty((0, known.width) if known.width > 1 else 0, known.dtype)
        return None

    def _lacks(self, name: str) -> Exception:
        where = f"{self.snapshot.label}: "
        if self.table and name in self.table.source_fields:
            return MissingDataError(
                f"{where}{name} of {self.species} was not ingested. "
                f"Add it with `camels-lake ingest SOURCE LAKE --fields {name}`."
            )
        if self.table and name == SOURCE_ROW:  # no field of this type was ingested
            return self._lacks(self.table.source_fields[0])
        if self.table and name in FIELDS:
            return MissingDataError(f"{where}the source has no {name} for {self.species}.")
        choices = self.table.source_fields if self.table else FIELDS
        return UsageError(where + unknown(f"field of {self.species}", name, choices))

    @cached_property
    def _wind_marker(self) -> Read | None:
        if self.species not in ("stars", "wind") or self.table is None:
            return None
        self.snapshot.note(f"{self.kind}/{WIND_MARKER}")
        return self._stored(WIND_MARKER).read if any(self.table.wind_rows) else None

    def members(self, start: int, stop: int) -> np.ndarray | slice:
        """Which of these stored rows are of this species, since stars and winds share a table."""
        if self._wind_marker is None:
            return slice(0 if self.species == "wind" else None)
        return (self._wind_marker(start, stop) <= 0) == (self.species == "wind")

    def blocks(self) -> list[tuple[int, int, int]]:
        """Ranges of stored rows, each with how many of them are of this species."""
        blocks = []
        for number, start in enumerate(range(0, max(1, self.stored_rows), BLOCK_ROWS)):
            stop = min(start + BLOCK_ROWS, self.stored_rows)
            winds = self.table.wind_rows[number] if self.table and self._wind_marker else 0
            blocks.append((start, stop, winds if self.species == "wind" else stop - start - winds))
        return blocks

    def dataset(self, fields: dict[str, Field], arrays: dict[str, Any]) -> xr.Dataset:
        """Label the arrays of `fields`, eager or lazy."""
        variables = {
            name: xr.Variable(dimensions_of(name, field.row_shape), arrays[name], field.attrs)
            for name, field in fields.items()
        }
        run, frame = self.snapshot.run, self.header.frame
        attrs = {"species": self.species, "suite": run.suite, "volume": run.volume}
        of_box = run.name, self.snapshot.unit.snapshot, frame.a, frame.h, self.header.size
        attrs_of_box = dict(zip(BOX_ATTRS, of_box, strict=True))
        coords = {SOURCE_ROW: variables.pop(SOURCE_ROW)}
        return xr.Dataset(variables, coords, attrs | attrs_of_box)

    def open(self, fields: Fields, units: Units) -> dict[str, Field]:
        """The fields asked for, then `source_row`."""
        return {name: self.field(name, units) for name in [*self.field_names(fields), SOURCE_ROW]}

    def load(self, fields: dict[str, Field], start: int, stop: int) -> xr.Dataset:
        members = self.members(start, stop)
        arrays = {name: field.read(start, stop)[members] for name, field in fields.items()}
        return self.dataset(fields, arrays)
