"""The baseline "flow": the joint posterior of all parameters, from an ensemble of flows."""

import torch
import zuko
from torch import Tensor, nn

from camels_lake.learn.baselines.networks import BaselineModule, Whitening

_POSTERIOR_DRAWS = 2000  # from which the mean, deviation and interval are estimated
_EDGE_MARGIN = 1e-3  # keeps the probits finite at the ends of the prior


class FlowNetwork(BaselineModule):
    """An ensemble of masked autoregressive flows that start from different weights.

    The flows model the probits of the scaled labels. A uniform prior is then their own unit normal
    distribution, and no draw can fall outside the prior.

    There are `members` flows, conditioned on the inputs after `whitening`. Each has `layers`
    transforms, with two hidden layers of `width` units.
    """

    def __init__(
        self, whitening: Whitening, label_count: int, width: int, layers: int, members: int
    ) -> None:
        """Build `members` flows of `layers` transforms, conditioned on the whitened inputs."""
        super().__init__()
        self.whitening = whitening
        self.flows = nn.ModuleList(
            zuko.flows.MAF(
                label_count,
                whitening.size,
                transforms=layers,
                hidden_features=(width, width),
                activation=nn.ELU,
            )
            for _ in range(members)
        )

    def terms(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return the negative log density of the probits of `labels`, over (sample, flow)."""
        context = self.whitening(inputs)
        probits = torch.special.ndtri(labels.clamp(_EDGE_MARGIN, 1 - _EDGE_MARGIN))
        return torch.stack([-flow(context).log_prob(probits) for flow in self.flows], dim=1)

    def sample(self, inputs: Tensor, count: int) -> Tensor:
        """Draw `count` sets of scaled labels from the flows in turn, over (draw, sample, label)."""
        context, per_flow = self.whitening(inputs), -(-count // len(self.flows))
        draws = torch.stack([flow(context).sample((per_flow,)) for flow in self.flows], dim=1)
        return torch.special.ndtr(draws.flatten(0, 1)[:count])

    def posterior(self, inputs: Tensor) -> Tensor:
        """Return the mean, deviation and 68% interval of many draws, over (sample, label, 4)."""
        draws = self.sample(inputs, _POSTERIOR_DRAWS)
        low, high = draws.quantile(draws.new_tensor([0.16, 0.84]), dim=0)
        return torch.stack([draws.mean(0), draws.std(0), low, high], dim=-1)
