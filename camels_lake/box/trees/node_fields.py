"""Read any field of the nodes of merger trees, in a chosen unit system."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog, run_constant
from camels_lake.box.catalogs.columns import (
    FIRST_SUBHALO,
    ID,
    CatalogColumn,
    as_signed,
    component_column,
    id_converter,
    split_component,
    stack_components,
    with_gaps,
)
from camels_lake.box.trees.forest import ForestReader
from camels_lake.errors import (
    MissingDataError,
    NotIngestedError,
    UsageError,
    check_choice,
    listing,
    unknown_name,
)
from camels_lake.schema.fields import (
    QUANTITIES,
    UNIT_SYSTEMS,
    UNKNOWN_QUANTITY,
    Frame,
    Units,
    apply_scale,
)
from camels_lake.schema.halos import CATALOG_KINDS, ROCKSTAR_VECTORS, rockstar_name
from camels_lake.schema.trees import NO_NODE, NODES, SUBLINK_FIELDS

_HOST = "host_"
_Read = Callable[[np.ndarray], np.ndarray]


def _node_column(name: str, read: _Read, *rest: object) -> CatalogColumn:
    """Return a `CatalogColumn` whose `read` takes only arrays of node rows, never a slice."""
    return CatalogColumn(name, read, *rest)  # type: ignore[arg-type]  # it is never given a slice


class NodeFields:
    """The reader of nodes' fields: from the trees, or else from the catalog of each node's output.

    With `allow_gaps`, a node's value is NaN if the lake lacks that catalog, or the scale factor
    that its unit needs. Otherwise that is an error.
    """

    def __init__(
        self, forest: ForestReader, units: Units = "comoving", *, allow_gaps: bool = False
    ) -> None:
        """Check `units`, and note which product has the catalogs of these trees. Reads nothing."""
        check_choice("units", units, UNIT_SYSTEMS)
        self.forest, self.units, self.allow_gaps = forest, units, allow_gaps
        self._is_rockstar = forest.tree_kind.catalog == "rockstar"
        self._product = CATALOG_KINDS[forest.tree_kind.catalog].product
        self._catalogs: dict[tuple[int, str], Catalog | None] = {}

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Read a field for the nodes at `rows`."""
        return self.column(name).read(rows)

    def column(self, name: str) -> CatalogColumn:
        """Open a field or one component of it, a run's parameter, `a`, `h`, `id` or `is_central`.

        Consistent-Trees also has `rockstar_id`, and `host_` before any name. Raises a UsageError
        for an unknown name.
        """
        forest, reader = self.forest, self.forest.reader
        name = rockstar_name(name) if self._is_rockstar else name
        if name == ID:
            return _node_column(ID, forest.ids, (), "1", "ID in the catalog of its output")
        if forest.has(name):
            return self._stored_column(name, None)
        if name == "is_central":
            return _node_column(name, self._is_central, (), "1", "is no satellite of another")
        if self._is_rockstar and (column := self._rockstar_column(name)):
            return column
        if name in forest.tree_kind.fields:
            return self._catalog_column(name)
        if split := split_component(name):
            field, component = split
            open_stored = partial(self._stored_column, field) if forest.has(field) else None
            return component_column(self.column(field), component, open_stored)
        if name == "a":
            return _node_column(name, lambda rows: forest.outputs.a[forest.outputs_at(rows)])
        if (number := run_constant(reader, name)) is not None:
            return _node_column(name, lambda rows: np.full(len(rows), number))
        known = [*forest.node_table.fields, *forest.tree_kind.fields, *reader.run.parameters]
        raise UsageError(unknown_name(f"field of {forest.kind}", name, known))

    def _stored_column(self, name: str, component: int | None) -> CatalogColumn:
        """Return the column of a field that the trees store, or of one component of it."""
        field = self.forest.node_table.fields[name]
        read = partial(self.forest.read, NODES, name, component=component)
        return self._converted_column(name, read, field.row_shape if component is None else ())

    def _is_central(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each node is its group's central or has no host; NaN if unknown."""
        links = self.read("pid" if self._is_rockstar else FIRST_SUBHALO, rows)
        if self._is_rockstar:
            return links == NO_NODE
        is_central = links == self.forest.ids(rows)
        if links.dtype.kind == "f":  # the links have gaps
            return np.where(np.isnan(links), np.nan, is_central)
        return is_central

    def _rockstar_column(self, name: str) -> CatalogColumn | None:
        """Return the column of `rockstar_id`, a vector or a `host_` field; None for other names."""
        forest = self.forest
        if name == "rockstar_id":
            return _node_column(
                name, forest.rockstar_ids, (), "1", "ID in Rockstar's own list, or -1"
            )
        if name in ROCKSTAR_VECTORS:
            return stack_components(name, [self.column(axis) for axis in ROCKSTAR_VECTORS[name]])
        if not name.startswith(_HOST):
            return None
        column = self.column(name.removeprefix(_HOST))

        def read_hosts(rows: np.ndarray) -> np.ndarray:
            """Read the field of each node's host, with NaN or NO_ID for nodes that have none."""
            links, hosts = forest.read(NODES, "pid", rows), np.full(len(rows), NO_NODE)
            for number, indices in self._group_by_output(rows):
                hosts[indices] = forest.find(number, links[indices]).rows
            return with_gaps(column.read(hosts[hosts != NO_NODE]), hosts != NO_NODE)

        return _node_column(
            column.name, read_hosts, column.row_shape, column.units, f"host's {column.long_name}"
        )

    def _group_by_output(self, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Return the number of each output among some nodes, with its nodes' indices in `rows`."""
        outputs = self.forest.outputs_at(rows)
        order = outputs.argsort(kind="stable")
        distinct, firsts = np.unique(outputs[order], return_index=True)
        numbers = self.forest.outputs.numbers[distinct].tolist()
        return list(zip(numbers, np.split(order, firsts)[1:], strict=True))

    def _catalog_with_field(self, name: str, number: int) -> Catalog | None:
        """Return a catalog of output `number` that has the field `name`, or None if none has.

        Without `allow_gaps`, a field that only the source has raises a NotIngestedError.
        """
        kinds = (
            ["rockstar", "rockstar_out", "rockstar_binary"] if self._is_rockstar else ["subhalos"]
        )
        for kind in kinds:
            if (number, kind) not in self._catalogs:
                self._catalogs[number, kind] = self.forest.catalog(number, kind)
            try:
                if (catalog := self._catalogs[number, kind]) and catalog.column(name):
                    return catalog
            except NotIngestedError:
                if not self.allow_gaps:
                    raise
            except MissingDataError:
                continue
        return None

    def _catalog_column(self, name: str) -> CatalogColumn:
        """Return a column that looks each node's field up in the catalog of the node's output.

        Its values are converted to the chosen units.
        """
        forest, standard = self.forest, self.forest.tree_kind.fields[name]
        latest = (self._catalog_with_field(name, n) for n in forest.outputs.numbers[::-1].tolist())
        # IDs are converted before gaps are filled, which would turn those of 32 bits into floats.
        convert_ids = as_signed if name == FIRST_SUBHALO else id_converter(name, self.units)
        if example := next(filter(None, latest), None):
            empty = example.read(name, slice(0, 0))
        else:
            empty = np.empty((0, standard.width) if standard.width > 1 else 0, standard.dtype)

        def read(rows: np.ndarray) -> np.ndarray:
            """Read the field in code units from each output's catalog, in the order of `rows`.

            Phantoms that a catalog lacks get placeholders. An output without a catalog raises a
            MissingDataError, or gets placeholders with `allow_gaps`.
            """
            parts, filled, lacking = [empty], [np.empty(0, int)], []
            ids = forest.ids(rows)
            for number, indices in self._group_by_output(rows):
                if not (catalog := self._catalog_with_field(name, number)):
                    lacking.append(number)
                    continue
                catalog_ids = ids[indices]
                if catalog.table in ("out", "binary"):
                    catalog_ids = forest.rockstar_ids(rows[indices])
                    is_real = catalog_ids != NO_NODE  # phantoms are not in these tables
                    indices, catalog_ids = indices[is_real], catalog_ids[is_real]
                else:
                    forest.check_against(catalog, rows[indices])
                parts.append(catalog.read(name, forest.rows_in(catalog, catalog_ids)))
                filled.append(indices)
            if lacking and not self.allow_gaps:
                raise MissingDataError(self._missing_catalog_message(name, lacking))
            values, filled_indices = np.concatenate(parts), np.concatenate(filled)
            if convert_ids:
                values = convert_ids(values)
            values = values[filled_indices.argsort()]
            present = np.zeros(len(rows), bool)
            present[filled_indices] = True
            return values if present.all() else with_gaps(values, present)

        return self._converted_column(name, read, empty.shape[1:])

    def _missing_catalog_message(self, name: str, numbers: list[int]) -> str:
        """Return the message for a field that neither the trees nor some outputs' catalogs have."""
        extended = "" if self._is_rockstar or name in SUBLINK_FIELDS else " or tree_extended.hdf5"
        return (
            f"{' '.join(self.forest.reader.run.key)}: {name} is not in its {self.forest.kind}, nor "
            f"in an ingested {self._product} catalog of the outputs {listing(numbers)}. Ingest "
            f'those{extended}, or pass missing="nan".'
        )

    @cached_property
    def _unit_ratios(self) -> tuple[float, float, float]:
        """The code units of the nodes' length, mass and velocity, relative to the standard ones.

        SubLink copies its values from the catalogs without stating units, so theirs are used.
        """
        reader = self.forest.reader
        catalogs = reader.run_contents.rows.get(self._product)
        if self._is_rockstar or catalogs is None or not len(catalogs):
            return reader.table_manifest(self.forest.kind).header.unit_ratios
        last = reader.at_output(int(catalogs["snapshot"][-1]))
        return last.table_manifest(self._product).header.unit_ratios

    def _converted_column(
        self, name: str, read: _Read, row_shape: tuple[int, ...]
    ) -> CatalogColumn:
        """Return a column that converts what `read` gives from code units to the chosen units."""
        forest, spec = self.forest, self.forest.tree_kind.fields.get(name)
        quantity = QUANTITIES[spec.quantity] if spec else UNKNOWN_QUANTITY
        frame = partial(
            Frame,
            h=forest.reader.run.precise_parameter("HubbleParam"),
            unit_ratios=self._unit_ratios,
        )
        scales = np.array([quantity.scale(self.units, frame(a)) for a in forest.outputs.a.tolist()])
        # The largest known scale sets the dtype, so that it does not depend on the nodes read.
        largest = float(np.fmax.reduce(scales, initial=0)) or quantity.factor

        def read_converted(rows: np.ndarray) -> np.ndarray:
            """Read the nodes' values, and scale each with the scale factor of its own output.

            If h or that scale factor is needed and unknown, this raises a MissingDataError, or
            gives NaN with `allow_gaps`.
            """
            values = read(rows)
            if convert_ids := id_converter(name, self.units):
                return convert_ids(values)
            if np.all(scales == largest):
                return apply_scale(values, largest)
            factors = scales[forest.outputs_at(rows)].reshape(-1, *[1] * len(row_shape))
            if np.isnan(factors).any() and not self.allow_gaps:
                raise MissingDataError(
                    f"{' '.join(forest.reader.run.key)}: {name} in {self.units} units needs h or "
                    "each output's a, which the trees do not store. Ingest the run's catalogs, or "
                    'pass units="code" or missing="nan".'
                )
            return values * factors.astype(apply_scale(values[:0], largest).dtype)

        units = quantity.label(self.units, frame(1.0))
        return _node_column(
            name, read_converted, row_shape, units, spec.description if spec else name
        )
