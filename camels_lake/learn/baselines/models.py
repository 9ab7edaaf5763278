"""Training a baseline, opening a trained one, and using it."""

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
from camels_lake.errors import MissingDataError, SourceError, UsageError, check_count, listing
from camels_lake.export.files import atomic_output, report_write_errors
from camels_lake.learn.baselines import build_model, model_folder
from camels_lake.learn.baselines.settings import resolve_settings
from camels_lake.learn.baselines.training import device, posterior, seeded
from camels_lake.learn.scores import Evaluation, predictions_dataset
from camels_lake.learn.sets.base import TrainingSet
from camels_lake.learn.sets.split import SIDES, check_apart
from camels_lake.learn.sets.storage import open_set
from camels_lake.query.lake import Lake

Folder = str | os.PathLike[str]


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A trained baseline, with the set `data` that it was trained on. `parts` are torch modules."""

    name: str
    settings: Any
    data: Any
    parts: Any
    validation_loss: float
    folder: Path

    def __repr__(self) -> str:
        return f"<{self.name} in {self.folder}, trained on {self.data!r}>"

    def predict(self, data: TrainingSet) -> xr.Dataset:
        """`truth`, `mean`, `error`, `low` and `high` over (sample, parameter), in physical units.

        `data` is part of the model's own set, or made like it by `model.data.for_lake`.
        """
        self._check_fits(data)
        found = np.empty((len(data), len(data.labels), 4))
        with seeded(self.settings.seed):
            for side in np.unique(data.side).tolist():
                batches = build_model.batches_of(data[side], self.settings)
                found[data.side == side] = posterior(self.parts.network, batches)
        return predictions_dataset(data, found).assign_attrs(
            model=f"{self.name} on {data.kind}",
            trained_on=_origin(self.data),
            tested_on=_origin(data),
        )

    def test(self, on: Lake | TrainingSet | None = None, **changes: Any) -> Evaluation:
        """Scores on the test side of the model's own set, or of another lake or set.

        A lake gets the model's recipe, split and normalisation, and `changes` as in `for_lake`.
        """
        if isinstance(on, Lake):
            on = self.data.for_lake(on, **changes)
        elif changes:
            raise UsageError(f"{listing(changes)} would change a recipe, which takes a Lake.")
        data = self.data if on is None else on
        self._check_fits(data)
        check_apart(self.data.columns, data.columns)
        check_enough_samples(data, "test")
        return Evaluation(self.predict(data["test"]))

    def sample(self, data: TrainingSet, count: int = 1000) -> xr.DataArray:
        """A flow's draws from the posterior, over (draw, sample, parameter), in physical units."""
        self._check_is("flow", "draws from its posterior")
        self._check_fits(data)
        check_count(
            f"For {len(data):,} samples, count", count, 1, limits.DRAWS.most // max(1, len(data))
        )
        with seeded(self.settings.seed), torch.no_grad():
            inputs = torch.from_numpy(data.x).to(device())  # type: ignore[attr-defined]
            draws = self.parts.network.to(device()).sample(inputs, count).cpu().numpy()
        coordinates = {"run": ("sample", data.run), "parameter": data.labels.names}
        return xr.DataArray(
            data.labels.unscale(draws), coordinates, ("draw", "sample", "parameter")
        )

    def emulate(
        self, mass: ArrayLike, parameters: Mapping[str, ArrayLike] | None = None
    ) -> xr.Dataset:
        """The emulator's `log_value` and `scatter` in dex, over (sample, feature).

        `mass` is M200c in Msun/h. It is broadcast with the `parameters`; the rest are fiducial.
        """
        from camels_lake.learn.baselines.emulator import emulate

        self._check_is("emulator", "emulates")
        return emulate(self.parts.processes, self.data, mass, parameters or {})

    def _check_is(self, name: str, deed: str) -> None:
        if self.name != name:
            raise UsageError(f"Only the {name} {deed}, and this model is the {self.name}.")

    def _check_fits(self, data: Any) -> None:
        own = self.data
        fits = isinstance(data, type(own)) and data.labels == own.labels
        if not fits or not all(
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


def _origin(data: TrainingSet) -> str:
    source = data.source
    sets = listing(dict.fromkeys(run.partition("_")[0] for run in data.run.tolist()), 3)
    words = (
        "synthetic" * source.get("synthetic", False),
        source["suite"],
        source.get("volume"),
        sets,
    )
    return " ".join(filter(None, words)) + " with shuffled labels" * ("labels_shuffled" in source)


def check_enough_samples(data: Any, *sides: str) -> None:
    if not isinstance(data, TrainingSet):
        raise UsageError(f"A baseline takes a training set, not a {type(data).__name__}.")
    for side in sides:
        least = 4 if side == SIDES[0] else 1
        if len(data[side]) < least:
            raise MissingDataError(
                f"The {side} side needs {least} or more samples, unlike that of {data!r}. "
                "Select more runs."
            )


def train(data: TrainingSet, folder: Folder, *, model: str | None = None, **settings: Any) -> Model:
    """Train a baseline on the training side, and keep the epoch that is best on validation.

    `model` is flow (the default), mlp or forest for spectra; the other kinds have one each.
    `folder` gets the set, a checkpoint after each epoch, and the weights. The same call again
    resumes from there, or just opens the finished model.
    """
    check_enough_samples(data, "train", "validation")
    name, checked = resolve_settings(data.kind, model, settings)
    build_model.check_suits(data, checked)
    path = Path(folder)
    plan = model_folder.Plan(name, msgspec.to_builtins(checked), model_folder.fingerprint(data))
    with model_folder.claimed(path / model_folder.PLAN, plan):
        if (path / model_folder.WEIGHTS).exists():
            return _opened(path, data)
        data.save(path / model_folder.SET, overwrite=True)
        with seeded(checked.seed), report_write_errors(path):
            parts, loss = build_model.trained(data, checked, path)
        with atomic_output(path / model_folder.WEIGHTS, overwrite=False) as draft:
            weights = {key: value.cpu().contiguous() for key, value in parts.state_dict().items()}
            draft.write_bytes(safetensors.torch.save(weights, {"validation_loss": repr(loss)}))
        for checkpoint in path.glob("*.ckpt"):
            checkpoint.unlink()
    return Model(name, checked, data, parts, loss, path)


def open_model(folder: Folder) -> Model:
    """A model that `train` has finished, or the best of a `search`. Nothing is unpickled."""
    path = Path(folder)
    if not (path / model_folder.SEARCH).exists():
        return _opened(path, None)
    # A search that was stopped may have left another beside its best.
    found = [_opened(file.parent, None) for file in path.glob(f"*/{model_folder.WEIGHTS}")]
    if not found:
        raise MissingDataError(f"The search in {path} has finished no trial. Run it again.")
    return min(found, key=lambda model: model.validation_loss)


def _opened(path: Path, data: TrainingSet | None) -> Model:
    plan = model_folder.read_plan(path / model_folder.PLAN)
    if not (path / model_folder.WEIGHTS).exists():
        raise MissingDataError(f"The training in {path} is not finished. Run it again to resume.")
    data = open_set(path / model_folder.SET) if data is None else data
    if model_folder.fingerprint(data) != plan.set:
        raise SourceError(f"The set in {path} is not the one that its model was trained on.")
    name, settings = resolve_settings(data.kind, plan.model, plan.settings)
    try:
        with (
            safetensors.safe_open(path / model_folder.WEIGHTS, "pt") as file,
            seeded(settings.seed),
        ):
            weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            loss = float(file.metadata()["validation_loss"])
            return Model(
                name, settings, data, build_model.restored(data, settings, weights), loss, path
            )
    except (safetensors.SafetensorError, OSError, KeyError, RuntimeError, TypeError) as error:
        raise SourceError(
            f"{path / model_folder.WEIGHTS} is damaged ({error!s:.200}). Delete it, and train again."
        ) from error
