"""The parameters that a model infers, and their scaling to the range of the prior."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from camels_lake.errors import MissingDataError, UsageError, check_choice, listing
from camels_lake.schema.choices import as_list
from camels_lake.schema.parameters import PARAMETERS, canonical_name
from camels_lake.schema.suites import (
    suite_amplitudes,
    suite_parameters,
    with_amplitudes,
)

DEFAULT_LABELS = "Omega0", "sigma8"
_S8, _S8_PIVOT = "S8", 0.3

ParameterRows = Sequence[Mapping[str, float]]  # the known parameters of each run, by name


@dataclass(frozen=True)
class LabelPrior:
    """One parameter to infer, with the range of its prior. The field names are saved with a set."""

    name: str
    symbol: str  # in LaTeX
    low: float
    high: float
    log: bool  # whether the prior is uniform in the logarithm
    prior_mean: float = 0.5  # as a fraction of the range


def _s8(omega_m: float, sigma8: float) -> float:
    """Return S8 = sigma8 sqrt(Omega_m / 0.3)."""
    return sigma8 * math.sqrt(omega_m / _S8_PIVOT)


def _available_labels(suite: str) -> dict[str, LabelPrior]:
    """Return, by name, every label of a suite: its parameters, S8 and its feedback amplitudes.

    Suites share the names of some parameters but not their priors, so the labels depend on the
    suite.
    """
    parameters = suite_parameters(suite) | suite_amplitudes(suite)
    labels = {name: LabelPrior(name, p.symbol, *p.range, p.log) for name, p in parameters.items()}

    # S8 ranges between the corners of the prior of Omega0 and sigma8, but is not uniform there.
    (omega_low, omega_high), sigma_range = (parameters[name].range for name in DEFAULT_LABELS)
    low, high = _s8(omega_low, sigma_range[0]), _s8(omega_high, sigma_range[1])
    mean_sqrt_omega = (omega_high**1.5 - omega_low**1.5) / (1.5 * (omega_high - omega_low))
    mean = _s8(mean_sqrt_omega**2, sum(sigma_range) / 2)
    labels[_S8] = LabelPrior(_S8, "S_8", low, high, False, (mean - low) / (high - low))
    return labels


def _label_value(name: str, row: Mapping[str, float], suite: str) -> float:
    """Return one label of a run, looked up in or derived from its parameters; NaN if unknown."""
    if name in (row := with_amplitudes(suite, row)):
        return row[name]
    omega_m, sigma8 = (row.get(parameter, math.nan) for parameter in DEFAULT_LABELS)
    return _s8(omega_m, sigma8) if name == _S8 and omega_m > 0 else math.nan


def feedback_labels(names: Sequence[str]) -> list[str]:
    """Return those of some labels that are not cosmological, and so mean one suite's physics."""
    cosmological = {_S8, *(name for name, p in PARAMETERS.items() if p.cosmological)}
    return [name for name in names if name not in cosmological]


