"""Which network each model is, and what it is trained on."""

from pathlib import Path
from typing import Any

import torch

from camels_lake.errors import UsageError
from camels_lake.learn.baselines import settings as forms
from camels_lake.learn.baselines.networks import MapNetwork, Network, VectorNetwork, Whitening
from camels_lake.learn.baselines.training import fit, posterior, shuffled
from camels_lake.learn.loaders import Loader, loader

# The libraries of each model are imported with it, since together they take many seconds.


def check_suits(data: Any, settings: Any) -> None:
    if data.kind == "maps":
        pixels = data.shape[-1]
        if pixels < 8 or pixels & (pixels - 1):
            raise UsageError(
                f"The network takes maps of 8, 16, 32... pixels per side, but these have {pixels}. "
                "Choose other `pixels`."
            )
        if settings.padding == "circular" and not data.periodic:
            raise UsageError("Circular padding takes whole maps: these are not periodic.")
    if data.kind == "profiles" and "S8" in data.labels.names:
        raise UsageError(
            "The emulator draws its labels from the prior, one by one, so S8 cannot be among them."
        )


def network_for(data: Any, settings: forms.Settings, whitening: Any) -> Network:
    """Untrained, but for a forest. `whitening` is for spectra and profiles."""
    count, own = len(data.labels), settings
    if isinstance(own, forms.Convolutional):
        fields, pixels, _ = data.shape
        return MapNetwork(fields, pixels, count, own.width, own.dropout, own.padding)
    if isinstance(own, forms.GnnSettings):
        from camels_lake.learn.baselines.graph_network import GraphNetwork

        return GraphNetwork(len(data.features), count, own.width, own.layers)
    if isinstance(own, forms.Flow):
        from camels_lake.learn.baselines.flow import FlowNetwork

        return FlowNetwork(whitening, count, own.width, own.layers, own.members)
    if isinstance(own, forms.Forest):
        from camels_lake.learn.baselines.forest import RandomForest

        return RandomForest(whitening, data["train"], own)
    assert isinstance(own, forms.Perceptron)
    return VectorNetwork(whitening, count, own.width, own.layers, own.dropout)


def batches_of(side: Any, settings: forms.Settings, *, training: bool = False) -> Loader:
    size = min(getattr(settings, "batch", 256), len(side))
    # A last batch of one sample has no batch norm, and no moments to speak of.
    options: Any = dict.fromkeys(["shuffle", "augment", "drop_last"], training)
    return loader(side, size, seed=settings.seed, **options)


def trained(data: Any, settings: Any, folder: Path) -> tuple[torch.nn.ModuleDict, float]:
    """The `network`, for profiles also the `processes`, and the loss on the validation side."""
    train, validation = data["train"], batches_of(data["validation"], settings)
    batches: Any = batches_of(train, settings, training=True)
    parts, whitening = torch.nn.ModuleDict(), None
    if data.kind == "spectra":
        inputs, labels = map(torch.from_numpy, (train.x, train.y))
        whitening = Whitening.of(inputs, labels, settings.components)
    elif data.kind == "profiles":
        from camels_lake.learn.baselines.emulator import fit_processes, made_up_halos

        parts["processes"] = processes = fit_processes(data, settings, folder / "emulator.ckpt")
        torch.manual_seed(settings.seed)  # the same halos, whether or not that was resumed
        inputs, labels = made_up_halos(processes, train, settings.draws)
        whitening = Whitening.of(inputs, labels, settings.components)
        batches = shuffled(inputs, labels, settings.batch)
    parts["network"] = network = network_for(data, settings, whitening)
    if isinstance(settings, forms.Forest):
        misses = posterior(network, validation)[..., 0].numpy() - data["validation"].y
        return parts, float((misses**2).mean())
    return parts, fit(network, batches, validation, settings, folder / "network.ckpt")


def restored(data: Any, settings: Any, weights: dict[str, torch.Tensor]) -> torch.nn.ModuleDict:
    parts, whitening = torch.nn.ModuleDict(), None
    if data.kind in ("spectra", "profiles"):
        whitening = Whitening(*(weights[f"network.whitening.{n}"] for n in ("center", "axes")))
    if data.kind == "profiles":
        from camels_lake.learn.baselines.emulator import processes_for

        parts["processes"] = processes_for(data, settings)
    parts["network"] = network_for(data, settings, whitening)
    parts.load_state_dict(weights)
    return parts.eval()
