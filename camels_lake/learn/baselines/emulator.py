"""The emulator of halo profiles or Y at any parameters and mass, and synthetic halos from it."""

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
from camels_lake.learn.baselines.gaussian_processes import GaussianProcesses
from camels_lake.learn.baselines.settings import EmulatorSettings
from camels_lake.learn.baselines.training import fit, ordered_batches, shuffled_batches
from camels_lake.learn.sets.base import standardise
from camels_lake.learn.sets.profiles import ProfilesSet
from camels_lake.schema.parameters import canonical_name
from camels_lake.schema.suites import known_parameters

_LEARNING_RATE = 0.05


def build_processes(data: ProfilesSet, settings: EmulatorSettings) -> GaussianProcesses:
    """Return untrained Gaussian processes over labels and mass, one for each feature of `data`."""
    input_count, halo_count = len(data.labels) + 1, len(data["train"])
    return GaussianProcesses(input_count, len(data.quantity), settings.inducing, halo_count)


def _inputs_and_targets(halos: ProfilesSet) -> tuple[Tensor, Tensor]:
    """Return what the processes learn from, each with a row for every halo.

    The inputs are the scaled labels and the standardised log mass. The targets are the
    standardised features, with NaN in empty bins.
    """
    inputs = np.column_stack([halos.y, halos.x_with_mass[:, -1]])
    targets = standardise(halos.log_values, halos.normalisation)
    return torch.from_numpy(inputs), torch.from_numpy(targets)


def fit_processes(
    data: ProfilesSet, settings: EmulatorSettings, checkpoint: Path
) -> GaussianProcesses:
    """Return Gaussian processes trained on `data`, resuming from `checkpoint` if it exists."""
    processes = build_processes(data, settings)
    inputs, targets = _inputs_and_targets(data["train"])
    processes.place_inducing_points(inputs)
    settings = msgspec.structs.replace(
        settings, epochs=settings.emulator_epochs, rate=_LEARNING_RATE, decay=0
    )
    validation = ordered_batches(*_inputs_and_targets(data["validation"]))
    training = shuffled_batches(inputs, targets, settings.batch)
    fit(processes, training, validation, settings, checkpoint)
    return processes


def draw_synthetic_halos(
    processes: GaussianProcesses, train: ProfilesSet, count: int
) -> tuple[Tensor, Tensor]:
    """Return `x_with_mass` and `y` of `count` emulated halos, at parameters drawn from the prior.

    Each takes the mass and the empty bins of a random training halo. Its scatter is correlated
    between bins as that of the real halos is; otherwise a network would average the scatter away
    and underestimate its errors.
    """
    inputs, targets = _inputs_and_targets(train)
    mean, scatter = processes.predict(inputs)
    residuals = ((targets - mean) / scatter).nan_to_num().double().numpy()
    covariance = torch.from_numpy(ledoit_wolf(residuals, assume_centered=True)[0])
    covariance.diagonal().add_(1e-9)  # a bin may be empty in every halo
    mixing = torch.linalg.cholesky(covariance) / covariance.diagonal().sqrt()[:, None]

    donors, labels = torch.randint(len(train), (count,)), torch.rand(count, len(train.labels))
    mass = inputs[donors, -1:]
    mean, scatter = processes.predict(torch.cat([labels, mass], dim=1))
    features = mean + scatter * (torch.randn_like(mean) @ mixing.float().T)
    return torch.cat([features.masked_fill(targets[donors].isnan(), 0), mass], dim=1), labels


def emulate(
    processes: GaussianProcesses,
    data: ProfilesSet,
    mass: ArrayLike,
    parameters: Mapping[str, ArrayLike],
) -> xr.Dataset:
    """Return the Dataset of `Model.emulate`: each feature's mean log10 and scatter at these inputs.

    `mass` is M200c in Msun/h. Labels that `parameters` omits take their fiducial values. Values
    outside the priors or the training masses are refused.
    """
    requested = {canonical_name(name): values for name, values in parameters.items()}
    for name in requested:
        check_choice("parameter of the emulator", name, data.labels.names)
    known = known_parameters(data.source["suite"])
    fiducial = {name: known[name].fiducial for name in data.labels.names}
    try:
        columns = np.broadcast_arrays(mass, *(fiducial | requested).values())
        table = np.column_stack([np.ravel(column).astype(float) for column in columns])
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"mass and parameters must be numbers, or arrays alike in shape: {error}"
        ) from None
    training_masses = 10 ** data["train"].log_mass.astype(float)
    ranges = {"mass": (data.recipe["min_mass"], training_masses.max())}
    ranges |= {label.name: (label.low, label.high) for label in data.labels}
    for (name, (low, high)), values in zip(ranges.items(), table.T, strict=True):
        outside = ~np.isclose(values, values.clip(low, high), 1e-4, 0)
        if outside.any():
            raise UsageError(
                f"The emulator knows {name} from {low:.4g} to {high:.4g}, not "
                f"{values[outside][0]:.4g}."
            )
    scaled_mass = standardise(np.log10(table[:, 0]), data.normalisation, "mass_")
    inputs = np.column_stack([data.labels.scale(table[:, 1:]), scaled_mass])
    mean, scatter = (part.numpy() for part in processes.predict(torch.from_numpy(inputs).float()))
    # A feature that is empty in every training halo comes out as NaN.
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
