"""Training sets whose samples are maps. The pixels stay in the lake or its cache until read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import MissingDataError, OutdatedError, UsageError, check_flags, listing
from camels_lake.learn.sets import pixels
from camels_lake.learn.sets.base import Arrays, TrainingSet
from camels_lake.learn.sets.labelled_boxes import (
    LabelledBoxes,
    LabelNames,
    check_compatible,
    label_boxes,
)
from camels_lake.learn.sets.map_readers import (
    CachedMapReader,
    MapReader,
    PublishedMapReader,
    RunAndSnapshot,
)
from camels_lake.learn.sets.several_suites import samples_of_suites
from camels_lake.learn.sets.split import Split
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.query.lake import Lake, open_lake
from camels_lake.query.selections.selection import provenance
from camels_lake.runtime.threads import thread_map
from camels_lake.schema.choices import as_list
from camels_lake.schema.suites import hydro_name

# The entries of a recipe that are not passed on to `Lake.maps`.
_SET_OPTIONS = "fields", "published", "monopole", "quadrants", "keep_slabs", "missing"
_MEAN_TOLERANCE = 1e-3  # dex by which a map's mean may differ if another device computes it again
_AXIS_COLUMNS = "run", "snapshot", "axis"  # together, these name one axis of one box


@dataclass(frozen=True, repr=False, eq=False)
class MapsSet(TrainingSet):
    """A training set in which each sample is one map or quadrant, with a channel for each field.

    `cl.learn.maps_set` makes one. It has all the members of `cl.learn.TrainingSet`. Its `columns`
    also give each sample's `axis`, `slab` and `quadrant`, which is -1 for a whole map.

    Attributes
    ----------
    lake
        The lake that the pixels are read from. It is None for a saved set, which opens the lake
        that `source` names.

    Examples
    --------
    >>> one_run = cl.open_lake("demo/lake").sel(run="SB35_0", z=0)
    >>> data = cl.learn.maps_set(one_run, "Mgas", pixels=16, slabs=2, kernel="cic")
    >>> len(data), data.shape, data.periodic
    (6, (1, 16, 16), True)
    """

    kind = "maps"

    lake: Lake | None = None

    @property
    def fields(self) -> list[str]:
        """The name of the field in each channel."""
        return self.recipe["fields"]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one sample, over (field, u, v)."""
        side = int(self.shared["pixels"])
        return len(self.fields), side, side

    @property
    def periodic(self) -> bool:
        """Whether the opposite edges of a sample meet, as circular padding assumes."""
        return not self.recipe["quadrants"] and self.recipe.get("width") is None

    def read(self, rows: ArrayLike | slice = slice(None)) -> np.ndarray:
        """Read samples from the lake or its cache, as a model sees them.

        To go through a set that is too large for memory, use `cl.learn.loader`.

        Parameters
        ----------
        rows
            The samples to read: their indices, a boolean mask or a slice. By default all are read.

        Returns
        -------
        numpy.ndarray
            The standardised log10 of the maps, in float32 over (sample, field, u, v).

        Raises
        ------
        OutdatedError
            If the lake's maps have been replaced since the set was made.

        Examples
        --------
        >>> one_run = cl.open_lake("demo/lake").sel(run="SB35_0", z=0)
        >>> data = cl.learn.maps_set(one_run, "Mgas", pixels=16, slabs=2, kernel="cic")
        >>> data.read([0, 3]).shape
        (2, 1, 16, 16)
        """
        indices = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]
        images, groups = np.empty((len(indices), *self.shape), np.float32), self.groups(indices)
        reads = thread_map(lambda group: self.read_group(indices[group], [0] * len(group)), groups)
        for group, samples in zip(groups, reads, strict=True):
            images[group] = samples
        return images

    def reading_from(self, lake: Lake) -> Self:
        """Return the same set with its pixels read from another lake, such as one that has moved.

        This reads no data.

        Parameters
        ----------
        lake
            A selection that contains the set's boxes. Pass `lake.nbody` if the set was made from
            twins.

        Returns
        -------
        MapsSet
            The set, with the same samples, labels, split and normalisation.

        Examples
        --------
        >>> one_run = cl.open_lake("demo/lake").sel(run="SB35_0", z=0)
        >>> cl.learn.maps_set(one_run, "Mgas", pixels=16, slabs=2, kernel="cic").save("gas-maps")
        >>> cl.learn.open_set("gas-maps").reading_from(one_run).read(0).shape
        (1, 1, 16, 16)
        """
        return replace(self, lake=lake)

    def check_cache_space(self) -> None:
        """Raise a ResourceError if computed maps are not all in the cache and would not all fit.

        :meta private:
        """
        origins = np.array(list(map(self._origin, range(len(self)))), str).reshape(-1, 2)
        for origin, reader in self._readers.items():
            reader.check_cache_space(_box_keys(self.take((origins == origin).all(axis=1)).columns))

    def groups(self, rows: np.ndarray) -> list[np.ndarray]:
        """Group the samples `rows` so that one read serves each group; return indices into `rows`.

        :meta private:
        """
        names = [name for name in ("suite", "volume", *_AXIS_COLUMNS) if name in self.columns]
        if self._reader_class.reads_single_slabs:
            names.append("slab")
        groups: dict[tuple[Any, ...], list[int]] = {}
        keys = zip(*(self.columns[name][rows].tolist() for name in names), strict=True)
        for index, key in enumerate(keys):
            groups.setdefault(key, []).append(index)
        return list(map(np.array, groups.values()))

    @property
    def bytes_per_read(self) -> int:
        """The bytes of pixels that the read of one of the `groups` decodes.

        :meta private:
        """
        slabs = 1 if self._reader_class.reads_single_slabs else int(self.shared["slabs"])
        return 4 * math.prod(self.shape) * slabs * (4 if self.recipe["quadrants"] else 1)

    def read_group(self, rows: np.ndarray, symmetries: Sequence[int]) -> list[np.ndarray]:
        """Read the samples `rows` of one group, each standardised and under its symmetry (0 to 7).

        :meta private:
        """
        run, snapshot, axis = (self.columns[name][rows[0]].item() for name in _AXIS_COLUMNS)
        slabs = self.columns["slab"][rows].tolist()
        distinct = list(dict.fromkeys(slabs))
        by_field = self._readers[self._origin(rows[0])].read((run, snapshot), axis, distinct)
        return [
            self._make_sample([images[distinct.index(slab)] for images in by_field], row, symmetry)
            for row, slab, symmetry in zip(rows, slabs, symmetries, strict=True)
        ]

    def _make_sample(self, images: list[np.ndarray], row: int, symmetry: int) -> np.ndarray:
        """Turn the raw map of each field into sample `row`: cut, logged, standardised and rotated.

        Each map's mean is checked against the one recorded when the set was made.
        """
        sample = np.empty(self.shape, np.float32)
        floors, means, stds = (self.normalisation[key].tolist() for key in ("floor", "mean", "std"))
        quadrant = self.columns["quadrant"][row]
        for channel, (image, name) in enumerate(zip(images, self.fields, strict=True)):
            logs = pixels.log_pixels(pixels.cut_quadrant(image, quadrant), name)
            filled_mean, sample_mean = pixels.fill_empty_pixels(logs, floors[channel])
            drift = abs(filled_mean - self.columns["summary"][row, channel, pixels.MEAN])
            if logs.shape != self.shape[1:] or drift > _MEAN_TOLERANCE:
                raise OutdatedError(
                    f"The {name} maps of {self.run[row]} are not those from which the set was "
                    "made, so the set's labels may be wrong for them. Make the set again."
                )
            logs -= means[channel] if self.recipe["monopole"] else sample_mean
            logs /= stds[channel]
            sample[channel] = pixels.apply_symmetry(logs, symmetry)
        return sample

    @property
    def _reader_class(self) -> type[MapReader]:
        """The kind of reader that the set's pixels need."""
        return PublishedMapReader if self.recipe["published"] else CachedMapReader

    def _origin(self, row: int) -> tuple[str, str]:
        """Return the suite and volume of a sample, which are empty in a set that has only one."""
        if "suite" not in self.columns:
            return "", ""
        return str(self.columns["suite"][row]), str(self.columns["volume"][row])

    @cached_property
    def _readers(self) -> dict[tuple[str, str], MapReader]:
        """The reader of each `_origin`. For a saved set, the first use opens its lake."""
        options = {name: value for name, value in self.recipe.items() if name not in _SET_OPTIONS}
        rows: dict[tuple[str, str], list[int]] = {}
        for row in range(len(self)):
            rows.setdefault(self._origin(row), []).append(row)
        return {
            origin: self._reader_class(self._lake_of(origin, own), self.fields, options)
            for origin, own in rows.items()
        }

    def _lake_of(self, origin: tuple[str, str], rows: list[int]) -> Lake:
        """Return the selection from which the samples `rows`, all of one `origin`, are read."""
        suite, volume = origin
        if self.lake is None:
            names = {
                "suite": hydro_name(suite) if self.source["twins"] else suite,
                "volume": volume,
            }
            opened_with = self.source["opened_with"] | (names if suite else {})
            lake = open_lake(self.source["lake"], **opened_with)
            lake = lake.sel(snapshot=np.unique(self.columns["snapshot"][rows]))
            return lake.nbody if self.source["twins"] else lake
        parts = self.lake.split()
        if not suite:
            if len(parts) == 1:
                return parts[0]
            suite, volume = self.source["suite"], self.source["volume"]
        for part in parts:
            names = provenance(part._selection)
            if (names["suite"], names["volume"]) == (suite, volume):
                return part
        raise MissingDataError(
            f"The set has maps of {suite} {volume}, but this selection does not. Pass the right "
            "lake to `reading_from`."
        )

    def _measure_normalisation(self) -> Arrays:
        """Return each field's `floor`, `mean` and `std`, from the samples' stored summaries."""
        summary = self.columns["summary"]
        if empty := np.array(self.fields)[~summary[..., pixels.COUNT].any(axis=0)].tolist():
            raise MissingDataError(f"Every training map of {listing(empty)} is empty.")
        pixel_count = self.shape[-1] ** 2
        return pixels.normalisation_from_summary(summary, pixel_count, self.recipe["monopole"])

    @staticmethod
    def _factory() -> Callable[..., Any]:
        """Return `maps_set`, which makes this kind of set."""
        return maps_set


