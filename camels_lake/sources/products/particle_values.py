"""The values that particles and halos can have. Others are refused as they are read."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from camels_lake.errors import SourceError
from camels_lake.schema.fields import NEVER_NEGATIVE

# Codes wrap positions only now and then, and some centre the box on the origin.
_FARTHEST_IN_BOXES = 10
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# Positions in Mpc, under a BoxSize in kpc/h, span less than this share of the box. Even a zoom's
# finest region is far larger.
SMALLEST_SPAN = 3e-3
# Fewer positions than this may lie close together by chance, so their span is not checked.
FEWEST_TO_JUDGE = 100


class ValidRange(NamedTuple):
    """The least and greatest values of a field, and the end of the message that refuses others."""

    least: float
    greatest: float
    allows_nan: bool
    complaint: str

    def check(self, path: Path, label: str, rows: np.ndarray) -> None:
        """Raise `SourceError` if some rows of the dataset `label` have a value out of range."""
        if float(rows.min()) >= self.least and float(rows.max()) <= self.greatest:
            return
        values = rows.reshape(len(rows), -1).astype(np.float64)
        is_invalid = (values < self.least) | (values > self.greatest)
        if not self.allows_nan:
            is_invalid |= np.isnan(values)
        if is_invalid.any():
            first = is_invalid.any(axis=1).argmax()
            raise SourceError(f"{path}: {label} holds {rows[first]}, {self.complaint}")


def valid_range(field: str, box_size: float) -> ValidRange | None:
    """Return the range of a field, given by its common name, or None if it may have any value.

    `box_size` is in the unit of the stored positions.
    """
    if field == "Coordinates":
        reach = _FARTHEST_IN_BOXES * box_size
        complaint = (
            f"which is not a valid position in a box of side {box_size:g}. Check that BoxSize has "
            "the positions' unit. If the file is damaged, copy it again."
        )
        return ValidRange(-reach, box_size + reach, False, complaint)
    if field == "Masses":
        complaint = "but a mass is finite and not negative. If the file is damaged, copy it again."
        return ValidRange(0, _LARGEST_FLOAT32, False, complaint)
    if field in NEVER_NEGATIVE:
        complaint = (
            "but it cannot be negative. If the file is damaged, copy it again, or leave this field "
            "out by naming the fields to ingest."
        )
        return ValidRange(0, math.inf, True, complaint)
    return None


def check_span(path: Path, kind: str, corners: np.ndarray, box_size: float) -> None:
    """Raise `SourceError` if the "particles" or "halos" of a box span almost none of it.

    `corners` are positions over (n, 3) that include the least and greatest along each axis.
    """
    span = float(np.ptp(corners, axis=0).max())
    # A wrong unit cannot put them all at one point, so allow that, unless all values are 0.
    is_one_chosen_point = span == 0 and np.any(corners)
    if span < SMALLEST_SPAN * box_size and not is_one_chosen_point:
        raise SourceError(
            f"{path}: the positions of all {kind} span only {span:.3g}, but BoxSize is "
            f"{box_size:g}. The two must have the same unit: correct the one that is wrong."
        )
