"""The assignment of runs to the training, validation and test sides."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from camels_lake import limits
from camels_lake.errors import MissingDataError, UsageError, check_choice, listing
from camels_lake.schema.suites import RELEASE, base_run

SIDES = "train", "validation", "test"


def hashed_uniforms(seed: int, keys: Iterable[str]) -> np.ndarray:
    """Return a pseudo-random number in [0, 1) for each key, fixed by that key and `seed` alone."""
    digests = (hashlib.sha256(f"{seed}/{key}".encode()).digest() for key in keys)
    return np.array([(int.from_bytes(digest[:8]) >> 11) / 2**53 for digest in digests])


@dataclass(frozen=True)
class Split:
    """A reproducible rule that assigns each run to the training, validation or test side.

    A run's side is drawn from `seed` and the seed of the run's initial conditions alone. So it is
    the same in every kind of set, whichever other runs are selected, and for all runs that share
    their initial phases, such as a run and its twin, or all of the 1P set.

    Parameters
    ----------
    seed
        The seed of the draw. Another seed gives an independent split.
    fractions
        The probabilities of the training, validation and test sides, which add up to 1. They are
        not exact shares, so a handful of runs may leave a side empty.
    by
        What identifies a run: the "seed" of its initial conditions or, where seeds are not known,
        its "name". A split by name keeps each of 1P, BE and EX on one side, and each pair of
        zooms, but cannot detect other runs that share phases.

    Examples
    --------
    >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> all_training = cl.learn.Split(fractions=(1, 0, 0))
    >>> cl.learn.spectra_set(sobol, split=all_training).side.tolist()
    ['train', 'train', 'train', 'train']
    """

    seed: int = 0
    fractions: tuple[float, float, float] = (0.7, 0.15, 0.15)
    by: Literal["seed", "name"] = "seed"

    def __post_init__(self) -> None:
        """Check the fields, and convert them to plain Python numbers so that they can be saved."""
        limits.SEED.check("The seed of a split", self.seed)
        check_choice("way to split", self.by, ("seed", "name"))
        fractions = np.asarray(self.fractions)
        three_numbers = fractions.shape == (3,) and fractions.dtype.kind in "iuf"
        if not (three_numbers and (fractions >= 0).all() and math.isclose(fractions.sum(), 1)):
            raise UsageError(
                "fractions must be the shares of train, validation and test, which add up to 1, "
                f"not {self.fractions!r}."
            )
        object.__setattr__(self, "seed", int(self.seed))
        object.__setattr__(self, "fractions", tuple(fractions.astype(float).tolist()))

    def sides(self, runs: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return the side of each run.

        Parameters
        ----------
        runs
            The names of the runs.
        seeds
            The seed of each run's initial conditions, or NaN where it is not known.

        Returns
        -------
        numpy.ndarray
            One of "train", "validation" and "test" for each run.

        Raises
        ------
        MissingDataError
            If the split is by seed, and a seed is not known.

        Examples
        --------
        >>> runs, seeds = np.array(["CV_0", "CV_1"]), np.array([1, 2])
        >>> cl.learn.Split().sides(runs, seeds).tolist()
        ['train', 'validation']
        """
        if self.by == "name":
            keys = [_phase_group(run) for run in runs.tolist()]
        elif without_seed := dict.fromkeys(runs[~np.isfinite(seeds)].tolist()):
            raise MissingDataError(
                f"No table gives the seeds of {listing(without_seed)}, so runs with the same "
                "phases could land on two sides. Ingest again with the set's table in "
                "--parameters, or split by name from the first set on: "
                'split=cl.learn.Split(by="name"), or --split-by name.'
            )
        else:
            keys = [f"phases {int(seed)}" for seed in seeds]
        cumulative = np.cumsum(self.fractions)
        draws = hashed_uniforms(self.seed, keys)
        return np.array(SIDES)[(cumulative / cumulative[-1]).searchsorted(draws, "right")]


def _phase_group(run: str) -> str:
    """Return a key that is equal for runs whose names show that they share initial phases.

    It names the run's set if all runs of that set have one seed, and otherwise the run itself or,
    for a surrogate zoom, its base run.
    """
    set_name = run.partition("_")[0]
    return f"set {set_name}" if set_name in RELEASE.sets_of_one_seed else f"run {base_run(run, {})}"


def check_no_leakage(*tables: dict[str, np.ndarray]) -> None:
    """Raise a UsageError if samples that share their initial phases are on different sides.

    Each of `tables` is the `columns` of one training set, and all are checked together.
    """
    runs, seeds, sides = (
        np.concatenate([table[name] for table in tables]) for name in ("run", "seed", "side")
    )
    rows = dict.fromkeys(zip(runs.tolist(), np.nan_to_num(seeds, nan=-1), sides, strict=True))
    # Names are taken as evidence of equal phases only in groups where some seed is unknown.
    groups_without_seed = {_phase_group(run) for run, seed, _ in rows if seed < 0}
    first_seen: dict[object, tuple[str, str]] = {}
    for run, seed, side in rows:
        keys: list[object] = [seed] if seed >= 0 else []
        if _phase_group(run) in groups_without_seed:
            keys.append(_phase_group(run))
        for key in keys:
            other_run, other_side = first_seen.setdefault(key, (run, side))
            if other_side != side:
                raise UsageError(
                    f"{other_run} ({other_side}) and {run} ({side}) may share their initial "
                    "phases, but are on two sides. Split by seed, with a seed for every run."
                )
