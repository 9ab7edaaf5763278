"""An Optuna search over settings, judged on the validation side."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from camels_lake.errors import check_count
from camels_lake.learn.baselines import build_model, model_folder
from camels_lake.learn.baselines.models import (
    Folder,
    Model,
    check_enough_samples,
    open_model,
    train,
)
from camels_lake.learn.baselines.settings import resolve_settings
from camels_lake.learn.baselines.training import log, quiet

_WIDTHS = CategoricalDistribution([64, 128, 256])
_PERCEPTRON = {
    "rate": FloatDistribution(1e-4, 1e-2, log=True),
    "decay": FloatDistribution(1e-4, 0.5, log=True),
    "width": CategoricalDistribution([32, 64, 128, 256]),
    "layers": IntDistribution(1, 4),
}
_COMPONENTS = {"components": IntDistribution(2, 64, log=True)}
_DROPOUT = {"dropout": FloatDistribution(0, 0.5)}

# Those of the cnn and the gnn are the published ones.
RANGES: dict[str, dict[str, Any]] = {
    "flow": _PERCEPTRON | _COMPONENTS,
    "mlp": _PERCEPTRON | _COMPONENTS | _DROPOUT,
    "forest": _COMPONENTS | {"leaf": IntDistribution(1, 30, log=True)},
    "cnn": {
        "rate": FloatDistribution(1e-5, 5e-3, log=True),
        "decay": FloatDistribution(1e-8, 1e-1, log=True),
        "dropout": FloatDistribution(0, 0.9),
        "width": IntDistribution(6, 12),
    },
    "gnn": {
        "lowest_rate": FloatDistribution(1e-8, 1e-4, log=True),
        "decay": FloatDistribution(1e-8, 1e-4, log=True),
        "layers": IntDistribution(1, 5),
        "width": _WIDTHS,
    },
    "emulator": _PERCEPTRON | _DROPOUT,
}
_LINK = "linking_length"
_SHORTEST_LINK, _LONGEST_LINK = 0.005, 2.5  # of the box, and in Mpc/h


def search(
    data: Any, folder: Folder, trials: int = 100, *, model: str | None = None, **settings: Any
) -> Model:
    """The model with the least validation loss, of `trials` with settings that Optuna chooses.

    `settings` stay fixed, as does a `linking_length` among them. `folder` keeps the study and the
    best model. The same call again resumes, and one with more `trials` goes on.
    """
    check_enough_samples(data, "train", "validation")
    check_count("trials", trials, 1)
    name, checked = resolve_settings(data.kind, model, _without_link(data, settings)[1])
    build_model.check_suits(data, checked)
    ranges, path = dict(RANGES[name]), Path(folder)
    if name == "gnn":
        size = float(data.columns["box_size"].min())
        longest = min(_LONGEST_LINK, size / 4)
        ranges[_LINK] = FloatDistribution(min(_SHORTEST_LINK * size, longest), longest, log=True)
    ranges = {word: span for word, span in ranges.items() if word not in settings}
    fixed = {word: getattr(checked, word, value) for word, value in settings.items()}
    plan = model_folder.Plan(name, fixed, model_folder.fingerprint(data))
    with model_folder.claimed(path / model_folder.SEARCH, plan), quiet("optuna"):
        journal = str(path / "study.log")
        # A lock file that a killed search left behind is broken after this many seconds.
        storage = JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal, 3)))
        study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
        for stopped in study.get_trials(states=[TrialState.RUNNING]):
            study.enqueue_trial(stopped.params)
            study.tell(stopped.number, state=TrialState.FAIL)
        while (done := len(study.get_trials(states=[TrialState.COMPLETE]))) < trials:
            study.sampler = optuna.samplers.TPESampler(seed=checked.seed + done)
            trial = study.ask(ranges)
            log.info("Trial %d of %d: %s", done + 1, trials, trial.params)
            linked, chosen = _without_link(data, fixed | trial.params)
            found = train(linked, _place(path, trial.params), model=name, **chosen)
            study.tell(trial, found.validation_loss)
            for place in set(path.glob(f"{model_folder.TRIAL}*")) - {
                _place(path, study.best_params)
            }:
                shutil.rmtree(place)
        return open_model(_place(path, study.best_params))


def _without_link(data: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The linking length is the set's, and the rest the model's."""
    if data.kind != "graphs" or _LINK not in settings:
        return data, settings
    rest = dict(settings)
    return data.with_linking_length(rest.pop(_LINK)), rest


def _place(folder: Path, choice: dict[str, Any]) -> Path:
    """Named for the settings, so that a trial that was stopped finds its checkpoint."""
    digest = hashlib.sha256(repr(sorted(choice.items())).encode()).hexdigest()
    return folder / f"{model_folder.TRIAL}{digest[:8]}"
