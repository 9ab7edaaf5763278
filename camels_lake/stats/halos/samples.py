"""Choosing the halos that a statistic has a row for, and reading their positions and sizes."""

from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import ID, POSITION_FIELDS, Box, Cut, table_sources
from camels_lake.errors import (
    MissingDataError,
    NotIngestedError,
    UsageError,
    check_choice,
    is_positive,
    listing,
    short_repr,
)
from camels_lake.results import SelectionContext
from camels_lake.schema.fields import QUANTITIES, Units
from camels_lake.schema.products import ROW
from camels_lake.schema.suites import fiducial_names, is_nbody
from camels_lake.schema.twins import twin_candidates
from camels_lake.stats.imaging.regions import AXES

HALO_PRODUCTS = ("snapshot", "subfind")  # what a statistic of the particles around halos needs
R200C = "Group_R_Crit200"
Length = str | float  # a multiple of a catalog's length, such as "2 * Group_R_Crit200", or a number

_ROW_COORDS = {"M200c": "Group_M_Crit200", "R200c": R200C}
_LENGTH = QUANTITIES["length"]
# As a fraction of the box. A shorter length of the catalog is a rounding error, and counts as zero.
_LEAST_LENGTH = 1e-9
_FLOAT32_SLACK = 1 + 1e-7  # a box's size that was rounded to float32 still means the whole box


class CatalogRowLabels(NamedTuple):
    """The run, snapshot and ID of each row of a user's catalog, which may span many boxes.

    It stands in for the option `catalog`, so the order of its fields is part of a cache key.
    """

    source: tuple[str, str]  # suite and volume
    runs: np.ndarray
    snapshots: np.ndarray
    ids: np.ndarray

    def __repr__(self) -> str:
        """Return a short text with only the number of rows."""
        return f"<{len(self.ids):,} rows of a catalog>"

    def check_source(self, box: Box) -> None:
        """Raise a UsageError unless the box is of the suite and volume that the catalog is of."""
        if self.source != (box.suite, box.volume):
            raise UsageError(
                f"The catalog is of {' '.join(self.source)}, and its IDs mean nothing in "
                f"{box.label}. Use the selection that it came from. To see the same positions in "
                "the N-body twins, pass twin=True to `stamps`."
            )

    def ids_in(self, box: Box) -> np.ndarray:
        """Return the IDs of the rows that belong to a box, in the catalog's order.

        An N-body twin also finds the rows that are labelled with a hydro run that shares it. A box
        of another suite or volume raises a UsageError.
        """
        self.check_source(box)
        at_snapshot = self.snapshots == box.snapshot
        run, listed_runs = box.run, dict.fromkeys(self.runs[at_snapshot].tolist())
        if run not in listed_runs and is_nbody(self.source[0]):
            # The rows of a twin are labelled with the name of a hydro run that shares it.
            fiducials = fiducial_names([run])
            sharers = (
                r for r in listed_runs if run in twin_candidates(r, r.split("_")[0], fiducials)
            )
            run = next(sharers, run)
        return self.ids[at_snapshot & (self.runs == run)]

    def relabelled_for(self, boxes: dict[tuple[str, int], Box]) -> "CatalogRowLabels":
        """Return the rows under their boxes' own run names, with those of a shared twin only once.

        `boxes` are the selected ones, under the run and snapshot that label them. Raises a
        UsageError unless their results would line up with the catalog row for row.
        """
        for box in islice(boxes.values(), 1):
            self.check_source(box)
        box_numbers = {key: number for number, key in enumerate(boxes)}
        row_keys = list(zip(self.runs.tolist(), self.snapshots.tolist(), strict=True))
        if absent := [key for key in dict.fromkeys(row_keys) if key not in box_numbers]:
            raise UsageError(
                f"The catalog has rows of {listing([f'{r} snapshot {n}' for r, n in absent], 4)}, "
                "which are not among the selected boxes. Select those too, leave their rows out, "
                "or choose halos with where=."
            )
        if not boxes:
            return self
        box_of_row = np.array([box_numbers[key] for key in row_keys], int)
        if (np.diff(box_of_row) < 0).any():
            raise UsageError(
                "Results come box by box, so they would not line up with this catalog, whose boxes "
                "are in another order than the selection's. Sort the result instead of the catalog."
            )
        ids_per_box = np.split(self.ids, box_of_row.searchsorted(np.arange(1, len(boxes))))
        distinct: dict[tuple[str, int], tuple[str, np.ndarray]] = {}
        for ((run, snapshot), box), ids in zip(boxes.items(), ids_per_box, strict=True):
            first_run, first_ids = distinct.setdefault((box.run, snapshot), (run, ids))
            if not np.array_equal(ids, first_ids):
                raise UsageError(
                    f"{first_run} and {run} share an N-body twin, which is computed once, but the "
                    "catalog lists different halos of it for each. Select one of them at a time."
                )
        distinct_ids = [ids for _, ids in distinct.values()]
        counts = list(map(len, distinct_ids))
        runs, snapshots = (np.repeat(labels, counts) for labels in zip(*distinct, strict=True))
        return CatalogRowLabels(self.source, runs, snapshots, np.concatenate(distinct_ids))


