"""The posterior of all parameters together, as a mixture of normalising flows."""

import torch
import zuko
from torch import Tensor, nn

from camels_lake.learn.baselines.networks import Network, Whitening

DRAWS = 2000
_EDGE = 1e-3  # keeps the ends of the prior finite


class FlowNetwork(Network):
    """Masked autoregressive flows that start from different weights, and are pooled.

    They act on the probits of the labels. A uniform prior is then the flows' own unit normal,
    and no draw can leave it.
    """

    def __init__(
        self, whitening: Whitening, parameters: int, width: int, layers: int, members: int
    ) -> None:
        super().__init__()
        self.whitening = whitening
        self.flows = nn.ModuleList(
            zuko.flows.MAF(
                parameters,
                whitening.size,
                transforms=layers,
                hidden_features=(width, width),
                activation=nn.ELU,
            )
            for _ in range(members)
        )

    def terms(self, inputs: Tensor, labels: Tensor) -> Tensor:
        context, probits = (
            self.whitening(inputs),
            torch.special.ndtri(labels.clamp(_EDGE, 1 - _EDGE)),
        )
        return torch.stack([-flow(context).log_prob(probits) for flow in self.flows], dim=1)

    def sample(self, inputs: Tensor, count: int) -> Tensor:
        """Scaled parameters over (draw, sample, parameter)."""
        context, each = self.whitening(inputs), -(-count // len(self.flows))
        draws = torch.stack([flow(context).sample((each,)) for flow in self.flows], dim=1)
        return torch.special.ndtr(draws.flatten(0, 1)[:count])

    def posterior(self, inputs: Tensor) -> Tensor:
        draws = self.sample(inputs, DRAWS)
        low, high = draws.quantile(draws.new_tensor([0.16, 0.84]), dim=0)
        return torch.stack([draws.mean(0), draws.std(0), low, high], dim=-1)
