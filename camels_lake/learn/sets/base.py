"""The base class of all training sets, and the standardisation of their inputs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.errors import MissingDataError, check_choice, check_flags, listing
from camels_lake.learn.sets import storage
from camels_lake.learn.sets.labels import Labels
from camels_lake.learn.sets.split import SIDES, Split
from camels_lake.query.lake import Lake
from camels_lake.results.provenance.options import from_home
from camels_lake.results.provenance.record import ATTRIBUTE, Provenance

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, repr=False, eq=False)
class TrainingSet:
    """A collection of labelled samples, each on the training, validation or test side.

    `data["train"]`, `data["validation"]` and `data["test"]` are sets of just that side, and
    `len(data)` counts the samples. A set is made by `cl.learn.spectra_set`, `cl.learn.maps_set`,
    `cl.learn.graphs_set` or `cl.learn.profiles_set`.

    Attributes
    ----------
    kind
        What a sample is: "spectra", "maps", "graphs" or "profiles".
    labels
        The parameters to infer, with their prior ranges.
    split
        The rule that assigned each run to a side.
    recipe
        The options that the set was made with.
    source
        Where the samples came from: the lake, suite and volume, and the `provenance` as JSON.
    columns
        Arrays with a row for each sample, such as `run`, `snapshot`, `seed` and `side`. A set of
        several suites or volumes also has `suite` and `volume`.
    shared
        Arrays that belong to the whole set, such as the wavenumbers of spectra.
    normalisation
        The means and standard deviations that standardise the inputs. They are measured on the
        training side alone, or taken from another set.

    Examples
    --------
    >>> data = cl.learn.spectra_set(cl.open_lake("demo/lake").sel(set="SB35", z=0))
    >>> len(data), len(data["train"])
    (4, 3)
    >>> data["train"].y.shape
    (3, 2)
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
        """Return the kind of set, its labels, and the numbers of samples and runs on each side."""
        counts = []
        for side in SIDES:
            runs = self._run_keys[self.side == side]
            counts.append(f"{side} {len(runs):,} of {len(set(runs)):,} runs")
        return f"<{self.kind} for {listing(self.labels.names)}: {', '.join(counts)}>"

    def __getitem__(self, side: str) -> Self:
        """Return the samples of one side: "train", "validation" or "test"."""
        check_choice("side", side, SIDES)
        return self.take(self.side == side)

    def take(self, rows: ArrayLike | slice) -> Self:
        """Return a subset of the samples, with the same split and normalisation.

        This reads no data.

        Parameters
        ----------
        rows
            The samples to keep: their indices, a boolean mask or a slice.

        Returns
        -------
        TrainingSet
            A set of the same kind, with the samples in the order of `rows`.

        Examples
        --------
        >>> data = cl.learn.spectra_set(cl.open_lake("demo/lake").sel(set="SB35", z=0))
        >>> data.take([2, 0]).run.tolist()
        ['SB35_2', 'SB35_0']
        """
        index: Any = rows if isinstance(rows, slice) else np.atleast_1d(rows)
        return replace(self, columns={name: column[index] for name, column in self.columns.items()})

    @property
    def run(self) -> np.ndarray:
        """The name of each sample's run."""
        return self.columns["run"]

    @property
    def _run_keys(self) -> np.ndarray:
        """Text that tells each sample's run from those of the same name in other suites."""
        return run_keys(self.columns)

    @property
    def side(self) -> np.ndarray:
        """The side of each sample: "train", "validation" or "test"."""
        return self.columns["side"]

    @property
    def theta(self) -> np.ndarray:
        """The true parameters over (sample, label), in the units of the parameter table."""
        return self.columns["theta"]

    @property
    def y(self) -> np.ndarray:
        """The training targets: `theta` as fractions of the prior ranges, in float32.

        `cl.learn.Labels.unscale` converts them back.
        """
        return self.labels.scale(self.theta).astype(np.float32)

    def with_shuffled_labels(self, seed: int = 0) -> Self:
        """Return a copy in which the labels are permuted among the runs of each side.

        This is a null test: a model trained on the copy should do no better than the prior. All
        samples of a run still share one set of labels. This reads no data.

        Parameters
        ----------
        seed
            The seed of the permutation.

        Returns
        -------
        TrainingSet
            A set of the same kind, with the same inputs and a different `theta`.

        Examples
        --------
        >>> data = cl.learn.spectra_set(cl.open_lake("demo/lake").sel(set="SB35", z=0))
        >>> null = data.with_shuffled_labels(seed=1)
        >>> sorted(null.theta[:, 0]) == sorted(data.theta[:, 0])
        True
        """
        limits.SEED.check("seed", seed)
        rng, theta = np.random.default_rng(seed), self.theta.copy()
        for side in SIDES:
            rows = np.flatnonzero(self.side == side)
            _, first_rows, run_of_row = np.unique(
                self._run_keys[rows], return_index=True, return_inverse=True
            )
            theta[rows] = self.theta[rows[rng.permutation(first_rows)[run_of_row]]]
        source = self.source | {"labels_shuffled": int(seed)}
        return replace(self, columns=self.columns | {"theta": theta}, source=source)

    def for_lake(self, lake: Lake, **changes: Any) -> Self:
        """Make the same kind of set from other runs, reusing the labels, split and normalisation.

        A model trained on this set can be tested on the test side of the new one, which may be of
        another volume or suite. This reads and computes the new samples now.

        Parameters
        ----------
        lake
            The other selection.
        **changes
            Options that replace those in `recipe`, because they depend on the volume or on what
            was ingested, such as `published` or `quadrants`.

        Returns
        -------
        TrainingSet
            A set of the same kind, with the samples of `lake`.

        Examples
        --------
        >>> today = cl.open_lake("demo/lake").sel(z=0)
        >>> sobol = cl.learn.spectra_set(today.sel(set="SB35"))
        >>> sobol.for_lake(today.sel(set="CV")).run.tolist()
        ['CV_0', 'CV_1', 'CV_2']
        """
        return self._factory()(lake, **(self.recipe | changes), like=self)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Save the set in a folder, from which `cl.learn.open_set` restores it.

        The folder gets `set.json` and `arrays.npz`, and appears whole or not at all. Nothing is
        pickled. A set of maps saves no pixels, only the location of its lake.

        Parameters
        ----------
        folder
            The folder to write. It must be new or empty, or contain only another training set.
        overwrite
            Whether to replace a training set that is already in `folder`.

        Examples
        --------
        >>> data = cl.learn.spectra_set(cl.open_lake("demo/lake").sel(set="SB35", z=0))
        >>> data.save("sets/spectra")
        >>> len(cl.learn.open_set("sets/spectra"))
        4
        """
        check_flags({"overwrite": overwrite}, "overwrite")
        source = _without_home_folder(self.source)
        header = storage.SetHeader(
            storage.FORMAT, self.kind, self.labels, self.split, self.recipe, source
        )
        groups = {group: getattr(self, group) for group in storage.ARRAY_GROUPS}
        storage.write_set(folder, header, groups, overwrite)

    @staticmethod
    def _factory() -> Callable[..., Any]:
        """Return the public function that makes this kind of set from a lake."""
        raise NotImplementedError

    def _followed_by(self, others: Sequence[Self]) -> Self:
        """Return this set with the samples of `others`, which were made like it, after its own."""
        sets = [self, *others]
        columns = {name: np.concatenate([s.columns[name] for s in sets]) for name in self.columns}
        return replace(self, columns=columns)

    def _with_normalisation(
        self, like: "TrainingSet | None", measure: Callable[[Self], Arrays]
    ) -> Self:
        """Return a copy with the normalisation of `like`, or else with `measure(training side)`."""
        if like is not None:
            source, own = self.source, Provenance.parse(self.source.get(ATTRIBUTE))
            if own and (other := Provenance.parse(like.source.get(ATTRIBUTE))):
                source = source | {ATTRIBUTE: msgspec.structs.replace(own, terms=[other]).text}
            return replace(self, normalisation=like.normalisation, source=source)
        train = self["train"]
        if not len(train):
            raise MissingDataError(
                f"No sample of {listing(dict.fromkeys(self.run))} is on the training side. Runs "
                "with the same phases, like all of 1P, share a side. Select more runs or another "
                "split, or test on these with `for_lake` of a set that has a training side."
            )
        return replace(self, normalisation=measure(train))


def run_keys(columns: Any) -> np.ndarray:
    """Return each sample's run, followed by its suite and volume if `columns` has those."""
    keys = np.asarray(columns["run"], str)
    for name in ("suite", "volume"):
        if name in columns:
            keys = keys + " " + np.asarray(columns[name], str)
    return keys


