"""Follow some objects through one run's trees, into a table with a row for each node or merger."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import ID, ColumnLabel, column_labels, with_gaps
from camels_lake.box.physics import cosmic_age
from camels_lake.box.reader import BoxReader
from camels_lake.box.trees.forest import ForestReader, StartNodes, TreeWalk
from camels_lake.box.trees.node_fields import NodeFields
from camels_lake.box.trees.outputs import contradiction_error
from camels_lake.errors import MissingDataError, UsageError, listing
from camels_lake.schema.fields import Units
from camels_lake.schema.trees import NO_NODE
from camels_lake.store.stored_products import redshift_of

Scope = Literal["main_branch", "tree"]
Moment = Literal["own_peak", "secondary_peak"]


class RunStarts(NamedTuple):
    """The objects of one run from which walks through the trees start."""

    reader: BoxReader
    kind: str | None  # the kind of catalog that they are from, or None for the trees' own IDs
    numbers: np.ndarray  # the output of each, or WHOLE_RUN for the trees' last output
    ids: np.ndarray


class LabelledArray(NamedTuple):
    """The values of a column, with the label that it gets in a Dataset."""

    values: np.ndarray
    label: ColumnLabel  # without the dimension of the rows


def labelled(values: np.ndarray, long_name: str, units: str | None = None) -> LabelledArray:
    """Return values that have no components, labelled with a description and perhaps a unit."""
    attrs = {"long_name": long_name}
    if units:
        attrs["units"] = units
    return LabelledArray(values, ColumnLabel((), attrs, {}))


class NodeTable(NamedTuple):
    """The result of a walk through one run's trees, with a row for each node or merger."""

    numbers: np.ndarray  # the numbers of the outputs that the trees have
    times: dict[str, LabelledArray]  # the redshift and age of each of those outputs
    start_numbers: np.ndarray  # the output of each start
    starts: np.ndarray  # for each row, the index of its start
    outputs: np.ndarray  # for each row, the index of its output in `numbers`
    coords: dict[str, LabelledArray]
    variables: dict[str, LabelledArray]


@dataclass(frozen=True)
class TreeRequest:
    """The kind of tree, fields and units that were asked for.

    Each public method reads the trees of one run, and may run on a Dask worker.
    """

    kind: str
    fields: tuple[str, ...]
    units: Units
    allow_gaps: bool

    def main_branches(self, starts: RunStarts) -> NodeTable:
        """Read the table of each start and its main progenitors."""
        forest, numbers, nodes = self._find_starts(starts)
        return self._read_table(forest, numbers, forest.main_branches(nodes))

    def descendants(self, starts: RunStarts) -> NodeTable:
        """Read the table of each start and its descendants."""
        forest, numbers, nodes = self._find_starts(starts)
        return self._read_table(forest, numbers, forest.descendants(nodes))

    def subtrees(self, starts: RunStarts) -> NodeTable:
        """Read the table of each start and all its progenitors.

        It also has the coordinates `branch` (0 for each start's main branch), `descendant_id` and
        `descendant_snapshot` (both -1 for a start).
        """
        forest, numbers, nodes = self._find_starts(starts)
        walk = forest.subtrees(nodes)
        table = self._read_table(forest, numbers, walk)
        descendants, is_head = forest.links(walk)
        branches = is_head.cumsum()
        branches -= branches[walk.starts.searchsorted(walk.starts)]  # count from 0 for each start
        ids = np.where(descendants == NO_NODE, NO_NODE, table.coords[ID].values[descendants])
        descendant_outputs = np.where(
            descendants == NO_NODE, NO_NODE, table.numbers[table.outputs[descendants]]
        )
        table.coords.update(
            branch=labelled(branches, "number of its branch; the main one is 0"),
            descendant_id=labelled(ids, "ID of the descendant, or -1 for the start"),
            descendant_snapshot=labelled(
                descendant_outputs, "output of the descendant, or -1 for the start"
            ),
        )
        return table

    def mergers(self, scope: Scope, mass: str | None, at: Moment, starts: RunStarts) -> NodeTable:
        """Read the table of the mergers in each start's history, as `Trees.mergers` describes.

        Each row is a merger, with its descendant's fields, the primary's and secondary's last ID,
        last output and mass, and `mass_ratio`, the secondary's mass over the primary's.
        """
        from camels_lake.kernels.halos.branches import peak_nodes, progenitors_at

        forest, numbers, nodes = self._find_starts(starts)
        column = self._node_fields(forest).column(mass or forest.tree_kind.mass)
        if column.row_shape:
            raise UsageError(f"mass= takes one number for each object, such as {mass}[0].")
        walk = forest.subtrees(nodes, 1 if scope == "main_branch" else np.inf)
        descendants, is_head = forest.links(walk)
        # A descendant's main progenitor is the next node of the walk, unless that heads a branch.
        # Then the main progenitor lies outside the file, and there is no primary.
        secondaries = np.flatnonzero((descendants != NO_NODE) & is_head)
        secondaries = secondaries[~is_head[descendants[secondaries] + 1]]
        primaries = descendants[secondaries] + 1
        masses, outputs = column.read(walk.rows), forest.outputs_at(walk.rows).astype(int)
        masses = masses if masses.dtype.kind == "f" else masses.astype(float)
        peak = peak_nodes(masses.astype(float), is_head)
        mass_nodes = {"primary": peak[primaries], "secondary": peak[secondaries]}
        if at == "secondary_peak":
            mass_nodes["primary"] = progenitors_at(
                primaries, outputs[mass_nodes["secondary"]], outputs, is_head
            )
        remnants = TreeWalk(walk.starts[secondaries], walk.rows[descendants[secondaries]])
        table = self._read_table(forest, numbers, remnants)
        for role, indices in (("primary", primaries), ("secondary", secondaries)):
            ids, last = forest.ids(walk.rows[indices]), table.numbers[outputs[indices]]
            table.coords[f"{role}_id"] = labelled(ids, f"last ID of the {role}")
            table.coords[f"{role}_snapshot"] = labelled(last, f"last output of the {role}")
            known = mass_nodes[role] != NO_NODE
            values, long_name = with_gaps(masses[mass_nodes[role][known]], known), column.long_name
            table.variables[f"{role}_mass"] = labelled(
                values, f"{role}'s {long_name}", column.units
            )
        primary_mass, secondary_mass = (
            table.variables[f"{role}_mass"].values for role in mass_nodes
        )
        ratio = np.divide(
            secondary_mass,
            primary_mass,
            out=np.full_like(primary_mass, np.nan),
            where=primary_mass > 0,
        )
        table.variables["mass_ratio"] = labelled(ratio, "secondary's mass over primary's", "1")
        return table

    def _node_fields(self, forest: ForestReader) -> NodeFields:
        """Return the reader of the nodes' fields in the requested units."""
        return NodeFields(forest, self.units, allow_gaps=self.allow_gaps)

    def _find_starts(self, starts: RunStarts) -> tuple[ForestReader, np.ndarray, StartNodes]:
        """Open a run's trees, and return them with the output number and the node of each start.

        A negative output number stands for the trees' last output.
        """
        forest = ForestReader(starts.reader, self.kind)
        nodes = StartNodes(*np.full((2, len(starts.ids)), NO_NODE))
        last = forest.outputs.numbers.max(initial=NO_NODE)
        numbers = np.where(starts.numbers < 0, last, starts.numbers)
        for number in np.unique(numbers).tolist():
            at_output = numbers == number
            nodes.rows[at_output], nodes.stops[at_output] = _find_nodes(
                forest, number, starts.kind, starts.ids[at_output]
            )
        return forest, numbers, nodes

    def _read_table(
        self, forest: ForestReader, start_numbers: np.ndarray, walk: TreeWalk
    ) -> NodeTable:
        """Read the requested fields at every node of a walk into a table."""
        fields = self._node_fields(forest)
        columns = {name: fields.column(name) for name in (ID, *self.fields)}
        variables = {
            name: LabelledArray(columns[name].read(walk.rows), label)
            for name, label in column_labels(columns, ()).items()
        }
        coords = {ID: variables.pop(ID)}
        if forest.tree_kind.catalog == "rockstar" and "phantom" not in variables:
            coords["phantom"] = labelled(forest.phantoms(walk.rows), "was interpolated")
        outputs, times = forest.outputs_at(walk.rows), _output_times(forest)
        return NodeTable(
            forest.outputs.numbers, times, start_numbers, walk.starts, outputs, coords, variables
        )


