"""What a model infers, and its scaling by the prior."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from camels_lake.errors import MissingDataError, UsageError, check_choice, listing
from camels_lake.schema.choices import as_list
from camels_lake.schema.parameters import PARAMETERS, canonical_name
from camels_lake.schema.suites import describe_suite

USUAL_LABELS = "Omega0", "sigma8"
_S8, _S8_PIVOT = "S8", 0.3

Rows = Sequence[Mapping[str, float]]  # the known parameters of each run


@dataclass(frozen=True)
class Label:
    name: str
    symbol: str  # LaTeX
    low: float
    high: float
    log: bool
    prior_mean: float = 0.5  # once scaled


def _s8(omega: float, sigma: float) -> float:
    return sigma * math.sqrt(omega / _S8_PIVOT)


def _choices(suite: str) -> dict[str, Label]:
    """Other suites reuse the names of IllustrisTNG's feedback parameters, but not the priors."""
    rules = describe_suite(suite)
    known = {name: PARAMETERS[name] for name in rules.parameters}
    labels = {name: Label(name, p.symbol, *p.range, p.log) for name, p in known.items()}
    (least, most), sigmas = (known[name].range for name in USUAL_LABELS)
    low, high = _s8(least, sigmas[0]), _s8(most, sigmas[1])
    mean_root = (most**1.5 - least**1.5) / (1.5 * (most - least))
    mean = _s8(mean_root**2, sum(sigmas) / 2)
    labels[_S8] = Label(_S8, "S_8", low, high, False, (mean - low) / (high - low))
    for name, of in rules.amplitudes.items():
        p, symbol = known[of], rf"A_\mathrm{{{name.removeprefix('A_')}}}"
        labels[name] = Label(name, symbol, p.range[0] / p.fiducial, p.range[1] / p.fiducial, p.log)
    return labels


@dataclass(frozen=True)
class Labels:
    """The labels of a set, in the order of the last axis of its `theta` and `y`."""

    items: tuple[Label, ...]

    @classmethod
    def of(cls, words: str | Sequence[str], suite: str, rows: Rows) -> "Labels":
        """By name or alias. "all" is each parameter that differs among the `rows`."""
        choices = _choices(suite)
        names = as_list("labels", words, str, "a name")
        if names == ["all"]:
            every = describe_suite(suite).parameters
            names = [name for name in every if len({row.get(name) for row in rows}) > 1]
        names = [_S8 if name.upper() in (_S8, "S_8") else canonical_name(name) for name in names]
        for name in names:
            check_choice(f"label of {suite}", name, choices)
        if not names or len(set(names)) < len(names):
            raise UsageError(f"labels= names one or more parameters once, not {listing(names)}.")
        return cls(tuple(choices[name] for name in names))

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Label]:
        return iter(self.items)

    @property
    def names(self) -> list[str]:
        """Such as Omega0 and sigma8."""
        return [label.name for label in self]

    @property
    def prior_mean(self) -> np.ndarray:
        """The scaled guess that is best without data: 0.5, except for S8."""
        return np.array([label.prior_mean for label in self])

    def values(self, runs: Sequence[str], rows: Rows, suite: str) -> np.ndarray:
        """Each run's labels, over (run, label). Refuses a run that lacks one."""
        amplitudes = describe_suite(suite).amplitudes

        def value(row: Mapping[str, float], label: Label) -> float:
            name = label.name
            if name in row:
                return row[name]
            if name in amplitudes:
                return row.get(amplitudes[name], math.nan) / PARAMETERS[amplitudes[name]].fiducial
            omega, sigma = (row.get(word, math.nan) for word in USUAL_LABELS)
            return _s8(omega, sigma) if name == _S8 and omega > 0 else math.nan

        values = np.array([[value(row, label) for label in self] for row in rows], float)
        for label, column in zip(self, values.T, strict=True):
            usable = np.isfinite(column) & ((column > 0) | (not label.log))
            if lacking := dict.fromkeys(np.array(runs)[~usable].tolist()):
                raise MissingDataError(
                    f"{label.name} is not known{' to be positive' * label.log} for "
                    f"{listing(lacking)}. Ingest again with a table in --parameters, or leave out "
                    "those runs or that label."
                )
        return values

    def scale(self, theta: ArrayLike) -> np.ndarray:
        """Parameters over (..., label) as shares of their prior ranges, in log where flagged."""
        low, high = self._ends()
        return (self._linear(theta) - low) / (high - low)

    def unscale(self, y: ArrayLike) -> np.ndarray:
        """The inverse of `scale`."""
        low, high = self._ends()
        values = low + np.asarray(y, float) * (high - low)
        return np.power(10.0, values, out=values, where=self._logged)

    @property
    def _logged(self) -> np.ndarray:
        return np.array([label.log for label in self])

    def _linear(self, theta: ArrayLike) -> np.ndarray:
        values = np.array(theta, float)
        return np.log10(values, out=values, where=self._logged)

    def _ends(self) -> np.ndarray:
        return self._linear([[label.low for label in self], [label.high for label in self]])
