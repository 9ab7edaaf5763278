"""How ionised the gas of a box is."""

from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.kernels.gas_sums import add_ionisation
from camels_lake.results.statistic import statistic
from camels_lake.stats.star_forming import StarForming, check_star_forming
from camels_lake.stats.sums import Stream, floats, opening, summing_bytes

_VARIABLES = {
    "ionised_by_mass": "ionised share of hydrogen, by mass",
    "ionised_by_volume": "ionised share of hydrogen, by volume",
    "electrons": "free electrons per hydrogen nucleus",
}


def _stream(box: Box, star_forming: str) -> Stream:
    names = ["Masses", "Volume", "NeutralHydrogenAbundance", "ElectronAbundance"]
    return Stream(box, "gas", names if star_forming == "stored" else [*names, "StarFormationRate"])


def _template(box: Box, star_forming: str) -> xr.Dataset:
    check_star_forming(star_forming)
    variables: dict[str, Any] = {
        name: ((), np.nan, {"long_name": about, "units": "1"}) for name, about in _VARIABLES.items()
    }
    attrs = {
        "long_name": "ionisation of the gas",
        "definition": "means of 1 - NeutralHydrogenAbundance, and of ElectronAbundance by mass",
        "star_forming": star_forming,
    }
    return xr.Dataset(variables, attrs=attrs)


@statistic(
    version=1,
    needs="snapshot",
    template=_template,
    memory=lambda box, **_: summing_bytes(box, 0),
    inputs=opening(_stream),
)
def ionisation_history(box: Box, *, star_forming: StarForming = "neutral") -> xr.Dataset:
    """`ionised_by_mass` and `ionised_by_volume` of hydrogen, and free `electrons` per nucleus.

    Three numbers a box, so a history over `snapshot`. The stored state of a star-forming cell is
    not that of the cold clouds that hold its mass, so it counts as neutral, unless `star_forming`
    says otherwise. NaN without gas. Streams five fields.
    """
    result = _template(box, star_forming)

    def add(sums: np.ndarray, *values: np.ndarray) -> None:
        mass, volume, neutral, electrons, *rate = map(floats, values)
        counted = rate[0] <= 0 if rate else np.ones(len(mass), bool)
        add_ionisation(sums, mass, volume, neutral, electrons, counted)

    of_all, of_counted, ionised = np.split(_stream(box, star_forming).total(add, 7), [2, 4])
    mass, volume = of_counted if star_forming == "excluded" else of_all
    with np.errstate(invalid="ignore"):
        means = ionised / [mass, volume, mass]
    return result.copy(data=dict(zip(_VARIABLES, means, strict=True)))
