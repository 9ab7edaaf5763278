"""How ionised the gas of a box is."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box import Box, FieldStream
from camels_lake.docstrings import fill_docstring
from camels_lake.kernels.reductions.gas_sums import add_ionisation_sums
from camels_lake.results import statistic
from camels_lake.stats.arrays import as_floats
from camels_lake.stats.gas.streamed import StreamedStatistic
from camels_lake.stats.species import StarForming, check_star_forming
from camels_lake.stats.whole_box import check_whole_box

_VARIABLES = {
    "ionised_by_mass": "ionised share of hydrogen, by mass",
    "ionised_by_volume": "ionised share of hydrogen, by volume",
    "electrons": "free electrons per hydrogen nucleus",
}


@fill_docstring
@dataclass(frozen=True, kw_only=True)
class IonisationHistory(StreamedStatistic):
    """Compute the mean ionised fraction of hydrogen, and the mean abundance of free electrons.

    A box gives three numbers, so a selection of several snapshots gives a history. Hydrogen is
    taken to be the same fraction of every cell. Reads five fields of all gas, a block at a time.

    Parameters
    ----------
    {statistics.BOX}
    star_forming
        How to treat star-forming cells, whose stored state is not that of the cold clouds that
        contain most of their mass. "neutral" gives them no ions or electrons, "excluded" leaves
        them out, and "stored" uses their stored state.

    Returns
    -------
    xarray.Dataset
        Three dimensionless scalars, which are NaN without gas. ``ionised_by_mass`` and
        ``ionised_by_volume`` are means of the ionised fraction of hydrogen. ``electrons`` is the
        mean by mass of the free electrons per hydrogen nucleus, 1.16 in fully ionised gas.

    Examples
    --------
    >>> run = cl.open_lake("demo/lake").sel(run="CV_0")
    >>> history = run.apply(cl.stats.ionisation_history)
    >>> list(history), history.electrons.dims
    (['ionised_by_mass', 'ionised_by_volume', 'electrons'], ('snapshot',))
    """

    star_forming: StarForming = "neutral"

    def stream(self, box: Box) -> FieldStream:
        """Open the gas's mass, volume and abundances, and if needed its star-formation rate."""
        names = ["Masses", "Volume", "NeutralHydrogenAbundance", "ElectronAbundance"]
        if self.star_forming != "stored" and box.species("gas").marks_star_formation:
            names.append("StarFormationRate")
        return box.stream("gas", names)

    def template(self, box: Box) -> xr.Dataset:
        """Check `star_forming`, and return a result with all its labels, and NaN for its values."""
        check_whole_box(box, "the mean ionisation of its gas")
        check_star_forming(self.star_forming)
        variables: dict[str, Any] = {
            name: ((), np.nan, {"long_name": long_name, "units": "1"})
            for name, long_name in _VARIABLES.items()
        }
        attrs = {
            "long_name": "ionisation of the gas",
            "definition": "means of 1 - NeutralHydrogenAbundance, and of ElectronAbundance by mass",
            "star_forming": self.star_forming,
        }
        return xr.Dataset(variables, attrs=attrs)

    def compute(self, box: Box) -> xr.Dataset:
        """Read the gas, and return the three labelled means."""
        result = self.template(box)

        def add_block(sums: np.ndarray, *values: np.ndarray) -> None:
            """Add one block's mass, volume, ionised mass and volume, and electrons to `sums`.

            `values` are the fields of `stream`. If they include the star-formation rate,
            star-forming cells add only to the first two sums: the mass and volume of all gas.
            """
            mass, volume, neutral, electrons, *rate = map(as_floats, values)
            counted = rate[0] <= 0 if rate else np.ones(len(mass), bool)
            add_ionisation_sums(sums, mass, volume, neutral, electrons, counted)

        sums = self.stream(box).total(add_block, 7)
        of_all_cells, of_counted_cells, ionised = np.split(sums, [2, 4])
        mass, volume = of_counted_cells if self.star_forming == "excluded" else of_all_cells
        with np.errstate(invalid="ignore"):
            means = ionised / [mass, volume, mass]
        return result.copy(data=dict(zip(_VARIABLES, means, strict=True)))


ionisation_history = statistic(
    IonisationHistory, id="ionisation_history", version=1, needs="snapshot"
)
