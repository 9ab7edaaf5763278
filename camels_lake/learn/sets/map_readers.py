"""Reading a few maps of one box at a time, from the lake or its cache, on any thread."""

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

Key = tuple[str, int]  # run and snapshot


class MapReader:
    """`read` gives maps over (slab, u, v) for each field."""

    needs: tuple[str, ...]
    reads_single_slabs: bool

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
        selection = lake._selection.requiring(self.needs)
        distinct, places = boxes_of(selection, lake._cache)
        boxes = list(distinct)  # so that runs which share a twin have the same object
        self.fields = fields
        self._boxes = {
            (selection.runs[row].name, selection.snapshots[column]): boxes[places[row, column]]
            for row, column in np.argwhere(places != GAP)
        }

    def box(self, key: Key) -> Box:
        if key not in self._boxes:
            raise MissingDataError(
                f"The set has maps of {key[0]} snapshot {key[1]}, but this selection has no "
                f"{self.needs[0]} of it. Pass the right lake to `reading_from`."
            )
        return self._boxes[key]

    def check_room(self, keys: Iterable[Key]) -> None:
        """Refuses boxes whose maps cannot all be kept until the next epoch."""

    def read(self, key: Key, axis: str, slabs: Sequence[int]) -> list[Sequence[np.ndarray]]:
        raise NotImplementedError


class PublishedMaps(MapReader):
    needs, reads_single_slabs = ("cmd",), True

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
        super().__init__(lake, fields, options)
        self._sheets: dict[Key, tuple[PackedTableReader, int, int]] = {}

    def read(self, key: Key, axis: str, slabs: Sequence[int]) -> list[Sequence[np.ndarray]]:
        if key not in self._sheets:
            box = with_empty_trace(self.box(key))
            sizes = published.PublishedMaps(self.fields).template(box).sizes
            sheet = reader_of(box).table_reader("cmd", "maps").with_fields(self.fields)
            self._sheets[key] = sheet, sizes["slab"], sizes["u"]
        sheet, count, side = self._sheets[key]
        starts = [(AXES.index(axis) * count + slab) * side**2 for slab in slabs]
        return [
            [sheet.read(name, slice(at, at + side**2)).reshape(side, side) for at in starts]
            for name in self.fields
        ]


class CachedMaps(MapReader):
    """A box that has left the cache is computed again, with a warning."""

    needs, reads_single_slabs = (SNAPSHOT,), False

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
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
        self._call, self._axes = (
            StatisticCall.of(bound, lake._cache),
            checked_axes(bound.options["axis"]),
        )

    def check_room(self, keys: Iterable[Key]) -> None:
        """In a cache that is too small, each box would evict another in every epoch."""
        boxes = list({id(box): box for box in map(self.box, keys)}.values())
        if not any(parts_to_compute(self._call, with_empty_trace(box)) for box in boxes):
            return
        example = self._call.bound.template(boxes[0])
        size = len(boxes) * sum(example[name].nbytes for name in self.fields)
        place, room = self._cache.writable_space()
        if size > room:
            raise ResourceError(
                f"The maps of these {len(boxes):,} boxes take {byte_size(size)}, but {place} has "
                f"room for {byte_size(room)}, so every epoch would compute them again. Give "
                "open_lake a cache= or cache_size= with more room (--cache, --cache-size), or "
                "choose fewer fields, pixels or runs."
            )

    def read(self, key: Key, axis: str, slabs: Sequence[int]) -> list[Sequence[np.ndarray]]:
        box, row, found = with_empty_trace(self.box(key)), self._axes.index(axis), []
        if parts_to_compute(self._call, box):
            warn_user(
                "Maps of this set have left the cache, and are computed again, which is slow."
            )
        result = evaluate(self._call, box, warn_user)
        for name in self.fields:
            try:
                images = result.variables[name].data[row : row + 1]
            except DamagedLakeError:
                images = (
                    recompute(self._call, box, warn_user, name).variables[name].data[row : row + 1]
                )
            found.append([images[0, slab] for slab in slabs])
        return list(found)
