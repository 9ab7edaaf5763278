"""The halos that a statistic has a row for, with their places and sizes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import ID, POSITION_FIELDS, Box, Cut
from camels_lake.errors import UsageError, check_choice, is_positive, listing, short_repr
from camels_lake.results import SelectionContext
from camels_lake.schema.fields import QUANTITIES, Units
from camels_lake.schema.products import ROW
from camels_lake.schema.suites import fiducial_names, is_nbody
from camels_lake.schema.twins import twin_candidates
from camels_lake.stats.imaging.regions import AXES

HALO_PRODUCTS = ("snapshot", "subfind")
R200C = "Group_R_Crit200"
Length = str | float

_LABELS = {"M200c": "Group_M_Crit200", "R200c": R200C}
_LENGTH = QUANTITIES["length"]


class CatalogRowLabels(NamedTuple):
    """What a catalog of any number of boxes says of its rows."""

    source: tuple[str, str]  # suite and volume
    runs: np.ndarray
    snapshots: np.ndarray
    ids: np.ndarray

    def __repr__(self) -> str:
        return f"<{len(self.ids):,} rows of a catalog>"

    def check_source(self, box: Box) -> None:
        if self.source != (box.suite, box.volume):
            raise UsageError(
                f"The catalog is of {' '.join(self.source)}, and its IDs mean nothing in "
                f"{box.label}. Use the selection that it came from; `stamps` shows the "
                "same places in the twins with twin=True."
            )

    def ids_of(self, box: Box) -> np.ndarray:
        self.check_source(box)
        here = self.snapshots == box.snapshot
        name, held = box.run, dict.fromkeys(self.runs[here].tolist())
        if name not in held and is_nbody(self.source[0]):  # its rows bear a hydro run's name
            fiducials = fiducial_names([name])
            served = (r for r in held if name in twin_candidates(r, r.split("_")[0], fiducials))
            name = next(served, name)
        return self.ids[here & (self.runs == name)]

    def of_boxes(self, boxes: dict[tuple[str, int], Box]) -> "CatalogRowLabels":
        """Under the boxes' own names, once each. Raises unless a result would line up with it."""
        self.check_source(next(iter(boxes.values())))
        places = {key: place for place, key in enumerate(boxes)}
        rows = list(zip(self.runs.tolist(), self.snapshots.tolist(), strict=True))
        if absent := [key for key in dict.fromkeys(rows) if key not in places]:
            raise UsageError(
                f"The catalog has rows of {listing([f'{r} snapshot {n}' for r, n in absent], 4)}, "
                "which are not among the selected boxes. Select those too, leave their rows out, "
                "or choose halos with where=."
            )
        order = np.array([places[row] for row in rows], int)
        if (np.diff(order) < 0).any():
            raise UsageError(
                "Results come box by box, so they would not line up with this catalog, whose boxes "
                "are in another order than the selection's. Sort the result instead of the catalog."
            )
        parts = np.split(self.ids, order.searchsorted(np.arange(1, len(boxes))))
        own: dict[tuple[str, int], tuple[str, np.ndarray]] = {}
        for ((run, snapshot), box), ids in zip(boxes.items(), parts, strict=True):
            first, theirs = own.setdefault((box.run, snapshot), (run, ids))
            if not np.array_equal(ids, theirs):
                raise UsageError(
                    f"{first} and {run} share an N-body twin, which is computed once, but the "
                    "catalog has other rows of it for each. Select one of them at a time."
                )
        kept = [ids for _, ids in own.values()]
        runs, snapshots = (np.repeat(part, list(map(len, kept))) for part in zip(*own, strict=True))
        return CatalogRowLabels(self.source, runs, snapshots, np.concatenate(kept))


