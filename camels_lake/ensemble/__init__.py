"""Summaries and comparisons of results over many runs. Each is lazy if its input is."""

from camels_lake.ensemble.dispersion import macquart_relation
from camels_lake.ensemble.ratios import ratio
from camels_lake.ensemble.rebinning import rebin
from camels_lake.ensemble.responses import response
from camels_lake.ensemble.rows_to_runs import per_run
from camels_lake.ensemble.scatter import bands, cosmic_variance
from camels_lake.ensemble.stacks import stack

__all__ = [
    "bands",
    "cosmic_variance",
    "macquart_relation",
    "per_run",
    "ratio",
    "rebin",
    "response",
    "stack",
]
