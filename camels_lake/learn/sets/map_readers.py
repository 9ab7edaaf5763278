"""Readers that fetch a few maps of one box at a time, from the lake or its cache, on any thread."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from camels_lake import stats
from camels_lake.box.box import Box
from camels_lake.box.tracing import reader_of, with_empty_trace
from camels_lake.errors import (
    DamagedLakeError,
    MissingDataError,
    ResourceError,
    UsageError,
    byte_size,
)
from camels_lake.execution.tasks import warn_user
from camels_lake.query.fetching.plan import on_preview
from camels_lake.query.lake import Lake
from camels_lake.query.selections.boxes import GAP, boxes_of
from camels_lake.query.sweeps.planning import bind_to_selection
from camels_lake.results.evaluate import evaluate, parts_to_compute, recompute
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats import published
from camels_lake.stats.imaging.maps import checked_axes
from camels_lake.stats.imaging.regions import AXES
from camels_lake.store.tables.table_reader import PackedTableReader

RunAndSnapshot = tuple[str, int]


class MapReader:
    """The interface through which a set of maps reads its pixels, box by box."""

    products: tuple[str, ...]  # what a box must have for its maps to be read
    reads_single_slabs: bool  # if not, one read decodes all the slabs along an axis

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
        """Find the boxes of `lake` that have the reader's `products`, and ignore the others.

        `fields` names the maps to read. `options` are those of `Lake.maps`, and matter only for
        maps that are computed.
        """
        selection = lake._selection.requiring(self.products)
        distinct, box_indices = boxes_of(selection, lake._cache)
        boxes = list(distinct)  # made once, so that runs which share a twin share one object
        self.fields = fields
        self._boxes = {
            (selection.runs[row].name, selection.snapshots[column]): boxes[box_indices[row, column]]
            for row, column in np.argwhere(box_indices != GAP)
        }

    def box(self, key: RunAndSnapshot) -> Box:
        """Return the box of a run and snapshot, or raise an error if the lake lacks its maps."""
        if key not in self._boxes:
            raise MissingDataError(
                f"The set has maps of {key[0]} snapshot {key[1]}, but this selection has no "
                f"{self.products[0]} of it. Pass the right lake to `reading_from`."
            )
        return self._boxes[key]

    def check_cache_space(self, keys: Iterable[RunAndSnapshot]) -> None:
        """Raise a ResourceError if these boxes' maps must be cached, but do not all fit.

        This base method does nothing, which suits readers that need no cache.
        """

    def read(
        self, key: RunAndSnapshot, axis: str, slabs: Sequence[int]
    ) -> list[Sequence[np.ndarray]]:
        """Read one box's maps of `slabs` along `axis`: for each field, a (u, v) array per slab."""
        raise NotImplementedError


class PublishedMapReader(MapReader):
    """A reader of CMD's published maps, which are stored in the lake."""

    products, reads_single_slabs = ("cmd",), True

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
        super().__init__(lake, fields, options)
        # For each box read so far: its stored table, its slabs per axis and its pixels per side.
        self._tables: dict[RunAndSnapshot, tuple[PackedTableReader, int, int]] = {}

    def read(
        self, key: RunAndSnapshot, axis: str, slabs: Sequence[int]
    ) -> list[Sequence[np.ndarray]]:
        """Read just these slabs from the lake: for each field, a (u, v) array per slab."""
        if key not in self._tables:
            box = with_empty_trace(self.box(key))
            sizes = published.PublishedMaps(self.fields).template(box).sizes
            table = reader_of(box).table_reader("cmd", "maps", self.fields).with_fields(self.fields)
            self._tables[key] = table, sizes["slab"], sizes["u"]
        table, slab_count, side = self._tables[key]
        starts = [(AXES.index(axis) * slab_count + slab) * side**2 for slab in slabs]
        spans = [slice(start, start + side**2) for start in starts]
        return [
            [table.read(name, span).reshape(side, side) for span in spans] for name in self.fields
        ]


class CachedMapReader(MapReader):
    """A reader of maps that were computed from snapshots, which are in the lake's cache."""

    products, reads_single_slabs = (SNAPSHOT,), False

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
        """Prepare to read as `MapReader` does, or raise a UsageError if the lake has no cache."""
        if not lake._cache.write_to:
            raise UsageError(
                "Maps stream from the cache, so with cache=False every epoch would compute them "
                "again. Open the lake with a cache, or pass published=True."
            )
        super().__init__(lake, fields, options)
        self._cache = lake._cache
        bound = bind_to_selection(
            lake._selection, lake._cache, stats.maps, {"fields": fields} | options
        )
        self._call = StatisticCall.of(bound, lake._cache)
        self._axes = checked_axes(bound.options["axis"])

    def check_cache_space(self, keys: Iterable[RunAndSnapshot]) -> None:
        """Raise a ResourceError if these boxes' maps are not all cached and would not all fit.

        In a cache that is too small, each box would evict another in every epoch.
        """
        boxes = list({id(box): box for box in map(self.box, keys)}.values())
        if not any(parts_to_compute(self._call, with_empty_trace(box)) for box in boxes):
            return
        template = on_preview(boxes[0], self._call.bound.template)
        size = len(boxes) * sum(template[name].nbytes for name in self.fields)
        location, capacity = self._cache.writable_space()
        if size > capacity:
            raise ResourceError(
                f"The maps of these {len(boxes):,} boxes take {byte_size(size)}, but {location} "
                f"has room for {byte_size(capacity)}, so every epoch would compute them again. "
                "Give open_lake a cache= or cache_size= with more room (--cache, --cache-size), "
                "or choose fewer fields, pixels or runs."
            )

    def read(
        self, key: RunAndSnapshot, axis: str, slabs: Sequence[int]
    ) -> list[Sequence[np.ndarray]]:
        """Read these slabs from the cache: for each field, a (u, v) array per slab.

        Maps that were evicted or are damaged are computed again, with a warning.
        """
        box, axis_index = with_empty_trace(self.box(key)), self._axes.index(axis)
        one_axis = slice(axis_index, axis_index + 1)
        if parts_to_compute(self._call, box):
            warn_user(
                "Maps of this set have left the cache, and are computed again, which is slow."
            )
        result = evaluate(self._call, box, warn_user)
        by_field: list[Sequence[np.ndarray]] = []
        for name in self.fields:
            try:
                images = result.variables[name].data[one_axis]
            except DamagedLakeError:
                images = recompute(self._call, box, warn_user, name).variables[name].data[one_axis]
            by_field.append([images[0, slab] for slab in slabs])
        return by_field
