"""The release's sets of runs: their table columns, seeds and output times.

These are stated here independently of `catalogs/suites.toml`, so that the synthetic archive can
reveal a mistake in that file. Only IllustrisTNG's 35 parameters, and the long lists of output
times, are shared.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from camels_lake.errors import UsageError, listing
from camels_lake.schema.outputs import SCALE_FACTORS, listed_outputs
from camels_lake.schema.parameters import PARAMETERS

TNG, SIMBA, ASTRID, EAGLE, SAM = "IllustrisTNG", "SIMBA", "Astrid", "Swift-EAGLE", "CAMELS-SAM"
SUITES = (TNG, SIMBA, ASTRID, EAGLE, SAM)


class TableColumn(NamedTuple):
    """One parameter of a set's table, which is sampled from `low` to `high`, in log if `log`.

    `scales` names the model's parameter that changes by the same factor, if any does.
    """

    name: str
    fiducial: float
    low: float
    high: float
    log: bool = False
    scales: str | None = None


def _by_factor(name: str, fiducial: float, factor: float, scales: str | None = None) -> TableColumn:
    """Return a column that is sampled in log, within `factor` of its fiducial value."""
    return TableColumn(name, fiducial, fiducial / factor, fiducial * factor, True, scales)


def _by_difference(name: str, fiducial: float, difference: float) -> TableColumn:
    """Return a column that is sampled evenly, within `difference` of its fiducial value."""
    return TableColumn(name, fiducial, fiducial - difference, fiducial + difference)


def _six_columns(agn2_factor: float) -> tuple[TableColumn, ...]:
    """Return the six parameters that most sets vary. Only the range of A_AGN2 differs by suite."""
    return (
        TableColumn("Omega_m", 0.3, 0.1, 0.5, scales="Omega0"),
        TableColumn("sigma_8", 0.8, 0.6, 1.0, scales="sigma8"),
        _by_factor("A_SN1", 1, 4, "WindEnergyIn1e51erg"),
        _by_factor("A_AGN1", 1, 4, "RadioFeedbackFactor"),
        _by_factor("A_SN2", 1, 2, "VariableWindVelFactor"),
        _by_factor("A_AGN2", 1, agn2_factor, "RadioFeedbackReiorientationFactor"),
    )


_TNG_35 = tuple(
    TableColumn(name, parameter.fiducial, *parameter.range, parameter.log, name)
    for name, parameter in PARAMETERS.items()
)
_TNG_28 = _TNG_35[:28]
SIX_COLUMNS, _ASTRID_6 = _six_columns(2), _six_columns(4)
_ASTRID_7 = (*_ASTRID_6, TableColumn("Omega_b", 0.049, 0.01, 0.09, scales="OmegaBaryon"))
_SIMBA_28 = (
    *_TNG_35[:2],
    _by_factor("GALSF_SUBGRID_DAA_LOADFACTOR", 1, 4, "WindEnergyIn1e51erg"),
    _by_factor("BH_BAL_KICK_MOMENTUM_FLUX", 20, 4, "RadioFeedbackFactor"),
    _by_factor("GALSF_SUBGRID_FIREVEL", 1.6, 2, "VariableWindVelFactor"),
    _by_factor("BH_QUENCH_JET", 7000, 2, "RadioFeedbackReiorientationFactor"),
    *_TNG_35[6:8],
    _TNG_35[8]._replace(name="ns"),
    _by_factor("CritPhysDensity", 0.2, 10),
    _by_factor("SfEffPerFreeFall", 0.02, 2),
    _by_factor("TempClouds", 1000, 10),
    _by_factor("WindFreeTravelMaxTime", 0.02, 10),
    _by_factor("WindFreeTravelDensFac", 0.01, 10),
    _by_factor("SeedBlackHoleMass", 1e-6, 10),
    _by_factor("BlackHoleAccretionFactor", 1, 4),
    _by_factor("BlackHoleRadiativeEfficiency", 0.1, 4),
    _by_factor("BlackHoleEddingtonFactor", 3, 4),
    _by_difference("BlackHoleNgbFactor", 4, 2),
    _by_factor("BlackHoleMaxAccretionRadius", 4, 2),
    _by_factor("GALSF_JEANS_MIN_T", 1, 4),
    _by_difference("GALSF_SUBGRID_FIREVEL_SLOPE", 0.12, 0.5),
    _by_difference("GALSF_SUBGRID_HOTWIND", 0.3, 0.3),
    _by_factor("GALSF_AGBWINDHEATING", 100, 4),
    _by_factor("BH_HOST_TO_SEED_RATIO", 3e5, 10),
    _by_factor("BH_QUENCH_JET_HOTWIND", 2000, 4),
    _by_difference("BH_BONDI_HOT", 5, 1),
    _by_factor("MBH_JET_MIN", 4.5e7, 10),
)
_SAM_5 = (
    *SIX_COLUMNS[:2],
    _by_factor("A_SN1", 1, 4),
    _by_difference("A_SN2", 0, 2),
    _by_factor("A_AGN", 1, 4),
)
_ZOOM_COLUMNS = (*_TNG_28, TableColumn("Mass", 14, 13, 14.5))

# The scale factors of a set's outputs, by snapshot number. The 34 outputs of the first runs were
# given the numbers of the nearest among the 91, but kept their own times.
_91_OUTPUTS = dict(enumerate(SCALE_FACTORS))
_34_OUTPUTS = dict(
    zip(
        [14, 18, 24, 28, *range(32, 91, 2)],
        [1 / 7, 1 / 6, 1 / 5, 1 / 4.5, *np.geomspace(1 / 4, 1, 30).tolist()],
        strict=True,
    )
)
# The synthetic zooms have only these five of the release's 91.
_ZOOM_OUTPUTS = {number: SCALE_FACTORS[number] for number in (44, 61, 73, 81, 90)}
_SAM_OUTPUTS = dict(enumerate(listed_outputs(SAM, "L100n640", ["LH"]).scale_factors))

# The side of each volume in Mpc/h. That of a zoom is the side of its high-resolution region.
_BOX_SIZES = {"L50n512": 50.0, "L25n256": 25.0, "zoom": 25.0, "L100n640": 100.0}


@dataclass(frozen=True)
class RunSet:
    """One set of runs in one volume of one suite.

    Attributes
    ----------
    columns
        The parameters that the set's table lists.
    first_seed
        The seed of the initial phases of the set's first run.
    outputs
        The nominal scale factor of each snapshot number.
    heading
        What precedes the names in the table's first line, or None if it has no such line.
    misprints
        The values that the table lists in place of those that the runs used.
    """

    suite: str
    volume: str
    name: str
    columns: tuple[TableColumn, ...]
    first_seed: int
    outputs: Mapping[int, float] = field(default_factory=lambda: _34_OUTPUTS)
    heading: str | None = "#Name"
    misprints: Mapping[str, float] = field(default_factory=dict)

    @property
    def box_size(self) -> float:
        """The side of the set's boxes in comoving Mpc/h."""
        return _BOX_SIZES[self.volume]

    @property
    def is_zoom(self) -> bool:
        """Whether each run resolves one region of a larger box."""
        return self.volume == "zoom"

    @property
    def is_first_generation(self) -> bool:
        """Whether the set is in the volume L25n256, whose files differ a little from later ones."""
        return self.volume == "L25n256"


