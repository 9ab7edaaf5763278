"""The search for a baseline's best settings, run by Optuna and judged on the validation side."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from camels_lake.docstrings import fill_docstring
from camels_lake.errors import check_count
from camels_lake.learn.baselines.build_model import check_model_suits_set
from camels_lake.learn.baselines.model_folder import (
    SEARCH_PLAN_FILE,
    TRIAL_PREFIX,
    TrainingPlan,
    claim_folder,
    set_fingerprint,
)
from camels_lake.learn.baselines.models import (
    Folder,
    Model,
    check_enough_samples,
    open_model,
    train,
)
from camels_lake.learn.baselines.settings import resolve_settings
from camels_lake.learn.baselines.training import log, quiet_libraries

_PERCEPTRON = {
    "rate": FloatDistribution(1e-4, 1e-2, log=True),
    "decay": FloatDistribution(1e-4, 0.5, log=True),
    "width": CategoricalDistribution([32, 64, 128, 256]),
    "layers": IntDistribution(1, 4),
}
_COMPONENTS = {"components": IntDistribution(2, 64, log=True)}
_DROPOUT = {"dropout": FloatDistribution(0, 0.5)}

# The settings that are searched for each model. The cnn and the gnn have the published ranges.
_RANGES: dict[str, dict[str, Any]] = {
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
        "width": CategoricalDistribution([64, 128, 256]),
    },
    "emulator": _PERCEPTRON | _DROPOUT,
}
_LINKING_LENGTH = "linking_length"
_SHORTEST_LINK = 0.005  # as a fraction of the box's side
_LONGEST_LINK = 2.5  # comoving Mpc/h
_STALE_LOCK_SECONDS = 3  # after which a lock file that a killed search left behind is broken


@fill_docstring
def search(
    data: Any, folder: Folder, trials: int = 100, *, model: str | None = None, **settings: Any
) -> Model:
    """Train a baseline with many settings that Optuna chooses, and return the best model.

    The best is the one with the least validation loss; the test side is never used. For graphs,
    the linking length is searched too. The same call again resumes a search that was stopped, and
    one with more `trials` continues it. This needs the extra `learn`.

    Parameters
    ----------
    data
        The training set, with at least 4 samples on its training side and 1 for validation.
    folder
        Where to keep the study and the best model, which `cl.learn.open_model` finds there. It
        must be new or empty, or belong to the same search.
    trials
        The number of models to train in all.
    {learning.MODEL}
    **settings
        Settings to hold fixed, as in `cl.learn.train`. For graphs they may include
        `linking_length`, in comoving Mpc/h.

    Returns
    -------
    Model
        The best model, whose `settings` show what was chosen. A chosen linking length is its
        `data.linking_length`. The other trials' models are deleted.

    Examples
    --------
    >>> data = cl.learn.graphs_set(cl.open_lake("demo/lake").sel(z=0), where="SubhaloMass > 1e12")
    >>> best = cl.learn.search(data, "gnn-search", trials=2, epochs=1, width=4)
    >>> best.name, best.settings.width
    ('gnn', 4)
    """
    check_enough_samples(data, "train", "validation")
    check_count("trials", trials, 1)
    name, resolved = resolve_settings(data.kind, model, _apply_linking_length(data, settings)[1])
    check_model_suits_set(data, resolved)
    ranges = {key: span for key, span in _search_ranges(name, data).items() if key not in settings}
    fixed = {key: getattr(resolved, key, value) for key, value in settings.items()}
    path, plan = Path(folder), TrainingPlan(name, fixed, set_fingerprint(data))
    with claim_folder(path / SEARCH_PLAN_FILE, plan), quiet_libraries("optuna"):
        study = _open_study(path, name)
        while (done := len(study.get_trials(states=[TrialState.COMPLETE]))) < trials:
            study.sampler = optuna.samplers.TPESampler(seed=resolved.seed + done)
            trial = study.ask(ranges)
            log.info("Trial %d of %d: %s", done + 1, trials, trial.params)
            trial_data, trial_settings = _apply_linking_length(data, fixed | trial.params)
            trial_folder = _trial_folder(path, trial.params)
            trained = train(trial_data, trial_folder, model=name, **trial_settings)
            study.tell(trial, trained.validation_loss)
            best_folder = _trial_folder(path, study.best_params)
            for beaten in set(path.glob(f"{TRIAL_PREFIX}*")) - {best_folder}:
                shutil.rmtree(beaten)
        return open_model(_trial_folder(path, study.best_params))


def _search_ranges(model: str, data: Any) -> dict[str, Any]:
    """Return Optuna's distribution for each setting of `model` that can be searched on `data`."""
    ranges = dict(_RANGES[model])
    if model == "gnn":
        box_size = float(data.columns["box_size"].min())
        longest = min(_LONGEST_LINK, box_size / 4)
        shortest = min(_SHORTEST_LINK * box_size, longest)
        ranges[_LINKING_LENGTH] = FloatDistribution(shortest, longest, log=True)
    return ranges


def _open_study(folder: Path, name: str) -> optuna.Study:
    """Open or create the study in `folder`, and queue again any trial that was interrupted."""
    journal = str(folder / "study.log")
    lock = JournalFileOpenLock(journal, _STALE_LOCK_SECONDS)
    storage = JournalStorage(JournalFileBackend(journal, lock))
    study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
    for interrupted in study.get_trials(states=[TrialState.RUNNING]):
        study.enqueue_trial(interrupted.params)
        study.tell(interrupted.number, state=TrialState.FAIL)
    return study


def _apply_linking_length(data: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return `data` with any linking length among `settings` applied, and the other settings."""
    if data.kind != "graphs" or _LINKING_LENGTH not in settings:
        return data, settings
    model_settings = dict(settings)
    return data.with_linking_length(model_settings.pop(_LINKING_LENGTH)), model_settings


def _trial_folder(folder: Path, choices: dict[str, Any]) -> Path:
    """Return a trial's folder, named by a hash of its choices so that a resumed trial finds it."""
    digest = hashlib.sha256(repr(sorted(choices.items())).encode()).hexdigest()
    return folder / f"{TRIAL_PREFIX}{digest[:8]}"
