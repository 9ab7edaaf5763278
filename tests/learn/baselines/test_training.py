"""Checkpoints, searches, networks and scores, on synthetic numbers."""

import logging
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import xarray as xr
from matplotlib.figure import Figure

import camels_lake as cl
from camels_lake.learn.scores import predictions_dataset, score_predictions
from camels_lake.runtime.file_locks import try_lock

torch = pytest.importorskip("torch")

MLP = {"model": "mlp", "epochs": 8, "width": 16}


class Interruption(Exception):
    """The exception with which a test stops a training."""

    pass


class EpochRecorder(logging.Handler):
    """A log handler that records each epoch that ends, and interrupts after `stop_after` epochs."""

    def __init__(self):
        super().__init__()
        self.seen, self.stop_after = [], None

    def emit(self, record):
        if "epoch" in record.msg:
            if len(self.seen) == self.stop_after:
                self.seen, self.stop_after = [], None
                raise Interruption
            self.seen.append(record.args[1])


@pytest.fixture
def epochs(caplog):
    """Return an `EpochRecorder` that listens to the trainings of this test."""
    caplog.set_level(logging.INFO, "camels_lake.learn")
    log, handler = logging.getLogger("camels_lake.learn"), EpochRecorder()
    log.addHandler(handler)
    yield handler
    log.removeHandler(handler)


@pytest.fixture
def stopped(toy, tmp_path, epochs):
    """Return the folder of a training that was interrupted after its third epoch."""
    epochs.stop_after = 4
    with pytest.raises(Interruption):
        cl.learn.train(toy, tmp_path / "stopped", **MLP)
    return tmp_path / "stopped"


def test_a_stopped_training_ends_like_an_unbroken_one(toy, stopped, epochs, tmp_path):
    with pytest.raises(cl.MissingDataError, match="not finished"):
        cl.learn.open_model(stopped)
    resumed = cl.learn.train(toy, stopped, **MLP)
    cl.learn.train(toy, stopped, **MLP)
    assert epochs.seen == [4, 5, 6, 7, 8]
    complete = cl.learn.train(toy, tmp_path / "whole", **MLP)
    xr.testing.assert_allclose(resumed.test().predictions, complete.test().predictions, rtol=1e-4)


@pytest.mark.parametrize(
    ("number", "error", "text"),
    [(signal.SIGINT, KeyboardInterrupt, ""), (signal.SIGTERM, SystemExit, "143")],
)
def test_a_signal_stops_training_as_a_failure(
    toy, tmp_path, epochs, monkeypatch, number, error, text
):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    monkeypatch.setattr(epochs, "emit", lambda r: r.args[1] == 2 and signal.raise_signal(number))
    try:
        with pytest.raises(error) as raised:
            cl.learn.train(toy, tmp_path, **MLP)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert str(raised.value) == text
    assert not (tmp_path / "weights.safetensors").exists()


def test_a_checkpoint_belongs_to_its_set_and_settings(toy, stopped):
    for data, changes, message in [
        (toy.with_shuffled_labels(), {}, "another training set"),
        (toy.take(slice(1, None)), {}, "another training set"),
        (toy, {"width": 8}, "width=16"),
        (toy, {"model": "flow"}, "the model mlp"),
    ]:
        with pytest.raises(cl.UsageError, match=message):
            cl.learn.train(data, stopped, **MLP | changes)
    with pytest.raises(cl.UsageError, match="contains other files"):
        cl.learn.train(toy, stopped.parent, **MLP)


def test_a_folder_in_use_is_refused(toy, tmp_path):
    with try_lock(tmp_path / ".lock"), pytest.raises(cl.UsageError, match="right now"):
        cl.learn.train(toy, tmp_path, **MLP)


def test_a_training_resumes_without_locks(without_flock, toy, stopped, epochs):
    cl.learn.train(toy, stopped, **MLP)
    assert epochs.seen == [4, 5, 6, 7, 8]


