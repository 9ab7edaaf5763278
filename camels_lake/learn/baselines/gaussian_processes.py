"""Gaussian processes over parameters and halo mass, one for each number of a profile."""

import gpytorch
import torch
from gpytorch import kernels, variational
from torch import Tensor

from camels_lake.learn.baselines.networks import Network


class _Prior(gpytorch.models.ApproximateGP):
    def __init__(self, inputs: int, outputs: int, inducing: int) -> None:
        each = torch.Size([outputs])
        values = variational.CholeskyVariationalDistribution(inducing, batch_shape=each)
        points = torch.zeros(outputs, inducing, inputs)
        super().__init__(variational.VariationalStrategy(self, points, values))
        self.level = gpytorch.means.ConstantMean(batch_shape=each)
        shape = kernels.RBFKernel(ard_num_dims=inputs, batch_shape=each)
        # Long enough for any two points to be related, however many inputs there are.
        shape.lengthscale = inputs**0.5
        self.kernel = kernels.ScaleKernel(shape, batch_shape=each)

    def forward(self, places: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.level(places), self.kernel(places))


class Processes(Network):
    """Squared-exponential kernels with one length to an input, a constant mean and white noise.

    They maximise the variational bound on the marginal likelihood, whose cost is linear in the
    number of halos. Targets are standardised, and those that are NaN are left out.
    """

    def __init__(self, inputs: int, outputs: int, inducing: int, halos: int) -> None:
        super().__init__()
        self.halos = halos
        self.prior = _Prior(inputs, outputs, min(inducing, halos))
        self.noise = gpytorch.likelihoods.GaussianLikelihood(batch_shape=torch.Size([outputs]))
        self.noise.noise = 0.2

    def start_from(self, places: Tensor) -> None:
        points = self.prior.variational_strategy.inducing_points
        points.data.copy_(places[torch.randperm(len(places))[: points.shape[1]]])

    def terms(self, inputs: Tensor, labels: Tensor) -> Tensor:
        latent, targets, known = self.prior(inputs), labels.T.nan_to_num(), ~labels.T.isnan()
        if not self.training:
            return -(self.noise.log_marginal(targets, latent) * known).mean(0)
        divergence = self.prior.variational_strategy.kl_divergence().mean() / self.halos
        return divergence - (self.noise.expected_log_prob(targets, latent) * known).mean(0)

    @torch.no_grad()
    def predict(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the standard deviation of one halo about it, over (place, output)."""
        self.eval()
        means, variances = [], []
        for part in places.split(512):
            latent = self.prior(part)
            means.append(latent.mean.T)
            variances.append((latent.variance + self.noise.noise).T)
        return torch.cat(means), torch.cat(variances).sqrt()
