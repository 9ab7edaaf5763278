"""The catalogs of one suite and volume: their columns, and the boxes that a query must read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.reader import BoxReader
from camels_lake.query.coordinates import known_scale_factors
from camels_lake.query.fetching.eager import fetch_together
from camels_lake.query.gaps import apply_missing_to_list
from camels_lake.query.products.catalogs import box_readers, catalog_lengths
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sql.runs import run_labels, run_parameters
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import Units
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.store.log import RunKey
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
    """One kind of catalog in the boxes of one selection, whose gaps have been accepted.

    `parameters` are those of the runs' parameters that are wanted as columns.
    """

    def __init__(
        self, selection: Selection, kind: str, missing: Missing, parameters: Sequence[str]
    ) -> None:
        """Count each box's rows if the lake has no source. Raises if no box has this catalog."""
        self._selection, self._kind, self._missing = selection, kind, missing
        self._parameters = parameters
        self._lengths = None if selection.source else catalog_lengths(selection, kind, missing)

    def example(self, units: Units) -> Catalog:
        """Open the longest catalog or, with a source, fetch the first run's latest header."""
        selection = self._selection
        if self._lengths:
            present, lengths = self._lengths
            chosen = _subset(present, np.arange(len(lengths)) == lengths.argmax())
        else:
            present = selection.grid.present
            row, chosen = present.any(axis=1).argmax(), np.zeros_like(present)
            chosen[row, np.where(present[row], selection.grid.snapshots, -1).argmax()] = True
            one_box = _narrowed(selection, chosen)
            [selection] = fetch_together([one_box], f"Listing the columns of {self._kind}")
            chosen, _ = catalog_lengths(_without_gaps(selection), self._kind, "raise")
        return Catalog(box_readers(selection, chosen)[0].without_recording(), self._kind, units)

    def run_keys(self) -> set[RunKey]:
        """Return the runs that have this catalog at some selected output, as far as is known."""
        present = self._lengths[0] if self._lengths else self._selection.grid.present
        return {run.key for run in compress(self._selection.runs, np.ravel(present.any(axis=1)))}

    def box_fields(self) -> dict[str, np.dtype]:
        """Return the type of each label, and of each wanted parameter that this suite has."""
        values = self._box_values(self._selection, self._selection.grid.present)
        return {name: column.dtype for name, column in values.items()}

    def _box_values(self, selection: Selection, present: np.ndarray) -> BoxValues:
        """Return the labels and wanted parameters of the boxes that a mask over the grid marks.

        A box's redshift is NaN until its catalog has been fetched.
        """
        (rows, columns), product = present.nonzero(), CATALOG_KINDS[self._kind].product
        redshifts = redshift_of(known_scale_factors(selection))
        values = {name: labels[rows] for name, labels in run_labels(selection).items()}
        values["snapshot"] = selection.grid.snapshots[columns]
        values["redshift"] = np.where(selection.grid.has(product), redshifts, np.nan)[present]
        parameters = run_parameters(selection) if self._parameters else {}
        return values | {n: parameters[n][rows] for n in self._parameters if n in parameters}

    def to_fetch(self, choose: BoxChoice) -> Selection | None:
        """Return a selection of all the boxes that `choose` may keep, or None if there are none."""
        selection = self._selection.up_to_date()
        if self._lengths:
            return selection
        present = selection.grid.present
        chosen = _subset(present, choose(self._box_values(selection, present), True))
        return _narrowed(selection, chosen) if chosen.any() else None

    def chosen_boxes(self, fetched: Selection, choose: BoxChoice) -> ChosenBoxes:
        """Return the boxes that `choose` keeps, once those of `to_fetch` have been fetched."""
        if self._missing == "raise" and not self._lengths:
            fetched = _without_gaps(fetched)
        if not fetched.grid.present.any():
            return ChosenBoxes([], {})
        present, lengths = self._lengths or catalog_lengths(fetched, self._kind, self._missing)
        values = self._box_values(fetched, present)
        is_kept = choose(values, False) & (lengths > 0)
        kept_values = {name: column[is_kept] for name, column in values.items()}
        return ChosenBoxes(box_readers(fetched, _subset(present, is_kept)), kept_values)


def _without_gaps(selection: Selection) -> Selection:
    """Return a fetched selection. Raise `MissingDataError` if one of its boxes proved absent."""
    return apply_missing_to_list(SelectionList.of(selection), "raise").only


def _subset(mask: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Return a mask with some of the true elements of another, for each of which `is_kept` says."""
    kept = np.zeros_like(mask)
    kept[mask] = is_kept
    return kept


def _narrowed(selection: Selection, chosen: np.ndarray) -> Selection:
    """Return the selection of the runs and snapshots that have a box in a mask over its grid."""
    runs = tuple(compress(selection.runs, np.ravel(chosen.any(axis=1))))
    snapshots = tuple(compress(selection.snapshots, np.ravel(chosen.any(axis=0))))
    return replace(selection, runs=runs).at_snapshots(snapshots)
