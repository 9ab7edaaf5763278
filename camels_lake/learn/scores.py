"""A model's predictions in the parameters' own units, and the scores that measure them."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from camels_lake.export.files import atomic_output, check_output_path, save_figure, save_xarray
from camels_lake.learn.sets.base import TrainingSet, run_keys
from camels_lake.results.provenance.record import ATTRIBUTE, Provenance
from camels_lake.results.provenance_attributes import describe, with_provenance

REPORT_FILES = "scores.csv", "predictions.nc", "predictions.png"
_LONG_NAMES = {
    "truth": "true value",
    "mean": "posterior mean",
    "error": "posterior standard deviation",
    "low": "lower end of the 68% interval",
    "high": "upper end of the 68% interval",
}
# The columns of a set that say which sample a prediction is for.
_SAMPLE_COLUMNS = (
    "suite",
    "volume",
    "run",
    "snapshot",
    "side",
    "axis",
    "slab",
    "quadrant",
    "id",
    "log_mass",
)


def predictions_dataset(data: TrainingSet, posterior: np.ndarray) -> xr.Dataset:
    """Return a network's output for `data` as the labelled, unscaled Dataset of `Model.predict`.

    `posterior` is over (sample, label, 4), in fractions of the prior ranges. Its last axis has the
    mean, the standard deviation, and the low and high ends of the 68% interval.
    """
    mean, error, low, high = np.moveaxis(posterior, -1, 0)
    labels, unscale = data.labels, data.labels.unscale
    error = (unscale(mean + error) - unscale(mean - error)) / 2
    arrays = data.theta, unscale(mean), error, unscale(low), unscale(high)
    variables = {
        name: (("sample", "parameter"), array, {"long_name": long_name})
        for (name, long_name), array in zip(_LONG_NAMES.items(), arrays, strict=True)
    }
    sample_columns = [name for name in _SAMPLE_COLUMNS if name in data.columns]
    coordinates = {
        **{name: ("sample", data.columns[name]) for name in sample_columns},
        "parameter": ("parameter", labels.names),
        "symbol": ("parameter", [label.symbol for label in labels]),
        "logarithmic": ("parameter", [label.log for label in labels]),
        "prior_mean": ("parameter", unscale(labels.prior_mean)),
    }
    # A set that was made like the training set has that among its own terms.
    record = describe("predictions", {}, terms=[Provenance.parse(data.source.get(ATTRIBUTE))])
    return with_provenance(xr.Dataset(variables, coordinates), record)


def score_predictions(predictions: xr.Dataset) -> pd.DataFrame:
    """Return the table of `Evaluation.scores` for predictions, with a row for each parameter."""
    truth, mean, error, low, high = (predictions[name].values for name in _LONG_NAMES)
    residual, prior_residual = mean - truth, predictions.prior_mean.values - truth

    # A parameter with a logarithmic prior has an error that is symmetric in the logarithm.
    pulls, is_log = _divide(residual, error), predictions.logarithmic.values
    log_error = np.arcsinh(error[:, is_log] / mean[:, is_log])
    pulls[:, is_log] = _divide(np.log(mean[:, is_log] / truth[:, is_log]), log_error)

    truth_offsets, mean_offsets = _subtract_mean(truth), _subtract_mean(mean)
    truth_squares, mean_squares = (truth_offsets**2).sum(0), (mean_offsets**2).sum(0)
    cross_products = (truth_offsets * mean_offsets).sum(0)
    columns = {
        "rmse": np.sqrt((residual**2).mean(0)),
        "prior_rmse": np.sqrt((prior_residual**2).mean(0)),
        "relative_error": np.abs(_divide(residual, truth)).mean(0),
        "prior_relative_error": np.abs(_divide(prior_residual, truth)).mean(0),
        "r2": 1 - _divide((residual**2).sum(0), truth_squares),
        "pearson_r": _divide(cross_products, np.sqrt(truth_squares * mean_squares)),
        "chi2": (pulls**2).mean(0),
        "coverage": ((low <= truth) & (truth <= high)).mean(0),
    }
    return pd.DataFrame(columns, pd.Index(predictions.parameter.values, name="parameter"))


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, with NaN where the denominator is zero."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def _subtract_mean(values: np.ndarray) -> np.ndarray:
    """Return each column less its mean, and exactly zero for a column that is constant."""
    return np.where(np.ptp(values, axis=0) == 0, 0, values - values.mean(0))


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """A model's predictions for the test side of a set, with their scores.

    `cl.learn.Model.test` returns one. It prints as a table of the scores.

    Attributes
    ----------
    predictions
        The Dataset over (sample, parameter) that `cl.learn.Model.predict` describes.

    Examples
    --------
    >>> data = cl.learn.graphs_set(cl.open_lake("demo/lake").sel(z=0), where="SubhaloMass > 1e12")
    >>> result = cl.learn.train(data, "tiny-gnn", epochs=1, width=4).test()
    >>> result.scores.index.tolist()
    ['Omega0', 'sigma8']
    """

    predictions: xr.Dataset

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The table of scores, with a row for each parameter.

        `rmse`, in the parameter's units, and `relative_error`, the mean absolute fractional error,
        measure the posterior mean against the truth. `prior_rmse` and `prior_relative_error`
        measure always guessing the prior's mean. `r2` and `pearson_r` are NaN where the truth does
        not vary. `chi2` is the mean squared residual in units of the predicted error, taken in the
        logarithm where the prior is logarithmic. `coverage` is the fraction of truths inside the
        68% interval.
        """
        return score_predictions(self.predictions)

    @property
    def title(self) -> str:
        """Two lines of text that say what the model is, and what it was trained and tested on."""
        runs, attrs = run_keys(self.predictions), self.predictions.attrs
        return (
            f"{attrs['model']}, trained on {attrs['trained_on']}\n"
            f"Tested on {attrs['tested_on']}: {len(set(runs)):,} test runs, {len(runs):,} samples"
        )

    def __repr__(self) -> str:
        """Return the title and a table of the scores."""
        table = self.scores.rename_axis(None)
        table.columns = "RMSE", "(prior)", "rel. error", "(prior)", "R^2", "r", "chi^2", "coverage"
        formats = "{:.3g}", "{:.3g}", "{:.1%}", "{:.1%}", "{:.2f}", "{:.2f}", "{:.2f}", "{:.0%}"
        return f"{self.title}\n{table.to_string(formatters=[text.format for text in formats])}"

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `scores.csv`, `predictions.nc` and the plot `predictions.png` into a folder.

        Parameters
        ----------
        folder
            The folder to write in, which is created if necessary.
        overwrite
            Whether to replace those files. If False and any of them exists, none is written.

        Examples
        --------
        >>> today = cl.open_lake("demo/lake").sel(z=0)
        >>> data = cl.learn.graphs_set(today, where="SubhaloMass > 1e12")
        >>> cl.learn.train(data, "tiny-gnn", epochs=1, width=4).test().save("report")
        >>> xr.load_dataset("report/predictions.nc")["mean"].dims
        ('sample', 'parameter')
        """
        # Imported here, since Matplotlib is slow to load and only this method needs it.
        from matplotlib.figure import Figure

        from camels_lake.plot.inference import predictions

        csv_path, netcdf_path, png_path = (Path(folder, name) for name in REPORT_FILES)
        for path in (csv_path, netcdf_path, png_path):
            check_output_path(path, overwrite)
        with atomic_output(csv_path, overwrite) as draft:
            self.scores.to_csv(draft)
        save_xarray(self.predictions, netcdf_path, overwrite)
        figure = predictions(self.predictions, title=self.title, figure=Figure())
        save_figure(figure, png_path, overwrite)
