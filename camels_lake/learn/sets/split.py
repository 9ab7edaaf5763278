"""Which side of a training set a run is on."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from camels_lake import limits
from camels_lake.errors import MissingDataError, UsageError, check_choice, listing
from camels_lake.schema.suites import RELEASE

SIDES = "train", "validation", "test"


def draws(seed: int, keys: Iterable[str]) -> np.ndarray:
    """A number in [0, 1) for each key, which depends on nothing but that key and the seed."""
    digests = (hashlib.sha256(f"{seed}/{key}".encode()).digest() for key in keys)
    return np.array([(int.from_bytes(digest[:8]) >> 11) / 2**53 for digest in digests])


@dataclass(frozen=True)
class Split:
    """Sends each run to train, validation or test, with these probabilities.

    A side is drawn from `seed` and the seed of the run's initial conditions alone. So it is the
    same in every kind of set, whichever other runs there are, and for all runs that share phases.
    `by="name"` draws from the run's name instead, for runs whose seeds are not known. It keeps 1P,
    BE and EX whole, but cannot see other shared phases.
    """

    seed: int = 0
    fractions: tuple[float, float, float] = (0.7, 0.15, 0.15)
    by: Literal["seed", "name"] = "seed"

    def __post_init__(self) -> None:
        limits.SEED.check("The seed of a split", self.seed)
        check_choice("way to split", self.by, ("seed", "name"))
        shares = np.asarray(self.fractions)
        numeric = shares.shape == (3,) and shares.dtype.kind in "iuf"
        if not (numeric and (shares >= 0).all() and math.isclose(shares.sum(), 1)):
            raise UsageError(
                "fractions are the shares of train, validation and test, which add up to 1, "
                f"not {self.fractions!r}."
            )
        object.__setattr__(self, "seed", int(self.seed))
        object.__setattr__(self, "fractions", tuple(shares.astype(float).tolist()))

    def sides(self, runs: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """The side of each run, given the seed of its initial conditions (NaN if unknown)."""
        if self.by == "name":
            keys = list(map(family_of, runs.tolist()))
        elif unseeded := dict.fromkeys(runs[~np.isfinite(seeds)].tolist()):
            raise MissingDataError(
                f"Nothing gives the seeds of {listing(unseeded)}, so runs with the same phases "
                "could land on two sides. Ingest again with the set's table in --parameters, or "
                'split by name from the first set on: split=cl.learn.Split(by="name"), or '
                "--split-by name."
            )
        else:
            keys = [f"phases {int(seed)}" for seed in seeds]
        shares = np.cumsum(self.fractions)
        return np.array(SIDES)[(shares / shares[-1]).searchsorted(draws(self.seed, keys), "right")]


def family_of(run: str) -> str:
    """The name of a run or, if all the runs of its set share their phases, of that set."""
    set_name = run.partition("_")[0]
    return f"set {set_name}" if set_name in RELEASE.sets_of_one_seed else f"run {run}"


def check_apart(*sets: dict[str, np.ndarray]) -> None:
    """Refuse samples, of one set or of several, whose phases are known to be on two sides."""
    runs, seeds, sides = (np.concatenate([s[c] for s in sets]) for c in ("run", "seed", "side"))
    rows = dict.fromkeys(zip(runs.tolist(), np.nan_to_num(seeds, nan=-1), sides, strict=True))
    # Equal names stand for equal phases only where no seed says otherwise.
    doubtful = {family_of(run) for run, seed, _ in rows if seed < 0}
    first: dict[object, tuple[str, str]] = {}
    for run, seed, side in rows:
        for key in [seed] * bool(seed >= 0) + [family_of(run)] * (family_of(run) in doubtful):
            other, other_side = first.setdefault(key, (run, side))
            if other_side != side:
                raise UsageError(
                    f"{other} ({other_side}) and {run} ({side}) share their initial phases, or "
                    "may, but are on two sides. Split by seed, with a seed for every run."
                )
