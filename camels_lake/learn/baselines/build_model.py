"""Building the torch modules of each baseline, and either training them or loading their weights.

The modules of the flow, forest, graph network and emulator are imported only when used, since
their libraries together take many seconds to load.
"""

from pathlib import Path
from typing import Any

import torch

from camels_lake.errors import UsageError
from camels_lake.learn.baselines.networks import (
    BaselineModule,
    MapNetwork,
    VectorNetwork,
    Whitening,
)
from camels_lake.learn.baselines.settings import (
    CnnSettings,
    FlowSettings,
    ForestSettings,
    GnnSettings,
    MlpSettings,
    ModelSettings,
)
from camels_lake.learn.baselines.training import fit, predict_posterior, shuffled_batches
from camels_lake.learn.loaders import Loader, loader


def check_model_suits_set(data: Any, settings: Any) -> None:
    """Raise a UsageError if the baseline with these settings cannot be trained on `data`."""
    if data.kind == "maps":
        pixels = data.shape[-1]
        if pixels < 8 or pixels.bit_count() != 1:
            raise UsageError(
                f"The network takes maps of 8, 16, 32... pixels per side, but these have {pixels}. "
                "Choose other `pixels`."
            )
        if settings.padding == "circular" and not data.periodic:
            raise UsageError("Circular padding takes whole maps, but these are not periodic.")
    if data.kind == "profiles" and "S8" in data.labels.names:
        raise UsageError(
            "The emulator draws each label independently from its prior, so S8 cannot be among "
            "them."
        )


def build_network(data: Any, settings: ModelSettings, whitening: Any) -> BaselineModule:
    """Return the network that `settings` describe, sized for `data`.

    It is untrained, except that a forest is grown here. `whitening` is None for maps and graphs.
    """
    label_count = len(data.labels)
    if isinstance(settings, CnnSettings):
        fields, pixels, _ = data.shape
        return MapNetwork(
            fields, pixels, label_count, settings.width, settings.dropout, settings.padding
        )
    if isinstance(settings, GnnSettings):
        from camels_lake.learn.baselines.graph_network import GraphNetwork

        return GraphNetwork(len(data.features), label_count, settings.width, settings.layers)
    if isinstance(settings, FlowSettings):
        from camels_lake.learn.baselines.flow import FlowNetwork

        return FlowNetwork(
            whitening, label_count, settings.width, settings.layers, settings.members
        )
    if isinstance(settings, ForestSettings):
        from camels_lake.learn.baselines.forest import RandomForest

        return RandomForest(whitening, data["train"], settings)
    assert isinstance(settings, MlpSettings)
    return VectorNetwork(whitening, label_count, settings.width, settings.layers, settings.dropout)


def make_loader(side: Any, settings: ModelSettings, *, training: bool = False) -> Loader:
    """Return a loader over one side of a set, such as `data["train"]`.

    Only for `training` is it shuffled and augmented, and is a short last batch dropped.
    """
    batch_size = min(getattr(settings, "batch", 256), len(side))
    # Training drops a short last batch, since one sample gives neither batch norm nor moments.
    return loader(
        side, batch_size, shuffle=training, augment=training, drop_last=training, seed=settings.seed
    )


def train_modules(data: Any, settings: Any, folder: Path) -> tuple[torch.nn.ModuleDict, float]:
    """Build and train a baseline, and return its modules and its loss on the validation side.

    The modules are the `network` and, for profiles, the Gaussian `processes`. Checkpoints are
    written to `folder`, and training resumes from any that are there. A forest has no checkpoint,
    and its loss is the mean squared error of the scaled labels.
    """
    train, validation_batches = data["train"], make_loader(data["validation"], settings)
    training_batches: Any = make_loader(train, settings, training=True)
    modules, whitening = torch.nn.ModuleDict(), None
    if data.kind == "spectra":
        inputs, labels = torch.from_numpy(train.x), torch.from_numpy(train.y)
        whitening = Whitening.fit(inputs, labels, settings.components)
    elif data.kind == "profiles":
        from camels_lake.learn.baselines.emulator import draw_synthetic_halos, fit_processes

        modules["processes"] = processes = fit_processes(data, settings, folder / "emulator.ckpt")
        torch.manual_seed(settings.seed)  # to draw the same halos whether or not that fit resumed
        inputs, labels = draw_synthetic_halos(processes, train, settings.draws)
        whitening = Whitening.fit(inputs, labels, settings.components)
        training_batches = shuffled_batches(inputs, labels, settings.batch)
    modules["network"] = network = build_network(data, settings, whitening)
    if isinstance(settings, ForestSettings):
        means = predict_posterior(network, validation_batches)[..., 0].numpy()
        return modules, float(((means - data["validation"].y) ** 2).mean())
    loss = fit(network, training_batches, validation_batches, settings, folder / "network.ckpt")
    return modules, loss


def restore_modules(
    data: Any, settings: Any, weights: dict[str, torch.Tensor]
) -> torch.nn.ModuleDict:
    """Build the modules that `train_modules` would, and load saved `weights` into them.

    They are returned in evaluation mode. A forest's trees are not saved, so they are grown again.
    """
    modules, whitening = torch.nn.ModuleDict(), None
    if data.kind in ("spectra", "profiles"):
        center, axes = weights["network.whitening.center"], weights["network.whitening.axes"]
        whitening = Whitening(center, axes)
    if data.kind == "profiles":
        from camels_lake.learn.baselines.emulator import build_processes

        modules["processes"] = build_processes(data, settings)
    modules["network"] = build_network(data, settings, whitening)
    modules.load_state_dict(weights)
    return modules.eval()
