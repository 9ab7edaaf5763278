"""The release's own spectra, maps and grids, labelled like those computed from particles."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box, BoxList, SpectrumFiles, read_spectra
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import MissingDataError, SourceError, UsageError, check_choice, listing
from camels_lake.results import Statistic, statistic
from camels_lake.schema.choices import as_list
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.products import CATALOG_PRODUCTS, SNAPSHOT, SPECTRUM_LETTERS
from camels_lake.stats.clustering.painted_points import species_list
from camels_lake.stats.clustering.power_spectrum import PowerSpectrum
from camels_lake.stats.clustering.weighted_particles import WeightedParticles, shot_noise_and_totals
from camels_lake.stats.imaging.channels import field_attrs
from camels_lake.stats.imaging.grids import grids, labelled_grids
from camels_lake.stats.imaging.maps import checked_axes, labelled_maps, maps
from camels_lake.stats.imaging.regions import AXES, PixelRegion

# The values of options that agree with the published files. Other options must have their default.
_PUBLISHED_VALUES: dict[str, list[str | None]] = {
    "weight": [None, "Masses"],
    "device": ["auto", "cpu"],
}
_PUBLISHED_ATTRS = {"published": 1}
_MISSING_FILE_ADVICE = 'Ingest the file, or pass missing="nan".'


def published_counterpart(
    computed: Statistic, options: dict[str, Any], *, allow_absent: bool
) -> tuple[Statistic, dict[str, Any]]:
    """Return the statistic that reads the published form of `computed`, and its options.

    The options are those of `options` that the reading statistic accepts, plus `allow_absent`. Any
    other is dropped if it agrees with how the published files were made, and else raises a
    UsageError.
    """
    counterparts = {maps.id: published_maps, grids.id: published_grids}
    published = counterparts.get(computed.id, published_spectrum)
    defaults, accepted = computed.complete_options(None), published.complete_options(None)
    published_values = _PUBLISHED_VALUES | {"kernel": ["tracers" if computed is maps else "sphere"]}
    for option, value in options.items():
        allowed = published_values.get(option, [defaults[option]])
        if option not in accepted and not (np.ndim(value) == 0 and value in allowed):
            raise UsageError(
                f"The published files cannot honour {option}={value!r}. Leave it out, or compute "
                "from the particles by leaving out published=True."
            )
    passed_on = {option: value for option, value in options.items() if option in accepted}
    return published, passed_on | {"allow_absent": allow_absent}


def _check_matches_files(box: Box, option: str, requested: int | None, published: int) -> None:
    """Raise a UsageError if a size, such as `mesh`, was given and differs from the files' own."""
    if requested is not None and not np.array_equal(requested, published):
        raise UsageError(
            f"The published files of {box.label} have {option}={published}, not {requested!r}."
        )


def _file_letter(box: Box, stored: set[str], species: str, allow_absent: bool) -> str | None:
    """Return the letter, as in "Pk_g", of the file among those `stored` that has a species.

    Returns None if the box has no such particles. A file that is merely missing raises a
    MissingDataError, or gives None too with `allow_absent`.
    """
    check_choice("species of a published spectrum", species, SPECTRUM_LETTERS)
    letter = SPECTRUM_LETTERS[species]
    if letter in stored:
        return letter
    if box.is_nbody:
        if species == "dm" and "m" in stored:
            return "m"
        has_no_particles = species not in ("matter", "dm")
    elif box.local.has(SNAPSHOT):
        has_no_particles = not box.row_counts()[{"gas": 0, "stars": 4, "bh": 5}.get(species, 1)]
    else:
        # The first stars and black holes form late, so early outputs have no file for them. If the
        # three files that always exist are there, the download is taken to be complete.
        has_no_particles = species in ("stars", "bh") and stored >= {"m", "c", "g"}
    if has_no_particles or allow_absent:
        return None
    raise MissingDataError(
        f"{box.label}: its Pk_{letter} was never ingested. {_MISSING_FILE_ADVICE}"
    )


def _representative_boxes(boxes: BoxList) -> list[Box]:
    """Return the first box with each combination of spectrum files, particle types and sizes."""
    sizes = [boxes.indexed(product, "box_size") for product in ("pk", SNAPSHOT, *CATALOG_PRODUCTS)]
    files, particles = boxes.indexed("pk", "rows") >= 0, boxes.indexed(SNAPSHOT, "rows") > 0
    traits = pd.DataFrame(np.column_stack([*sizes, np.packbits(np.hstack([files, particles]), 1)]))
    traits = traits[(boxes.indexed("pk", "a") > 0)]  # The others have yet to be fetched.
    return [boxes[number] for number in traits.drop_duplicates().index.tolist()]


