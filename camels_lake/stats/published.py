"""The release's own spectra and maps, labelled like those that are computed here."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake import limits
from camels_lake.box.box import Box
from camels_lake.box.box_list import BoxList
from camels_lake.box.catalog import open_manifests
from camels_lake.errors import MissingDataError, SourceError, UsageError, check_choice, listing
from camels_lake.kernels.modes import bin_count
from camels_lake.results.statistic import Statistic, statistic
from camels_lake.schema.choices import items_in
from camels_lake.schema.maps import MAP_FIELDS
from camels_lake.schema.products import CATALOGS, PRODUCTS, SNAPSHOT, SPECTRUM_LETTERS
from camels_lake.schema.suites import is_nbody
from camels_lake.stats.channels import field_attrs
from camels_lake.stats.clouds import Tracer, shot_noise
from camels_lake.stats.projections import axes_in, labelled_maps, maps
from camels_lake.stats.regions import AXES, Region
from camels_lake.stats.spectra import power_spectrum, species_in
from camels_lake.store.stack import SheetStack, shared
from camels_lake.store.units import NO_TABLE

Names = str | Sequence[str]
_MADE_WITH: dict[str, list[str | None]] = {
    "kernel": ["tracers"],
    "weight": [None, "Masses"],
    "device": ["auto", "cpu"],
}
_MARK = {"published": 1}
_REMEDY = 'Ingest the file, or pass missing="nan".'


def counterpart(
    computed: Statistic, options: dict[str, Any], *, allow_absent: bool
) -> tuple[Statistic, dict[str, Any]]:
    """What serves the published `power_spectrum` or `maps`, and the options that it takes.

    Any other option must have the value with which the published files were made.
    """
    served = published_maps if computed is maps else published_spectrum
    computed.options(**options)  # refuses an unknown word
    usual, kept = computed.options(None), served.options(None)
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
            f"The published files of {box.stored.label} have {word}={published}, not {asked!r}."
        )


def _table_of(box: Box, species: str, allow_absent: bool) -> str | None:
    """None where the release has no file because there are no such particles. Reads the log."""
    stored, letter = box.stored, SPECTRUM_LETTERS[species]
    rows = zip(PRODUCTS["pk"].tables, stored.unit_of("pk").rows, strict=False)
    held = {name for name, count in rows if count != NO_TABLE}
    if letter in held:
        return letter
    if is_nbody(stored.run.suite):
        if species == "dm" and "m" in held:
            return "m"
        empty = species not in ("matter", "dm")
    else:
        # The first stars and black holes form late. Their files are not just left out of a
        # download if the three that always exist are there, and no snapshot shows particles.
        empty = species in ("stars", "bh") and held >= {"m", "c", "g"}
        if stored.has(SNAPSHOT):
            empty = not stored.unit.rows[{"gas": 0, "stars": 4, "bh": 5}.get(species, 1)]
    if empty or allow_absent:
        return None
    raise MissingDataError(f"{stored.label}: its Pk_{letter} was never ingested. {_REMEDY}")


def _mesh_of(box: Box, asked: int | None) -> int:
    header = box.stored.sheets("pk").header
    box.stored.note("pk/")
    _check_same(box, "mesh", asked, header.totals[0])
    if not math.isclose(header.size, box.size, rel_tol=1e-5):
        raise SourceError(
            f"{box.stored.label} is {box.size:g} Mpc/h wide, but its published spectra are of "
            f"{header.size:g} Mpc/h. Replace the files that are wrong, and ingest again."
        )
    return header.totals[0]


def _spectrum_template(
    box: Box, species: Names, mesh: int | None, allow_absent: bool
) -> xr.DataArray:
    names = species_in(species)
    _check_species([box], names, allow_absent)
    assert power_spectrum.template is not None
    blank = power_spectrum.template(box, **power_spectrum.options(species, _mesh_of(box, mesh)))
    if box.stored.has(SNAPSHOT):
        tracers = (Tracer(name, "Masses", True) for name in names)
        noise = [shot_noise(box, tracer, tracer) * box.size**3 for tracer in tracers]
        blank["shot_noise"] = blank.shot_noise.copy(data=np.reshape(noise, blank.shot_noise.shape))
    return blank.assign_attrs(_MARK)


def _check_species(boxes: list[Box], names: list[str], allow_absent: bool) -> None:
    for name in names:
        check_choice("species of a published spectrum", name, SPECTRUM_LETTERS)
    for box in boxes:
        for name in names:
            _table_of(box, name, allow_absent)


def _one_of_each_kind(boxes: BoxList) -> list[Box]:
    """Return the first box with each combination of files, particle types and sizes."""
    sizes = [boxes.indexed(product, "box_size") for product in ("pk", SNAPSHOT, *CATALOGS)]
    files, particles = boxes.indexed("pk", "rows") != NO_TABLE, boxes.indexed(SNAPSHOT, "rows") > 0
    kinds = pd.DataFrame(np.column_stack([*sizes, np.packbits(np.hstack([files, particles]), 1)]))
    return [boxes[number] for number in kinds.drop_duplicates().index.tolist()]


def _known_noise(
    boxes: BoxList, species: Names, allow_absent: bool, **_: Any
) -> dict[str, xr.DataArray]:
    """From the index where a box has particles, else NaN. Refuses up front what cannot stack."""
    first, *others = _one_of_each_kind(boxes)
    _check_species([first, *others], species_in(species), allow_absent)
    for box in others:
        if not math.isclose(box.size, first.size, rel_tol=1e-9):
            raise UsageError(
                f"{box.stored.label} is {box.size:g} Mpc/h wide and {first.stored.label} "
                f"{first.size:g}, so their spectra have other values of k. Select boxes that are "
                "alike."
            )
    return power_spectrum.known(boxes, power_spectrum.options(species))


def _read_spectra(
    boxes: list[Box], species: Names, mesh: int | None, allow_absent: bool
) -> list[np.ndarray]:
    """Return each box's spectra. The boxes must have the same mesh."""
    names, is_slow = species_in(species), open_manifests([box.stored for box in boxes], "pk")
    bins = bin_count(shared([_mesh_of(box, mesh) for box in boxes]))
    power = np.full((len(boxes), len(names), bins), np.nan)
    for column, name in enumerate(names):
        readers = {}
        for row, box in enumerate(boxes):
            if table := _table_of(box, name, allow_absent):
                box.stored.note(f"pk/{table}/power")
                readers[row] = box.stored.sheet("pk", table)
        if readers:
            values = SheetStack(list(readers.values()), is_slow=is_slow).field("power").read()
            power[list(readers), column] = values.reshape(len(readers), bins)
    return list(power[:, 0] if isinstance(species, str) else power)


