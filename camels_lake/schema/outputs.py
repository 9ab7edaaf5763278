"""The outputs of each suite, volume and set, and matching other times to outputs."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from camels_lake.schema import load_toml
from camels_lake.schema.suites import hydro_name


class _Numbering(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The nominal scale factor of each snapshot number in some volumes."""

    volumes: list[str]
    scale_factors: tuple[float, ...]
    rounded: bool = False


class _OutputsFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/outputs.toml`."""

    initial_redshift: float
    numberings: dict[str, _Numbering]
    subsets: dict[str, tuple[int, ...]]
    suites: dict[str, dict[str, dict[str, str]]]  # suite -> volume -> set -> "all", or a subset


_FILE = load_toml("outputs", _OutputsFile)
_NUMBERINGS = {volume: each for each in _FILE.numberings.values() for volume in each.volumes}

INITIAL_REDSHIFT = _FILE.initial_redshift
SCALE_FACTORS = _FILE.numberings["camels"].scale_factors  # of snapshots 0 to 90
# The volume whose runs once had 34 outputs, numbered from 0, and the present numbers of those.
OLD_VOLUME, OLD_OUTPUTS = "L25n256", _FILE.subsets["34"]
# Lakes of format 1 renumbered the runs of any suite in these volumes, and no others.
_FORMAT_1_VOLUMES = "L25n256", "L50n512"

# A time that is more than this in ln a before the first output, or after the last, matches none.
_MAX_DISTANCE = 0.06


def log_distance(a: float, other: float) -> float:
    """Return |ln(a / other)|, which for nearby scale factors is their fractional difference."""
    return abs(math.log(a / other))


class ListedOutputs(NamedTuple):
    """A volume's outputs as `catalogs/outputs.toml` lists them, and those that given sets share.

    The user's own suites and volumes are not listed there, so they have None in place of this.
    """

    volume: str
    scale_factors: tuple[float, ...]  # the nominal one of every snapshot number
    numbers: tuple[int, ...]  # those that the sets have, ascending
    rounded: bool  # whether the scale factors are too coarse to tell neighbouring outputs apart

    def number_at(self, a: float) -> int | None:
        """Return the snapshot number of a file at scale factor `a`, or None if none is near.

        That need not be among `numbers`, since some copies of a run have more outputs.
        """
        return self._nearest_of(a, range(len(self.scale_factors)))

    def nearest(self, a: float) -> int | None:
        """Return the number of the nearest output that the sets have, or None if none is near.

        A time well before their first output gets `number_at`, so that it is reported as absent.
        """
        number = self._nearest_of(a, self.numbers)
        return self.number_at(a) if number is None else number

    def _nearest_of(self, a: float, numbers: range | tuple[int, ...]) -> int | None:
        """Return the one of some ascending numbers nearest to `a`, or None if `a` is beyond all."""
        times = self.scale_factors
        distance, number = min((log_distance(a, times[n]), n) for n in numbers)
        is_between = times[numbers[0]] <= a <= times[numbers[-1]]
        return number if is_between or distance <= _MAX_DISTANCE else None


def is_renumbered(suite: str, volume: str) -> bool:
    """Return whether new runs get the release's numbers by their times, whatever their files say.

    The user's own suites and volumes keep their files' numbers.
    """
    return hydro_name(suite) in _FILE.suites and volume in _NUMBERINGS


def was_renumbered(volume: str) -> bool:
    """Return whether a lake of format 1 gave the runs of a volume the release's numbers."""
    return volume in _FORMAT_1_VOLUMES


def listed_outputs(suite: str, volume: str, sets: Iterable[str]) -> ListedOutputs:
    """Return the outputs that all the given sets have, in a volume with the release's numbers."""
    subsets = _FILE.suites.get(hydro_name(suite), {}).get(volume, {})
    return _common_outputs(volume, frozenset(subsets.get(name, "all") for name in sets) - {"all"})


@functools.cache
def _common_outputs(volume: str, subsets: frozenset[str]) -> ListedOutputs:
    """Return the outputs of a volume that are in each of the named subsets."""
    numbering = _NUMBERINGS[volume]
    every_number = set(range(len(numbering.scale_factors)))
    numbers = every_number.intersection(*(_FILE.subsets[name] for name in subsets))
    return ListedOutputs(volume, numbering.scale_factors, tuple(sorted(numbers)), numbering.rounded)


def matching_output(a: float, scale_factors: Mapping[int, float], tolerance: float) -> int | None:
    """Return the number of the output in `scale_factors` that is nearest to `a`.

    Returns None if its fractional difference from `a` exceeds `tolerance`.
    """
    nearest = min(
        scale_factors, key=lambda number: log_distance(a, scale_factors[number]), default=None
    )
    return (
        nearest
        if nearest is not None and log_distance(a, scale_factors[nearest]) <= tolerance
        else None
    )


def number_outputs(known: Mapping[float, int | None]) -> dict[float, int]:
    """Return a snapshot number for every scale factor, filling in those that `known` maps to None.

    This is for volumes outside the release. Halo finders skip early outputs, so an unnumbered
    output counts back from the next numbered one, or else on from the last. If none is numbered,
    they count from 0.
    """
    order = sorted(known)
    anchors = [(rank, n) for rank, a in enumerate(order) if (n := known[a]) is not None] or [(0, 0)]
    numbers = {}
    for rank, a in enumerate(order):
        anchor_rank, number = next((pair for pair in anchors if pair[0] >= rank), anchors[-1])
        numbers[a] = number + rank - anchor_rank
    return numbers