@fill_docstring
@dataclass(frozen=True)
class PublishedSpectrum:
    """Read the power spectrum that the release published for a box.

    It has the labels of `cl.stats.power_spectrum`, so the two can be divided. Reads the ingested
    product "pk", and no particles.

    Parameters
    ----------
    {statistics.BOX}
    species
        "matter", "gas", "dm", "stars" or "bh". A list adds the dimension ``species``. A species
        without particles gives NaN.
    mesh
        The number of mesh nodes along each side that the files must have been made with. By
        default, any.
    allow_absent
        Whether a species whose file was not ingested gives NaN, rather than an error.

    Returns
    -------
    xarray.DataArray
        P(k) in (Mpc/h)^3 over ``k`` in h/Mpc, both comoving. The coordinate ``shot_noise`` is NaN
        unless the lake also has the box's snapshot.

    See Also
    --------
    Lake.power_spectrum : Reads the same for all selected boxes, with ``published=True``.

    Examples
    --------
    >>> report = cl.ingest("CAMELS", "spectra", run="CV_0", products="pk", progress=False)
    >>> box = cl.open_lake("spectra").sel(run="CV_0", z=0).box()
    >>> power = cl.stats.published_spectrum(box, ["matter", "gas"])
    >>> power.dims, power.units
    (('species', 'k'), '(Mpc/h)^3')
    """

    species: str | Sequence[str] = "matter"
    mesh: int | None = None
    _: KW_ONLY
    allow_absent: bool = False

    @cached_property
    def _species_names(self) -> list[str]:
        """The option `species` as a list."""
        return species_list(self.species)

    def _file_letters(self, box: Box, files: SpectrumFiles) -> list[str | None]:
        """Return the letter of the file of each species, or None where its spectrum is NaN.

        A species whose file was never ingested raises a MissingDataError, unless `allow_absent`.
        """
        return [_file_letter(box, files.letters, n, self.allow_absent) for n in self._species_names]

    def _checked_mesh(self, box: Box, files: SpectrumFiles) -> int:
        """Return the number of mesh nodes per side with which the published spectra were made.

        Raises a UsageError if the option `mesh` differs from it, and a SourceError if the files are
        of a box of another size.
        """
        _check_matches_files(box, "mesh", self.mesh, files.mesh)
        if not math.isclose(files.size, box.size, rel_tol=1e-5):
            raise SourceError(
                f"{box.label} is {box.size:g} Mpc/h wide, but its published spectra are of "
                f"{files.size:g} Mpc/h. Replace the files that are wrong, and ingest again."
            )
        return files.mesh

    def template(self, box: Box) -> xr.DataArray:
        """Check the box's files, and return a spectrum with all its labels and NaN for values.

        The coordinate `shot_noise` has its real values if the lake has the box's masses.
        """
        files = box.spectrum_files()
        self._file_letters(box, files)  # refuses a species whose file is missing
        blank = PowerSpectrum(self.species, self._checked_mesh(box, files)).template(box)
        with suppress(MissingDataError):
            sources = (WeightedParticles(name, "Masses", True) for name in self._species_names)
            noise = [
                shot_noise_and_totals(box.local, each, each)[0] * box.size**3 for each in sources
            ]
            blank["shot_noise"] = blank.shot_noise.copy(
                data=np.reshape(noise, blank.shot_noise.shape)
            )
        return blank.assign_attrs(_PUBLISHED_ATTRS)

    def optional_products(self) -> tuple[str, ...]:
        """Return the product that gives the shot noise, and tells which species are absent."""
        return (SNAPSHOT,)

    def labels(self, boxes: BoxList) -> dict[str, xr.DataArray]:
        """Return the coordinate `shot_noise` from the lake's index. It is NaN without a snapshot.

        Raises an error if a box lacks a file, or if the boxes differ in size and so in k.
        """
        representatives = _representative_boxes(boxes)
        for box in representatives:
            first = representatives[0]
            self._file_letters(box, box.spectrum_files())
            if not math.isclose(box.size, first.size, rel_tol=1e-9):
                raise UsageError(
                    f"{box.label} is {box.size:g} Mpc/h wide and {first.label} {first.size:g}, so "
                    "their spectra have other values of k. Select boxes that are alike."
                )
        return {"shot_noise": PowerSpectrum(self.species).indexed_shot_noise(boxes)[0]}

    def memory(self, box: Box) -> int:
        """Return 0 bytes, since a few short columns need no reservation."""
        return 0

    def compute(self, box: Box) -> np.ndarray:
        """Read the unlabelled power of one box."""
        return self.compute_many([box])[0]

    def compute_many(self, boxes: list[Box]) -> list[Any]:
        """Read the power of each box, over (species, k), or over k for one species."""
        files = [box.spectrum_files() for box in boxes]
        power = read_spectra(files, list(map(self._file_letters, boxes, files)))
        for box, box_files in zip(boxes, files, strict=True):
            self._checked_mesh(box, box_files)
        spectra = power[:, 0] if isinstance(self.species, str) else power
        if boxes[0].local is boxes[0]:
            return list(spectra)
        # `labels` could not compare the k of boxes that were not fetched, so the sweep has to.
        return [self.template(box).copy(data=row) for box, row in zip(boxes, spectra, strict=True)]


