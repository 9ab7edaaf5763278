"""Maps as a training set, whose pixels stay in the lake or its cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake.errors import MissingDataError, OutdatedError, UsageError, check_flags, listing
from camels_lake.learn.sets import pixels
from camels_lake.learn.sets.base import Arrays, TrainingSet
from camels_lake.learn.sets.labelled_boxes import Words, check_like, settle
from camels_lake.learn.sets.map_readers import CachedMaps, Key, MapReader, PublishedMaps
from camels_lake.learn.sets.split import Split
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.query.lake import Lake, open_lake
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.choices import as_list

_OWN_OPTIONS = "fields", "published", "monopole", "quadrants", "keep_slabs", "missing"
_DRIFT = 1e-3  # dex by which a map's mean may differ when another device computes it again
_PLACE = "run", "snapshot", "axis", "slab"


@dataclass(frozen=True, repr=False, eq=False)
class MapsSet(TrainingSet):
    """A sample is one map or quadrant, with a channel for each field.

    `columns` has its `axis`, `slab` and `quadrant`, which is -1 for a whole map.
    """

    kind = "maps"

    lake: Lake | None = None
    """Where the pixels are read from. A saved set opens the one that `source` names."""

    @property
    def fields(self) -> list[str]:
        """The names of the channels."""
        return self.recipe["fields"]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one sample: (field, u, v)."""
        side = int(self.shared["pixels"])
        return len(self.fields), side, side

    @property
    def periodic(self) -> bool:
        """Whether opposite edges of a sample meet, as circular padding assumes."""
        return not self.recipe["quadrants"] and self.recipe.get("width") is None

    def read(self, rows: ArrayLike | slice = slice(None)) -> np.ndarray:
        """Read these samples, scaled and standardised, as float32 over (sample, field, u, v)."""
        numbers = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]
        images, pieces = np.empty((len(numbers), *self.shape), np.float32), self.pieces(numbers)
        read = thread_map(lambda piece: self.read_piece(numbers[piece], [0] * len(piece)), pieces)
        for piece, samples in zip(pieces, read, strict=True):
            images[piece] = samples
        return images

    def reading_from(self, lake: Lake) -> Self:
        """The same set, for a lake that has moved. Pass `lake.nbody` if it was made from that."""
        return replace(self, lake=lake)

    def check_room(self) -> None:
        """Refuse computed maps that are not all in the cache, and do not all fit in it.

        :meta private:
        """
        self._reader.check_room(_boxes_in(self.columns))

    def pieces(self, rows: np.ndarray) -> list[np.ndarray]:
        """Places in `rows`, grouped so that one read serves each group.

        :meta private:
        """
        names = _PLACE if self._reader.reads_single_slabs else _PLACE[:-1]
        groups: dict[tuple[Any, ...], list[int]] = {}
        keys = zip(*(self.columns[name][rows].tolist() for name in names), strict=True)
        for place, key in enumerate(keys):
            groups.setdefault(key, []).append(place)
        return list(map(np.array, groups.values()))

    @property
    def piece_bytes(self) -> int:
        """What one read decodes.

        :meta private:
        """
        slabs = 1 if self._reader.reads_single_slabs else int(self.shared["slabs"])
        return 4 * math.prod(self.shape) * slabs * (4 if self.recipe["quadrants"] else 1)

    def read_piece(self, rows: np.ndarray, turns: Sequence[int]) -> list[np.ndarray]:
        """The samples of one of the `pieces`, each under one of the square's eight symmetries.

        :meta private:
        """
        run, snapshot, axis = (self.columns[name][rows[0]].item() for name in _PLACE[:-1])
        slabs = self.columns["slab"][rows].tolist()
        distinct = list(dict.fromkeys(slabs))
        images = self._reader.read((run, snapshot), axis, distinct)
        return [
            self._scaled([of_field[distinct.index(slab)] for of_field in images], row, turn)
            for row, slab, turn in zip(rows, slabs, turns, strict=True)
        ]

    def _scaled(self, images: list[np.ndarray], row: int, turn: int) -> np.ndarray:
        sample = np.empty(self.shape, np.float32)
        floors, means, stds = (self.normalisation[w].tolist() for w in ("floor", "mean", "std"))
        for channel, (image, name) in enumerate(zip(images, self.fields, strict=True)):
            logs = pixels.logarithm(pixels.cut(image, self.columns["quadrant"][row]), name)
            level, own_mean = pixels.fill(logs, floors[channel])
            drift = abs(level - self.columns["summary"][row, channel, 1])
            if logs.shape != self.shape[1:] or drift > _DRIFT:
                raise OutdatedError(
                    f"The {name} maps of {self.run[row]} are not those from which the set was "
                    "made, so its labels may not be theirs. Make the set again."
                )
            logs -= means[channel] if self.recipe["monopole"] else own_mean
            logs /= stds[channel]
            sample[channel] = pixels.turned(logs, turn)
        return sample

    @cached_property
    def _reader(self) -> MapReader:
        lake = self.lake
        if lake is None:
            lake = open_lake(self.source["lake"], **self.source["opened_with"])
            lake = lake.sel(snapshot=np.unique(self.columns["snapshot"]))
            lake = lake.nbody if self.source["twins"] else lake
        options = {word: v for word, v in self.recipe.items() if word not in _OWN_OPTIONS}
        return (PublishedMaps if self.recipe["published"] else CachedMaps)(
            lake, self.fields, options
        )

    def _measure(self) -> Arrays:
        summary = self.columns["summary"]
        if empty := np.array(self.fields)[~summary[..., 0].any(axis=0)].tolist():
            raise MissingDataError(f"Every training map of {listing(empty)} is empty.")
        return pixels.normalisation_of(summary, self.shape[-1] ** 2, self.recipe["monopole"])

    @staticmethod
    def _maker() -> Callable[..., Any]:
        return maps_set


