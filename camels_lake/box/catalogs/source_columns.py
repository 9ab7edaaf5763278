"""Which columns of a Subfind catalog must be ingested to serve the names that queries take."""

from collections.abc import Iterable

from camels_lake.box.catalogs.columns import FIRST_SUBHALO, could_have_component, split_component
from camels_lake.errors import UsageError
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.zooms import CONTAMINATION, IS_TARGET

# The fields that link subhalos with their hosts. Gadget-4 has the last spelling.
_LINKS = frozenset([f"Group/{FIRST_SUBHALO}", "Subhalo/SubhaloGrNr", "Subhalo/SubhaloGroupNr"])
_COLUMNS_OF_NAME = {
    name: frozenset([f"{table}/{name}"])
    for table, kind in (("Group", "halos"), ("Subhalo", "subhalos"))
    for name in CATALOG_KINDS[kind].fields
} | {
    "SubhaloGrNr": frozenset(name for name in _LINKS if name.startswith("Subhalo/")),
    "is_central": _LINKS,
    IS_TARGET: _LINKS | {"Group/GroupMassType"},
    CONTAMINATION: frozenset(["Group/GroupMassType", "Subhalo/SubhaloMassType"]),
}
SUBFIND_NAMES = tuple(_COLUMNS_OF_NAME)


def is_subfind_name(name: str) -> bool:
    """Return whether a name is that of a known column of halos or subhalos, or of a component."""
    field, _ = split_component(name) or (name, "")
    return field in _COLUMNS_OF_NAME


def subfind_columns_for(names: Iterable[str]) -> frozenset[str]:
    """Return the stored columns, such as "Group/GroupPos", that some of Subfind's names need.

    Fields of both halos and subhalos bring the links between the two. A component that its field
    cannot have raises a UsageError.
    """
    columns: frozenset[str] = frozenset()
    for name in sorted(names):
        field, component = split_component(name) or (name, "")
        if component and not (component.isdigit() or could_have_component(field, component)):
            raise UsageError(f"There is no {name}. To ingest all its components, name {field}.")
        columns |= _COLUMNS_OF_NAME[field]
    has_both_tables = len({column.partition("/")[0] for column in columns}) > 1
    return columns | _LINKS if has_both_tables else columns