def _blank_fields(
    box: Box,
    kind: str,
    fields: str | Sequence[str],
    dtypes: Mapping[str, np.dtype | None],
    shape: tuple[int, ...],
    allow_absent: bool,
) -> dict[str, tuple[np.ndarray, dict[str, Any]]]:
    """Return an array of NaN and the attributes for each requested field of "maps" or "grids".

    `dtypes` has the source's fields. Raises a MissingDataError for any other unless
    `allow_absent`, and if nothing gives the box's size.
    """
    if math.isnan(box.size):
        raise MissingDataError(
            f"Nothing in the lake gives the size of {box.label}, which its {kind} need. "
            "Ingest one of its snapshots, catalogs or spectra."
        )
    variables, dimensions = {}, 2 if kind == "maps" else 3
    for name in as_list("fields", fields, str, "a name"):
        if name not in dtypes:
            check_choice("map field", name, dict.fromkeys([*MAP_FIELDS, *dtypes]))
            if not allow_absent:
                raise MissingDataError(
                    f"{box.label} has published {kind} of {listing(dtypes, 16)}, not {name}. "
                    f"{_MISSING_FILE_ADVICE}"
                )
        nan = np.array(np.nan, dtypes.get(name, np.float32))
        known = MAP_FIELDS.get(name)
        attrs = field_attrs(known, dimensions) if known else {"units": "unknown"}
        variables[name] = np.broadcast_to(nan, shape), attrs
    return variables


@fill_docstring
@dataclass(frozen=True)
class PublishedMaps:
    """Read the maps of a box that the CAMELS Multifield Dataset (CMD) published.

    They have the labels and units of `cl.stats.maps`. Reads only the requested fields and axes of
    the ingested product "cmd", and no particles.

    Parameters
    ----------
    {statistics.BOX}
    fields
        One name of a map, such as "Mgas" or "T", or several.
    pixels
        The number of pixels along each side that the files must have. By default, any.
    slabs
        The number of slabs along each axis that the files must have. By default, any.
    axis
        The lines of sight: "x", "y", "z" or a list of them.
    allow_absent
        Whether a field whose file the source lacked gives NaN, rather than an error.

    Returns
    -------
    xarray.Dataset
        A variable over (axis, slab, u, v) for each field, with its unit in the attribute ``units``.
        ``u`` and ``v`` are the pixels' centres in comoving Mpc/h.

    See Also
    --------
    Lake.maps : Reads the same for all selected boxes, with ``published=True``.

    Examples
    --------
    >>> products = ["cmd", "pk"]  # a spectrum gives the size of the box
    >>> report = cl.ingest("CAMELS", "maps", run="CV_0", products=products, progress=False)
    >>> box = cl.open_lake("maps").sel(run="CV_0", z=0).box()
    >>> temperature = cl.stats.published_maps(box, "T", axis="z")["T"]
    >>> temperature.dims, temperature.units
    (('axis', 'slab', 'u', 'v'), 'K')
    """

    fields: str | Sequence[str]
    pixels: int | None = None
    slabs: int | None = None
    _: KW_ONLY
    axis: str | Sequence[str] = AXES
    allow_absent: bool = False

    def template(self, box: Box) -> xr.Dataset:
        """Check the box's files, and return maps with all their labels and NaN for their values."""
        axes, files = checked_axes(self.axis), box.map_files()
        _check_matches_files(box, "pixels", self.pixels, files.pixels)
        _check_matches_files(box, "slabs", self.slabs, files.slabs)
        # Asking for a dtype records a dependency on that field, so only the wanted ones are asked.
        wanted = as_list("fields", self.fields, str, "a name")
        dtypes = {name: files.dtype(name) if name in wanted else None for name in files.names}
        shape = len(axes), files.slabs, files.pixels, files.pixels
        variables = _blank_fields(box, "maps", self.fields, dtypes, shape, self.allow_absent)
        region = PixelRegion.from_options(box, None, None, files.pixels, limits.MAP_PIXELS)
        method_attrs = {"kernel": "published"} | _PUBLISHED_ATTRS
        return labelled_maps(variables, region, axes, files.slabs, box.size, True, method_attrs)

    def memory(self, box: Box) -> int:
        """Return the bytes of the maps, and of one copy of them."""
        return 2 * self.template(box).nbytes

    def compute(self, box: Box) -> xr.Dataset:
        """Read the requested fields and axes, and return the labelled maps.

        With `allow_absent`, a field whose file the source lacked is NaN.
        """
        result, files = self.template(box), box.map_files()
        axes = [AXES.index(name) for name in checked_axes(self.axis)]
        for name in map(str, result.data_vars):
            if files.dtype(name) is not None:
                result.variables[name].data = np.stack([files.read(name, axis) for axis in axes])
        return result


