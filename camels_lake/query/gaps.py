"""Applying the option `missing` to a selection, and to a list of them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, get_args

import numpy as np

from camels_lake.errors import MissingDataError, check_choice, listing
from camels_lake.query.fetching.eager import fetch_together
from camels_lake.query.selections.photometry_gaps import with_photometry_gaps
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import SelectionList, joined_snapshots
from camels_lake.schema.choices import Missing
from camels_lake.schema.photometry import PHOTOMETRY

_ADVICE = 'Pass missing="nan" or missing="drop" to go on without them.'


def apply_missing(selection: Selection, missing: Missing) -> Selection:
    """Return the selection to sweep over, with its gaps treated as the option `missing` says.

    "nan" leaves the gaps in, "drop" removes them, and "raise" raises `MissingDataError`. So does a
    selection that has only gaps.
    """
    return apply_missing_to_list(SelectionList.of(selection), missing).only


def apply_missing_to_list(listed: SelectionList, missing: Missing) -> SelectionList:
    """Return `apply_missing` of a list, in which a run or output that one part lacks is a gap.

    With "nan", a part may be left that has only gaps.
    """
    check_runs(listed, missing)
    parts = [part.confirmed(wholly=missing == "drop") for part in listed.parts]
    if missing != "raise":  # Otherwise reading such a box raises, and nothing need be read now.
        if any(PHOTOMETRY in part.needs for part in parts):
            parts = fetch_together(parts, "Finding the gaps in the photometry")
        parts = list(map(with_photometry_gaps, parts))
    filled = [part for part in parts if part.grid.present.any()]
    if not filled:
        raise MissingDataError(" ".join(part.describe_gaps() for part in parts))
    if missing == "drop" and listed.dims:
        return _without_gaps(listed.with_parts(filled), listed.runs)
    if missing == "drop":
        is_whole = parts[0].grid.present.all()
        return listed.with_parts([parts[0] if is_whole else parts[0].without_gaps()])
    # A part without any box must not add outputs to the result.
    snapshots = tuple(joined_snapshots([part.snapshots for part in filled]))
    listed = listed.with_parts(
        part if part.grid.present.any() or part.named_snapshots else part.at_snapshots(snapshots)
        for part in parts
    )
    if missing == "raise":
        gaps = [part.describe_gaps() for part in parts if not _is_whole(part)]
        if gaps := [*gaps, *_describe_absent_outputs(listed)]:
            raise MissingDataError(f"{' '.join(gaps)} {_ADVICE}")
    return listed


def check_runs(listed: SelectionList, missing: Missing) -> None:
    """Check `missing`, and raise for the runs that a suite lacks before anything is fetched."""
    check_choice("missing", missing, get_args(Missing))
    if missing == "raise" and (absent := " ".join(_describe_absent_runs(listed))):
        raise MissingDataError(f"{absent} {_ADVICE}")


def _is_whole(part: Selection) -> bool:
    """Return whether a selection has boxes, and no gaps."""
    return bool(part.grid.present.size and part.grid.present.all())


def _absent_runs(listed: SelectionList, runs: tuple[str, ...]) -> dict[tuple[str, str], list[str]]:
    """Return those of some runs that each suite and volume lacks, unless they were left out."""
    own = {(p.suite, p.volume): {run.name for run in p.runs} for p in listed.parts}
    return {
        pair: [r for r in runs if r not in own.get(pair, ()) and (*pair, r) not in listed.left_out]
        for pair in product(listed.suites, listed.volumes)
    }


def _describe_absent_runs(listed: SelectionList) -> Iterator[str]:
    """Yield a sentence for each suite and volume that lacks runs that others have."""
    for names, runs in _absent_runs(listed, listed.runs).items() if listed.dims else ():
        if runs:
            yield f"{' '.join(names)} lacks these of the selected runs: {listing(runs)}."


def _describe_absent_outputs(listed: SelectionList) -> Iterator[str]:
    """Yield a sentence for each suite and volume that lacks outputs that others have."""
    snapshots = joined_snapshots([part.snapshots for part in listed.parts])
    for part in () if listed.by_redshift else listed.parts:
        if absent := [number for number in snapshots if number not in part.snapshots]:
            yield f"{part.suite} {part.volume} lacks these snapshots: {listing(absent)}."


def _without_gaps(listed: SelectionList, runs: tuple[str, ...]) -> SelectionList:
    """Return a list less the suites, volumes and snapshots without a box, then less runs with gaps.

    Every part of `listed` has a box. Raises `MissingDataError` if nothing is left.
    """
    suites = tuple(dict.fromkeys(part.suite for part in listed.parts))
    volumes = tuple(v for v in listed.volumes if any(p.volume == v for p in listed.parts))
    listed = replace(listed, suites=suites, volumes=volumes)
    lacking = {run for absent in _absent_runs(listed, runs).values() for run in absent}
    columns: list[Any] = [part.grid.present.any(axis=0) for part in listed.parts]
    outputs = [
        p.grid.snapshots[kept].tolist() for p, kept in zip(listed.parts, columns, strict=True)
    ]
    every_output = set(joined_snapshots(outputs))
    for part, kept, own in zip(listed.parts, columns, outputs, strict=True):
        if listed.by_redshift:  # each part has its own number for each redshift
            kept = np.any([c for c in columns if len(c) == len(kept)], axis=0)
        is_whole = np.ravel(part.grid.present[:, kept].all(axis=1))
        is_whole &= listed.by_redshift or set(own) == every_output
        lacking.update(run.name for run, ok in zip(part.runs, is_whole, strict=True) if not ok)
    parts = [
        replace(part, runs=kept_runs).at_snapshots(tuple(own))
        for part, own in zip(listed.parts, outputs, strict=True)
        if (kept_runs := tuple(run for run in part.runs if run.name not in lacking))
    ]
    if not parts:
        gaps = [part.describe_gaps() for part in listed.parts if not _is_whole(part)]
        gaps += [*_describe_absent_runs(listed), *_describe_absent_outputs(listed)]
        raise MissingDataError(
            "Dropping the gaps leaves nothing, since every run lacks a box in some suite or "
            f'volume. {" ".join(gaps)} Pass missing="nan" instead.'
        )
    return listed.with_parts(parts)
