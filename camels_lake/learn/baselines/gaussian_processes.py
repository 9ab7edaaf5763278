"""Gaussian processes over parameters and halo mass, one for each feature of a profile."""

import gpytorch
import torch
from gpytorch import kernels, variational
from torch import Tensor

from camels_lake.learn.baselines.networks import BaselineModule


class _LatentProcesses(gpytorch.models.ApproximateGP):
    """Independent sparse variational processes for the noise-free value of each output.

    There are `output_count` processes, each with `inducing_count` inducing points in a space of
    `input_count` dimensions.
    """

    def __init__(self, input_count: int, output_count: int, inducing_count: int) -> None:
        """Give each output a constant mean, a scaled RBF kernel and inducing points at zero."""
        batch = torch.Size([output_count])
        distribution = variational.CholeskyVariationalDistribution(
            inducing_count, batch_shape=batch
        )
        points = torch.zeros(output_count, inducing_count, input_count)
        super().__init__(variational.VariationalStrategy(self, points, distribution))
        self.level = gpytorch.means.ConstantMean(batch_shape=batch)
        correlation = kernels.RBFKernel(ard_num_dims=input_count, batch_shape=batch)
        # This is long enough to correlate any two points, however many inputs there are.
        correlation.lengthscale = input_count**0.5
        self.kernel = kernels.ScaleKernel(correlation, batch_shape=batch)

    def forward(self, inputs: Tensor) -> gpytorch.distributions.MultivariateNormal:
        """Return the prior distribution of every output at `inputs`."""
        return gpytorch.distributions.MultivariateNormal(self.level(inputs), self.kernel(inputs))


class GaussianProcesses(BaselineModule):
    """A Gaussian process for each output, with a constant mean and white noise.

    Each kernel is a squared exponential with a separate length for each input. Training maximises
    the variational bound on the marginal likelihood, whose cost is linear in the number of halos.
    Targets must be standardised, and those that are NaN are left out.

    `input_count` and `output_count` are the numbers of columns of the inputs and the targets.
    `halo_count` is the number of training halos. Each process has `inducing_count` inducing
    points, or one for each halo if that is fewer.
    """

    def __init__(
        self, input_count: int, output_count: int, inducing_count: int, halo_count: int
    ) -> None:
        """Build the processes, with at most `halo_count` inducing points each, and their noise."""
        super().__init__()
        self.halo_count = halo_count
        self.prior = _LatentProcesses(input_count, output_count, min(inducing_count, halo_count))
        self.noise = gpytorch.likelihoods.GaussianLikelihood(batch_shape=torch.Size([output_count]))
        self.noise.noise = 0.2

    def place_inducing_points(self, inputs: Tensor) -> None:
        """Start the inducing points at a random subset of the training `inputs`."""
        points = self.prior.variational_strategy.inducing_points
        points.data.copy_(inputs[torch.randperm(len(inputs))[: points.shape[1]]])

    def terms(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return each halo's loss, where `labels` are the targets over (halo, output).

        It is the negative variational bound in training, and the negative log of the predictive
        density in validation.
        """
        latent, targets, is_known = self.prior(inputs), labels.T.nan_to_num(), ~labels.T.isnan()
        if not self.training:
            return -(self.noise.log_marginal(targets, latent) * is_known).mean(0)
        divergence = self.prior.variational_strategy.kl_divergence().mean() / self.halo_count
        return divergence - (self.noise.expected_log_prob(targets, latent) * is_known).mean(0)

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean, and the standard deviation of one halo about it, over (row, output).

        Both are in the units of the standardised targets. The module is left in evaluation mode.
        """
        self.eval()
        means, variances = [], []
        for block in inputs.split(512):
            latent = self.prior(block)
            means.append(latent.mean.T)
            variances.append((latent.variance + self.noise.noise).T)
        return torch.cat(means), torch.cat(variances).sqrt()
