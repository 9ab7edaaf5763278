"""Reading a few maps of one box at a time, from the lake or its cache, on any thread."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from camels_lake import stats
from camels_lake.box.box import Box
from camels_lake.errors import DamagedLakeError, MissingDataError, UsageError
from camels_lake.query.boxes import GAP, boxes_of
from camels_lake.query.lake import Lake
from camels_lake.query.sweep import job_of
from camels_lake.schema.products import SNAPSHOT
from camels_lake.stats.projections import axes_in
from camels_lake.stats.regions import AXES
from camels_lake.store.sheets import SheetReader

Key = tuple[str, int]  # run and snapshot


class MapReader:
    """`read` gives maps over (slab, u, v) for each field."""

    needs: tuple[str, ...]
    reads_single_slabs: bool

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
        selection = lake._selection.needing(self.needs)
        distinct, places = boxes_of(selection, lake._cache)
        self.fields = fields
        self._boxes = {
            (selection.runs[row].name, selection.snapshots[column]): distinct[places[row, column]]
            for row, column in np.argwhere(places != GAP)
        }

    def box(self, key: Key) -> Box:
        if key not in self._boxes:
            raise MissingDataError(
                f"The set has maps of {key[0]} snapshot {key[1]}, but this selection has no "
                f"{self.needs[0]} of it. Pass the right lake to `reading_from`."
            )
        return self._boxes[key]

    def read(self, key: Key, axis: str, slabs: Sequence[int]) -> list[Sequence[np.ndarray]]:
        raise NotImplementedError


class PublishedMaps(MapReader):
    needs, reads_single_slabs = ("cmd",), True

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
        super().__init__(lake, fields, options)
        self._sheets: dict[Key, tuple[SheetReader, int, int]] = {}

    def read(self, key: Key, axis: str, slabs: Sequence[int]) -> list[Sequence[np.ndarray]]:
        if key not in self._sheets:
            box = self.box(key).afresh()
            maps = stats.published_maps
            assert maps.template is not None
            sizes = maps.template(box, **maps.options(self.fields)).sizes
            sheet = box.stored.sheet("cmd", "maps").only(self.fields)
            self._sheets[key] = sheet, sizes["slab"], sizes["u"]
        sheet, count, side = self._sheets[key]
        starts = [(AXES.index(axis) * count + slab) * side**2 for slab in slabs]
        return [
            [sheet.read(name, slice(at, at + side**2)).reshape(side, side) for at in starts]
            for name in self.fields
        ]


class CachedMaps(MapReader):
    """A box that has left the cache is computed again."""

    needs, reads_single_slabs = (SNAPSHOT,), False

    def __init__(self, lake: Lake, fields: list[str], options: dict[str, Any]) -> None:
        check_cache(lake)
        super().__init__(lake, fields, options)
        self._job = job_of(stats.maps, {"fields": fields} | options, lake._selection, lake._cache)
        self._recipes, self._axes = self._job.recipes(), axes_in(self._job.options["axis"])

    def read(self, key: Key, axis: str, slabs: Sequence[int]) -> list[Sequence[np.ndarray]]:
        box, row = self.box(key), self._axes.index(axis)
        result, found = self._job.result_of(box.afresh(), self._recipes), []
        for name in self.fields:
            try:
                images = result.variables[name].data[row : row + 1]
            except DamagedLakeError:
                images = self._job.redo(box, name).variables[name].data[row : row + 1]
            found.append([images[0, slab] for slab in slabs])
        return list(found)


def check_cache(lake: Lake) -> None:
    if not lake._cache.write_to:
        raise UsageError(
            "Maps stream from the cache, so with cache=False every epoch would compute them again. "
            "Open the lake with a cache, or pass published=True."
        )