@fill_docstring
@dataclass(frozen=True)
class PublishedGrids:
    """Read the 3D grids of a box that the CAMELS Multifield Dataset (CMD) published.

    They have the labels and units of `cl.stats.grids`. Reads only the requested fields of the
    ingested product "cmd_grids", and no particles.

    Parameters
    ----------
    {statistics.BOX}
    fields
        One name of a field, such as "Mgas" or "T", or several.
    pixels
        The number of voxels along each side: 128, 256 or 512 in the release. It may be left out if
        only one size was ingested.
    allow_absent
        Whether a field whose file the source lacked gives NaN, rather than an error.

    Returns
    -------
    xarray.Dataset
        A variable over (x, y, z) for each field, with its unit in the attribute ``units``. The
        coordinates are the voxels' centres in comoving Mpc/h.

    See Also
    --------
    Lake.grids : Reads the same for all selected boxes, with ``published=True``.

    Examples
    --------
    >>> products = ["cmd_grids", "pk"]  # a spectrum gives the size of the box
    >>> report = cl.ingest("CAMELS", "grids", run="CV_0", products=products, progress=False)
    >>> box = cl.open_lake("grids").sel(run="CV_0", z=0).box()
    >>> cl.stats.published_grids(box, "Mgas").Mgas.units
    '(Msun/h)/(cMpc/h)^3'
    """

    fields: str | Sequence[str]
    pixels: int | None = None
    _: KW_ONLY
    allow_absent: bool = False

    def _side(self, box: Box) -> int:
        """Return the voxels per side to read. Raise a UsageError unless that picks one size."""
        sides = box.grid_files().sides
        if self.pixels is None and len(sides) == 1:
            return sides[0]
        if self.pixels is None or np.ndim(self.pixels) or self.pixels not in sides:
            raise UsageError(
                f"The published grids of {box.label} have {listing(sides)} voxels a side. "
                "Choose one of those with pixels=."
            )
        return int(self.pixels)

    def template(self, box: Box) -> xr.Dataset:
        """Check the box's files, and return grids with all their labels and NaN for values."""
        side, files = self._side(box), box.grid_files()
        wanted = as_list("fields", self.fields, str, "a name")
        dtypes = {
            name: files.dtype(name, side) if name in wanted else None for name in files.names(side)
        }
        variables = _blank_fields(box, "grids", self.fields, dtypes, (side,) * 3, self.allow_absent)
        region = PixelRegion.from_options(box, None, None, side, limits.GRID_PIXELS)
        return labelled_grids(variables, region, 0.0, {"kernel": "published"} | _PUBLISHED_ATTRS)

    def memory(self, box: Box) -> int:
        """Return the bytes of the grids, and of one copy of them."""
        return 2 * self.template(box).nbytes

    def compute(self, box: Box) -> xr.Dataset:
        """Read the requested fields, and return the labelled grids.

        With `allow_absent`, a field whose file the source lacked is NaN.
        """
        result, files, side = self.template(box), box.grid_files(), self._side(box)
        for name in result.data_vars.keys() & files.names(side):
            result.variables[name].data = files.read(str(name), side)
        return result


published_spectrum = statistic(PublishedSpectrum, id="published_spectrum", needs="pk", brief=True)
published_maps = statistic(PublishedMaps, id="published_maps", needs="cmd")
published_grids = statistic(PublishedGrids, id="published_grids", needs="cmd_grids")
