"""Training a baseline, opening a trained one, and using it to predict, sample and emulate."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.torch
import torch
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import MissingDataError, SourceError, UsageError, check_count, listing
from camels_lake.export.files import atomic_output, report_write_errors
from camels_lake.learn.baselines import build_model
from camels_lake.learn.baselines.model_folder import (
    PLAN_FILE,
    SEARCH_PLAN_FILE,
    SET_FOLDER,
    WEIGHTS_FILE,
    TrainingPlan,
    claim_folder,
    read_plan,
    set_fingerprint,
)
from camels_lake.learn.baselines.settings import resolve_settings
from camels_lake.learn.baselines.training import predict_posterior, torch_device, torch_seed
from camels_lake.learn.scores import Evaluation, predictions_dataset
from camels_lake.learn.sets.base import TrainingSet
from camels_lake.learn.sets.opening import open_set
from camels_lake.learn.sets.split import check_no_leakage
from camels_lake.query.lake import Lake

Folder = str | os.PathLike[str]


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A trained baseline, which infers parameters from samples like those that it was trained on.

    `cl.learn.train`, `cl.learn.search` and `cl.learn.open_model` return one.

    Attributes
    ----------
    name
        Which baseline it is: "flow", "mlp", "forest", "cnn", "gnn" or "emulator".
    settings
        The settings that it was trained with, as attributes such as `settings.epochs`.
    data
        The training set, with all three of its sides.
    parts
        The torch modules: the `network` and, for the emulator, the Gaussian `processes`.
    validation_loss
        The loss of the kept epoch on the validation side; for the forest, the mean squared error
        of the scaled labels.
    folder
        The folder that the model is saved in.

    Examples
    --------
    >>> data = cl.learn.graphs_set(cl.open_lake("demo/lake").sel(z=0), where="SubhaloMass > 1e12")
    >>> model = cl.learn.train(data, "tiny-gnn", epochs=1, width=4)
    >>> model.name, model.settings.epochs, model.data.kind
    ('gnn', 1, 'graphs')
    """

    name: str
    settings: Any
    data: Any
    parts: Any
    validation_loss: float
    folder: Path

    def __repr__(self) -> str:
        return f"<{self.name} in {self.folder}, trained on {self.data!r}>"

    def predict(self, data: TrainingSet) -> xr.Dataset:
        """Infer the parameters of every sample of a set, whichever side it is on.

        Maps are read from their lake now; other samples are already in memory.

        Parameters
        ----------
        data
            Part or all of the model's own set, or a set made by `model.data.for_lake`.

        Returns
        -------
        xarray.Dataset
            Variables over (sample, parameter), in the parameters' own units: the `truth`, the
            posterior's `mean` and its standard deviation `error`, and the `low` and `high` ends of
            its 68% interval. Coordinates give each sample's `run` and `side`.

        Examples
        --------
        >>> today = cl.open_lake("demo/lake").sel(z=0)
        >>> data = cl.learn.graphs_set(today, where="SubhaloMass > 1e12")
        >>> model = cl.learn.train(data, "tiny-gnn", epochs=1, width=4)
        >>> dict(model.predict(data).sizes)
        {'sample': 16, 'parameter': 2}
        """
        self._check_compatible(data)
        posterior = np.empty((len(data), len(data.labels), 4))
        with torch_seed(self.settings.seed):
            for side in np.unique(data.side).tolist():
                batches = build_model.make_loader(data[side], self.settings)
                posterior[data.side == side] = predict_posterior(self.parts.network, batches)
        return predictions_dataset(data, posterior).assign_attrs(
            model=f"{self.name} on {data.kind}",
            trained_on=_describe_source(self.data),
            tested_on=_describe_source(data),
        )

    def test(self, on: Lake | TrainingSet | None = None, **changes: Any) -> Evaluation:
        """Score the model on the test side of its own set, or of another lake or set.

        Parameters
        ----------
        on
            What to test on; by default the model's own set. From a lake, a set is read and
            computed now, with the model's recipe, split and normalisation.
        **changes
            For a lake, options that replace those of the recipe, as in
            `cl.learn.TrainingSet.for_lake`.

        Returns
        -------
        Evaluation
            The predictions for the test side, and their scores.

        Raises
        ------
        UsageError
            If a test run may share its initial phases with a run that the model has seen.

        Examples
        --------
        >>> today = cl.open_lake("demo/lake").sel(z=0)
        >>> data = cl.learn.graphs_set(today, where="SubhaloMass > 1e12")
        >>> model = cl.learn.train(data, "tiny-gnn", epochs=1, width=4)
        >>> model.test().predictions.run.values.tolist()
        ['SB35_3']
        """
        if isinstance(on, Lake):
            on = self.data.for_lake(on, **changes)
        elif changes:
            raise UsageError(
                f"{listing(changes)} would change how a set is made, so `on` must be a Lake."
            )
        data = self.data if on is None else on
        self._check_compatible(data)
        check_no_leakage(self.data.columns, data.columns)
        check_enough_samples(data, "test")
        return Evaluation(self.predict(data["test"]))

    def sample(self, data: TrainingSet, count: int = 1000) -> xr.DataArray:
        """Draw parameters from the posterior of each sample. Only the "flow" model can.

        This reads no data.

        Parameters
        ----------
        data
            Part or all of the model's own set, or a set made by `model.data.for_lake`.
        count
            The number of draws for each sample.

        Returns
        -------
        xarray.DataArray
            The draws over (draw, sample, parameter), in the parameters' own units. All lie inside
            the prior.

        Examples
        --------
        >>> data = cl.learn.spectra_set(cl.open_lake("demo/lake").sel(z=0))
        >>> flow = cl.learn.train(data, "tiny-flow", epochs=1, members=1)
        >>> dict(flow.sample(data["test"], 100).sizes)
        {'draw': 100, 'sample': 1, 'parameter': 2}
        """
        self._require_model("flow", "draws from its posterior")
        self._check_compatible(data)
        most_draws = limits.DRAWS.most // max(1, len(data))
        check_count(f"For {len(data):,} samples, count", count, 1, most_draws)
        with torch_seed(self.settings.seed), torch.no_grad():
            inputs = torch.from_numpy(data.x).to(torch_device())  # type: ignore[attr-defined]
            draws = self.parts.network.to(torch_device()).sample(inputs, count).cpu().numpy()
        names = [name for name in ("suite", "volume", "run") if name in data.columns]
        coordinates: dict[str, Any] = {name: ("sample", data.columns[name]) for name in names}
        coordinates["parameter"] = data.labels.names
        return xr.DataArray(
            data.labels.unscale(draws), coordinates, ("draw", "sample", "parameter")
        )

    def emulate(
        self, mass: ArrayLike, parameters: Mapping[str, ArrayLike] | None = None
    ) -> xr.Dataset:
        """Predict halo profiles, or Y, at given masses and parameters. Only the "emulator" can.

        This reads no data.

        Parameters
        ----------
        mass
            The halos' M200c in Msun/h, within the range of the training halos.
        parameters
            Values of the model's labels by name or alias, within their priors. They are broadcast
            with `mass`. Labels that are left out take their fiducial values.

        Returns
        -------
        xarray.Dataset
            Over (sample, feature): `log_value`, the mean log10 of each feature in the units of the
            set's `log_values`, and `scatter`, that of one halo about it in dex. The coordinates
            `quantity` and `r`, in units of R200c, label the features. The broadcast inputs are
            flattened into `sample`. A feature that is empty in every training halo is NaN.

        Examples
        --------
        >>> runs = cl.open_lake("demo/lake").sel(run=["CV_0", "CV_1", "SB35_0"], z=0)
        >>> data = cl.learn.profiles_set(runs, "Y")
        >>> model = cl.learn.train(data, "tiny-emulator", epochs=1, emulator_epochs=1, draws=100)
        >>> dict(model.emulate([2e13, 3e13], {"Omega0": 0.25}).sizes)
        {'sample': 2, 'feature': 1}
        """
        from camels_lake.learn.baselines.emulator import emulate  # GPyTorch is slow to import

        self._require_model("emulator", "emulates")
        return emulate(self.parts.processes, self.data, mass, parameters or {})

    def _require_model(self, name: str, ability: str) -> None:
        """Raise a UsageError unless this is the baseline `name`, which alone has that ability."""
        if self.name != name:
            raise UsageError(f"Only the {name} {ability}, and this model is the {self.name}.")

    def _check_compatible(self, data: Any) -> None:
        """Raise a UsageError unless `data` has the training set's kind, labels and scaling."""
        own = self.data
        same_kind_and_labels = isinstance(data, type(own)) and data.labels == own.labels
        if not same_kind_and_labels or not all(
            np.array_equal(data.normalisation.get(name, np.nan), values)
            for name, values in own.normalisation.items()
        ):
            raise UsageError(
                f"The model takes {own.kind} with the labels and normalisation of its training "
                f"set, unlike {data!r:.120}. Make them with model.data.for_lake(lake)."
            )
        if data.kind == "graphs" and data.linking_length != own.linking_length:
            raise UsageError(
                f"The model takes graphs with a linking length of {own.linking_length:g} Mpc/h, "
                f"not {data.linking_length:g}."
            )


