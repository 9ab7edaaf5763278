"""Plots of results, in the results' own units.

Each function computes whatever is still lazy, and makes a pyplot figure unless it is given axes or
a figure to draw in. Names that come from results are drawn literally, whereas the arguments
`label`, `name` and `names` may contain mathtext.
"""

from camels_lake.plot.bispectra import triangles
from camels_lake.plot.comparisons import comparison
from camels_lake.plot.ensemble_curves import bands, curve, responses
from camels_lake.plot.figures import new_figure
from camels_lake.plot.inference import predictions
from camels_lake.plot.maps import composite, image, panel
from camels_lake.plot.merger_trees import tree
from camels_lake.plot.phase_diagrams import phase_diagram
from camels_lake.plot.power_spectra import spectra
from camels_lake.plot.radial_profiles import profiles

__all__ = [
    "bands",
    "comparison",
    "composite",
    "curve",
    "image",
    "new_figure",
    "panel",
    "phase_diagram",
    "predictions",
    "profiles",
    "responses",
    "spectra",
    "tree",
    "triangles",
]
