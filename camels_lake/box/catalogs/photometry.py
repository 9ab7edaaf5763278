"""The published photometry of galaxies, as columns of the subhalo catalog."""

from collections.abc import Callable, Sequence

import numpy as np

from camels_lake.box.catalogs.columns import CatalogColumn
from camels_lake.box.reader import BoxReader
from camels_lake.errors import MissingDataError, SourceError, UsageError, unknown_name
from camels_lake.schema.photometry import (
    FEWEST_STARS,
    GALAXIES,
    OUTPUTS,
    PHOTOMETRY,
    SUBHALO_INDEX,
    band_units,
)
from camels_lake.store.tables.row_layout import RowLayout, RowSelection


def band_names(reader: BoxReader) -> list[str]:
    """Return the names of a run's columns of photometry. Reads only their manifest."""
    fields = reader.table_reader(PHOTOMETRY, GALAXIES, [""]).table.fields
    return [name for name in fields if name != SUBHALO_INDEX]


def outputs_with_photometry(reader: BoxReader) -> list[int]:
    """Read the snapshot numbers that a run's photometry covers, in order."""
    return list(reader.table_reader(PHOTOMETRY, OUTPUTS, ["snapshot"]).read("snapshot").tolist())


def photometry_column(
    name: str,
    readers: Sequence[BoxReader],
    layout: RowLayout,
    read_star_counts: Callable[[slice], np.ndarray],
) -> CatalogColumn:
    """Return a band as a column of the subhalos of some boxes, with NaN for those that lack it.

    `layout` says which rows belong to which of the `readers`, and `read_star_counts` reads the
    subhalos' numbers of star particles. Raises a MissingDataError if a run has no photometry.
    """
    for reader in readers:
        if name not in reader.table_reader(PHOTOMETRY, GALAXIES, [name]).table.fields:
            known = band_names(reader)
            raise UsageError(f"{reader.label}: {unknown_name('band', name, known)}")

    def read(rows: RowSelection) -> np.ndarray:
        """Read the band at `rows`, from the photometry of only the boxes that have any of them."""
        numbers, starts = layout.row_numbers(rows), layout.starts
        values = np.full(layout.rows, np.nan)
        for box in np.unique(starts.searchsorted(numbers, "right") - 1):
            in_box = slice(int(starts[box]), int(starts[box + 1]))
            ids, band = _read_band(readers[box], name, read_star_counts(in_box))
            values[in_box][ids] = band
        return values[numbers]

    return CatalogColumn(name, read, (), str(band_units(name)), name.replace("_", " "))


def _read_band(
    reader: BoxReader, name: str, star_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the IDs of a box's subhalos that have photometry, and their values in one band.

    `star_counts` has each subhalo's number of star particles. Raises a SourceError if those show
    that the photometry is of another catalog, and a MissingDataError if it lacks this output
    although there are galaxies.
    """
    numbers = outputs_with_photometry(reader)
    edges = [0, *reader.table_reader(PHOTOMETRY, OUTPUTS, ["stop"]).read("stop").tolist()]
    if reader.snapshot in numbers:
        position = numbers.index(reader.snapshot)
        rows = slice(edges[position], edges[position + 1])
    elif (star_counts > FEWEST_STARS).any():
        raise MissingDataError(
            f"{reader.label}: the run's photometry lacks this output. "
            'Pass missing="nan" or missing="drop" to go on without it.'
        )
    else:
        rows = slice(0, 0)
    galaxies = reader.table_reader(PHOTOMETRY, GALAXIES, [SUBHALO_INDEX, name])
    ids = galaxies.read(SUBHALO_INDEX, rows)
    # The release has replaced some catalogs, whose rows an older file of photometry would not fit.
    wrong = np.setdiff1d(ids, np.flatnonzero(star_counts >= FEWEST_STARS), assume_unique=True)
    if len(wrong):
        raise SourceError(
            f"{reader.label}: the photometry is of another Subfind catalog. It lists subhalo "
            f"{wrong[0]:,}, which in this one is absent or has under {FEWEST_STARS} star "
            "particles. Download both again, and ingest them."
        )
    return ids, galaxies.read(name, rows)