@fill_docstring
def maps_set(
    lake: Lake,
    fields: str | Sequence[str] = "Mtot",
    *,
    published: bool = False,
    monopole: bool = True,
    quadrants: bool | Sequence[int] = False,
    keep_slabs: Sequence[int] | None = None,
    labels: LabelNames = None,
    split: Split | int | None = None,
    like: MapsSet | None = None,
    missing: Literal["raise", "drop"] = "raise",
    **options: Any,
) -> MapsSet:
    """Make a training set of maps, with one sample for each slab along each axis of each box.

    A pixel is the log10 of the map (of 1 + the map for Mstar), standardised field by field. A pixel
    that is zero or NaN takes the least value of the training side. Every map is computed or read
    once now, to measure it. The set holds no pixels: they stay in the lake or its cache.

    Parameters
    ----------
    {learning.LAKE}
    fields
        The fields of `Lake.maps`, each of which becomes a channel. They must not be negative.
    published
        Whether to take CMD's published maps instead of computing them from snapshots.
    monopole
        Whether samples keep their own mean level. If False, each sample's mean is subtracted after
        the logarithm.
    quadrants
        Whether to cut each map into four samples, which are not periodic. A list of numbers from
        0 to 3 keeps just those quadrants.
    keep_slabs
        The numbers of the slabs to use along each axis. By default all are used.
    {learning.LABELS}
    {learning.SPLIT}
    {learning.LIKE}
    {learning.MISSING}
    **options
        Further options of `Lake.maps`, such as `pixels`, `slabs` and `axis`.

    Returns
    -------
    MapsSet
        The set, whose `read` method gives inputs over (sample, field, u, v), with targets `y` over
        (sample, label).

    Raises
    ------
    ResourceError
        If computed maps would not all fit in the cache. This is found before any is computed.

    Examples
    --------
    >>> one_run = cl.open_lake("demo/lake").sel(run="SB35_0", z=0)
    >>> data = cl.learn.maps_set(one_run, "Mgas", quadrants=True, pixels=16, slabs=2, kernel="cic")
    >>> data.read().shape
    (24, 1, 8, 8)
    """
    check_flags({"published": published, "monopole": monopole}, "published monopole")
    names = list(dict.fromkeys(as_list("fields", fields, str, "a name")))
    if quadrants is False:
        kept_quadrants = []
    else:
        kept_quadrants = _resolve_indices("quadrants", None if quadrants is True else quadrants, 4)
    recipe = {
        "fields": names,
        "published": published,
        "monopole": monopole,
        "quadrants": kept_quadrants or False,
        "keep_slabs": keep_slabs,
        "missing": missing,
        **options,
    }
    check_compatible(like, MapsSet.kind, recipe, ["fields", "monopole", "weight", "species"])
    if "errors" in options:
        raise UsageError("A set of maps takes no errors=. Leave out the runs that fail.")
    products = PublishedMapReader.products if published else CachedMapReader.products

    def samples(part: Lake, like: MapsSet | None) -> MapsSet:
        """Return the samples of one suite and volume, not yet normalised."""
        return _maps_of(*label_boxes(part, products, missing, labels, split, like), recipe, like)

    data = samples_of_suites(lake, like, samples)
    if "suite" in data.columns:
        data = replace(data, lake=lake)
    return data._with_normalisation(like, MapsSet._measure_normalisation)


