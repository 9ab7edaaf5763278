"""What the four kinds of training set share."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.errors import MissingDataError, check_choice, listing
from camels_lake.learn.sets.labels import Labels
from camels_lake.learn.sets.split import SIDES, Split
from camels_lake.query.lake import Lake

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, repr=False, eq=False)
class TrainingSet:
    """Labelled samples, each on one side. `set["train"]` is a set of just that side.

    - `columns`: arrays with a row for each sample, such as `run`, `snapshot`, `seed` and `side`.
    - `shared`: arrays that belong to the whole set.
    - `normalisation`: measured on the training side alone, or taken from another set.
    - `recipe`: the options that made the set. `source`: the lake, suite and volume.
    """

    kind: ClassVar[str]

    labels: Labels
    split: Split
    recipe: dict[str, Any]
    source: dict[str, Any]
    columns: Arrays
    shared: Arrays = field(default_factory=dict)
    normalisation: Arrays = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.run)

    def __repr__(self) -> str:
        sides = ", ".join(
            f"{side} {len(runs):,} of {len(set(runs)):,} runs"
            for side in SIDES
            for runs in [self.run[self.side == side]]
        )
        return f"<{self.kind} for {listing(self.labels.names)}: {sides}>"

    def __getitem__(self, side: str) -> Self:
        check_choice("side", side, SIDES)
        return self.take(self.side == side)

    def take(self, rows: ArrayLike | slice) -> Self:
        """Some samples, by number or mask, with the same split and normalisation."""
        picks: Any = rows if isinstance(rows, slice) else np.atleast_1d(rows)
        return replace(self, columns={name: row[picks] for name, row in self.columns.items()})

    @property
    def run(self) -> np.ndarray:
        """The name of each sample's run."""
        return self.columns["run"]

    @property
    def side(self) -> np.ndarray:
        """Each sample's side: train, validation or test."""
        return self.columns["side"]

    @property
    def theta(self) -> np.ndarray:
        """The true parameters, over (sample, label)."""
        return self.columns["theta"]

    @property
    def y(self) -> np.ndarray:
        """`theta` as shares of the prior ranges, in float32. `labels.unscale` goes back."""
        return self.labels.scale(self.theta).astype(np.float32)

    def with_shuffled_labels(self, seed: int = 0) -> Self:
        """A null test: within each side, every run gets the labels of a random run."""
        limits.SEED.check("seed", seed)
        random, theta = np.random.default_rng(seed), self.theta.copy()
        for rows in (np.flatnonzero(self.side == side) for side in SIDES):
            _, firsts, owners = np.unique(self.run[rows], return_index=True, return_inverse=True)
            theta[rows] = self.theta[rows[random.permutation(firsts)[owners]]]
        source = self.source | {"labels_shuffled": int(seed)}
        return replace(self, columns=self.columns | {"theta": theta}, source=source)

    def for_lake(self, lake: Lake, **changes: Any) -> Self:
        """The same recipe on another selection, with this set's labels, split and normalisation.

        A model trained on this set can be tested on the result's test side. `changes` replace
        options that depend on the volume or on what was ingested, such as `published`.
        """
        return self._maker()(lake, **(self.recipe | changes), like=self)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the set, whole or not at all, for `open_set`. Maps stay in their lake."""
        from camels_lake.learn.sets.storage import save_set

        save_set(self, folder, overwrite)

    @staticmethod
    def _maker() -> Callable[..., Any]:
        raise NotImplementedError

    def _normalised(self, like: "TrainingSet | None", measure: Callable[[Self], Arrays]) -> Self:
        """`measure` sees nothing but the training side."""
        if like is not None:
            return replace(self, normalisation=like.normalisation)
        if not len(train := self["train"]):
            raise MissingDataError(
                f"No sample of {listing(dict.fromkeys(self.run))} is on the training side. Runs "
                "with the same phases, like all of 1P, share a side. Select more runs or another "
                "split, or test on these with `for_lake` of a set that has a training side."
            )
        return replace(self, normalisation=measure(train))


def moments(values: np.ndarray, prefix: str = "") -> Arrays:
    """Each column's `mean` and `std`, NaN aside. A column that does not vary has a `std` of 1."""
    known = np.ma.masked_invalid(values)
    mean, std = (np.ma.filled(moment(axis=0), 0.0) for moment in (known.mean, known.std))
    return {f"{prefix}mean": np.asarray(mean), f"{prefix}std": spread(std, mean)}


def spread(std: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """What to divide by: rounding errors must not be blown up into a signal."""
    return np.where(std > 1e-7 * np.abs(mean), std, 1.0)


def standardised(values: np.ndarray, normalisation: Arrays, prefix: str = "") -> np.ndarray:
    mean, std = normalisation[f"{prefix}mean"], normalisation[f"{prefix}std"]
    return ((values - mean) / std).astype(np.float32)
