"""The 35 parameters."""

import msgspec

from camels_lake.schema import load_toml


class Parameter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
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

_SPELLINGS = {word.lower(): p.name for p in PARAMETERS.values() for word in (p.name, *p.aliases)}


def canonical_name(spelling: str) -> str:
    """The name of the parameter that `word` spells, or `word` itself if it spells none."""
    return _SPELLINGS.get(spelling.lower(), spelling)