def _maps_of(
    lake: Lake, boxes: LabelledBoxes, recipe: dict[str, Any], like: MapsSet | None
) -> MapsSet:
    """Compute or read the maps of some labelled boxes, and return a set of their summaries."""
    names, published, keep_slabs = recipe["fields"], recipe["published"], recipe["keep_slabs"]
    kept_quadrants = recipe["quadrants"]
    options = {name: value for name, value in recipe.items() if name not in _SET_OPTIONS}
    maps = lake.maps(names, published=published, **options)
    shared = _sample_geometry(maps, bool(kept_quadrants), like)
    maps = maps.isel(slab=_resolve_indices("keep_slabs", keep_slabs, maps.sizes["slab"]))
    kept_quadrants = kept_quadrants or [pixels.WHOLE_MAP]
    if not published:
        CachedMapReader(lake, names, options).check_cache_space(_box_keys(boxes.columns))

    summary = _compute_summaries(maps, names, kept_quadrants)
    box, axis, slab, quadrant = np.indices(summary.shape[:-2]).reshape(4, -1)
    columns = {
        "axis": maps.axis.values.astype(str)[axis],
        "slab": maps.slab.values[slab],
        "quadrant": np.array(kept_quadrants)[quadrant],
        "summary": summary.reshape(-1, *summary.shape[-2:]),
    }
    data = boxes.make_set(MapsSet, recipe, columns, shared, box)
    for name, unusable in zip(names, columns["summary"][..., pixels.UNUSABLE].T, strict=True):
        if bad_runs := dict.fromkeys(data.run[unusable > 0].tolist()):
            raise UsageError(
                f"{name} is negative or infinite in maps of {listing(bad_runs)}, so it has no "
                "logarithm. Choose another field, or leave out those runs."
            )
    return replace(data, source=data.source | _how_to_reopen(lake), lake=lake)


