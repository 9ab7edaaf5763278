"""Check the options that choose cutouts, and turn them into arrays of centres and sizes."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.columns import ID
from camels_lake.box.catalogs.table_sources import table_of_ids, table_sources
from camels_lake.box.field_names import split_product
from camels_lake.box.reader import BoxReader
from camels_lake.errors import (
    MissingDataError,
    SourceError,
    UsageError,
    check_choice,
    check_units,
    listing,
    short_repr,
    unknown_name,
)
from camels_lake.schema.fields import QUANTITIES, UNIT_SYSTEMS, Units
from camels_lake.schema.halos import halo_quantity
from camels_lake.schema.header import SIDE_TOLERANCE
from camels_lake.schema.suites import fiducial_names, is_nbody
from camels_lake.schema.twins import twin_candidates
from camels_lake.schema.zooms import IS_TARGET, MAX_CONTAMINATION, TARGET

_LENGTH = QUANTITIES["length"]
POSITION_FIELDS = {"halos": "GroupPos", "subhalos": "SubhaloPos"}
_ROUNDING = 1 + SIDE_TOLERANCE


class CutoutOptions(TypedDict, total=False):
    """The keyword options that choose one cutout or many, as `Box.particles` describes them."""

    halo: ArrayLike | str | xr.Dataset | None
    subhalo: ArrayLike | str | xr.Dataset | None
    center: ArrayLike | None
    radius: ArrayLike | str | None
    width: ArrayLike | str | None


@dataclass(frozen=True)
class Apertures:
    """The centres and sizes of many cutouts: spheres, cuboids, or the members of halos.

    `Box.apertures` makes them. Lengths are float64, all in one unit system. `len` gives the number
    of apertures, and indexing with an array selects some.

    Attributes
    ----------
    scale : float
        The factor that converts the snapshot's stored lengths into that unit system.
    size : float
        The side of the periodic box.
    centers : numpy.ndarray
        The centres, over (aperture, xyz).
    radii : numpy.ndarray or None
        The radius of each sphere. Infinite for cuboids, and None for members.
    half_widths : numpy.ndarray or None
        Half the sides of each cuboid, over (aperture, xyz). Infinite for spheres and for a side
        that spans the whole box, and None for members.
    kind : str or None
        "halos" or "subhalos" if the apertures were chosen by ID, and otherwise None.
    ids : numpy.ndarray or None
        Those IDs.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> cubes = box.apertures(halo=[0, 1], width=2)
    >>> len(cubes), cubes.kind, cubes.half_widths.shape
    (2, 'halos', (2, 3))
    """

    scale: float
    size: float
    centers: np.ndarray
    radii: np.ndarray | None
    half_widths: np.ndarray | None
    kind: str | None = None
    ids: np.ndarray | None = None

    def __len__(self) -> int:
        """Return the number of apertures."""
        return len(self.centers)

    def __getitem__(self, chosen: np.ndarray) -> "Apertures":
        """Return the apertures that an array of indices or a boolean mask selects."""
        arrays: dict[str, Any] = {
            name: value[chosen]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    @property
    def bounding_half_widths(self) -> np.ndarray:
        """Half the sides of the cuboid around each sphere or cuboid, over (aperture, xyz).

        :meta private:
        """
        assert self.radii is not None and self.half_widths is not None
        return np.minimum(self.radii[:, None], self.half_widths)

    def attrs(self, number: int) -> dict[str, Any]:
        """Return the attributes that give the centre and size of one aperture in its Dataset.

        :meta private:
        """
        attrs = {"center": self.centers[number].tolist()}
        if self.kind and self.ids is not None:
            attrs[self.kind.removesuffix("s")] = int(self.ids[number])
        if self.radii is not None and self.half_widths is not None:
            if np.isfinite(self.radii[number]):
                attrs["radius"] = float(self.radii[number])
            else:
                attrs["width"] = np.minimum(2 * self.half_widths[number], self.size).tolist()
        return attrs


def given_options(region: CutoutOptions) -> dict[str, Any]:
    """Return the cutout options that are not None. Raise a UsageError for an unknown option."""
    known = CutoutOptions.__annotations__
    for option in region:
        if option not in known:
            raise UsageError(unknown_name("option", option, [*known, "recenter", "units"]))
    return {option: value for option, value in region.items() if value is not None}


def make_apertures(
    reader: BoxReader, region: CutoutOptions, units: Units = "comoving"
) -> Apertures:
    """Check the cutout options, and return an aperture for each centre, halo or subhalo.

    Lengths are in `units`. Reads the catalog if halos or subhalos are named. Raises a UsageError
    for a negative size, a radius over half the box or a width over the whole box.
    """
    check_choice("units", units, UNIT_SYSTEMS)
    options, header = given_options(region), reader.header
    center_option, size_option = _center_and_size_options(options)
    scale = _LENGTH.scale(units, header.frame)
    size, unit = header.box_size * scale, _LENGTH.label(units, header.frame)
    if center_option == "center":
        halos, kind, ids = None, None, None
        centers = _checked_centers(options["center"], size, unit)
    else:
        halos = ChosenHalos(reader, center_option, options[center_option], units)
        kind, ids = halos.catalog.kind, halos.ids
        centers = halos.centers()
    if size_option is None:
        return Apertures(scale, size, centers, None, None, kind, ids)

    extent, is_sphere = options[size_option], size_option == "radius"
    if isinstance(extent, str) and halos:
        extent = halos.scaled_length(size_option, extent)
        if not is_sphere:
            extent = extent[:, None]  # the same width along x, y and z
    extent = _finite_array(size_option, extent, unit, centers.shape[: 1 if is_sphere else 2])
    largest, description = (size / 2, "half the box") if is_sphere else (size, "the box")
    out_of_range = extent[(extent < 0) | (extent > largest * _ROUNDING)]
    if out_of_range.size:
        raise UsageError(
            f"{size_option} is from 0 to {description}, which is {largest:g} {unit}, "
            f"not {out_of_range[0]:g}. It is in the units chosen with units=."
        )
    radii, half_widths = np.full(len(centers), np.inf), np.full(centers.shape, np.inf)
    if is_sphere:
        radii[:] = extent
    else:
        np.copyto(half_widths, extent / 2, where=extent * _ROUNDING < size)
    return Apertures(scale, size, centers, radii, half_widths, kind, ids)


def _center_and_size_options(options: dict[str, Any]) -> tuple[str, str | None]:
    """Return the names of two options: the one that gives the centres, and the one for sizes.

    The second is None if the members of halos are asked for. Raises a UsageError unless the options
    describe exactly one kind of cutout.
    """
    centers = [option for option in ("halo", "subhalo", "center") if option in options]
    sizes = [option for option in ("radius", "width") if option in options]
    if len(centers) != 1 or len(sizes) > 1 or (centers == ["center"] and not sizes):
        raise UsageError(
            "A cutout takes halo= or subhalo= for the members, or one of halo=, subhalo= and "
            f"center= with either radius= or width=. Given: {listing(options)}."
        )
    return centers[0], sizes[0] if sizes else None


def _finite_array(
    option: str, value: Any, unit: str, shape: tuple[int, ...] | None = None
) -> np.ndarray:
    """Return an option's value as a float64 array, broadcast to `shape` if that is given.

    Raises a UsageError unless it consists of finite numbers, with no other unit than `unit`.
    """
    limits.OBJECTS.check_length(f"{option}=", value)
    check_units(option, value, unit)
    with suppress(TypeError, ValueError):
        numbers = np.asarray(value)
        if numbers.dtype.kind in "iuf" and np.isfinite(numbers).all():
            return np.array(np.broadcast_to(numbers, shape or numbers.shape), float, order="C")
    shape_rule = f" that broadcast to shape {shape}" if shape else ""
    raise UsageError(f"{option} takes finite numbers{shape_rule}, not {short_repr(value)}.")


def _checked_centers(value: Any, size: float, unit: str) -> np.ndarray:
    """Return the option `center` as a float64 array over (aperture, xyz).

    Raises a UsageError for any other shape, or if a centre is more than one side outside the box.
    """
    centers = _finite_array("center", value, unit)
    if centers.size and (centers.ndim not in (1, 2) or centers.shape[-1] != 3):
        raise UsageError(f"A center is x, y and z, but this has shape {centers.shape}.")
    far = centers[_is_far(centers, size)]
    if far.size:
        raise UsageError(
            f"A center at {far[0]:g} is far outside the box, whose side is {size:g} {unit}. "
            "It is in the units chosen with units=."
        )
    return centers.reshape(-1, 3)


def _is_far(coordinates: np.ndarray, size: float) -> np.ndarray:
    """Return whether each coordinate is NaN, or lies more than one side outside the box."""
    return ~(np.abs(coordinates / size - 0.5) <= 1.5)


class ChosenHalos:
    """Some halos or subhalos of one box, whose lengths are read in the particles' units.

    `Box.halos` makes one.

    Attributes
    ----------
    ids : numpy.ndarray
        The objects' IDs, which are their rows in the Subfind catalog.
    catalog : Catalog
        The whole catalog, in code units.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> box.halos("subhalos", [2, 0]).ids
    array([2, 0])
    """

    def __init__(self, reader: BoxReader, option: str, chosen: Any, units: Units) -> None:
        """Open the catalog, check the IDs, and find the factor from its lengths to `units`.

        `option` is "halo" or "subhalo", and `chosen` is one ID, several, "target", or a catalog
        Dataset of this box. Raises a MissingDataError if an ID is not in the catalog.
        """
        self.catalog = Catalog(reader, f"{option}s", "code")
        if isinstance(chosen, xr.Dataset):
            chosen = self._ids_in(chosen, option)
        elif isinstance(chosen, xr.DataArray) and chosen.name == ID:
            # The column says which box it is from, though not whether that is an N-body twin.
            origin = {"suite": reader.run.suite, "volume": reader.run.volume}
            chosen = self._ids_in(table_of_ids(chosen, origin), option)
        elif isinstance(chosen, str) and chosen == TARGET:
            chosen = self._target_id()
        limits.OBJECTS.check_length(f"{option}=", chosen)
        self.ids = self.catalog.rows_of_ids(np.asarray(chosen).reshape(-1))
        snapshot_frame = reader.manifest.header.frame
        catalog_frame = reader.frame(self.catalog.product)
        ratio = _LENGTH.scale("comoving", catalog_frame) / _LENGTH.scale("comoving", snapshot_frame)
        self._scale = ratio * _LENGTH.scale(units, snapshot_frame)
        self._box_size = reader.manifest.header.box_size * _LENGTH.scale(units, snapshot_frame)

    def _target_id(self) -> int:
        """Return the ID of a zoom's target halo, or of its central subhalo, which comes first."""
        is_target = self.catalog.read(IS_TARGET)
        if not is_target.any():
            raise MissingDataError(
                f"{self.catalog._reader.label} has no target among its {self.catalog.kind}, which "
                f"needs a FoF halo with a contamination below {MAX_CONTAMINATION}. Choose an ID."
            )
        return int(is_target.argmax())

    def centers(self) -> np.ndarray:
        """Read the objects' positions. Raise a SourceError for one that cannot be in the box.

        :meta private:
        """
        field = POSITION_FIELDS[self.catalog.kind]
        centers = self.lengths(field)
        if (is_far := _is_far(centers, self._box_size).any(axis=1)).any():
            row = is_far.argmax()
            raise SourceError(
                f"{self.catalog._reader.label}: the {field} of ID {self.ids[row]} is "
                f"{centers[row]}, in a box of side {self._box_size:g}. Leave that one out, or "
                "ingest a sound catalog."
            )
        return centers

    def _ids_in(self, table: xr.Dataset, option: str) -> xr.DataArray:
        """Return the IDs in a catalog Dataset, after checking that it is of this box and kind.

        Raises a UsageError if it is not, or has no `id`.
        """
        reader = self.catalog._reader
        run, expected = reader.run, {"kind": self.catalog.kind, "snapshot": reader.snapshot}
        expected |= dict(zip(("suite", "volume", "run"), run.key, strict=True))
        sources = [source for source, _ in table_sources(table)]
        stated = dict(zip(("suite", "volume"), zip(*sources, strict=True), strict=False))
        for name, value in expected.items():
            labels = stated.get(name) or table.coords.get(name, table.attrs.get(name, value))
            actual = np.unique(labels).tolist()
            if name == "run" and is_nbody(run.suite) and len(actual) == 1:
                # A twin that several runs share goes by the name of any one of them.
                twins = twin_candidates(
                    actual[0], actual[0].partition("_")[0], fiducial_names([run.name])
                )
                actual = [value] if value in twins else actual
            if set(actual) - {value}:
                raise UsageError(
                    f"{option}= takes a catalog of {name} {value}, not {listing(actual)}."
                )
        if ID not in table.variables:
            raise UsageError(f"{option}= takes IDs or a catalog, but this Dataset has no `{ID}`.")
        return table[ID]

    def lengths(self, name: str) -> np.ndarray:
        """Read a position or radius of each object, converted exactly as the particles' are.

        Parameters
        ----------
        name
            A field of the catalog that is a length, such as "GroupPos" or "Group_R_Crit200".

        Returns
        -------
        numpy.ndarray
            The float64 values over (object, ...), in the units given to `Box.halos`.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.halos("halos", [0, 1]).lengths("Group_R_Crit200").shape
        (2,)
        """
        return self.catalog.read(name, self.ids).astype(float) * self._scale

    def scaled_length(self, option: str, expression: str) -> np.ndarray:
        """Read a multiple of one length of the catalog, for each object.

        Parameters
        ----------
        option
            The name of the option that gave the expression, such as "radius", for error messages.
        expression
            One length of the catalog, times any numbers, such as "2 * Group_R_Crit200".

        Returns
        -------
        numpy.ndarray
            The float64 value for each object, in the units given to `Box.halos`.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.halos("halos", [0, 1]).scaled_length("radius", "2 * Group_R_Crit200").shape
        (2,)
        """
        multiple, names = 1.0, []
        for factor in split_product(expression):
            try:
                multiple *= float(factor)
            except ValueError:
                names.append(factor)
        columns = [self.catalog.column(name) for name in names]
        is_one_number = len(columns) == 1 and columns[0].row_shape == ()
        if not is_one_number or halo_quantity(columns[0].name) != _LENGTH:
            raise UsageError(
                f"{option} may name one length of the catalog, as in '2 * Group_R_Crit200', "
                f"not {expression!r:.200}."
            )
        return multiple * self.lengths(names[0])