def mean_and_std(values: np.ndarray, prefix: str = "") -> Arrays:
    """Return each column's mean and standard deviation, ignoring NaN, for `standardise`.

    The keys are `prefix` + "mean" and `prefix` + "std". A constant column gets a deviation of 1.
    """
    finite = np.ma.masked_invalid(values)
    mean, std = np.ma.filled(finite.mean(axis=0), 0.0), np.ma.filled(finite.std(axis=0), 0.0)
    return {f"{prefix}mean": np.asarray(mean), f"{prefix}std": safe_divisor(std, mean)}


def safe_divisor(std: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return `std`, or 1 where it is only rounding error, which dividing would make a signal."""
    return np.where(std > 1e-7 * np.abs(mean), std, 1.0)


def standardise(values: np.ndarray, normalisation: Arrays, prefix: str = "") -> np.ndarray:
    """Return (values - mean) / std in float32, with the moments whose keys start with `prefix`."""
    mean, std = normalisation[f"{prefix}mean"], normalisation[f"{prefix}std"]
    return ((values - mean) / std).astype(np.float32)


def _without_home_folder(source: dict[str, Any]) -> dict[str, Any]:
    """Return a set's `source` with "~" for the home folder in the paths of its lake and cache."""
    source = dict(source)
    if "lake" in source:
        source["lake"] = from_home(source["lake"])
    if cache := source.get("opened_with", {}).get("cache"):
        source["opened_with"] = source["opened_with"] | {"cache": from_home(cache)}
    return source