def _box_keys(columns: Arrays) -> Iterator[RunAndSnapshot]:
    """Return the run and snapshot of each row of `columns`."""
    return zip(columns["run"].tolist(), columns["snapshot"].tolist(), strict=True)


def _resolve_indices(option: str, value: Any, count: int) -> list[int]:
    """Return an option's `value` as a list of distinct indices below `count`; None means all."""
    indices = list(range(count)) if value is None else as_list(option, value, int, "a number")
    if len(set(indices)) < len(indices) or not set(indices) <= set(range(count)):
        raise UsageError(f"{option}= takes distinct numbers from 0 to {count - 1}, not {value!r}.")
    return indices


def _sample_geometry(maps: xr.Dataset, in_quadrants: bool, like: MapsSet | None) -> Arrays:
    """Return a sample's `pixels` per side, `width` and `thickness`, and the `slabs` per axis.

    Lengths are in comoving Mpc/h. The samples of `like`, if given, must have the same size.
    """
    side, remainder = divmod(maps.sizes["u"], 2 if in_quadrants else 1)
    if remainder:
        raise UsageError(
            f"Maps of {maps.sizes['u']} pixels a side cannot be cut into quadrants. Choose an even "
            "number of pixels."
        )
    geometry = {
        "pixels": side,
        "width": 2 * side * float(maps.u[0]),  # the first pixel's centre is half a pixel in
        "thickness": maps.attrs["slab_thickness_Mpc_h"],
    }
    if like is not None and not all(
        math.isclose(value, like.shared[name], rel_tol=1e-4) for name, value in geometry.items()
    ):
        size = "{pixels} pixels across {width:g} Mpc/h, {thickness:g} Mpc/h thick"
        raise UsageError(
            f"These samples are {size.format(**geometry)}, but the other set's are "
            f"{size.format(**like.shared)}. Make them alike with quadrants=, pixels= and slabs=."
        )
    geometry["slabs"] = maps.sizes["slab"]
    return {name: np.array(value) for name, value in geometry.items()}


