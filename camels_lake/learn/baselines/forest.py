"""Random forests for the mean and the variance."""

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import Tensor

from camels_lake.learn.baselines.networks import Network, Whitening, symmetric
from camels_lake.learn.baselines.settings import Forest
from camels_lake.learn.sets.spectra import SpectraSet


class RandomForest(Network):
    """Grows from the training side whenever it is loaded, since trees are saved only as pickles.

    The spread among trees is no measure of the error, so a second forest learns the squared
    errors that the first makes on rows left out of its trees.
    """

    def __init__(self, whitening: Whitening, train: SpectraSet, settings: Forest) -> None:
        super().__init__()
        self.whitening, self.settings = whitening, settings
        rows, self._forests = whitening(torch.from_numpy(train.x)).numpy(), []
        for labels in train.y.T:
            means = self._forest(settings.leaf).fit(rows, labels)
            squared = (labels - means.oob_prediction_) ** 2
            self._forests.append((means, self._forest(4 * settings.leaf).fit(rows, squared)))

    def _forest(self, leaf: int) -> RandomForestRegressor:
        return RandomForestRegressor(
            self.settings.trees,
            min_samples_leaf=leaf,
            max_features=0.5,
            oob_score=True,
            random_state=self.settings.seed,
        )

    def posterior(self, inputs: Tensor) -> Tensor:
        rows = self.whitening(inputs).cpu().numpy()
        moments = [[forest.predict(rows) for forest in pair] for pair in self._forests]
        mean, variance = torch.from_numpy(np.array(moments)).permute(1, 2, 0)
        return symmetric(mean, variance.sqrt())
