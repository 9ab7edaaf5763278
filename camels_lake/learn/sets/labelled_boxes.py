"""The boxes of a selection with their labels and sides, which every kind of set starts from."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.errors import UsageError, check_choice, listing
from camels_lake.learn.sets.base import Arrays, TrainingSet
from camels_lake.learn.sets.labels import DEFAULT_LABELS, Labels, ParameterRows, feedback_labels
from camels_lake.learn.sets.split import Split, check_no_leakage
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.query.gaps import apply_missing
from camels_lake.query.lake import Lake
from camels_lake.query.provenance.recording import query_provenance
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.results.provenance.record import ATTRIBUTE
from camels_lake.schema.suites import base_run, hydro_name, released_seed

SetType = TypeVar("SetType", bound=TrainingSet)
LabelNames = str | Sequence[str] | None


@dataclass(frozen=True)
class LabelledBoxes:
    """The labels and the side of each box, which are decided before any sample is computed."""

    labels: Labels
    split: Split
    source: dict[str, Any]
    columns: Arrays  # each with a row for every box
    selection: Selection | None = None  # None for samples that come from no lake

    @classmethod
    def from_parameters(
        cls,
        runs: Sequence[str],
        rows: ParameterRows,
        source: dict[str, Any],
        labels: LabelNames,
        split: Split | int | None,
        like: TrainingSet | None,
    ) -> "LabelledBoxes":
        """Label and split boxes, given each box's run name and its row of parameters and `seed`.

        `source` says where the boxes are from, and must name their "suite". An integer `split` is
        the seed of a `Split`. If `labels` or `split` is None, it is that of the set `like`, or else
        Omega0 and sigma8, or `Split()`. If `like` is given, both must agree with it.
        """
        suite = source["suite"]
        if labels is None:
            labels = DEFAULT_LABELS if like is None else like.labels.names
        resolved_labels = Labels.of(labels, suite, rows)
        if like is not None and resolved_labels.names == like.labels.names:
            _check_same_physics(like, suite)
            resolved_labels = like.labels  # A model's outputs are fractions of those ranges.
        if split is None:
            split = Split() if like is None else like.split
        elif not isinstance(split, Split):
            split = Split(split)
        if like is not None and (resolved_labels != like.labels or split != like.split):
            raise UsageError(
                f"A set made like another must keep its labels, {listing(like.labels.names)}, and "
                f"its {like.split}. Leave out labels= and split=."
            )
        names, seeds = np.array(runs, str), np.array([row.get("seed", math.nan) for row in rows])
        columns = {"run": names, "seed": seeds, "theta": resolved_labels.values(runs, rows, suite)}
        columns["side"] = split.sides(np.array(list(map(base_run, runs, rows)), str), seeds)
        if like is None:
            check_no_leakage(columns)
        else:
            check_no_leakage(columns, like.columns)
        return cls(resolved_labels, split, source, columns)

    def box_indices(self, table: xr.Dataset) -> np.ndarray:
        """Return the index among these boxes of the box that each row of `table` comes from."""
        boxes = pd.MultiIndex.from_arrays([self.columns[name] for name in GRID_DIMS])
        rows = pd.MultiIndex.from_arrays([table[name].values for name in GRID_DIMS])
        indices = boxes.get_indexer(rows)
        assert (indices >= 0).all(), "a table has rows of its own selection only"
        return indices

    def make_set(
        self,
        set_class: type[SetType],
        recipe: dict[str, Any],
        columns: Arrays,
        shared: Arrays,
        box_of_sample: np.ndarray | slice = slice(None),
    ) -> SetType:
        """Return a training set, not yet normalised, whose samples get the labels of their boxes.

        `columns` has a row for each sample, and `box_of_sample` gives the index of each sample's
        box. By default there is one sample for each box.
        """
        box_columns = {name: column[box_of_sample] for name, column in self.columns.items()}
        recipe = _json_round_trip(recipe)
        source = self.source
        if self.selection:
            options = recipe | {"labels": self.labels.names, "split": repr(self.split)}
            name, products = f"{set_class.kind}_set", self.selection.needs
            record = query_provenance([self.selection], name, options, products)
            source = source | {ATTRIBUTE: record.text}
        return set_class(self.labels, self.split, recipe, source, box_columns | columns, shared)


def _check_same_physics(like: TrainingSet, suite: str) -> None:
    """Raise a UsageError if a set has feedback labels, and `suite` is another than its own."""
    own_suite, names = hydro_name(like.source["suite"]), feedback_labels(like.labels.names)
    if names and own_suite != hydro_name(suite):
        raise UsageError(
            f"{listing(names)} of {own_suite} is no label of {suite}, where that name means other "
            "physics. Across suites, use cosmological labels alone."
        )


def label_boxes(
    lake: Lake,
    products: tuple[str, ...],
    missing: str,
    labels: LabelNames,
    split: Split | int | None,
    like: TrainingSet | None,
) -> tuple[Lake, LabelledBoxes]:
    """Return `lake` narrowed to the boxes that have `products`, and those boxes' labels and sides.

    `lake` must be of one suite and volume.
    The returned lake is a grid of runs and snapshots without gaps or repeats, and the boxes are in
    the order (run, snapshot). `missing` says whether a gap raises an error or is dropped.
    Several snapshots are refused unless the selection chose them. `labels`, `split` and `like` are
    as in `LabelledBoxes.from_parameters`.
    """
    check_choice("missing", missing, ("raise", "drop"))
    requested = lake._selection
    selection = apply_missing(
        requested.requiring(products), "drop" if missing == "drop" else "raise"
    )
    snapshots, runs = selection.snapshots, list({run.name: run for run in selection.runs}.values())
    if requested.chosen_snapshots is None and len(snapshots) > 1:
        raise UsageError(
            f"The selection has the snapshots {listing(snapshots)}. Choose one, as with sel(z=0), "
            "or name several to mix them."
        )
    selection = replace(
        selection,
        runs=tuple(runs),
        chosen_snapshots=snapshots,
        named_snapshots=True,
        output_choices=None,
        dims=GRID_DIMS,
    )
    rows = []
    for run in runs:
        # The cosmology in a catalog's header is not used: in some releases it is the fiducial one.
        seed = released_seed(run.suite, run.volume, base_run(run.name, run.table_row))
        row = {"seed": seed} | run.fixed | run.cosmology | run.table_row
        rows += [row] * len(snapshots)
    names = [run.name for run in runs for _ in snapshots]
    source = provenance(selection, requested) | {"lake": str(selection.log.storage.location)}
    boxes = LabelledBoxes.from_parameters(names, rows, source, labels, split, like)
    boxes.columns["snapshot"] = np.tile(selection.snapshots, len(runs))
    return Lake(selection, lake._cache), replace(boxes, selection=selection)


def check_compatible(
    like: TrainingSet | None, kind: str, recipe: dict[str, Any], options: Iterable[str]
) -> None:
    """Raise a UsageError unless `like` is None, or a set of this `kind` with the same `options`.

    `options` names the entries of `recipe`, the new set's options, that must equal those of
    `like`. A normalisation can be reused only for samples made with the same values of them.
    """
    if like is None:
        return
    if not isinstance(like, TrainingSet) or like.kind != kind:
        raise UsageError(f"like= takes a set of {kind}, not {like!r:.80}.")
    for option in options:
        value, other_value = _json_round_trip(recipe.get(option)), like.recipe.get(option)
        if value != other_value:
            raise UsageError(
                f"The other set has {option}={other_value!r}, so its normalisation does not fit "
                f"{option}={value!r}. Call its `for_lake`, which repeats its options."
            )


def _json_round_trip(value: Any) -> Any:
    """Return `value` as it would be read back from JSON, so that saving leaves a recipe unchanged.

    Arrays and ranges become lists, and any other object becomes the name of its type.
    """

    def encode_other(item: Any) -> Any:
        """Return a stand-in for an object that JSON cannot encode."""
        if isinstance(item, np.ndarray | np.generic | range):
            return np.asarray(item).tolist()
        return f"<{type(item).__name__}>"

    return json.loads(json.dumps(value, default=encode_other))
