"""The catalogs of one suite and volume: their columns, and the boxes that a query must read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.reader import BoxReader
from camels_lake.query.coordinates import known_scale_factors
from camels_lake.query.fetching.eager import fetch_all
from camels_lake.query.products.catalogs import _box_readers as box_readers
from camels_lake.query.products.catalogs import _catalog_lengths as catalog_lengths
from camels_lake.query.selections.selection import Selection
from camels_lake.query.sql.columns import Column, extra_columns, lacks_element, own_columns
from camels_lake.query.sql.runs import run_labels, run_parameters
from camels_lake.query.sweeps.planning import apply_missing
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.photometry import with_photometry
from camels_lake.store.stored_products import redshift_of

BoxValues = dict[str, np.ndarray]  # the value of each box, by the name of a field
# A function of the boxes' values that says which to read. Its second argument is whether NaN may
# yet turn out to be a number.
BoxChoice = Callable[[BoxValues, bool], np.ndarray]


class ChosenBoxes(NamedTuple):
    """The boxes that a query reads, with their labels and parameters. None of them is empty."""

    readers: list[BoxReader]
    values: BoxValues


class SuiteCatalog:
    """One kind of catalog in the boxes of one selection.

    Attributes
    ----------
    box_fields
        The type of each field that is the same for all the rows of a box: its labels, and any
        parameters among the extra fields.
    columns
        The other columns, by the names that `catalog` takes.
    """

    def __init__(
        self,
        selection: Selection,
        kind: str,
        units: Units,
        missing: Missing,
        extra_fields: Sequence[str],
    ) -> None:
        """Check the selection for gaps, and learn the columns from the manifest of one box.

        A lake with a source fetches that box's header.
        """
        self.kind, self.units, self._missing = kind, units, missing
        self._product = CATALOG_KINDS[kind].product
        parameters = run_parameters(selection) if extra_fields else {}
        self._parameters = [name for name in extra_fields if name in parameters]
        row_fields = [name for name in extra_fields if name not in parameters]
        needs = with_photometry((self._product,), row_fields)
        self._selection = apply_missing(selection.requiring(needs), missing)
        example = self._example()
        values = self._box_values(self._selection, self._selection.grid.present)
        self.box_fields = {name: column.dtype for name, column in values.items()}
        self.columns: dict[str, Column] = own_columns(example) | extra_columns(example, row_fields)
        for name in self.columns:  # as in `catalog`, a stored field hides a label of its name
            self.box_fields.pop(name, None)

    @cached_property
    def _lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """The mask of the boxes that have this catalog, and their lengths, without a source."""
        return catalog_lengths(self._selection, self.kind, self._missing)

    def _example(self) -> Catalog:
        """Open the longest catalog or, with a source, the first run's latest."""
        selection = self._selection
        if selection.source:
            present = selection.grid.present
            row = present.any(axis=1).argmax()
            chosen = np.zeros_like(present)
            chosen[row, np.where(present[row], selection.grid.snapshots, -1).argmax()] = True
            selection = fetch_all(_narrowed(selection, chosen), f"The columns of {self.kind}")
            chosen, _ = catalog_lengths(apply_missing(selection, "raise"), self.kind, "raise")
        else:
            present, lengths = self._lengths
            chosen = np.zeros_like(present)
            chosen[present] = np.arange(len(lengths)) == lengths.argmax()
        return Catalog(box_readers(selection, chosen)[0].without_recording(), self.kind, self.units)

    def _box_values(self, selection: Selection, present: np.ndarray) -> BoxValues:
        """Return the labels and wanted parameters of the boxes that a mask over the grid marks.

        A box's redshift is NaN until its catalog has been fetched.
        """
        rows, columns = present.nonzero()
        redshifts = redshift_of(known_scale_factors(selection))
        values = {name: labels[rows] for name, labels in run_labels(selection).items()}
        values["snapshot"] = selection.grid.snapshots[columns]
        values["redshift"] = np.where(selection.grid.has(self._product), redshifts, np.nan)[present]
        parameters = run_parameters(selection) if self._parameters else {}
        return values | {name: parameters[name][rows] for name in self._parameters}

    def choose_boxes(self, fields: Collection[str], choose: BoxChoice) -> ChosenBoxes:
        """Return the boxes that `choose` keeps, having fetched any of the `fields` that they lack.

        Raises `ResourceError` if that would be more than the lake's `max_fetch`.
        """
        selection = self._selection
        if selection.source:
            selection = selection.up_to_date()
            chosen = selection.grid.present.copy()
            chosen[chosen.copy()] = choose(self._box_values(selection, chosen), True)
            if not chosen.any():
                return ChosenBoxes([], {})
            selection = fetch_all(
                _narrowed(selection, chosen),
                f"The catalog of {self.kind}",
                lambda box: open_fields(box.catalog_columns(self.kind, units=self.units), fields),
            )
            if self._missing == "raise":
                selection = apply_missing(selection, "raise")
            elif not selection.grid.present.any():
                return ChosenBoxes([], {})
            present, lengths = catalog_lengths(selection, self.kind, self._missing)
        else:
            present, lengths = self._lengths
        values = self._box_values(selection, present)
        is_kept = choose(values, False) & (lengths > 0)
        chosen = np.zeros_like(present)
        chosen[present] = is_kept
        kept_values = {name: column[is_kept] for name, column in values.items()}
        return ChosenBoxes(box_readers(selection, chosen), kept_values)


def open_fields(catalog: Catalog, fields: Collection[str]) -> list[str]:
    """Open some fields and those that they are linked by, and return the ones that are there.

    Only elements that the simulation code does not list are left out. Any other absence raises.
    """
    catalog.supply(name.partition("[")[0] for name in fields)
    present = [name for name in fields if not lacks_element(catalog, name)]
    for name in present:
        catalog.read(name, slice(0, 0))
    return present


def _narrowed(selection: Selection, chosen: np.ndarray) -> Selection:
    """Return the selection of the runs and snapshots that have a box in a mask over its grid."""
    runs = tuple(compress(selection.runs, chosen.any(axis=1)))
    snapshots = tuple(compress(selection.snapshots, chosen.any(axis=0)))
    return replace(selection, runs=runs).at_snapshots(snapshots)