@dataclass(frozen=True, kw_only=True)
class HaloStatistic:
    """The base of the statistics with a row for each halo: the options that choose the halos."""

    where: str | None = None
    top: int | None = None
    by: str | None = None
    kind: str | None = None
    catalog: xr.Dataset | CatalogRowLabels | None = None

    def settle(self, scope: SelectionContext) -> dict[str, Any]:
        """Return the options to replace: `kind`, and any `catalog` as its `CatalogRowLabels`.

        So the catalog's columns are neither read nor sent to workers. `kind` is the catalog's, or
        by default "halos". Raises a UsageError if the catalog comes with `where`, `top` or `by`, is
        of another kind, or does not line up with the selected boxes.
        """
        catalog, kind = self.catalog, self.kind
        if catalog is None or isinstance(catalog, CatalogRowLabels):
            return {"kind": "halos" if kind is None else kind}
        if any(option is not None for option in (self.where, self.top, self.by)):
            raise UsageError(
                "Choose halos by catalog=, or by where=, top= and by=, but not by both."
            )
        contents = {**catalog.attrs, **catalog.variables} if isinstance(catalog, xr.Dataset) else {}
        for name in ("kind", "suite", "volume", "run", "snapshot", ID):
            if name not in contents:
                raise UsageError(f"catalog= takes a result of `catalog`, but this has no {name}.")
        if kind not in (None, contents["kind"]):
            raise UsageError(f"The catalog is of {contents['kind']}, but kind is {kind!r}.")
        columns = (np.ravel(contents[name]) for name in ("run", "snapshot", ID))
        source, rows = _rows_of_source(catalog, scope)
        runs, snapshots, ids = (column[rows] for column in np.broadcast_arrays(*columns))
        labels = CatalogRowLabels(source, runs.astype(str), snapshots.copy(), ids.copy())
        if scope.boxes:
            labels = labels.relabelled_for(scope.boxes(HALO_PRODUCTS))
        return {"catalog": labels, "kind": contents["kind"]}


def _rows_of_source(catalog: xr.Dataset, scope: SelectionContext) -> tuple[tuple[str, str], slice]:
    """Return a suite and volume, and the rows of a catalog that the boxes of `scope` have to use.

    A catalog of one suite and volume that the query lacks is returned whole, to be refused by its
    `CatalogRowLabels`. Raises a UsageError if one of several would not line up with the result.
    """
    stretches, own = table_sources(catalog), scope.source or ("", "")
    sources = [source for source, _ in stretches]
    if len(sources) == 1 and sources[0] not in scope.sources:
        return stretches[0]
    expected = [source for source in scope.sources or dict.fromkeys(sources) if source in sources]
    if sources != expected:
        raise UsageError(
            f"The catalog has rows of {listing(map(' '.join, sources))}, in that order, so it "
            f"would not line up with results of {listing(map(' '.join, scope.sources or [own]))}. "
            "Use the selection that it came from, and sort the result instead of the catalog."
        )
    return own, dict(stretches).get(own, slice(0, 0))


