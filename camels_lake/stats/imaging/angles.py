"""Angles on the sky: the length that an arcminute spans, and the options of beams and apertures."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.box.physics import transverse_distance
from camels_lake.errors import MissingDataError, UsageError, check_units, is_number, short_repr
from camels_lake.stats.bins import checked_increasing, one_or_several

Radii = float | Sequence[float] | np.ndarray

THETA = "theta"
DEFAULT_RADII = (1.0, 1.625, 2.25, 2.875, 3.5, 4.125, 4.75, 5.375, 6.0)  # those of ACT's stacks
SIGMA_PER_FWHM = 1 / math.sqrt(8 * math.log(2))
RING_RADIUS = math.sqrt(2)  # in radii of its disc

_ARCMINUTE = math.pi / 180 / 60
_NEAREST_Z, _FARTHEST_Z = 0.01, 1000


def check_observed_z(observed_z: float | None) -> None:
    """Raise a UsageError unless the option `observed_z` is None or a usable redshift."""
    if observed_z is not None and not (
        is_number(observed_z) and _NEAREST_Z <= observed_z <= _FARTHEST_Z
    ):
        raise UsageError(
            f"observed_z is a redshift from {_NEAREST_Z} to {_FARTHEST_Z}, "
            f"not {short_repr(observed_z)}."
        )


@functools.lru_cache(maxsize=4096)  # the rows of a table repeat their boxes' values
def arcminute_length(
    label: str, redshift: float, omega_matter: float, omega_lambda: float, observed_z: float | None
) -> float:
    """Return the length that an arcminute spans in a box at `redshift`, in its comoving Mpc/h.

    With `observed_z`, the box keeps its physical size and is seen at that redshift. Otherwise a box
    that is too near raises a UsageError, in which `label` names it.
    """
    check_observed_z(observed_z)
    if observed_z is None and redshift < _NEAREST_Z:
        raise UsageError(
            f"{label} is at z = {max(redshift, 0):.3f}, where a length has no angle. Select an "
            "earlier output, or place this one at a distance, as with observed_z=0.5."
        )
    seen_at = redshift if observed_z is None else observed_z
    physical = transverse_distance(seen_at, omega_matter, omega_lambda) / (1 + seen_at)
    return _ARCMINUTE * physical * (1 + redshift)


def arcminute_in(box: Box, observed_z: float | None) -> float:
    """Return the comoving Mpc/h that an arcminute spans in a box, with its own cosmology."""
    omega_matter = box.cosmology("Omega0")
    if not omega_matter > 0:
        raise MissingDataError(f"{box.label} states no Omega0. Ingest again with --parameters.")
    cosmology = omega_matter, box.cosmology("OmegaLambda")
    return arcminute_length(box.label, box.redshift, *cosmology, observed_z)


def checked_beam(beam: float) -> float:
    """Return the option `beam` as a float, or raise a UsageError unless it is 0 or more."""
    check_units("beam", beam)
    if not (is_number(beam) and beam >= 0):
        raise UsageError(
            f"beam is a full width at half maximum in arcminutes, not {short_repr(beam)}."
        )
    return float(beam)


def checked_radii(radii: Radii) -> np.ndarray:
    """Return the option `radii` as an array, or raise a UsageError unless they rise above 0."""
    check_units("radii", radii, "arcmin")
    listed = one_or_several(radii)
    values = checked_increasing("radii, in arcminutes,", listed, 1, limits.APERTURES.most)
    if values[0] <= 0:
        raise UsageError(f"radii are positive numbers of arcminutes, not {short_repr(radii)}.")
    return values


def theta_coords(radii: np.ndarray) -> dict[str, Any]:
    """Return the coordinate of the apertures' radii."""
    return {THETA: (THETA, radii, {"long_name": "radius of the aperture", "units": "arcmin"})}


def photometry_attrs(image_attrs: dict[str, Any], compensated: bool) -> dict[str, Any]:
    """Return the attributes of an image's field after its integral over apertures."""
    units, aperture = image_attrs.get("units", "unknown"), "compensated" if compensated else "disc"
    return image_attrs | {
        "long_name": f"{image_attrs.get('long_name', 'image')} in a {aperture} aperture",
        "units": "arcmin^2" if units == "1" else f"{units} arcmin^2",
        "aperture": aperture,
    }


def observer_attrs(observed_z: float | None) -> dict[str, Any]:
    """Return the attribute that says at which redshift the gas is seen."""
    return {"observed_z": "the box's own" if observed_z is None else observed_z}
