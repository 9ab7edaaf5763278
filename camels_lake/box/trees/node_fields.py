"""Any field of the nodes of merger trees, in a chosen unit system."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog, run_constant
from camels_lake.box.catalogs.columns import (
    FIRST_SUBHALO,
    ID,
    CatalogColumn,
    as_signed,
    id_converter,
    split_component,
    with_gaps,
)
from camels_lake.box.reader import BoxReader
from camels_lake.box.trees.forest import ForestReader
from camels_lake.errors import MissingDataError, UsageError, check_choice, listing, unknown_name
from camels_lake.schema.fields import (
    QUANTITIES,
    UNIT_SYSTEMS,
    UNKNOWN_QUANTITY,
    Frame,
    Units,
    apply_scale,
)
from camels_lake.schema.halos import CATALOG_KINDS, ROCKSTAR_VECTORS, components_of, rockstar_name
from camels_lake.schema.trees import NO_NODE, NODES, SUBLINK_FIELDS

_HOST = "host_"
_Read = Callable[[np.ndarray], np.ndarray]


def _column(name: str, read: _Read, *rest: object) -> CatalogColumn:
    return CatalogColumn(name, read, *rest)  # type: ignore[arg-type]  # it is never given a slice


class NodeFields:
    """From the trees if they have the field, else from the catalog of each node's output.

    With `gaps`, a node is NaN where the lake lacks that catalog, or the time that its units need.
    """

    def __init__(
        self, forest: ForestReader, units: Units = "comoving", *, gaps: bool = False
    ) -> None:
        check_choice("units", units, UNIT_SYSTEMS)
        self.forest, self.units, self.gaps = forest, units, gaps
        self._is_rockstar = forest.about.catalog == "rockstar"
        self._product = CATALOG_KINDS[forest.about.catalog].product
        self._catalogs: dict[tuple[int, str], Catalog | None] = {}

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self.column(name).read(rows)

    def column(self, name: str) -> CatalogColumn:
        """A field or a component of one, a run's parameter, a, h, id or is_central.

        Consistent-Trees also has `rockstar_id`, and `host_` before any name.
        """
        forest, stored = self.forest, self.forest.stored
        name = rockstar_name(name) if self._is_rockstar else name
        if name == ID:
            return _column(ID, forest.ids, (), "1", "ID in the catalog of its output")
        if forest.has(name):
            return self._stored(name, None)
        if name == "is_central":
            return _column(name, self._is_central, (), "1", "is no satellite of another")
        if self._is_rockstar and (column := self._of_rockstar(name)):
            return column
        if name in forest.about.fields:
            return self._joined(name)
        if split := split_component(name, lambda whole: self.column(whole).row_shape):
            whole, index = split
            if forest.has(whole):
                return self._stored(whole, index)
            column = self.column(whole)
            about = f"{column.long_name} ({components_of(whole, *column.row_shape).names[index]})"
            return _column(whole, lambda rows: column.read(rows)[:, index], (), column.units, about)
        if name == "a":
            return _column(name, lambda rows: forest.outputs.a[forest.outputs_at(rows)])
        if (number := run_constant(stored, name)) is not None:
            return _column(name, lambda rows: np.full(len(rows), number))
        known = [*forest.sheet.fields, *forest.about.fields, *stored.run.parameters]
        raise UsageError(unknown_name(f"field of {forest.kind}", name, known))

    def _stored(self, name: str, component: int | None) -> CatalogColumn:
        field = self.forest.sheet.fields[name]
        read = partial(self.forest.read, NODES, name, component=component)
        if component is None:
            return self._in_units(name, read, field.row_shape)
        column, part = self._in_units(name, read, ()), components_of(name, field.width).names
        return replace(column, long_name=f"{column.long_name} ({part[component]})")

    def _is_central(self, rows: np.ndarray) -> np.ndarray:
        links = self.read("pid" if self._is_rockstar else FIRST_SUBHALO, rows)
        if self._is_rockstar:
            return links == NO_NODE
        is_central = links == self.forest.ids(rows)
        return (
            np.where(np.isnan(links), np.nan, is_central) if links.dtype.kind == "f" else is_central
        )

    def _of_rockstar(self, name: str) -> CatalogColumn | None:
        forest = self.forest
        if name == "rockstar_id":
            return _column(name, forest.rockstar_ids, (), "1", "ID in Rockstar's own list, or -1")
        if name in ROCKSTAR_VECTORS:
            parts = [self.column(part) for part in ROCKSTAR_VECTORS[name]]
            stack = lambda rows: np.stack([part.read(rows) for part in parts], axis=1)  # noqa: E731
            return _column(name, stack, (len(parts),), parts[0].units, name.lower())
        if not name.startswith(_HOST):
            return None
        column = self.column(name.removeprefix(_HOST))

        def of_hosts(rows: np.ndarray) -> np.ndarray:
            links, hosts = forest.read(NODES, "pid", rows), np.full(len(rows), NO_NODE)
            for number, places in self._by_output(rows):
                hosts[places] = forest.find(number, links[places]).rows
            return with_gaps(column.read(hosts[hosts != NO_NODE]), hosts != NO_NODE)

        return _column(
            column.name, of_hosts, column.row_shape, column.units, f"host's {column.long_name}"
        )

    def _by_output(self, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The number of each output, and the places among `rows` of its nodes."""
        outputs = self.forest.outputs_at(rows)
        order = outputs.argsort(kind="stable")
        distinct, firsts = np.unique(outputs[order], return_index=True)
        numbers = self.forest.outputs.numbers[distinct].tolist()
        return list(zip(numbers, np.split(order, firsts)[1:], strict=True))

    def _catalog_with(self, name: str, number: int) -> Catalog | None:
        kinds = (
            ["rockstar", "rockstar_out", "rockstar_binary"] if self._is_rockstar else ["subhalos"]
        )
        for kind in kinds:
            if (number, kind) not in self._catalogs:
                self._catalogs[number, kind] = self.forest.catalog(number, kind)
            try:
                if (catalog := self._catalogs[number, kind]) and catalog.column(name):
                    return catalog
            except MissingDataError:
                continue
        return None

    def _joined(self, name: str) -> CatalogColumn:
        forest, usual = self.forest, self.forest.about.fields[name]
        latest = (self._catalog_with(name, n) for n in forest.outputs.numbers[::-1].tolist())
        if example := next(filter(None, latest), None):
            like = example.read(name, slice(0, 0))
        else:
            like = np.empty((0, usual.width) if usual.width > 1 else 0, usual.dtype)

        def read(rows: np.ndarray) -> np.ndarray:
            parts, filled, lacking = [like], [np.empty(0, int)], []
            ids = forest.ids(rows)
            for number, places in self._by_output(rows):
                if not (catalog := self._catalog_with(name, number)):
                    lacking.append(number)
                    continue
                wanted = ids[places]
                if catalog.table in ("out", "binary"):
                    wanted = forest.rockstar_ids(rows[places])
                    places, wanted = places[wanted != NO_NODE], wanted[wanted != NO_NODE]
                else:
                    forest.check_against(catalog, rows[places])
                parts.append(catalog.read(name, forest.rows_in(catalog, wanted)))
                filled.append(places)
            if lacking and not self.gaps:
                raise MissingDataError(self._lack(name, lacking))
            present, values = np.zeros(len(rows), bool), np.concatenate(parts)
            present[order := np.concatenate(filled)] = True
            values = (as_signed(values) if name == FIRST_SUBHALO else values)[order.argsort()]
            return values if present.all() else with_gaps(values, present)

        return self._in_units(name, read, like.shape[1:])

    def _lack(self, name: str, numbers: list[int]) -> str:
        extended = "" if self._is_rockstar or name in SUBLINK_FIELDS else " or tree_extended.hdf5"
        return (
            f"{' '.join(self.forest.stored.run.key)}: {name} is not in its {self.forest.kind}, nor "
            f"in an ingested {self._product} catalog of the outputs {listing(numbers)}. Ingest "
            f'those{extended}, or pass missing="nan".'
        )

    @cached_property
    def _unit_ratios(self) -> tuple[float, float, float]:
        """SubLink copies its values from the catalogs, and says nothing of their units."""
        stored = self.forest.stored
        units = stored.run_contents.rows.get(self._product)
        if self._is_rockstar or units is None or not len(units):
            return stored.table_manifest(self.forest.kind).header.unit_ratios
        last = BoxReader(
            stored.storage, stored.run_contents, int(units["snapshot"][-1]), {}
        ).without_recording()
        return last.table_manifest(self._product).header.unit_ratios

    def _in_units(self, name: str, read: _Read, row_shape: tuple[int, ...]) -> CatalogColumn:
        forest, known = self.forest, self.forest.about.fields.get(name)
        quantity = QUANTITIES[known.quantity] if known else UNKNOWN_QUANTITY
        frame = partial(
            Frame,
            h=forest.stored.run.precise_parameter("HubbleParam"),
            unit_ratios=self._unit_ratios,
        )
        scales = np.array([quantity.scale(self.units, frame(a)) for a in forest.outputs.a.tolist()])
        largest = float(np.fmax.reduce(scales, initial=0)) or quantity.factor

        def converted(rows: np.ndarray) -> np.ndarray:
            values = read(rows)
            if retype := id_converter(name, self.units):
                return retype(values)
            if np.all(scales == largest):
                return apply_scale(values, largest)
            factors = scales[forest.outputs_at(rows)].reshape(-1, *[1] * len(row_shape))
            if np.isnan(factors).any() and not self.gaps:
                raise MissingDataError(
                    f"{' '.join(forest.stored.run.key)}: {name} in {self.units} units needs h or "
                    "each output's a, which the trees do not store. Ingest the run's catalogs, or "
                    'pass units="code" or missing="nan".'
                )
            return values * factors.astype(apply_scale(values[:0], largest).dtype)

        units = quantity.label(self.units, frame(1.0))
        return _column(name, converted, row_shape, units, known.description if known else name)
