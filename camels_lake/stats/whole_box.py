"""Refuse the statistics that need a whole box at one resolution, which a zoom does not have."""

from camels_lake.box import Box
from camels_lake.errors import MissingDataError, UsageError

AROUND_THE_TARGET = (
    'Measure its target halo instead: pass where="is_target" to profiles, stamps, compton_y, '
    'aperture_sum or catalog, or halo="target" to particles.'
)
# A header's size may fall short of the nominal one, and a length may be in float32.
_HALF_BOX_ROUNDING = 1e-6


def zoom_error(label: str, subject: str, advice: str = AROUND_THE_TARGET) -> UsageError:
    """Return the error that refuses `subject`, such as "a power spectrum", for the zoom `label`."""
    return UsageError(
        f"{label} is a zoom, which resolves only the surroundings of one halo, so {subject} would "
        f"mean nothing. {advice}"
    )


def check_whole_box(box: Box, subject: str, advice: str = AROUND_THE_TARGET) -> None:
    """Raise a UsageError for a zoom. `subject` names the statistic, as in "a power spectrum"."""
    if box.is_zoom:
        raise zoom_error(box.label, subject, advice)


def check_size_known(box: Box) -> None:
    """Raise a MissingDataError if a box's files, such as a bare list of halos, state no size."""
    if box.size == 0:
        raise MissingDataError(
            f"No file of {box.label} states the size of its box. Ingest its snapshot, or a catalog "
            "whose header has the size."
        )


def exceeds_half_box(box: Box, length: float) -> bool:
    """Return whether a length in comoving Mpc/h is over half a box's side, beyond rounding."""
    return bool(length > box.size / 2 * (1 + _HALF_BOX_ROUNDING))