def _describe_source(data: TrainingSet) -> str:
    """Return where a set's samples are from, such as "IllustrisTNG L50n512 SB35", for titles."""
    source = data.source
    set_names = listing(dict.fromkeys(run.partition("_")[0] for run in data.run.tolist()), 3)
    text = " ".join(filter(None, [source["suite"], source.get("volume"), set_names]))
    if source.get("synthetic"):
        text = f"synthetic {text}"
    if "labels_shuffled" in source:
        text += " with shuffled labels"
    return text


def check_enough_samples(data: Any, *sides: str) -> None:
    """Raise an error unless `data` is a training set with enough samples on each of these sides.

    The training side needs 4, and the others 1.
    """
    if not isinstance(data, TrainingSet):
        raise UsageError(f"A baseline takes a training set, not a {type(data).__name__}.")
    for side in sides:
        needed = 4 if side == "train" else 1
        if len(data[side]) < needed:
            raise MissingDataError(
                f"The {side} side needs {needed} or more samples, but the set is {data!r}. "
                "Select more runs."
            )


@fill_docstring
def train(data: TrainingSet, folder: Folder, *, model: str | None = None, **settings: Any) -> Model:
    """Train a baseline on a set's training side, and keep the epoch that is best on validation.

    The same call again resumes a training that was stopped, or just opens the finished model.
    Networks train on one CUDA GPU if there is one. Maps are read from their lake in every epoch.
    This needs the extra `learn`.

    Parameters
    ----------
    data
        The training set, with at least 4 samples on its training side and 1 for validation.
    folder
        Where to save the set, a checkpoint after each epoch, and the final weights. It must be new
        or empty, or have been begun with the same set and settings.
    {learning.MODEL}
    **settings
        Settings that replace the model's defaults. Every model has `seed`. The networks have
        `epochs`, `patience`, `batch`, `rate`, `decay` and `width`, and the manual's page on
        baselines lists the rest.

    Returns
    -------
    Model
        The trained model.

    See Also
    --------
    search : Let Optuna choose the settings.

    Examples
    --------
    >>> data = cl.learn.spectra_set(cl.open_lake("demo/lake").sel(z=0))
    >>> model = cl.learn.train(data, "tiny-mlp", model="mlp", epochs=2)
    >>> model.test().scores.shape
    (2, 8)
    """
    check_enough_samples(data, "train", "validation")
    name, resolved = resolve_settings(data.kind, model, settings)
    build_model.check_model_suits_set(data, resolved)
    path = Path(folder)
    plan = TrainingPlan(name, msgspec.to_builtins(resolved), set_fingerprint(data))
    with claim_folder(path / PLAN_FILE, plan):
        if (path / WEIGHTS_FILE).exists():
            return _load_model(path, data)
        data.save(path / SET_FOLDER, overwrite=True)
        with torch_seed(resolved.seed), report_write_errors(path):
            parts, loss = build_model.train_modules(data, resolved, path)
        with atomic_output(path / WEIGHTS_FILE, overwrite=False) as draft:
            weights = {key: value.cpu().contiguous() for key, value in parts.state_dict().items()}
            draft.write_bytes(safetensors.torch.save(weights, {"validation_loss": repr(loss)}))
        for checkpoint in path.glob("*.ckpt"):
            checkpoint.unlink()
    return Model(name, resolved, data, parts, loss, path)


