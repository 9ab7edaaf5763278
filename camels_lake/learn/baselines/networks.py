"""The interface of all baselines, the layers they share, and the perceptron and the CNN.

Every network takes standardised inputs, and labels that are scaled to [0, 1] by their priors.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from camels_lake.errors import MissingDataError

_PRIOR_STD = 1 / math.sqrt(12)  # of a label that is uniform on [0, 1]
_MIN_COMPONENTS = 4


class BaselineModule(nn.Module):
    """The interface that training and prediction need of a model.

    The loss is split in two, since it may be a non-linear function of means over samples: `terms`
    can be collected batch by batch, and `loss` then reduces them all.
    """

    def terms(self, inputs: Any, labels: Tensor) -> Tensor:
        """Return what each sample contributes to the loss, with samples along the first axis."""
        raise NotImplementedError

    def loss(self, terms: Tensor) -> Tensor:
        """Return the scalar loss of the `terms` of some samples; by default their mean."""
        return terms.mean()

    def posterior(self, inputs: Any) -> Tensor:
        """Return the mean, deviation, 16th and 84th percentile, over (sample, label, 4).

        They are in the units of the scaled labels: fractions of the prior ranges.
        """
        raise NotImplementedError


class MomentNetwork(BaselineModule):
    """A network whose `forward` gives each label's mean and error, learnt by the moment loss."""

    def terms(self, inputs: Any, labels: Tensor) -> Tensor:
        """Return the squared errors of the mean and of the variance, over (sample, 2, label).

        With r = label - mean, they are r^2 and (r^2 - error^2)^2.
        """
        mean, error = self(inputs)
        squared = (labels - mean) ** 2
        return torch.stack([squared, (squared - error**2) ** 2], dim=1)

    def loss(self, terms: Tensor) -> Tensor:
        """Return CMD's moment loss, a scalar.

        It is the sum of the logarithms of the two terms' means over samples, averaged over labels.
        """
        return terms.mean(0).log().sum(0).mean()

    def posterior(self, inputs: Any) -> Tensor:
        """Return the predicted mean, deviation and 68% interval, over (sample, label, 4)."""
        return gaussian_posterior(*self(inputs))


def gaussian_posterior(mean: Tensor, error: Tensor) -> Tensor:
    """Stack the mean, the error, mean - error and mean + error along a new last axis."""
    return torch.stack([mean, error, mean - error, mean + error], dim=-1)


class MomentLayer(nn.Linear):
    """The last layer of a moment network, which outputs a mean and a positive error for each label.

    It starts at the prior, so that a label which is not learnt stays there. Errors pass through a
    softplus. The published networks square them or drop their sign, which lets an occasional error
    cross zero and swamp chi^2. `width` is the number of input features.
    """

    def __init__(self, width: int, label_count: int) -> None:
        """Start with zero weights, and biases that output the prior's mean and deviation."""
        super().__init__(width, 2 * label_count)
        nn.init.zeros_(self.weight)
        prior_outputs = [0.5, math.log(math.expm1(_PRIOR_STD))]  # the inverse of the softplus
        self.bias.data = torch.tensor(prior_outputs).repeat_interleave(label_count)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the error, each over (sample, label)."""
        mean, error = super().forward(features).chunk(2, dim=1)
        return mean, nn.functional.softplus(error)


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Return linear layers from each width to the next, with an activation between them."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Whitening(nn.Module):
    """A fixed projection of inputs onto their leading principal components, with unit variance.

    It helps because neighbouring bins are almost equal, and the information is in their small
    differences. `center` is subtracted from the inputs, which are then multiplied by `axes`, over
    (feature, component). `size` is the number of components.
    """

    center: Tensor  # (feature,)
    axes: Tensor  # (feature, component)

    def __init__(self, center: Tensor, axes: Tensor) -> None:
        """Keep `center` and `axes` as buffers, which are saved with the model but not trained."""
        super().__init__()
        self.register_buffer("center", center)
        self.register_buffer("axes", axes)
        self.size = axes.shape[1]

    @classmethod
    def fit(cls, inputs: Tensor, labels: Tensor, components: int | None) -> "Whitening":
        """Return the whitening of `inputs`, over (sample, feature), that keeps some `components`.

        None keeps as many as give a linear fit of `labels` its least leave-one-out error, but at
        least 4. Components without variance are never kept, so there may be fewer than asked for.
        """
        center, rows = inputs.mean(0), len(inputs)
        scores, singular_values, axes = torch.linalg.svd(
            (inputs - center).double(), full_matrices=False
        )
        stds = singular_values / math.sqrt(rows)
        usable = int((stds > 1e-5).sum())  # the other components are rounding errors
        if not usable:
            raise MissingDataError(f"All {rows} samples of the training side are the same.")
        if components is None:
            residuals, leverage, errors = (labels - labels.mean(0)).double(), 1 / rows, []
            for score in scores.T[: min(usable, rows // 2), :, None]:
                residuals = residuals - score * (score * residuals).sum(0)
                leverage = leverage + score**2
                errors.append((residuals / (1 - leverage)).square().mean().nan_to_num(math.inf))
            components = max(int(torch.stack(errors).argmin()) + 1, _MIN_COMPONENTS)
        kept = slice(min(components, usable))
        return cls(center, (axes[kept].T / stds[kept]).float().contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the whitened inputs, over (sample, component)."""
        return (inputs - self.center) @ self.axes