@dataclass(frozen=True)
class Labels:
    """The parameters that a training set is labelled with, and their prior ranges.

    This is a set's `labels`. Its order is that of the last axis of the set's `theta` and `y`.

    Attributes
    ----------
    items
        An entry for each label, with its `name`, its LaTeX `symbol`, the `low` and `high` ends of
        its prior, and whether that prior is uniform in the `log`. Iterating yields these entries.

    Examples
    --------
    >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> labels = cl.learn.spectra_set(sobol).labels
    >>> [(label.name, label.low, label.high) for label in labels]
    [('Omega0', 0.1, 0.5), ('sigma8', 0.6, 1.0)]
    """

    items: tuple[LabelPrior, ...]

    @classmethod
    def of(cls, words: str | Sequence[str], suite: str, rows: ParameterRows) -> "Labels":
        """Look up labels by name, with the priors of a suite.

        Parameters
        ----------
        words
            The names or aliases of parameters, "S8", feedback amplitudes such as "A_SN1", or "all"
            for every parameter that differs among `rows`.
        suite
            The suite whose parameters and priors are meant.
        rows
            The parameters of each run, by name. Only "all" looks at them.

        Returns
        -------
        Labels
            The labels under their standard names, in the order of `words`.

        Examples
        --------
        >>> cl.learn.Labels.of(["Omega_m", "S8"], "IllustrisTNG", []).names
        ['Omega0', 'S8']
        """
        available = _available_labels(suite)
        names = as_list("labels", words, str, "a name")
        if names == ["all"]:
            parameters = suite_parameters(suite)
            names = [name for name in parameters if len({row.get(name) for row in rows}) > 1]
        names = [_S8 if name.upper() in (_S8, "S_8") else canonical_name(name) for name in names]
        for name in names:
            check_choice(f"label of {suite}", name, available)
        if not names or len(set(names)) < len(names):
            raise UsageError(
                f"labels= must name one or more parameters, each once, not {listing(names)}."
            )
        return cls(tuple(available[name] for name in names))

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[LabelPrior]:
        return iter(self.items)

    @property
    def names(self) -> list[str]:
        """The names of the labels, such as "Omega0" and "sigma8"."""
        return [label.name for label in self]

    @property
    def prior_mean(self) -> np.ndarray:
        """The mean of each label's prior as a fraction of its range: 0.5, except for S8.

        It is the best guess of `y` without data.
        """
        return np.array([label.prior_mean for label in self])

    def values(self, runs: Sequence[str], rows: ParameterRows, suite: str) -> np.ndarray:
        """Return the values of these labels for each run, deriving S8 and amplitudes as needed.

        Parameters
        ----------
        runs
            The names of the runs, for the error message.
        rows
            The parameters of each run, by their standard names.
        suite
            The suite, which defines the feedback amplitudes.

        Returns
        -------
        numpy.ndarray
            The unscaled values over (run, label).

        Raises
        ------
        MissingDataError
            If a run lacks a label, or if a logarithmic label is not positive.

        Examples
        --------
        >>> labels = cl.learn.Labels.of("S8", "IllustrisTNG", [])
        >>> labels.values(["LH_0"], [{"Omega0": 0.3, "sigma8": 0.8}], "IllustrisTNG")
        array([[0.8]])
        """
        names = self.names
        values = np.array(
            [[_label_value(name, row, suite) for name in names] for row in rows], float
        )
        for label, column in zip(self, values.T, strict=True):
            usable = np.isfinite(column)
            if label.log:
                usable &= column > 0
            if unlabelled := dict.fromkeys(np.array(runs)[~usable].tolist()):
                fault = "is not known to be positive" if label.log else "is not known"
                raise MissingDataError(
                    f"{label.name} {fault} for {listing(unlabelled)}. Ingest again with a table in "
                    "--parameters, or leave out those runs or that label."
                )
        return values

    def scale(self, theta: ArrayLike) -> np.ndarray:
        """Convert parameter values to fractions of their prior ranges.

        A label whose prior is uniform in the logarithm is scaled in the logarithm.

        Parameters
        ----------
        theta
            The values over (..., label), in the units of the parameter table.

        Returns
        -------
        numpy.ndarray
            The fractions over (..., label): 0 at the low end of the prior and 1 at the high end.

        Examples
        --------
        >>> labels = cl.learn.Labels.of(["Omega0", "sigma8"], "IllustrisTNG", [])
        >>> labels.scale([0.3, 0.9])
        array([0.5 , 0.75])
        """
        low, high = self._prior_ends()
        return (self._log_where_flagged(theta) - low) / (high - low)

    def unscale(self, y: ArrayLike) -> np.ndarray:
        """Convert fractions of the prior ranges back to parameter values.

        This is the inverse of `cl.learn.Labels.scale`.

        Parameters
        ----------
        y
            The fractions over (..., label), such as a set's `y` or a network's output.

        Returns
        -------
        numpy.ndarray
            The values over (..., label), in the units of the parameter table.

        Examples
        --------
        >>> labels = cl.learn.Labels.of(["Omega0", "sigma8"], "IllustrisTNG", [])
        >>> labels.unscale([0.5, 0.75])
        array([0.3, 0.9])
        """
        low, high = self._prior_ends()
        values = low + np.asarray(y, float) * (high - low)
        return np.power(10.0, values, out=values, where=self._is_log)

    @property
    def _is_log(self) -> np.ndarray:
        """Whether the prior of each label is uniform in the logarithm."""
        return np.array([label.log for label in self])

    def _log_where_flagged(self, theta: ArrayLike) -> np.ndarray:
        """Return a copy of `theta` with log10 taken of the labels whose prior is logarithmic."""
        values = np.array(theta, float)
        return np.log10(values, out=values, where=self._is_log)

    def _prior_ends(self) -> np.ndarray:
        """Return the low and high ends of the priors over (2, label), in log10 if logarithmic."""
        ends = [[label.low for label in self], [label.high for label in self]]
        return self._log_where_flagged(ends)