class TouchesFileWhenUnpickled:
    """An object that shows whether a checkpoint's code ran, by creating a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_damaged_files_are_named_and_no_code_in_them_runs(toy, stopped):
    checkpoint, mark = stopped / "network.ckpt", stopped / "ran"
    complete = checkpoint.read_bytes()
    torch.save({"state_dict": TouchesFileWhenUnpickled(mark)}, checkpoint)
    for content in (checkpoint.read_bytes(), complete[: len(complete) // 2], b""):
        checkpoint.write_bytes(content)
        with pytest.raises(cl.SourceError, match=r"network\.ckpt is damaged"):
            cl.learn.train(toy, stopped, **MLP)
    assert not mark.exists()
    checkpoint.write_bytes(complete)
    cl.learn.train(toy, stopped, **MLP)
    (stopped / "weights.safetensors").write_bytes(b"half")
    with pytest.raises(cl.SourceError, match="safetensors is damaged"):
        cl.learn.open_model(stopped)


def test_a_search_resumes_keeps_the_best_and_ignores_the_test_side(toy, tmp_path, epochs):
    optuna = pytest.importorskip("optuna")
    fixed = {"model": "mlp", "epochs": 3}
    epochs.stop_after = 6
    with pytest.raises(Interruption):
        cl.learn.search(toy, tmp_path / "a", 3, **fixed)
    best = cl.learn.search(toy, tmp_path / "a", 3, **fixed)
    assert epochs.seen == [2, 3, 0, 1, 2, 3]
    journal = optuna.storages.journal.JournalFileBackend(str(tmp_path / "a" / "study.log"))
    study = optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(journal))
    losses = [trial.value for trial in study.trials if trial.value is not None]
    assert (len(set(losses)), best.validation_loss) == (3, min(losses))
    assert list(tmp_path.glob("a/trial-*")) == [best.folder]

    hidden = np.where((toy.side == "test")[:, None], np.nan, 1)
    columns = {name: toy.columns[name] * hidden for name in ("theta", "log_power")}
    blind = cl.learn.search(replace(toy, columns=toy.columns | columns), tmp_path / "b", 3, **fixed)
    assert blind.validation_loss == pytest.approx(best.validation_loss, rel=1e-4)


def test_a_flows_draws_stay_in_the_prior_and_give_its_intervals(toy, tmp_path):
    before = torch.random.get_rng_state()
    model = cl.learn.train(toy, tmp_path, epochs=15, members=2)
    draws, predictions = model.sample(toy["test"], 2001), model.test().predictions
    assert torch.equal(before, torch.random.get_rng_state())
    assert draws.shape == (2001, len(toy["test"]), 2)
    assert ((draws >= np.array([0.1, 0.6])) & (draws <= np.array([0.5, 1]))).all()
    inside = ((predictions.low < draws) & (draws < predictions.high)).mean()
    assert float(inside) == pytest.approx(0.68, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 0}, ">= 1 - at `epochs`"),
        ({"rate": float("nan")}, "at `rate`"),
        ({"model": "cnn"}, "Unknown model for spectra"),
    ],
)
def test_wrong_settings_are_refused_before_any_work(toy, tmp_path, settings, message):
    with pytest.raises(cl.UsageError, match=message):
        cl.learn.train(toy, tmp_path / "model", **settings)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("pixels", "blocks"), [(8, 1), (256, 6), (512, 7)])
def test_the_map_network_has_a_block_for_each_halving(pixels, blocks):
    from camels_lake.learn.baselines.networks import MapNetwork

    network = MapNetwork(2, pixels, 3, 1, 0, "circular").eval()
    widths = [layer.out_channels for layer in network.body if isinstance(layer, torch.nn.Conv2d)]
    assert widths == [*np.repeat(2 ** np.arange(1, blocks + 1), 3), 2 ** (blocks + 1)]
    mean, error = network(torch.ones(1, 2, pixels, pixels))
    np.testing.assert_allclose(torch.cat([mean, error]).detach(), [[0.5] * 3, [12**-0.5] * 3], 1e-5)


def test_the_moment_losses_are_the_published_ones():
    from camels_lake.learn.baselines.graph_network import GraphNetwork
    from camels_lake.learn.baselines.networks import MapNetwork

    labels = np.random.default_rng(0).random((5, 2))
    squared = (labels - 0.5) ** 2
    a, b = squared.mean(axis=0), ((squared - 1 / 12) ** 2).mean(axis=0)
    network = MapNetwork(1, 8, 2, 1, 0, "zeros")
    terms = network.terms(torch.ones(5, 1, 8, 8), torch.tensor(labels)).detach()
    assert network.loss(terms).item() == pytest.approx((np.log(a) + np.log(b)).mean(), 1e-5)
    pooled = np.log(a.sum()) + np.log(b.sum())
    assert GraphNetwork(1, 2, 4, 1).loss(terms).item() == pytest.approx(pooled, 1e-5)


def test_scores_are_in_physical_units(tmp_path):
    metrics = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(1)
    y = rng.random((300, 2))
    omega, wind = 0.1 + 0.4 * y[:, 0], 0.25 * 16 ** y[:, 1]
    data = cl.learn.spectra_set_of_arrays(
        [1.0],
        np.ones((300, 1)),
        {"Omega0": omega, "A_SN1": wind, "sigma8": np.full(300, 0.8)},
        runs=[f"LH_{number}" for number in range(300)],
        labels=["Omega0", "A_SN1", "sigma8"],
    )
    pulls = rng.normal(size=(300, 3))
    mean, error = data.labels.scale(data.theta) + 0.1 * pulls, np.full((300, 3), 0.1)
    predictions = predictions_dataset(
        data, np.stack([mean, error, mean - error, mean + error], axis=-1)
    )
    scores = score_predictions(predictions)
    guesses = omega + 0.04 * pulls[:, 0], wind * 16 ** (0.1 * pulls[:, 1])
    for n, (truth, guess, prior) in enumerate(zip((omega, wind), guesses, (0.3, 1), strict=True)):
        priors = np.full(300, prior)
        assert scores.iloc[n].to_dict() == pytest.approx(
            {
                "rmse": metrics.root_mean_squared_error(truth, guess),
                "prior_rmse": metrics.root_mean_squared_error(truth, priors),
                "relative_error": metrics.mean_absolute_percentage_error(truth, guess),
                "prior_relative_error": metrics.mean_absolute_percentage_error(truth, priors),
                "r2": metrics.r2_score(truth, guess),
                "pearson_r": scipy.stats.pearsonr(truth, guess).statistic,
                "chi2": (pulls[:, n] ** 2).mean(),
                "coverage": (np.abs(pulls[:, n]) < 1).mean(),
            }
        )
    assert scores.loc["sigma8", ["r2", "pearson_r"]].isna().all()
    figure = cl.plot.predictions(predictions, figure=Figure())
    assert [ax.get_xscale() for ax in figure.axes] == ["linear", "log", "linear"]
    figure.savefig(tmp_path / "predictions.png")


def test_the_graph_network_feels_a_decay_as_small_as_the_published_ones():
    from camels_lake.learn.baselines.settings import GnnSettings
    from camels_lake.learn.baselines.training import TrainingModule

    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(network.weight)
    settings = GnnSettings(decay=1e-6, lowest_rate=1e-4)
    [optimizer], _ = TrainingModule(network, settings, "").configure_optimizers()
    network.weight.grad = torch.zeros(1, 1)
    optimizer.step()
    assert network.weight.item() == pytest.approx(1 - 1e-4, abs=1e-5)
