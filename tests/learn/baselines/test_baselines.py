"""Each baseline learns Omega_m from a synthetic archive, and nothing from shuffled labels."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import xarray as xr

import camels_lake as cl

MASSIVE = 3e14  # these boxes are coarse
PROFILES = {"min_mass": MASSIVE, "labels": ["Omega0", "OmegaBaryon"]}
EMULATOR = {"draws": 3000, "inducing": 24, "emulator_epochs": 5, "epochs": 15, "width": 32}
QUICK = {"rate": 1e-2, "cycle": 40}
# The kind of set, the settings, and the most that the RMSE may be as a share of the prior's.
CASES = {
    "flow": ("spectra", {"members": 2}, 0.85),
    "mlp": ("spectra", {}, 0.85),
    "forest": ("spectra", {"trees": 100}, 0.85),
    "cnn": ("maps", QUICK | {"epochs": 10, "batch": 32, "width": 4}, 0.6),
    "gnn": ("graphs", QUICK | {"epochs": 25, "width": 16}, 0.75),
    "emulator": ("profiles", EMULATOR, 0.75),
}


@pytest.fixture(scope="module")
def lake(large_boxes):
    return cl.open_lake(large_boxes).sel(z=0)


@pytest.fixture(scope="module")
def set_of(lake):
    """Return a function that makes each kind of training set, once."""
    makers = {
        "spectra": lambda: cl.learn.spectra_set(lake),
        "maps": lambda: cl.learn.maps_set(lake, pixels=8, slabs=1, kernel="cic"),
        "graphs": lambda: cl.learn.graphs_set(lake, 20, where=f"SubhaloMass > {MASSIVE}"),
        "profiles": lambda: cl.learn.profiles_set(
            lake, ["density", "temperature"], bins=[0.1, 0.5, 1, 2], **PROFILES
        ),
    }
    return cache(lambda kind: makers[kind]())


@pytest.fixture(scope="module")
def model_of(set_of, tmp_path_factory):
    """Return a function that trains each of the `CASES`, once."""

    @cache
    def trained(name):
        kind, settings, _ = CASES[name]
        return cl.learn.train(set_of(kind), tmp_path_factory.mktemp(name), model=name, **settings)

    return trained


@pytest.mark.parametrize("name", CASES)
def test_each_baseline_beats_the_priors_mean(name, model_of, score_line):
    model = model_of(name)
    result = model.test()
    scores = result.scores.loc["Omega0"]
    score_line.append(f"synthetic {name} {scores.rmse:.3f} (prior {scores.prior_rmse:.3f})")
    assert scores.rmse < CASES[name][2] * scores.prior_rmse
    assert set(result.predictions.run.values) == set(model.data["test"].run)


@pytest.mark.parametrize("name", CASES)
def test_shuffled_labels_leave_each_baseline_at_the_priors_mean(name, set_of, tmp_path):
    kind, settings, _ = CASES[name]
    model = cl.learn.train(set_of(kind).with_shuffled_labels(), tmp_path, model=name, **settings)
    result = model.test()
    scores, omega = result.scores.loc["Omega0"], result.predictions.sel(parameter="Omega0")
    assert 0.85 < scores.rmse / scores.prior_rmse < 1.25
    assert np.abs(omega["mean"] - 0.3).mean() < 0.05  # of 0.1 for a perfect model
    assert float(omega.error.median()) == pytest.approx(0.4 / 12**0.5, rel=0.35)


@pytest.mark.parametrize("name", CASES)
def test_an_opened_model_predicts_the_same_without_unpickling(name, model_of, monkeypatch):
    model = model_of(name)
    expected = model.test().predictions
    files = {path.name for path in model.folder.rglob("[!.]*") if path.is_file()}
    assert files == {"model.json", "set.json", "arrays.npz", "weights.safetensors"}
    for unpickler in ("pickle.load", "pickle.loads", "torch.load"):
        monkeypatch.setattr(unpickler, None)
    opened = cl.learn.open_model(model.folder)
    monkeypatch.undo()
    xr.testing.assert_allclose(opened.test().predictions, expected, rtol=1e-4)


def test_the_emulator_follows_the_y_m_relation_of_unseen_runs(lake, tmp_path):
    data = cl.learn.profiles_set(lake, "Y", **PROFILES)
    model = cl.learn.train(data, tmp_path, **EMULATOR | {"epochs": 1})
    test = data["test"]
    test = test.take(test.valid[:, 0] & (test.log_mass < data["train"].log_mass.max()))
    mass, truth = 10**test.log_mass, test.log_values[:, 0]
    predicted = model.emulate(mass, dict(zip(data.labels.names, test.theta.T, strict=True)))
    residuals = predicted.log_value.values[:, 0] - truth
    power_law = np.polyval(np.polyfit(test.log_mass, truth, 1), test.log_mass)
    assert np.sqrt((residuals**2).mean()) < 0.85 * (power_law - truth).std()
    assert 0.5 < (residuals / predicted.scatter.values[:, 0]).std() < 1.5
    low, high = model.emulate([4e14, 4e15]).log_value.values[:, 0]
    assert high - low == pytest.approx(5 / 3, abs=0.4)


def test_the_emulator_refuses_what_it_has_not_seen(model_of, lake, tmp_path):
    model = model_of("emulator")
    for mass, parameters, message in [
        (14.5, {}, "knows mass from 3e"),
        (5e14, {"Omega_m": 0.7}, "knows Omega0 from 0.1 to 0.5, not 0.7"),
        (5e14, {"Omega0": np.nan}, "not nan"),
        (5e14, {"sigma8": 0.8}, "Unknown parameter"),
        ([5e14, 6e14], {"Omega0": [0.2, 0.3, 0.4]}, "arrays alike"),
    ]:
        with pytest.raises(cl.UsageError, match=message):
            model.emulate(mass, parameters)
    with pytest.raises(cl.UsageError, match="Only the emulator"):
        model_of("mlp").emulate(5e14)


def test_another_volume_keeps_the_training_normalisation(model_of, small_boxes):
    model, other = model_of("gnn"), cl.open_lake(small_boxes).sel(z=0)
    result = model.test(other)
    assert "L50n512" in result.predictions.trained_on
    assert "L25n256" in result.predictions.tested_on
    assert not set(result.predictions.run.values) & set(model.data["train"].run)
    own = cl.learn.graphs_set(other, **model.data.recipe)
    with pytest.raises(cl.UsageError, match="normalisation of its training set"):
        model.test(own)
    with pytest.raises(cl.UsageError, match="linking length of 20"):
        model.test(model.data.with_linking_length(10))


def test_a_graph_without_galaxies_gets_an_answer(model_of):
    model = model_of("gnn")
    two = model.data["test"].take([0, 1])
    emptied = replace(two, columns=two.columns | {"nodes": two.columns["nodes"] * [1, 0]})
    predicted = model.predict(emptied)["mean"]
    assert np.isfinite(predicted).all()
    np.testing.assert_allclose(predicted[0], model.predict(two)["mean"][0], rtol=1e-4)


def test_a_search_over_graphs_chooses_the_linking_length(set_of, tmp_path):
    model = cl.learn.search(set_of("graphs"), tmp_path, 2, epochs=1, width=4, layers=1)
    assert 0.005 * 150 <= model.data.linking_length <= 2.5
    assert 1e-8 <= model.settings.lowest_rate <= 1e-4
