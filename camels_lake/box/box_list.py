"""The boxes of a sweep, as a statistic's `labels` function sees them."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from camels_lake.box.box import Box


class BoxList(Sequence[Box]):
    """A sequence of boxes, each of which is made only when it is asked for.

    A sweep can have 100,000 boxes, so `indexed` is far quicker than a loop over them.
    """

    @abstractmethod
    def indexed(self, product: str, field: str) -> np.ndarray:
        """Return what the lake's index says of a product, with one row for each box.

        `field` is an attribute of `Unit`. Its value is zero for a box that lacks the product.
        """
