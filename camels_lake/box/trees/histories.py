"""What one run's trees say of some objects, as tables with a row for each node or merger."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import ID, ColumnLabel, column_label, with_gaps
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
    """Objects of one run."""

    stored: BoxReader
    kind: str | None  # of the catalog that they are from; None for the trees' own IDs
    numbers: np.ndarray  # of their outputs; WHOLE_RUN for the trees' last
    ids: np.ndarray


class LabelledArray(NamedTuple):
    values: np.ndarray
    label: ColumnLabel  # without the dimension of the rows


def labelled(values: np.ndarray, long_name: str, units: str | None = None) -> LabelledArray:
    attrs = {"long_name": long_name} | ({"units": units} if units else {})
    return LabelledArray(values, ColumnLabel((), attrs, {}))


class NodeTable(NamedTuple):
    numbers: np.ndarray  # of the outputs that the trees have
    times: dict[str, LabelledArray]  # of each of those
    start_numbers: np.ndarray
    starts: np.ndarray  # for each row: the start that it belongs to
    outputs: np.ndarray  # and its place among `numbers`
    coords: dict[str, LabelledArray]
    variables: dict[str, LabelledArray]


@dataclass(frozen=True)
class TreeRequest:
    """Each method takes the starts of one run, wherever Dask runs it."""

    kind: str
    fields: tuple[str, ...]
    units: Units
    gaps: bool

    def main_branches(self, starts: RunStarts) -> NodeTable:
        forest, numbers, nodes = self._open(starts)
        return self._table(forest, numbers, forest.main_branches(nodes))

    def descendants(self, starts: RunStarts) -> NodeTable:
        forest, numbers, nodes = self._open(starts)
        return self._table(forest, numbers, forest.descendants(nodes))

    def subtrees(self, starts: RunStarts) -> NodeTable:
        forest, numbers, nodes = self._open(starts)
        walk = forest.subtrees(nodes)
        table, (descendants, is_head) = self._table(forest, numbers, walk), forest.links(walk)
        branches = is_head.cumsum()
        branches -= branches[walk.starts.searchsorted(walk.starts)]
        ids = np.where(descendants == NO_NODE, NO_NODE, table.coords[ID].values[descendants])
        later = np.where(descendants == NO_NODE, NO_NODE, table.numbers[table.outputs[descendants]])
        table.coords.update(
            branch=labelled(branches, "number of its branch; the main one is 0"),
            descendant_id=labelled(ids, "ID of the descendant, or -1 for the start"),
            descendant_snapshot=labelled(later, "output of the descendant, or -1 for the start"),
        )
        return table

    def mergers(self, scope: Scope, mass: str | None, at: Moment, starts: RunStarts) -> NodeTable:
        from camels_lake.kernels.halos.branches import peak_nodes, progenitors_at

        forest, numbers, nodes = self._open(starts)
        column = self._fields(forest).column(mass or forest.about.mass)
        if column.row_shape:
            raise UsageError(f"mass= takes one number for each object, such as {mass}[0].")
        walk = forest.subtrees(nodes, 1 if scope == "main_branch" else np.inf)
        descendants, is_head = forest.links(walk)
        # A descendant whose main progenitor lies outside the file has no primary.
        secondaries = np.flatnonzero((descendants != NO_NODE) & is_head)
        secondaries = secondaries[~is_head[descendants[secondaries] + 1]]
        primaries = descendants[secondaries] + 1
        masses, outputs = column.read(walk.rows), forest.outputs_at(walk.rows).astype(int)
        masses = masses if masses.dtype.kind == "f" else masses.astype(float)
        peak = peak_nodes(masses.astype(float), is_head)
        weighed = {"primary": peak[primaries], "secondary": peak[secondaries]}
        if at == "secondary_peak":
            weighed["primary"] = progenitors_at(
                primaries, outputs[weighed["secondary"]], outputs, is_head
            )
        remnants = TreeWalk(walk.starts[secondaries], walk.rows[descendants[secondaries]])
        table = self._table(forest, numbers, remnants)
        for role, places in (("primary", primaries), ("secondary", secondaries)):
            ids, last = forest.ids(walk.rows[places]), table.numbers[outputs[places]]
            table.coords[f"{role}_id"] = labelled(ids, f"last ID of the {role}")
            table.coords[f"{role}_snapshot"] = labelled(last, f"last output of the {role}")
            known = weighed[role] != NO_NODE
            values, about = with_gaps(masses[weighed[role][known]], known), column.long_name
            table.variables[f"{role}_mass"] = labelled(values, f"{role}'s {about}", column.units)
        larger, smaller = (table.variables[f"{role}_mass"].values for role in weighed)
        ratio = np.divide(smaller, larger, out=np.full_like(larger, np.nan), where=larger > 0)
        table.variables["mass_ratio"] = labelled(ratio, "secondary's mass over primary's", "1")
        return table

    def _fields(self, forest: ForestReader) -> NodeFields:
        return NodeFields(forest, self.units, gaps=self.gaps)

    def _open(self, starts: RunStarts) -> tuple[ForestReader, np.ndarray, StartNodes]:
        forest, nodes = (
            ForestReader(starts.stored, self.kind),
            StartNodes(*np.full((2, len(starts.ids)), NO_NODE)),
        )
        last = forest.outputs.numbers.max(initial=NO_NODE)
        numbers = np.where(starts.numbers < 0, last, starts.numbers)
        for number in np.unique(numbers).tolist():
            here = numbers == number
            nodes.rows[here], nodes.stops[here] = _find(
                forest, number, starts.kind, starts.ids[here]
            )
        return forest, numbers, nodes

    def _table(self, forest: ForestReader, start_numbers: np.ndarray, walk: TreeWalk) -> NodeTable:
        fields = self._fields(forest)
        columns = {name: fields.column(name) for name in (ID, *self.fields)}
        variables = {
            n: LabelledArray(c.read(walk.rows), column_label(c, ())) for n, c in columns.items()
        }
        coords = {ID: variables.pop(ID)}
        if forest.about.catalog == "rockstar" and "phantom" not in variables:
            coords["phantom"] = labelled(forest.phantoms(walk.rows), "was interpolated")
        outputs, times = forest.outputs_at(walk.rows), _times(forest)
        return NodeTable(
            forest.outputs.numbers, times, start_numbers, walk.starts, outputs, coords, variables
        )


def _times(forest: ForestReader) -> dict[str, LabelledArray]:
    a, cosmology = forest.outputs.a, forest.stored.cosmology
    age = cosmic_age(a, cosmology("HubbleParam"), cosmology("Omega0"))
    return {
        "redshift": labelled(redshift_of(a), "redshift"),
        "age": labelled(age, "age of the universe", "Gyr"),
        "nominal_time": labelled(forest.outputs.nominal, "time is from the release's table"),
    }


def _find(forest: ForestReader, number: int, kind: str | None, ids: np.ndarray) -> StartNodes:
    """The nodes of a catalog's rows at one output."""
    if kind == "halos":
        halos = _required(forest, number, kind)
        ids = halos.linked_ids(halos.rows_of_ids(ids))
    catalog = forest.catalog(number, forest.about.catalog)
    if kind and kind.startswith("rockstar") and _required(forest, number, kind).table != "hlist":
        return forest.find(number, ids, by_rockstar_id=True)
    nodes = forest.find(number, ids)
    absent = ids[(nodes.rows == NO_NODE) & (ids != NO_NODE)]
    if catalog and catalog.table in ("Subhalo", "hlist"):
        forest.check_against(catalog, nodes.rows[nodes.rows != NO_NODE])
        if len(absent):
            catalog.rows_of_ids(absent)
    # SubLink leaves subhalos out, but the IDs of Consistent-Trees are those of its nodes.
    if len(absent) and forest.about.catalog == "rockstar":
        cause = f"no halo with ID {listing(absent)} at output {number}"
        if kind:
            raise contradiction_error(forest.stored, forest.kind, f"they have {cause}")
        raise MissingDataError(f"The {forest.kind} of {forest.stored.run.name} have {cause}.")
    return nodes


def _required(forest: ForestReader, number: int, kind: str) -> Catalog:
    if catalog := forest.catalog(number, kind):
        return catalog
    raise MissingDataError(
        f"The start holds {kind} of {forest.stored.run.name} at output {number}, but this lake has "
        "no such catalog. Take the start from the same lake."
    )