class VectorNetwork(MomentNetwork):
    """The baseline "mlp": a multilayer perceptron on whitened spectra or profiles.

    It has `layers` hidden layers of `width` units. `dropout` is the probability of dropping a unit
    of the last one.
    """

    def __init__(
        self, whitening: Whitening, label_count: int, width: int, layers: int, dropout: float
    ) -> None:
        """Build `layers` hidden layers of `width` units, then dropout and a `MomentLayer`."""
        super().__init__()
        self.whitening = whitening
        self.body = perceptron(whitening.size, *[width] * layers, activation=nn.SiLU)
        self.head = nn.Sequential(nn.SiLU(), nn.Dropout(dropout), MomentLayer(width, label_count))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and standard deviation, each over (sample, label)."""
        return self.head(self.body(self.whitening(inputs)))


class MapNetwork(MomentNetwork):
    """The baseline "cnn": the benchmark network of the CAMELS Multifield Dataset.

    It has a block of three convolutions for each halving of the map, down to 4 pixels a side.

    A map has `fields` channels and `pixels` per side, a power of two from 8 up. The first block
    has 2 `width` channels, and each later one doubles them. `padding` is "zeros" or "circular",
    and `dropout` is the probability of dropping a unit in the dense layers.
    """

    def __init__(
        self, fields: int, pixels: int, label_count: int, width: int, dropout: float, padding: str
    ) -> None:
        """Build the convolutions that reduce a map to one pixel, and the dense output layers."""
        super().__init__()
        widths = [fields, *(width * 2**block for block in range(1, pixels.bit_length() - 1))]
        convolutions = []
        for before, after in pairwise(widths[:-1]):
            convolutions += [
                nn.Conv2d(before, after, 3, padding=1, padding_mode=padding),
                nn.Conv2d(after, after, 3, padding=1, padding_mode=padding),
                nn.Conv2d(after, after, 2, stride=2),
            ]
        convolutions.append(nn.Conv2d(widths[-2], widths[-1], 4))
        self.body = nn.Sequential()
        for number, layer in enumerate(convolutions):
            nn.init.kaiming_normal_(layer.weight)
            self.body.append(layer)
            if number > 0:
                self.body.append(nn.BatchNorm2d(layer.out_channels))
            self.body.append(nn.LeakyReLU(0.2))
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(widths[-1], widths[-2]),
            nn.LeakyReLU(0.2),
            nn.Dropout(dropout),
            MomentLayer(widths[-2], label_count),
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and standard deviation of maps over (sample, field, u, v)."""
        return self.head(self.body(inputs))
