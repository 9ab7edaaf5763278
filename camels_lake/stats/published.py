"""The release's own spectra and maps, labelled like those that are computed here."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box, BoxList, SpectrumFiles, read_spectra
from camels_lake.errors import MissingDataError, SourceError, UsageError, check_choice, listing
from camels_lake.results import Statistic, statistic
from camels_lake.schema.choices import as_list
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.products import CATALOG_PRODUCTS, SNAPSHOT, SPECTRUM_LETTERS
from camels_lake.stats.clustering.power_spectrum import PowerSpectrum, species_in
from camels_lake.stats.clustering.weighted_particles import WeightedParticles, shot_noise
from camels_lake.stats.imaging.channels import field_attrs
from camels_lake.stats.imaging.maps import checked_axes, labelled_maps, maps
from camels_lake.stats.imaging.regions import AXES, PixelRegion

Names = str | Sequence[str]
_MADE_WITH: dict[str, list[str | None]] = {
    "kernel": ["tracers"],
    "weight": [None, "Masses"],
    "device": ["auto", "cpu"],
}
_MARK = {"published": 1}
_REMEDY = 'Ingest the file, or pass missing="nan".'


def published_counterpart(
    computed: Statistic, options: dict[str, Any], *, allow_absent: bool
) -> tuple[Statistic, dict[str, Any]]:
    """What serves the published `power_spectrum` or `maps`, and the options that it takes.

    Any other option must have the value with which the published files were made.
    """
    served = published_maps if computed is maps else published_spectrum
    usual, kept = computed.complete_options(None), served.complete_options(None)
    for word, value in options.items():
        made_with = _MADE_WITH.get(word, [usual[word]])
        if word not in kept and not (np.ndim(value) == 0 and value in made_with):
            raise UsageError(
                f"The published files cannot honour {word}={value!r}. Leave it out, or compute "
                "from the particles by leaving out published=True."
            )
    given = {word: value for word, value in options.items() if word in kept}
    return served, given | {"allow_absent": allow_absent}


def _check_same(box: Box, word: str, asked: int | None, published: int) -> None:
    if asked is not None and not np.array_equal(asked, published):
        raise UsageError(
            f"The published files of {box.label} have {word}={published}, not {asked!r}."
        )


def _letter_of(box: Box, held: set[str], species: str, allow_absent: bool) -> str | None:
    """Return which of the `held` files has a species; None if there are no such particles."""
    check_choice("species of a published spectrum", species, SPECTRUM_LETTERS)
    if (letter := SPECTRUM_LETTERS[species]) in held:
        return letter
    if box.is_nbody:
        if species == "dm" and "m" in held:
            return "m"
        empty = species not in ("matter", "dm")
    else:
        # The first stars and black holes form late. Their files are not just left out of a
        # download if the three that always exist are there, and no snapshot shows particles.
        empty = species in ("stars", "bh") and held >= {"m", "c", "g"}
        if box.has(SNAPSHOT):
            empty = not box.row_counts()[{"gas": 0, "stars": 4, "bh": 5}.get(species, 1)]
    if empty or allow_absent:
        return None
    raise MissingDataError(f"{box.label}: its Pk_{letter} was never ingested. {_REMEDY}")


def _one_of_each_kind(boxes: BoxList) -> list[Box]:
    """Return the first box with each combination of files, particle types and sizes."""
    sizes = [boxes.indexed(product, "box_size") for product in ("pk", SNAPSHOT, *CATALOG_PRODUCTS)]
    files, particles = boxes.indexed("pk", "rows") >= 0, boxes.indexed(SNAPSHOT, "rows") > 0
    kinds = pd.DataFrame(np.column_stack([*sizes, np.packbits(np.hstack([files, particles]), 1)]))
    return [boxes[number] for number in kinds.drop_duplicates().index.tolist()]


@dataclass(frozen=True)
class PublishedSpectrum:
    """The release's P(k) in (Mpc/h)^3, over `k` in h/Mpc, labelled as by `power_spectrum`.

    `mesh`, if given, must be the files'. A species without particles gives NaN. So does one whose
    file was not ingested, if `allow_absent`. Reads no particles.
    """

    species: Names = "matter"
    mesh: int | None = None
    _: KW_ONLY
    allow_absent: bool = False

    def _letters(self, box: Box, files: SpectrumFiles) -> list[str | None]:
        return [_letter_of(box, files.letters, name, self.allow_absent) for name in self._names]

    @cached_property
    def _names(self) -> list[str]:
        return species_in(self.species)

    def _checked_mesh(self, box: Box, files: SpectrumFiles) -> int:
        _check_same(box, "mesh", self.mesh, files.mesh)
        if not math.isclose(files.size, box.size, rel_tol=1e-5):
            raise SourceError(
                f"{box.label} is {box.size:g} Mpc/h wide, but its published spectra are of "
                f"{files.size:g} Mpc/h. Replace the files that are wrong, and ingest again."
            )
        return files.mesh

    def template(self, box: Box) -> xr.DataArray:
        self._letters(box, files := box.spectrum_files())
        blank = PowerSpectrum(self.species, self._checked_mesh(box, files)).template(box)
        if box.has(SNAPSHOT):
            tracers = (WeightedParticles(name, "Masses", True) for name in self._names)
            noise = [shot_noise(box, tracer, tracer) * box.size**3 for tracer in tracers]
            blank["shot_noise"] = blank.shot_noise.copy(
                data=np.reshape(noise, blank.shot_noise.shape)
            )
        return blank.assign_attrs(_MARK)

    def labels(self, boxes: BoxList) -> dict[str, xr.DataArray]:
        """From the index where a box has particles, else NaN. Refuses what cannot stack."""
        kinds = _one_of_each_kind(boxes)
        for box in kinds:
            self._letters(box, box.spectrum_files())
            if not math.isclose(box.size, kinds[0].size, rel_tol=1e-9):
                raise UsageError(
                    f"{box.label} is {box.size:g} Mpc/h wide and {kinds[0].label} "
                    f"{kinds[0].size:g}, so their spectra have other values of k. Select boxes "
                    "that are alike."
                )
        return PowerSpectrum(self.species).labels(boxes)

    def memory(self, box: Box) -> int:
        return 0

    def compute(self, box: Box) -> np.ndarray:
        return self.compute_many([box])[0]

    def compute_many(self, boxes: list[Box]) -> list[np.ndarray]:
        files = [box.spectrum_files() for box in boxes]
        power = read_spectra(files, list(map(self._letters, boxes, files)))
        for box, of_box in zip(boxes, files, strict=True):
            self._checked_mesh(box, of_box)
        return list(power[:, 0] if isinstance(self.species, str) else power)


@dataclass(frozen=True)
class PublishedMaps:
    """CMD's maps over (axis, slab, u, v), with the labels and units of `maps`.

    `pixels` and `slabs`, if given, must be the files'. A field that was not ingested is NaN if
    `allow_absent`. Reads only the fields and axes asked for.
    """

    fields: Names
    pixels: int | None = None
    slabs: int | None = None
    _: KW_ONLY
    axis: Names = AXES
    allow_absent: bool = False

    def template(self, box: Box) -> xr.Dataset:
        axes, files = checked_axes(self.axis), box.map_files()
        _check_same(box, "pixels", self.pixels, files.pixels)
        _check_same(box, "slabs", self.slabs, files.slabs)
        if math.isnan(size := box.size):
            raise MissingDataError(
                f"Nothing in the lake gives the size of {box.label}, which its maps need. "
                "Ingest one of its snapshots, catalogs or spectra."
            )
        shape, variables = (len(axes), files.slabs, files.pixels, files.pixels), {}
        for name in as_list("fields", self.fields, str, "a name"):
            if (dtype := files.dtype(name)) is None:
                check_choice("map field", name, dict.fromkeys([*MAP_FIELDS, *files.names]))
            if dtype is None and not self.allow_absent:
                raise MissingDataError(
                    f"{box.label} has published maps of {listing(files.names, 16)}, not {name}. "
                    + _REMEDY
                )
            nan = np.array(np.nan, np.float32 if dtype is None else dtype)
            attrs = field_attrs(MAP_FIELDS[name], 2) if name in MAP_FIELDS else {"units": "unknown"}
            variables[name] = np.broadcast_to(nan, shape), attrs
        region, method = (
            PixelRegion.of(box, None, None, files.pixels, limits.MAP_PIXELS),
            {"kernel": "published"},
        )
        return labelled_maps(variables, region, axes, files.slabs, size, True, method | _MARK)

    def memory(self, box: Box) -> int:
        return 2 * self.template(box).nbytes

    def compute(self, box: Box) -> xr.Dataset:
        result, files = self.template(box), box.map_files()
        axes = [AXES.index(name) for name in checked_axes(self.axis)]
        for name in map(str, result.data_vars):
            if files.dtype(name) is not None:
                result.variables[name].data = np.stack([files.read(name, axis) for axis in axes])
        return result


published_spectrum = statistic(PublishedSpectrum, id="published_spectrum", needs="pk", brief=True)
published_maps = statistic(PublishedMaps, id="published_maps", needs="cmd")
