"""The labelled boxes of a selection, from which every kind of set takes its samples."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.errors import UsageError, check_choice, listing
from camels_lake.learn.sets.base import Arrays, TrainingSet
from camels_lake.learn.sets.labels import USUAL_LABELS, Labels, Rows
from camels_lake.learn.sets.split import Split, check_apart
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.query.lake import Lake
from camels_lake.query.selections.selection import provenance
from camels_lake.query.sweeps.planning import apply_missing
from camels_lake.schema.suites import released_seed

Kind = TypeVar("Kind", bound=TrainingSet)
Words = str | Sequence[str] | None


@dataclass(frozen=True)
class Origin:
    """Labels and sides for each box, settled before anything is computed."""

    labels: Labels
    split: Split
    source: dict[str, Any]
    columns: Arrays  # a row for each box

    @classmethod
    def of(
        cls,
        runs: Sequence[str],
        rows: Rows,
        source: dict[str, Any],
        labels: Words,
        split: Split | int | None,
        like: TrainingSet | None,
    ) -> "Origin":
        """`rows` hold each run's parameters and `seed`."""
        suite = source["suite"]
        usual = like.labels.names if like is not None else USUAL_LABELS
        chosen = Labels.of(usual if labels is None else labels, suite, rows)
        if split is None:
            split = Split() if like is None else like.split
        split = split if isinstance(split, Split) else Split(split)
        if like is not None and (chosen != like.labels or split != like.split):
            raise UsageError(
                f"A set like another has its labels, {listing(like.labels.names)}, and its "
                f"{like.split}. Leave out labels= and split=."
            )
        names, seeds = np.array(runs, str), np.array([row.get("seed", math.nan) for row in rows])
        columns = {"run": names, "seed": seeds, "theta": chosen.values(runs, rows, suite)}
        columns["side"] = split.sides(names, seeds)
        check_apart(columns, *([] if like is None else [like.columns]))
        return cls(chosen, split, source, columns)

    def places(self, table: xr.Dataset) -> np.ndarray:
        """The box of each row of a table."""
        boxes = pd.MultiIndex.from_arrays([self.columns[name] for name in GRID_DIMS])
        places = boxes.get_indexer(
            pd.MultiIndex.from_arrays([table[name].values for name in GRID_DIMS])
        )
        assert (places >= 0).all(), "a table has rows of its own selection only"
        return places

    def set_of(
        self,
        kind: type[Kind],
        recipe: dict[str, Any],
        columns: Arrays,
        shared: Arrays,
        places: np.ndarray | slice = slice(None),
    ) -> Kind:
        """A set, not yet normalised, whose samples come from the boxes at `places`."""
        of_boxes = {name: column[places] for name, column in self.columns.items()}
        return kind(self.labels, self.split, plain(recipe), self.source, of_boxes | columns, shared)


def settle(
    lake: Lake,
    needs: tuple[str, ...],
    missing: str,
    labels: Words,
    split: Split | int | None,
    like: TrainingSet | None,
) -> tuple[Lake, Origin]:
    """The selection as a rectangle without gaps, and its boxes in the order (run, snapshot)."""
    if not isinstance(lake, Lake):
        raise UsageError(f"A training set is made from a Lake, not a {type(lake).__name__}.")
    check_choice("missing", missing, ("raise", "drop"))
    whole = lake._selection
    selection = apply_missing(whole.requiring(needs), "drop" if missing == "drop" else "raise")
    snapshots, runs = selection.snapshots, list({run.name: run for run in selection.runs}.values())
    if whole.chosen_snapshots is None and len(snapshots) > 1:
        raise UsageError(
            f"The selection has the snapshots {listing(snapshots)}. Choose one, as with sel(z=0), "
            "or name several to mix them."
        )
    selection = replace(
        selection,
        runs=tuple(runs),
        chosen_snapshots=snapshots,
        named_snapshots=True,
        dims=GRID_DIMS,
    )
    rows = []
    for run in runs:
        # Not the cosmology of a catalog's header, which in some releases is the fiducial one.
        row = {"seed": released_seed(*run.key)} | run.cosmology | run.table_row
        rows += [row] * len(snapshots)
    names = [run.name for run in runs for _ in snapshots]
    source = provenance(selection, whole) | {"lake": str(selection.log.storage.location)}
    origin = Origin.of(names, rows, source, labels, split, like)
    origin.columns["snapshot"] = np.tile(selection.snapshots, len(runs))
    return Lake(selection, lake._cache), origin


def check_like(like: TrainingSet | None, kind: str, recipe: dict[str, Any], words: str) -> None:
    """A normalisation fits only samples that were made with the same values of these options."""
    if like is None:
        return
    if not isinstance(like, TrainingSet) or like.kind != kind:
        raise UsageError(f"like= takes a set of {kind}, not {like!r:.80}.")
    for word in words.split():
        if (own := plain(recipe.get(word))) != (other := like.recipe.get(word)):
            raise UsageError(
                f"The other set has {word}={other!r}, so its normalisation does not fit "
                f"{word}={own!r}. Its `for_lake` repeats its options."
            )


def plain(value: Any) -> Any:
    """As JSON would return it, so that a recipe is the same once it has been saved."""

    def simpler(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic | range):
            return np.asarray(item).tolist()
        return f"<{type(item).__name__}>"

    return json.loads(json.dumps(value, default=simpler))