@statistic(
    needs="pk",
    template=_spectrum_template,
    labels=_known_noise,
    memory=lambda box, **_: 0,
    brief=True,
    many=_read_spectra,
)
def published_spectrum(
    box: Box, species: Names = "matter", mesh: int | None = None, *, allow_absent: bool = False
) -> np.ndarray:
    """The release's P(k) in (Mpc/h)^3, over `k` in h/Mpc, labelled as by `power_spectrum`.

    `mesh`, if given, must be the files'. A species without particles gives NaN. So does one whose
    file was not ingested, if `allow_absent`. Reads no particles.
    """
    return _read_spectra([box], species, mesh, allow_absent)[0]


def _maps_template(
    box: Box, fields: Names, pixels: int | None, slabs: int | None, axis: Names, allow_absent: bool
) -> xr.Dataset:
    stored, axes = box.stored, axes_in(axis)
    held, (count, side) = (
        stored.sheet("cmd", "maps").sheet.fields,
        stored.sheets("cmd").header.totals,
    )
    stored.note("cmd/")
    _check_same(box, "pixels", pixels, side)
    _check_same(box, "slabs", slabs, count)
    if math.isnan(size := box.size):
        raise MissingDataError(
            f"Nothing in the lake gives the size of {stored.label}, which its maps need. "
            "Ingest one of its snapshots, catalogs or spectra."
        )
    variables = {}
    for name in items_in("fields", fields, str, "a name"):
        check_choice("map field", name, dict.fromkeys([*MAP_FIELDS, *held]))
        stored.note(f"cmd/maps/{name}")
        if name not in held and not allow_absent:
            raise MissingDataError(
                f"{stored.label} has published maps of {listing(held, 16)}, not {name}. {_REMEDY}"
            )
        nan = np.array(np.nan, held[name].dtype if name in held else np.float32)
        attrs = field_attrs(MAP_FIELDS[name], 2) if name in MAP_FIELDS else {"units": "unknown"}
        variables[name] = np.broadcast_to(nan, (len(axes), count, side, side)), attrs
    region = Region.of(box, None, None, side, limits.MAP_PIXELS)
    return labelled_maps(
        variables, region, axes, count, size, True, {"kernel": "published"} | _MARK
    )


def _maps_bytes(box: Box, **options: Any) -> int:
    return 2 * _maps_template(box, **options).nbytes


@statistic(needs="cmd", template=_maps_template, memory=_maps_bytes)
def published_maps(
    box: Box,
    fields: Names,
    pixels: int | None = None,
    slabs: int | None = None,
    *,
    axis: Names = AXES,
    allow_absent: bool = False,
) -> xr.Dataset:
    """CMD's maps over (axis, slab, u, v), with the labels and units of `maps`.

    `pixels` and `slabs`, if given, must be the files'. A field that was not ingested is NaN if
    `allow_absent`. Reads only the fields and axes asked for.
    """
    result = _maps_template(box, fields, pixels, slabs, axis, allow_absent)
    reader = box.stored.sheet("cmd", "maps")
    length = reader.sheet.rows // len(AXES)
    starts = [AXES.index(name) * length for name in axes_in(axis)]
    for name, image in result.data_vars.items():
        if name in reader.sheet.fields:
            parts = [reader.read(str(name), slice(start, start + length)) for start in starts]
            result.variables[name].data = np.concatenate(parts).reshape(image.shape)
    return result
