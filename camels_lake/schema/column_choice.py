"""`ColumnChoice`, which says which of a source's columns are to be read."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from camels_lake.schema.codes import Code
from camels_lake.schema.fields import WIND_MARKER

# These come with any field of a particle type: they sort its rows, and tell stars from winds.
REQUIRED_PARTICLE_FIELDS = ("Coordinates", WIND_MARKER)


def column_names(fields: Mapping[str, Iterable[str]]) -> frozenset[str]:
    """Return names such as "Group/GroupPos" for the fields of some tables."""
    return frozenset(f"{table}/{name}" for table, names in fields.items() for name in names)


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that are wanted of one product. Names that the source lacks are ignored.

    Attributes
    ----------
    columns
        Stored names such as "PartType0/Masses", or "PartType0/" for a whole table. None stands for
        every column, and the empty set for the header alone.
    particle_fields
        Further fields that are wanted of every particle type, by the names that all codes share.
    stored
        The columns that the lake has already, which are not read even if they are wanted.
    """

    columns: frozenset[str] | None = None
    particle_fields: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()

    @classmethod
    def of_particle_fields(cls, fields: Iterable[str] | None) -> "ColumnChoice":
        """Return the choice of these fields (None: all), and the positions, of every type."""
        if fields is None:
            return cls()
        return cls(frozenset(), frozenset([*fields, *REQUIRED_PARTICLE_FIELDS]))

    def adding(self, columns: Iterable[str]) -> "ColumnChoice":
        """Return this choice with further wanted columns."""
        return self if self.columns is None else replace(self, columns=self.columns.union(columns))

    def skipping(self, stored: Iterable[str]) -> "ColumnChoice":
        """Return this choice without the columns that are already `stored`."""
        return replace(self, stored=frozenset(stored))

    def _names(self, table: str, field: str) -> bool:
        """Return whether `columns` covers a field of a table."""
        columns = self.columns
        return columns is None or f"{table}/{field}" in columns or f"{table}/" in columns

    def reads(self, table: str, field: str) -> bool:
        """Return whether a field of a product other than a snapshot is wanted and not stored."""
        return self._names(table, field) and f"{table}/{field}" not in self.stored

    def particle_fields_to_read(
        self, particle_type: str, source_fields: Collection[str], code: Code
    ) -> set[str]:
        """Return those of a particle type's `source_fields` that are wanted and not stored.

        If any field of the type is wanted, so are the `REQUIRED_PARTICLE_FIELDS`.
        """
        wanted = {name for name in source_fields if self._names(particle_type, name)}
        wanted |= code.fields_serving(self.particle_fields, source_fields)
        if wanted:
            wanted |= code.fields_serving(REQUIRED_PARTICLE_FIELDS, source_fields)
        return {name for name in wanted if f"{particle_type}/{name}" not in self.stored}


ALL_COLUMNS = ColumnChoice()