def _output_times(forest: ForestReader) -> dict[str, LabelledArray]:
    """Return the coordinates `redshift`, `age` and `nominal_time` of the trees' outputs."""
    a, cosmology = forest.outputs.a, forest.reader.cosmology
    age = cosmic_age(a, *map(cosmology, ("HubbleParam", "Omega0", "OmegaLambda")))
    return {
        "redshift": labelled(redshift_of(a), "redshift"),
        "age": labelled(age, "age of the universe", "Gyr"),
        "nominal_time": labelled(forest.outputs.nominal, "time is from the release's table"),
    }


def _find_nodes(forest: ForestReader, number: int, kind: str | None, ids: np.ndarray) -> StartNodes:
    """Return the nodes of objects at output `number`, given their IDs in a catalog of `kind`.

    A FoF halo stands for its central. With a `kind` of None, the IDs are the trees' own. A subhalo
    that SubLink leaves out gets NO_NODE. An ID that the catalog lacks raises a MissingDataError, as
    does one of their own IDs that Consistent-Trees lack. Trees that contradict the catalog raise a
    SourceError.
    """
    if kind == "halos":
        halos = _required_catalog(forest, number, kind)
        ids = halos.linked_ids(halos.rows_of_ids(ids))
    catalog = forest.catalog(number, forest.tree_kind.catalog)
    if (
        kind
        and kind.startswith("rockstar")
        and _required_catalog(forest, number, kind).table != "hlist"
    ):
        return forest.find(number, ids, by_rockstar_id=True)
    nodes = forest.find(number, ids)
    absent = ids[(nodes.rows == NO_NODE) & (ids != NO_NODE)]
    if catalog and catalog.table in ("Subhalo", "hlist"):
        forest.check_against(catalog, nodes.rows[nodes.rows != NO_NODE])
        if len(absent):
            catalog.rows_of_ids(absent)  # raises unless the catalog has the IDs that the trees lack
    # SubLink leaves subhalos out, but the IDs of Consistent-Trees are those of its nodes.
    if len(absent) and forest.tree_kind.catalog == "rockstar":
        cause = f"no halo with ID {listing(absent)} at output {number}"
        if kind:
            raise contradiction_error(forest.reader, forest.kind, f"they have {cause}")
        raise MissingDataError(f"The {forest.kind} of {forest.reader.run.name} have {cause}.")
    return nodes


def _required_catalog(forest: ForestReader, number: int, kind: str) -> Catalog:
    """Open the catalog that the starts came from. Raise a MissingDataError if it is not stored."""
    if catalog := forest.catalog(number, kind):
        return catalog
    raise MissingDataError(
        f"The start has {kind} of {forest.reader.run.name} at output {number}, but this lake has "
        "no such catalog. Take the start from the same lake."
    )