def open_model(folder: Folder) -> Model:
    """Open a model that `cl.learn.train` has finished, or the best one of a `cl.learn.search`.

    This reads the weights and the saved training set, and unpickles nothing. It needs the extra
    `learn`.

    Parameters
    ----------
    folder
        The folder that the training or the search wrote.

    Returns
    -------
    Model
        The trained model.

    Raises
    ------
    MissingDataError
        If the training is not finished.
    SourceError
        If the folder is not a model's, or a file in it is damaged.

    Examples
    --------
    >>> data = cl.learn.graphs_set(cl.open_lake("demo/lake").sel(z=0), where="SubhaloMass > 1e12")
    >>> trained = cl.learn.train(data, "tiny-gnn", epochs=1, width=4)
    >>> cl.learn.open_model("tiny-gnn").validation_loss == trained.validation_loss
    True
    """
    path = Path(folder)
    if not (path / SEARCH_PLAN_FILE).exists():
        return _load_model(path, None)
    # A search that was stopped may have left another finished trial beside its best.
    finished = [_load_model(file.parent, None) for file in path.glob(f"*/{WEIGHTS_FILE}")]
    if not finished:
        raise MissingDataError(f"The search in {path} has finished no trial. Run it again.")
    return min(finished, key=lambda model: model.validation_loss)


def _load_model(path: Path, data: TrainingSet | None) -> Model:
    """Load the finished model in the folder `path`.

    `data` must be the set that it was trained on. If it is None, the folder's copy is read.
    """
    plan = read_plan(path / PLAN_FILE)
    if not (path / WEIGHTS_FILE).exists():
        raise MissingDataError(f"The training in {path} is not finished. Run it again to resume.")
    data = open_set(path / SET_FOLDER) if data is None else data
    if set_fingerprint(data) != plan.set:
        raise SourceError(f"The set in {path} is not the one that its model was trained on.")
    name, settings = resolve_settings(data.kind, plan.model, plan.settings)
    try:
        with safetensors.safe_open(path / WEIGHTS_FILE, "pt") as file, torch_seed(settings.seed):
            weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            loss = float(file.metadata()["validation_loss"])
            parts = build_model.restore_modules(data, settings, weights)
    except (safetensors.SafetensorError, OSError, KeyError, RuntimeError, TypeError) as error:
        raise SourceError(
            f"{path / WEIGHTS_FILE} is damaged ({error!s:.200}). Delete it, and train again."
        ) from error
    return Model(name, settings, data, parts, loss, path)
