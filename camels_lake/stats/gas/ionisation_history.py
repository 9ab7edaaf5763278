"""How ionised the gas of a box is."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box import Box, FieldStream, stream_bytes
from camels_lake.kernels.reductions.gas_sums import add_ionisation_sums
from camels_lake.results import statistic
from camels_lake.stats.arrays import floats
from camels_lake.stats.species import StarForming, check_star_forming

_VARIABLES = {
    "ionised_by_mass": "ionised share of hydrogen, by mass",
    "ionised_by_volume": "ionised share of hydrogen, by volume",
    "electrons": "free electrons per hydrogen nucleus",
}


@dataclass(frozen=True, kw_only=True)
class IonisationHistory:
    """`ionised_by_mass` and `ionised_by_volume` of hydrogen, and free `electrons` per nucleus.

    Three numbers a box, so a history over `snapshot`. The stored state of a star-forming cell is
    not that of the cold clouds that hold its mass, so it counts as neutral, unless `star_forming`
    says otherwise. NaN without gas. Streams five fields.
    """

    star_forming: StarForming = "neutral"

    def _stream(self, box: Box) -> FieldStream:
        names = ["Masses", "Volume", "NeutralHydrogenAbundance", "ElectronAbundance"]
        rate = [] if self.star_forming == "stored" else ["StarFormationRate"]
        return box.stream("gas", names + rate)

    def template(self, box: Box) -> xr.Dataset:
        check_star_forming(self.star_forming)
        variables: dict[str, Any] = {
            name: ((), np.nan, {"long_name": about, "units": "1"})
            for name, about in _VARIABLES.items()
        }
        attrs = {
            "long_name": "ionisation of the gas",
            "definition": "means of 1 - NeutralHydrogenAbundance, and of ElectronAbundance by mass",
            "star_forming": self.star_forming,
        }
        return xr.Dataset(variables, attrs=attrs)

    def memory(self, box: Box) -> int:
        return stream_bytes(box.row_counts(), 0)

    def inputs(self, box: Box) -> int:
        self._stream(box)
        return 0

    def compute(self, box: Box) -> xr.Dataset:
        result = self.template(box)

        def add(sums: np.ndarray, *values: np.ndarray) -> None:
            mass, volume, neutral, electrons, *rate = map(floats, values)
            counted = rate[0] <= 0 if rate else np.ones(len(mass), bool)
            add_ionisation_sums(sums, mass, volume, neutral, electrons, counted)

        of_all, of_counted, ionised = np.split(self._stream(box).total(add, 7), [2, 4])
        mass, volume = of_counted if self.star_forming == "excluded" else of_all
        with np.errstate(invalid="ignore"):
            means = ionised / [mass, volume, mass]
        return result.copy(data=dict(zip(_VARIABLES, means, strict=True)))


ionisation_history = statistic(
    IonisationHistory, id="ionisation_history", version=1, needs="snapshot"
)