RUN_SETS = (
    RunSet(TNG, "L50n512", "SB35", _TNG_35, 25000, _91_OUTPUTS),
    RunSet(TNG, "L50n512", "CV", _TNG_35, 1, _91_OUTPUTS),
    RunSet(TNG, "L50n512", "1P", _TNG_35, 18, _91_OUTPUTS),
    RunSet(TNG, "L25n256", "SB28", _TNG_28, 20000, _91_OUTPUTS, heading=None),
    RunSet(TNG, "L25n256", "LH", SIX_COLUMNS, 0),
    RunSet(TNG, "L25n256", "CV", SIX_COLUMNS, 1),
    RunSet(TNG, "L25n256", "1P", _TNG_28, 67),
    RunSet(TNG, "L25n256", "EX", SIX_COLUMNS, 13560),
    RunSet(
        TNG, "L25n256", "BE", _TNG_28, 67, heading=None, misprints={"VariableWindSpecMomentum": 2e3}
    ),
    RunSet(TNG, "zoom", "GZ28", _ZOOM_COLUMNS, 1, _ZOOM_OUTPUTS),
    RunSet(SIMBA, "L25n256", "LH", SIX_COLUMNS, 5000),
    RunSet(SIMBA, "L25n256", "CV", SIX_COLUMNS, 1),
    RunSet(SIMBA, "L25n256", "1P", _SIMBA_28, 67, heading="# sim_name"),
    RunSet(SIMBA, "L25n256", "EX", SIX_COLUMNS, 13560),
    RunSet(SIMBA, "L25n256", "BE", SIX_COLUMNS, 67),
    RunSet(ASTRID, "L25n256", "SB7", _ASTRID_7, 12000),
    RunSet(ASTRID, "L25n256", "LH", _ASTRID_6, 10000),
    RunSet(ASTRID, "L25n256", "CV", _ASTRID_6, 1),
    RunSet(ASTRID, "L25n256", "1P", _ASTRID_7, 67),
    RunSet(ASTRID, "L25n256", "EX", _ASTRID_6, 13560),
    RunSet(ASTRID, "L25n256", "BE", _ASTRID_6, 67),
    RunSet(EAGLE, "L25n256", "LH", SIX_COLUMNS, 30000),
    RunSet(EAGLE, "L25n256", "CV", SIX_COLUMNS, 1),
    RunSet(EAGLE, "L25n256", "1P", SIX_COLUMNS, 67),
    RunSet(SAM, "L100n640", "LH", _SAM_5, 40000, _SAM_OUTPUTS),
    RunSet(SAM, "L100n640", "CV", _SAM_5, 1, _SAM_OUTPUTS),
)


def find_run_set(suite: str, run: str, volume: str | None = None) -> RunSet:
    """Return the set of a suite's run, in `volume` or else in the newest volume that has it.

    Raises `UsageError` if the run's name does not start with the name of such a set.
    """
    sets = [each for each in RUN_SETS if each.suite == suite and volume in (None, each.volume)]
    for run_set in sets:
        if isinstance(run, str) and run.startswith(f"{run_set.name}_"):
            return run_set
    names = listing(dict.fromkeys(each.name for each in sets))
    raise UsageError(
        f"Unknown run {run!r}. The sets of {suite} are {names}. Name a run as the release does, "
        "such as CV_0 or 1P_p3_n1."
    )
