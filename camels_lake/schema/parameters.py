"""The 35 cosmological and astrophysical parameters, from `catalogs/parameters.toml`."""

import msgspec

from camels_lake.schema import load_toml


class Parameter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One simulation parameter: its names, its fiducial value and the range that the sets sample.

    `symbol` is LaTeX. `log` says that the range is sampled uniformly in the logarithm. A
    `cosmological` parameter changes the N-body twin too.
    """

    name: str
    symbol: str
    meaning: str
    fiducial: float
    range: tuple[float, float]
    log: bool
    cosmological: bool = False
    aliases: tuple[str, ...] = ()


# In the release's order, p1 to p35.
PARAMETERS = {p.name: p for p in load_toml("parameters", dict[str, list[Parameter]])["parameter"]}

_SPELLINGS = {name.lower(): p.name for p in PARAMETERS.values() for name in (p.name, *p.aliases)}


def canonical_name(spelling: str) -> str:
    """Return a parameter's standard name, given an alias in any case. Other names are unchanged."""
    return _SPELLINGS.get(spelling.lower(), spelling)
