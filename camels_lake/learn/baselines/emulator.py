"""Profiles, or Y, at any parameters and mass; and halos made up from them to train on."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from sklearn.covariance import ledoit_wolf
from torch import Tensor

from camels_lake.errors import UsageError, check_choice
from camels_lake.learn.baselines.gaussian_processes import Processes
from camels_lake.learn.baselines.settings import Emulated
from camels_lake.learn.baselines.training import fit, in_order, shuffled
from camels_lake.learn.sets.base import standardised
from camels_lake.learn.sets.profiles import ProfilesSet
from camels_lake.schema.parameters import PARAMETERS, canonical_name

_RATE = 0.05


def processes_for(data: ProfilesSet, settings: Emulated) -> Processes:
    inputs, halos = len(data.labels) + 1, len(data["train"])
    return Processes(inputs, len(data.quantity), settings.inducing, halos)


def _examples(halos: ProfilesSet) -> tuple[Tensor, Tensor]:
    """Scaled parameters with standardised mass, and standardised features with their NaNs."""
    places = np.column_stack([halos.y, halos.x_with_mass[:, -1]])
    targets = standardised(halos.log_values, halos.normalisation)
    return torch.from_numpy(places), torch.from_numpy(targets)


def fit_processes(data: ProfilesSet, settings: Emulated, checkpoint: Path) -> Processes:
    processes, (places, targets) = processes_for(data, settings), _examples(data["train"])
    processes.start_from(places)
    own = msgspec.structs.replace(settings, epochs=settings.emulator_epochs, rate=_RATE, decay=0)
    validation = in_order(*_examples(data["validation"]))
    fit(processes, shuffled(places, targets, own.batch), validation, own, checkpoint)
    return processes


def made_up_halos(processes: Processes, train: ProfilesSet, count: int) -> tuple[Tensor, Tensor]:
    """`x_with_mass` and `y` of halos at parameters drawn from the prior.

    Each has the mass and the empty bins of a training halo. Its scatter is correlated between
    bins as the real halos' is, or a network would average it away and trust itself too much.
    """
    places, targets = _examples(train)
    mean, scatter = processes.predict(places)
    residuals = ((targets - mean) / scatter).nan_to_num().double().numpy()
    covariance = torch.from_numpy(ledoit_wolf(residuals, assume_centered=True)[0])
    covariance.diagonal().add_(1e-9)  # a bin may be empty in every halo
    mixing = torch.linalg.cholesky(covariance) / covariance.diagonal().sqrt()[:, None]

    donors, labels = torch.randint(len(train), (count,)), torch.rand(count, len(train.labels))
    mass = places[donors, -1:]
    mean, scatter = processes.predict(torch.cat([labels, mass], dim=1))
    features = mean + scatter * (torch.randn_like(mean) @ mixing.float().T)
    return torch.cat([features.masked_fill(targets[donors].isnan(), 0), mass], dim=1), labels


def emulate(
    processes: Processes, data: ProfilesSet, mass: ArrayLike, parameters: Mapping[str, ArrayLike]
) -> xr.Dataset:
    given = {canonical_name(name): values for name, values in parameters.items()}
    for name in given:
        check_choice("parameter of the emulator", name, data.labels.names)
    # What is no parameter is an amplitude, which is a ratio to the fiducial value.
    fiducial = {n: PARAMETERS[n].fiducial if n in PARAMETERS else 1.0 for n in data.labels.names}
    try:
        columns = np.broadcast_arrays(mass, *(fiducial | given).values())
        table = np.column_stack([np.ravel(column).astype(float) for column in columns])
    except (TypeError, ValueError) as error:
        raise UsageError(f"mass and parameters are numbers, or arrays alike: {error}") from None
    known = 10 ** data["train"].log_mass.astype(float)
    ranges = {"mass": (data.recipe["min_mass"], known.max())}
    ranges |= {label.name: (label.low, label.high) for label in data.labels}
    for (name, (low, high)), values in zip(ranges.items(), table.T, strict=True):
        if (beyond := ~np.isclose(values, values.clip(low, high), 1e-4, 0)).any():
            raise UsageError(
                f"The emulator knows {name} from {low:.4g} to {high:.4g}, not "
                f"{values[beyond][0]:.4g}."
            )
    scaled_mass = standardised(np.log10(table[:, 0]), data.normalisation, "mass_")
    places = np.column_stack([data.labels.scale(table[:, 1:]), scaled_mass])
    mean, scatter = (part.numpy() for part in processes.predict(torch.from_numpy(places).float()))
    std = np.where(data["train"].valid.any(axis=0), data.normalisation["std"], np.nan)
    dims = "sample", "feature"
    variables = {
        "log_value": (dims, mean * std + data.normalisation["mean"], {"long_name": "mean log10"}),
        "scatter": (dims, scatter * std, {"long_name": "scatter of one halo", "units": "dex"}),
    }
    coordinates = {
        **{name: ("sample", column) for name, column in zip(ranges, table.T, strict=True)},
        "quantity": ("feature", data.quantity),
        "r": ("feature", data.r, {"units": "R200c"}),
    }
    result = xr.Dataset(variables, coordinates)
    result.mass.attrs = {"long_name": "M200c", "units": "Msun/h"}
    return result
