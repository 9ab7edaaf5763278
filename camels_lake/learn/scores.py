"""Predictions in physical units, and how good they are."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.export.files import atomic_output, check_output_path, save_figure, save_xarray
from camels_lake.learn.sets.base import TrainingSet

REPORT_FILES = "scores.csv", "predictions.nc", "predictions.png"
_NAMES = {
    "truth": "true value",
    "mean": "posterior mean",
    "error": "posterior standard deviation",
    "low": "lower end of the 68% interval",
    "high": "upper end of the 68% interval",
}
_IDENTITY = "run", "snapshot", "side", "axis", "slab", "quadrant", "id", "log_mass"


def predictions_dataset(data: TrainingSet, posterior: np.ndarray) -> xr.Dataset:
    """`posterior` is scaled, over (sample, label, 4): mean, standard deviation, low and high."""
    mean, error, low, high = np.moveaxis(posterior, -1, 0)
    labels, unscale = data.labels, data.labels.unscale
    error = (unscale(mean + error) - unscale(mean - error)) / 2
    arrays = data.theta, unscale(mean), error, unscale(low), unscale(high)
    variables = {
        name: (("sample", "parameter"), array, {"long_name": words})
        for (name, words), array in zip(_NAMES.items(), arrays, strict=True)
    }
    coordinates = {
        **{name: ("sample", data.columns[name]) for name in _IDENTITY if name in data.columns},
        "parameter": ("parameter", labels.names),
        "symbol": ("parameter", [label.symbol for label in labels]),
        "logarithmic": ("parameter", [label.log for label in labels]),
        "prior_mean": ("parameter", unscale(labels.prior_mean)),
    }
    return xr.Dataset(variables, coordinates)


def score_predictions(predictions: xr.Dataset) -> pd.DataFrame:
    """A row for each parameter. What is undefined, such as R² where the truth is fixed, is NaN."""
    truth, mean, error, low, high = (predictions[name].values for name in _NAMES)
    miss, guess = mean - truth, predictions.prior_mean.values - truth

    def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
        return above / np.where(below == 0, np.nan, below)

    def centered(values: np.ndarray) -> np.ndarray:
        return (values - values.mean(0)) * (np.ptp(values, axis=0) > 0)

    # A parameter with a logarithmic prior has an error that is symmetric in the logarithm.
    pulls, logged = ratio(miss, error), predictions.logarithmic.values
    log_error = np.arcsinh(error[:, logged] / mean[:, logged])
    pulls[:, logged] = ratio(np.log(mean[:, logged] / truth[:, logged]), log_error)
    true, found = centered(truth), centered(mean)
    columns = {
        "rmse": np.sqrt((miss**2).mean(0)),
        "prior_rmse": np.sqrt((guess**2).mean(0)),
        "relative_error": np.abs(ratio(miss, truth)).mean(0),
        "prior_relative_error": np.abs(ratio(guess, truth)).mean(0),
        "r2": 1 - ratio((miss**2).sum(0), (true**2).sum(0)),
        "pearson_r": ratio((true * found).sum(0), np.sqrt((true**2).sum(0) * (found**2).sum(0))),
        "chi2": (pulls**2).mean(0),
        "coverage": ((low <= truth) & (truth <= high)).mean(0),
    }
    return pd.DataFrame(columns, pd.Index(predictions.parameter.values, name="parameter"))


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """A model's `predictions` for the test side, over (sample, parameter), and their `scores`."""

    predictions: xr.Dataset

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row for each parameter: errors, those of the prior's mean, chi^2 and coverage."""
        return score_predictions(self.predictions)

    @property
    def title(self) -> str:
        """What the model is, and what it was trained and tested on."""
        runs = self.predictions.run.values
        counts = f"{len(set(runs)):,} test runs, {len(runs):,} samples"
        return (
            "{model}, trained on {trained_on}\nTested on {tested_on}: ".format(
                **self.predictions.attrs
            )
            + counts
        )

    def __repr__(self) -> str:
        shown = self.scores.rename_axis(None)
        shown.columns = "RMSE", "(prior)", "rel. error", "(prior)", "R^2", "r", "chi^2", "coverage"
        forms = 2 * ["{:.3g}"] + 2 * ["{:.1%}"] + 3 * ["{:.2f}"] + ["{:.0%}"]
        return f"{self.title}\n{shown.to_string(formatters=[form.format for form in forms])}"

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write scores.csv, predictions.nc and predictions.png, or none if any of them exists."""
        from matplotlib.figure import Figure

        from camels_lake.plot.inference import predictions

        table, arrays, picture = (Path(folder, name) for name in REPORT_FILES)
        for path in (table, arrays, picture):
            check_output_path(path, overwrite)
        with atomic_output(table, overwrite) as draft:
            self.scores.to_csv(draft)
        save_xarray(self.predictions, arrays, overwrite)
        figure = predictions(self.predictions, title=self.title, figure=Figure())
        save_figure(figure, picture, overwrite)