def maps_set(
    lake: Lake,
    fields: str | Sequence[str] = "Mtot",
    *,
    published: bool = False,
    monopole: bool = True,
    quadrants: bool | Sequence[int] = False,
    keep_slabs: Sequence[int] | None = None,
    labels: Words = None,
    split: Split | int | None = None,
    like: MapsSet | None = None,
    missing: Literal["raise", "drop"] = "raise",
    **options: Any,
) -> MapsSet:
    """log10 of maps (of 1 + Mstar), standardised field by field. Computes or reads each once now.

    A pixel that is zero or NaN takes the least value of the training side.

    - `monopole=False` takes from each sample its own mean, after the logarithm.
    - `quadrants`: cut each map in four; a list of numbers from 0 to 3 keeps just those.
    - `keep_slabs`: the numbers of the slabs to use along each axis; by default all.
    - `published` and the `options`, such as `pixels` and `slabs`: as in `Lake.maps`.

    The other options are those of `spectra_set`.
    """
    check_flags({"published": published, "monopole": monopole}, "published monopole")
    names = list(dict.fromkeys(as_list("fields", fields, str, "a name")))
    kept = None if quadrants is True else quadrants
    parts = [] if quadrants is False else _chosen("quadrants", kept, 4)
    own = names, published, monopole, parts or False, keep_slabs, missing
    recipe = dict(zip(_OWN_OPTIONS, own, strict=True)) | options
    check_like(like, MapsSet.kind, recipe, "fields monopole weight species")
    if "errors" in options:
        raise UsageError("A set of maps takes no errors=. Leave out the runs that fail.")
    needs = (PublishedMaps if published else CachedMaps).needs
    lake, origin = settle(lake, needs, missing, labels, split, like)
    maps = lake.maps(names, published=published, **options)
    shared = _geometry(maps, bool(parts), like)
    maps = maps.isel(slab=_chosen("keep_slabs", keep_slabs, maps.sizes["slab"]))
    parts = parts or [pixels.WHOLE]
    if not published:
        CachedMaps(lake, names, options).check_room(_boxes_in(origin.columns))
    summary = _summary(maps, names, parts)
    places, axis, slab, part = np.indices(summary.shape[:-2]).reshape(4, -1)
    columns = {"axis": maps.axis.values.astype(str)[axis], "slab": maps.slab.values[slab]}
    columns |= {"quadrant": np.array(parts)[part]}
    columns["summary"] = summary.reshape(-1, *summary.shape[-2:])
    data = origin.set_of(MapsSet, recipe, columns, shared, places)
    for name, unusable in zip(names, columns["summary"][..., -1].T, strict=True):
        if wrong := dict.fromkeys(data.run[unusable > 0].tolist()):
            raise UsageError(
                f"{name} is negative or infinite in maps of {listing(wrong)}, so it has no "
                "logarithm. Choose another field, or leave out those runs."
            )
    data = replace(data, source=data.source | _whereabouts(lake), lake=lake)
    return data._normalised(like, MapsSet._measure)


