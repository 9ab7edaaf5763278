"""The baseline "forest": random forests for the mean and the variance of each parameter."""

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import Tensor

from camels_lake.learn.baselines.networks import BaselineModule, Whitening, gaussian_posterior
from camels_lake.learn.baselines.settings import ForestSettings
from camels_lake.learn.sets.spectra import SpectraSet


class RandomForest(BaselineModule):
    """A pair of random forests for each label, grown from the training side on construction.

    The first predicts the label. The spread among its trees is no measure of the error, so the
    second learns the squared errors that the first makes on out-of-bag samples. They are grown
    again whenever a model is opened, since scikit-learn can save trees only as pickles.

    The trees see the inputs after `whitening`, and predict labels scaled to [0, 1].
    """

    def __init__(self, whitening: Whitening, train: SpectraSet, settings: ForestSettings) -> None:
        """Fit one forest to each label, and another to its squared out-of-bag errors."""
        super().__init__()
        self.whitening, self.settings = whitening, settings
        features, self._forests = whitening(torch.from_numpy(train.x)).numpy(), []
        for labels in train.y.T:
            of_mean = self._new_forest(settings.leaf).fit(features, labels)
            squared_errors = (labels - of_mean.oob_prediction_) ** 2
            of_variance = self._new_forest(4 * settings.leaf).fit(features, squared_errors)
            self._forests.append((of_mean, of_variance))

    def _new_forest(self, leaf: int) -> RandomForestRegressor:
        """Return an unfitted forest whose leaves have at least `leaf` samples."""
        return RandomForestRegressor(
            self.settings.trees,
            min_samples_leaf=leaf,
            max_features=0.5,
            oob_score=True,
            random_state=self.settings.seed,
        )

    def posterior(self, inputs: Tensor) -> Tensor:
        """Return the forests' mean, deviation and 68% interval, over (sample, label, 4)."""
        features = self.whitening(inputs).cpu().numpy()
        moments = [[forest.predict(features) for forest in pair] for pair in self._forests]
        mean, variance = torch.from_numpy(np.array(moments)).permute(1, 2, 0)
        return gaussian_posterior(mean, variance.sqrt())
