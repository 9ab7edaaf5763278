"""The networks that infer parameters. Each takes normalised inputs and labels scaled to [0, 1]."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from camels_lake.errors import MissingDataError

# The standard deviation of a label that is uniform on [0, 1].
PRIOR_WIDTH = 1 / math.sqrt(12)
_FEWEST_COMPONENTS = 4


class Network(nn.Module):
    """What the trainer needs: a loss that is a function of a mean over samples."""

    def terms(self, inputs: Any, labels: Tensor) -> Tensor:
        """What each sample adds to the loss, along the first dimension."""
        raise NotImplementedError

    def loss(self, terms: Tensor) -> Tensor:
        return terms.mean()

    def posterior(self, inputs: Any) -> Tensor:
        """Over (sample, parameter, 4): mean, standard deviation, 16th and 84th percentile."""
        raise NotImplementedError


class MomentNetwork(Network):
    """Gives a mean and an error for each parameter, and learns both by the moment loss."""

    def terms(self, inputs: Any, labels: Tensor) -> Tensor:
        mean, error = self(inputs)
        squared = (labels - mean) ** 2
        return torch.stack([squared, (squared - error**2) ** 2], dim=1)

    def loss(self, terms: Tensor) -> Tensor:
        return terms.mean(0).log().sum(0).mean()

    def posterior(self, inputs: Any) -> Tensor:
        return symmetric(*self(inputs))


def symmetric(mean: Tensor, error: Tensor) -> Tensor:
    """The posterior of a model that knows only these two moments."""
    return torch.stack([mean, error, mean - error, mean + error], dim=-1)


class Moments(nn.Linear):
    """A last layer that starts at the prior, so that what is not learnt stays there.

    Errors pass through a softplus. The published networks square them or drop their sign, which
    lets the odd error cross zero and swamp chi^2.
    """

    def __init__(self, width: int, parameters: int) -> None:
        super().__init__(width, 2 * parameters)
        nn.init.zeros_(self.weight)
        start = [0.5, math.log(math.expm1(PRIOR_WIDTH))]
        self.bias.data = torch.tensor(start).repeat_interleave(parameters)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, error = super().forward(features).chunk(2, dim=1)
        return mean, nn.functional.softplus(error)


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Linear layers with an activation between them."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Whitening(nn.Module):
    """The leading principal components of the training side, each with unit variance.

    Neighbouring bins are almost equal, and the information is in their small differences.
    """

    center: Tensor
    axes: Tensor

    def __init__(self, center: Tensor, axes: Tensor) -> None:
        super().__init__()
        self.register_buffer("center", center)
        self.register_buffer("axes", axes)
        self.size = axes.shape[1]

    @classmethod
    def of(cls, inputs: Tensor, labels: Tensor, components: int | None) -> "Whitening":
        """By default, as many components as give a linear fit its least leave-one-out error."""
        center, rows = inputs.mean(0), len(inputs)
        scores, lengths, axes = torch.linalg.svd((inputs - center).double(), full_matrices=False)
        spread = lengths / math.sqrt(rows)
        if not (usable := int((spread > 1e-5).sum())):  # the rest is rounding
            raise MissingDataError(f"All {rows} samples of the training side are the same.")
        if components is None:
            left, leverage, errors = (labels - labels.mean(0)).double(), 1 / rows, []
            for score in scores.T[: min(usable, rows // 2), :, None]:
                left, leverage = left - score * (score * left).sum(0), leverage + score**2
                errors.append((left / (1 - leverage)).square().mean().nan_to_num(math.inf))
            components = max(int(torch.stack(errors).argmin()) + 1, _FEWEST_COMPONENTS)
        kept = slice(min(components, usable))
        return cls(center, (axes[kept].T / spread[kept]).float().contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.center) @ self.axes


class VectorNetwork(MomentNetwork):
    """A multilayer perceptron."""

    def __init__(
        self, whitening: Whitening, parameters: int, width: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        self.whitening = whitening
        self.body = perceptron(whitening.size, *[width] * layers, activation=nn.SiLU)
        self.head = nn.Sequential(nn.SiLU(), nn.Dropout(dropout), Moments(width, parameters))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(self.body(self.whitening(inputs)))


class MapNetwork(MomentNetwork):
    """The benchmark of the CAMELS Multifield Dataset, with a block for each halving down to 4²."""

    def __init__(
        self, fields: int, pixels: int, parameters: int, width: int, dropout: float, padding: str
    ) -> None:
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
            norm = [nn.BatchNorm2d(layer.out_channels)] if number else []
            self.body.extend([layer, *norm, nn.LeakyReLU(0.2)])
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(widths[-1], widths[-2]),
            nn.LeakyReLU(0.2),
            nn.Dropout(dropout),
            Moments(widths[-2], parameters),
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(self.body(inputs))