def _boxes_in(columns: Arrays) -> Iterator[Key]:
    return zip(columns["run"].tolist(), columns["snapshot"].tolist(), strict=True)


def _chosen(word: str, choice: Any, count: int) -> list[int]:
    numbers = list(range(count)) if choice is None else as_list(word, choice, int, "a number")
    if len(set(numbers)) < len(numbers) or not set(numbers) <= set(range(count)):
        raise UsageError(f"{word}= takes distinct numbers from 0 to {count - 1}, not {choice!r}.")
    return numbers


def _geometry(maps: xr.Dataset, in_quadrants: bool, like: MapsSet | None) -> Arrays:
    side, odd = divmod(maps.sizes["u"], 2 if in_quadrants else 1)
    if odd:
        raise UsageError(f"Maps of {maps.sizes['u']} pixels a side have no quadrants.")
    own = {"pixels": side, "width": 2 * side * float(maps.u[0])}
    own["thickness"] = maps.attrs["slab_thickness_Mpc_h"]
    if like is not None and not all(
        math.isclose(v, like.shared[w], rel_tol=1e-4) for w, v in own.items()
    ):
        words = "{pixels} pixels across {width:g} Mpc/h, {thickness:g} Mpc/h thick".format
        raise UsageError(
            f"These samples are {words(**own)}, but the other set's are {words(**like.shared)}. "
            "Make them alike with quadrants=, pixels= and slabs=."
        )
    return {word: np.array(value) for word, value in (own | {"slabs": maps.sizes["slab"]}).items()}


def _summary(maps: xr.Dataset, names: list[str], quadrants: list[int]) -> np.ndarray:
    """Over (box, axis, slab, quadrant, field, item), in one pass that also fills the cache."""
    sizes = {"quadrant": len(quadrants), "item": len(pixels.SUMMARY)}
    lazy = {
        name: xr.apply_ufunc(
            pixels.summaries,
            maps[name].variable,
            kwargs={"field": name, "quadrants": quadrants},
            input_core_dims=[["u", "v"]],
            output_core_dims=[list(sizes)],
            dask="parallelized",
            output_dtypes=[float],
            dask_gufunc_kwargs={"output_sizes": sizes},
        )
        for name in names
    }
    found = xr.Dataset(lazy).compute().transpose(*GRID_DIMS, "axis", "slab", *sizes)
    stacked = np.stack([found[name].values for name in names], axis=-2)
    return stacked.reshape(-1, *stacked.shape[2:])


def _whereabouts(lake: Lake) -> dict[str, Any]:
    selection, places = lake._selection, lake._cache.write_to
    opened: dict[str, Any] = {"suite": selection.suite, "volume": selection.volume}
    if len(places) == 1:
        opened["cache"] = places[0].storage.location
    if len({place.cap for place in places}) == 1:
        opened["cache_size"] = float(places[0].cap)
    return {"opened_with": opened, "twins": selection.of_twins}
