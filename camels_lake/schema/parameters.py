"""The cosmological and astrophysical parameters of each suite, from `catalogs/parameters.toml`."""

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


class _ParametersFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of `catalogs/parameters.toml`."""

    parameter: list[Parameter]
    suites: dict[str, list[str | Parameter]]


_FILE = load_toml("parameters", _ParametersFile)
# IllustrisTNG's, in the release's order, p1 to p35.
PARAMETERS = {p.name: p for p in _FILE.parameter}
# The parameters that each suite varies, in its own order.
SUITE_PARAMETERS = {"IllustrisTNG": _FILE.parameter} | {
    suite: [PARAMETERS[entry] if isinstance(entry, str) else entry for entry in entries]
    for suite, entries in _FILE.suites.items()
}
KNOWN_NAMES = frozenset(p.name for parameters in SUITE_PARAMETERS.values() for p in parameters)

_SPELLINGS = {
    spelling.lower(): p.name
    for parameters in SUITE_PARAMETERS.values()
    for p in parameters
    for spelling in (p.name, *p.aliases)
}


def canonical_name(spelling: str) -> str:
    """Return a parameter's standard name, given an alias in any case. Other names are unchanged."""
    return _SPELLINGS.get(spelling.lower(), spelling)