def _compute_summaries(maps: xr.Dataset, fields: list[str], quadrants: list[int]) -> np.ndarray:
    """Compute lazy `maps`, and return summaries over (box, axis, slab, quadrant, field, item).

    The items are `pixels.SUMMARY_ITEMS`. This one pass also puts computed maps in the cache.
    """
    sizes = {"quadrant": len(quadrants), "item": len(pixels.SUMMARY_ITEMS)}
    lazy = {
        name: xr.apply_ufunc(
            pixels.summarise_maps,
            maps[name].variable,
            kwargs={"field": name, "quadrants": quadrants},
            input_core_dims=[["u", "v"]],
            output_core_dims=[list(sizes)],
            dask="parallelized",
            output_dtypes=[float],
            dask_gufunc_kwargs={"output_sizes": sizes},
        )
        for name in fields
    }
    summaries = xr.Dataset(lazy).compute().transpose(*GRID_DIMS, "axis", "slab", *sizes)
    stacked = np.stack([summaries[name].values for name in fields], axis=-2)
    return stacked.reshape(-1, *stacked.shape[2:])


def _how_to_reopen(lake: Lake) -> dict[str, Any]:
    """Return the entries of a set's `source` with which a saved set opens `lake` again."""
    selection, caches = lake._selection, lake._cache.write_to
    open_options: dict[str, Any] = {"suite": selection.suite, "volume": selection.volume}
    if len(caches) == 1:
        open_options["cache"] = caches[0].storage.location
    if len({cache.cap for cache in caches}) == 1:
        open_options["cache_size"] = float(caches[0].cap)
    if selection.log.is_fixed:  # by its number, since a tag may be removed and its name reused
        open_options["at"] = selection.log.last_commit
    if selection.stored_abundances:
        open_options["abundances"] = "stored"
    return {"opened_with": open_options, "twins": selection.of_twins}