@dataclass(frozen=True, kw_only=True)
class HaloStatistic:
    """The options that choose the halos of a statistic."""

    where: str | None = None
    top: int | None = None
    by: str | None = None
    kind: str | None = None
    catalog: xr.Dataset | CatalogRowLabels | None = None

    def settle(self, scope: SelectionContext) -> dict[str, Any]:
        """Only a catalog's labels count, so its columns are neither read nor sent to workers."""
        catalog, kind = self.catalog, self.kind
        if catalog is None or isinstance(catalog, CatalogRowLabels):
            return {"kind": "halos" if kind is None else kind}
        if any(option is not None for option in (self.where, self.top, self.by)):
            raise UsageError(
                "Choose halos by catalog=, or by where=, top= and by=, but not by both."
            )
        words = "kind", "suite", "volume", "run", "snapshot", ID
        known = {**catalog.attrs, **catalog.variables} if isinstance(catalog, xr.Dataset) else {}
        if lacking := [word for word in words if word not in known]:
            raise UsageError(f"catalog= takes a result of `catalog`, but this has no {lacking[0]}.")
        if kind not in (None, known["kind"]):
            raise UsageError(f"The catalog is of {known['kind']}, but kind is {kind!r}.")
        runs, snapshots, ids = np.broadcast_arrays(*(np.ravel(known[word]) for word in words[3:]))
        source = known["suite"], known["volume"]
        listed = CatalogRowLabels(source, runs.astype(str), snapshots.copy(), ids.copy())
        if scope.boxes:
            listed = listed.of_boxes(scope.boxes(HALO_PRODUCTS))
        return {"catalog": listed, "kind": known["kind"]}


class HaloSample:
    """Chosen rows of a Subfind catalog. Lengths are float64, in `units`. Reads no particles."""

    def __init__(
        self, box: Box, options: HaloStatistic, units: Units, *, empty: bool = False
    ) -> None:
        check_choice("kind of catalog", options.kind, POSITION_FIELDS)
        check_choice("units", units, ("comoving", "physical"))
        self.box, self.kind, self.units = box, str(options.kind), units
        self._catalog = box.catalog_columns(self.kind, units=units)
        cut = Cut.from_options(options.where, options.top, options.by)
        if empty:
            ids = np.empty(0, int)
        elif isinstance(options.catalog, CatalogRowLabels):
            ids = options.catalog.ids_of(box)
        else:
            ids = self._catalog.read(ID, cut.rows(self._catalog))
        self._halos = box.halos(self.kind, ids, units=units)
        self.ids, self.centers = self._halos.ids, self._halos.lengths(POSITION_FIELDS[self.kind])
        frame = self._catalog.frame
        self.unit, scale = _LENGTH.label(self.units, frame), _LENGTH.scale(self.units, frame)
        self.size = box.size * scale / _LENGTH.scale("comoving", frame)
        self.megaparsecs = _LENGTH.scale("physical", frame) / scale  # physical, in one unit

    def __len__(self) -> int:
        return len(self.ids)

    def lengths(self, word: str, length: Length, share: float = 1.0) -> np.ndarray:
        """A number, or a multiple of a catalog length, of at most that `share` of the box."""
        if isinstance(length, str):
            values = asked = self._halos.scaled_length(word, length)
        elif is_positive(length) and length * limits.ZOOM.most >= self.size:
            values, asked = np.full(len(self), float(length)), np.array([length])
        else:
            raise UsageError(
                f"{word} is a positive number, from {1 / limits.ZOOM.most:g} of the box, or a "
                f"length of the catalog as in '2 * {R200C}', not {short_repr(length)}."
            )
        most = share * self.size
        # A box's size in float32 is still the whole box.
        if (wrong := asked[~((asked >= 0) & (asked <= most * (1 + 1e-7)))]).size:
            raise UsageError(
                f"{self.box.label}: {word} is from 0 to {most:g} {self.unit} in this box "
                f"of {self.size:g}, not {wrong[0]:g}."
            )
        return np.where(values * (1 + 1e-7) < most, values, most)

    def table(
        self, variables: dict[str, Any], coords: dict[str, Any], attrs: dict[str, Any]
    ) -> xr.Dataset:
        """Every variable records the `attrs`, and carries each halo's ID, mass and radius."""
        own: dict[str, Any] = {ID: (ROW, self.ids)}
        for label, name in _LABELS.items():
            column = self._catalog.column(name)
            whose = "host's " * (self.kind == "subhalos")
            about = {"long_name": whose + label, "units": column.units}
            own[label] = ROW, column.read(self.ids).astype(float), about
        labelled = {name: (*v[:2], v[2] | attrs) for name, v in variables.items()}
        return xr.Dataset(labelled, own | coords, {"kind": self.kind} | attrs)

    def center_labels(self, centers: np.ndarray) -> dict[str, Any]:
        about = {"long_name": "centre", "units": self.unit}
        return {"xyz": list(AXES), "center": ((ROW, "xyz"), centers % self.size, about)}
