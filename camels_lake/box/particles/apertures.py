"""The words that choose a cutout, checked and turned into arrays."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import ID
from camels_lake.box.field_names import split_product
from camels_lake.box.reader import BoxReader
from camels_lake.errors import (
    UsageError,
    check_choice,
    check_unitless,
    listing,
    short_repr,
    unknown_name,
)
from camels_lake.schema.fields import QUANTITIES, UNIT_SYSTEMS, Units
from camels_lake.schema.halos import halo_quantity
from camels_lake.schema.suites import fiducial_names, is_nbody
from camels_lake.schema.twins import twin_candidates

_LENGTH = QUANTITIES["length"]
POSITION_FIELDS = {"halos": "GroupPos", "subhalos": "SubhaloPos"}
_ROUNDING = 1 + 1e-9  # the side of the box, as a user computes it, may differ in its last digits


class CutoutOptions(TypedDict, total=False):
    halo: ArrayLike | xr.Dataset | None
    subhalo: ArrayLike | xr.Dataset | None
    center: ArrayLike | None
    radius: ArrayLike | str | None
    width: ArrayLike | str | None


@dataclass(frozen=True)
class Apertures:
    """Spheres, boxes or the members of halos. Lengths are in one unit system, in float64."""

    scale: float  # takes the snapshot's stored lengths into that system
    size: float  # of the whole box
    centers: np.ndarray  # (aperture, xyz)
    radii: np.ndarray | None  # infinite for a box, None for members
    half_widths: np.ndarray | None  # (aperture, xyz); infinite for a sphere, None for members
    kind: str | None = None  # "halos" or "subhalos", where they were chosen by `ids`
    ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.centers)

    def __getitem__(self, chosen: np.ndarray) -> "Apertures":
        parts: Any = (p[chosen] if isinstance(p, np.ndarray) else p for p in vars(self).values())
        return Apertures(*parts)

    def attrs(self, number: int) -> dict[str, Any]:
        """What the Dataset of one of them says about its place."""
        attrs = {"center": self.centers[number].tolist()}
        if self.kind and self.ids is not None:
            attrs[self.kind.removesuffix("s")] = int(self.ids[number])
        if self.radii is not None and self.half_widths is not None:
            if np.isfinite(self.radii[number]):
                attrs["radius"] = float(self.radii[number])
            else:
                attrs["width"] = np.minimum(2 * self.half_widths[number], self.size).tolist()
        return attrs


def given_options(place: CutoutOptions) -> dict[str, Any]:
    """The words that have a value."""
    for word in place.keys() - CutoutOptions.__annotations__.keys():
        raise UsageError(
            unknown_name("option", word, [*CutoutOptions.__annotations__, "recenter", "units"])
        )
    return {word: value for word, value in place.items() if value is not None}


def make_apertures(stored: BoxReader, place: CutoutOptions, units: Units = "comoving") -> Apertures:
    """One aperture for each centre, halo or subhalo."""
    check_choice("units", units, UNIT_SYSTEMS)
    words, header = given_options(place), stored.manifest.header
    places = [word for word in ("halo", "subhalo", "center") if word in words]
    extents = [word for word in ("radius", "width") if word in words]
    if len(places) != 1 or len(extents) > 1 or (places == ["center"] and not extents):
        raise UsageError(
            "A cutout takes halo= or subhalo= for the members, or one of halo=, subhalo= and "
            f"center= with either radius= or width=. Given: {listing(words)}."
        )
    scale = _LENGTH.scale(units, header.frame)
    size, unit = header.box_size * scale, _LENGTH.label(units, header.frame)
    if places == ["center"]:
        halos, kind, ids = None, None, None
        centers = _centers(words["center"], size, unit)
    else:
        halos = ChosenHalos(stored, places[0], words[places[0]], units)
        kind, ids, centers = (
            halos.catalog.kind,
            halos.ids,
            halos.lengths(POSITION_FIELDS[places[0] + "s"]),
        )
    if not extents:
        return Apertures(scale, size, centers, None, None, kind, ids)
    [word] = extents
    extent, is_sphere = words[word], word == "radius"
    if isinstance(extent, str) and halos:
        extent = halos.scaled_length(word, extent)[
            (slice(None),) if is_sphere else (slice(None), None)
        ]
    extent = _numbers(word, extent, centers.shape[:1] if is_sphere else centers.shape)
    most = size / 2 if is_sphere else size
    if (wrong := extent[(extent < 0) | (extent > most * _ROUNDING)]).size:
        raise UsageError(
            f"{word} is from 0 to {'half ' * is_sphere}the box, which is {most:g} {unit}, "
            f"not {wrong[0]:g}. It is in the units chosen with units=."
        )
    radii, halves = np.full(len(centers), np.inf), np.full(centers.shape, np.inf)
    if is_sphere:
        radii[:] = extent
    else:
        np.copyto(halves, extent / 2, where=extent * _ROUNDING < size)
    return Apertures(scale, size, centers, radii, halves, kind, ids)


def _numbers(word: str, value: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    limits.OBJECTS.check_length(f"{word}=", value)
    check_unitless(word, value)
    with suppress(TypeError, ValueError):
        numbers = np.asarray(value)
        if numbers.dtype.kind in "iuf" and np.isfinite(numbers).all():
            return np.array(np.broadcast_to(numbers, shape or numbers.shape), float, order="C")
    fitting = f" that broadcast to shape {shape}" if shape else ""
    raise UsageError(f"{word} takes finite numbers{fitting}, not {short_repr(value)}.")


def _centers(value: Any, size: float, unit: str) -> np.ndarray:
    centers = _numbers("center", value)
    if centers.size and (centers.ndim not in (1, 2) or centers.shape[-1] != 3):
        raise UsageError(f"A center is x, y and z, but this has shape {centers.shape}.")
    if (far := centers[np.abs(centers / size - 0.5) > 1.5]).size:
        raise UsageError(
            f"A center at {far[0]:g} is far outside the box, whose side is {size:g} {unit}. "
            "It is in the units chosen with units=."
        )
    return centers.reshape(-1, 3)


class ChosenHalos:
    """Some rows of a Subfind catalog, by their `ids`. `Box.halos` makes one."""

    def __init__(self, stored: BoxReader, word: str, chosen: Any, units: Units) -> None:
        self.catalog = Catalog(stored, f"{word}s", "code")
        if isinstance(chosen, xr.Dataset):
            chosen = self._ids_in(chosen, word)
        limits.OBJECTS.check_length(f"{word}=", chosen)
        self.ids = self.catalog.rows_of_ids(np.asarray(chosen).reshape(-1))
        own, theirs = stored.manifest.header.frame, stored.frame(self.catalog.product)
        ratio = _LENGTH.scale("comoving", theirs) / _LENGTH.scale("comoving", own)
        self._scale = ratio * _LENGTH.scale(units, own)

    def _ids_in(self, table: xr.Dataset, word: str) -> xr.DataArray:
        stored = self.catalog._reader
        run, expected = stored.run, {"kind": self.catalog.kind, "snapshot": stored.snapshot}
        expected |= dict(zip(("suite", "volume", "run"), run.key, strict=True))
        for name, own in expected.items():
            found = np.unique(table.coords.get(name, table.attrs.get(name, own))).tolist()
            if name == "run" and is_nbody(run.suite) and len(found) == 1:
                # A twin that several runs share goes by the name of any one of them.
                twins = twin_candidates(
                    found[0], found[0].partition("_")[0], fiducial_names([run.name])
                )
                found = [own] if own in twins else found
            if set(found) - {own}:
                raise UsageError(f"{word}= takes a catalog of {name} {own}, not {listing(found)}.")
        if ID not in table.variables:
            raise UsageError(f"{word}= takes IDs or a catalog, but this Dataset has no `{ID}`.")
        return table[ID]

    def lengths(self, name: str) -> np.ndarray:
        """Read a position or radius as float64, converted exactly as the particles' are."""
        return self.catalog.read(name, self.ids).astype(float) * self._scale

    def scaled_length(self, word: str, expression: str) -> np.ndarray:
        """Read a multiple of a length, such as `2 * Group_R_Crit200`, for the option `word`."""
        multiple, names = 1.0, []
        for factor in split_product(expression):
            try:
                multiple *= float(factor)
            except ValueError:
                names.append(factor)
        columns = [self.catalog.column(name) for name in names]
        if [(halo_quantity(c.name), c.row_shape) for c in columns] != [(_LENGTH, ())]:
            raise UsageError(
                f"{word} may name one length of the catalog, as in '2 * Group_R_Crit200', "
                f"not {expression!r:.200}."
            )
        return multiple * self.lengths(names[0])