class HaloSample:
    """The chosen halos or subhalos of one box. Making it reads the catalog, and no particles.

    Lengths are float64, in `units`. With `empty` it has no halos, which serves a template.
    """

    def __init__(
        self, box: Box, options: HaloStatistic, units: Units, *, empty: bool = False
    ) -> None:
        """Check the options, choose the halos, and read their `ids` and `centers`.

        They are the box's rows of `options.catalog`, or else those that `where`, `top` and `by`
        choose. This also sets `box_size` and `length_unit` in `units`, and the factor
        `to_physical_mpc`.
        """
        check_choice("kind of catalog", options.kind, POSITION_FIELDS)
        check_choice("units", units, ("comoving", "physical"))
        self.box, self.kind, self.units = box, str(options.kind), units
        self._catalog = box.catalog_columns(self.kind, units=units)
        cut = Cut.from_options(options.where, options.top, options.by)
        if empty:
            ids = np.empty(0, int)
        elif isinstance(options.catalog, CatalogRowLabels):
            ids = options.catalog.ids_in(box)
        else:
            ids = self._catalog.read(ID, cut.rows(self._catalog))
        self._halos = box.halos(self.kind, ids, units=units)
        self.ids, self.centers = self._halos.ids, self._halos.centers()
        frame = self._catalog.frame
        scale = _LENGTH.scale(self.units, frame)
        self.length_unit = _LENGTH.label(self.units, frame)
        self.box_size = box.size * scale / _LENGTH.scale("comoving", frame)
        self.to_physical_mpc = _LENGTH.scale("physical", frame) / scale

    def __len__(self) -> int:
        """Return the number of chosen halos."""
        return len(self.ids)

    def lengths(self, option: str, length: Length, box_fraction: float = 1.0) -> np.ndarray:
        """Return a length for each halo, from a number or a text such as "2 * Group_R_Crit200".

        Raises a UsageError, which names `option`, if any is negative or exceeds `box_fraction` of
        the side of the box, or if a number is too small. A value within rounding of the upper limit
        is set to it, and one within rounding of zero to zero.
        """
        if isinstance(length, str):
            values = to_check = self._halos.scaled_length(option, length)
            if self.kind == "halos" and "Subhalo" in length:
                values[np.isnan(values)] = 0  # a halo that has no central subhalo
        elif is_positive(length) and length * limits.ZOOM.most >= self.box_size:
            # A number is checked even if there are no halos.
            values, to_check = np.full(len(self), float(length)), np.array([length])
        else:
            raise UsageError(
                f"{option} is a positive number, from {1 / limits.ZOOM.most:g} of the box, or a "
                f"length of the catalog as in '2 * {R200C}', not {short_repr(length)}."
            )
        longest = box_fraction * self.box_size
        out_of_range = to_check[~((to_check >= 0) & (to_check <= longest * _FLOAT32_SLACK))]
        if out_of_range.size:
            raise UsageError(
                f"{self.box.label}: {option} is from 0 to {longest:g} {self.length_unit} in this "
                f"box of {self.box_size:g}, not {out_of_range[0]:g}."
            )
        values = np.where(values < _LEAST_LENGTH * self.box_size, 0.0, values)
        return np.where(values * _FLOAT32_SLACK < longest, values, longest)

    def radius_unit(self, scale: Length) -> str:
        """Return the label of the unit of radii that are multiples of the option `scale`."""
        if scale == R200C:
            return "R200c"
        return self.length_unit if scale == 1 else str(scale)

    def table(
        self, variables: dict[str, Any], coords: dict[str, Any], attrs: dict[str, Any]
    ) -> xr.Dataset:
        """Return a Dataset with a row for each halo, adding its ID, M200c and R200c to `coords`.

        Each variable is a tuple (dims, values, attributes). All of them also get `attrs`.
        """
        halo_coords: dict[str, Any] = {ID: (ROW, self.ids)}
        for label, name in _ROW_COORDS.items():
            try:
                column = self._catalog.column(name)
            except NotIngestedError:
                raise
            except MissingDataError:  # FoF without Subfind measures no spheres
                continue
            long_name = f"host's {label}" if self.kind == "subhalos" else label
            values = column.read(self.ids).astype(float)
            halo_coords[label] = ROW, values, {"long_name": long_name, "units": column.units}
        with_attrs = {
            name: (dims, values, own_attrs | attrs)
            for name, (dims, values, own_attrs) in variables.items()
        }
        return xr.Dataset(with_attrs, halo_coords | coords, {"kind": self.kind} | attrs)

    def center_coords(self, centers: np.ndarray) -> dict[str, Any]:
        """Return the coordinate `center` over (row, xyz), wrapped into the box."""
        attrs = {"long_name": "centre", "units": self.length_unit}
        return {"xyz": list(AXES), "center": ((ROW, "xyz"), centers % self.box_size, attrs)}
