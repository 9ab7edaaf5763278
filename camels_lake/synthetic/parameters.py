"""Give each synthetic run its parameters, its seed and its N-body twin."""

import math
import re
from collections.abc import Mapping
from functools import cache

import numpy as np

from camels_lake import limits
from camels_lake.errors import (
    UsageError,
    check_choice,
    check_count,
    listing,
    refusing_unknown_options,
)
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.synthetic.run_sets import SUITES, TNG, RunSet, TableColumn, find_run_set

_RUN_NUMBER = re.compile(r"0|[1-9]\d{0,3}")
_VARIATION = re.compile(r"1P_p([1-9]\d{0,3})_(0|n?[1-9])")
_ONE_PARAMETER_STEPS = 4
_COSMOLOGICAL_PARAMETERS = (1, 2, 7, 8, 9)  # Their numbers in the names of 1P runs.
_SOBOL_ROWS = 2048
_SAMPLED_SET_SIZES = {"SB35": 2048, "SB28": 2048, "SB7": 1024, "LH": 1000, "GZ28": 768}
_SETS_OF_ONE_SEED = ("1P", "EX", "BE")
_SEEDS_PER_ARCHIVE = 100_000  # Another archive seed shifts the seeds of all runs by this.
_WEAKEST_FEEDBACK = 1e-3  # The model takes logarithms, so it gets this amplitude in place of 0.

# What EX_0 to EX_3 change: nothing, extreme AGN, extreme winds, and no feedback.
_EXTREMES: tuple[Mapping[str, float], ...] = (
    {},
    {"A_AGN1": 100},
    {"A_SN1": 100},
    dict.fromkeys(("A_SN1", "A_AGN1", "A_SN2", "A_AGN2"), 0),
)
# The zooms come in blocks of this many base runs, each followed by as many surrogates.
_ZOOM_BLOCKS = (128, 128, 64, 64)


@refusing_unknown_options
def run_parameters(run: str, seed: int = 0, *, suite: str = TNG) -> dict[str, float]:
    """Return the parameters of a synthetic run, and the seed of its initial phases.

    No file is read or written. These are the values that `cl.synthetic.write_archive` uses, under
    the names that its parameter tables give them.

    Parameters
    ----------
    run
        The run's name. Run n of SB35, SB28, SB7, LH or GZ28 is point n of a scrambled Sobol
        sequence over the release's parameter ranges. CV and BE have the fiducial parameters, and EX
        has the release's extremes. `1P_pX_S` differs from the fiducial run by the release's step S
        in parameter X, where `n1` stands for -1.
    seed
        The seed of the archive, as passed to `cl.synthetic.write_archive`.
    suite
        The run's suite: IllustrisTNG, SIMBA, Astrid, Swift-EAGLE or CAMELS-SAM.

    Returns
    -------
    dict of str to float
        Each parameter by name, in the units of the release's tables and rounded to six significant
        digits. The last entry, `seed`, alone decides the run's initial phases. A zoom also has its
        intended `Mass`, and as `Surrogate` the number of its base run, or NaN if it is one.

    Raises
    ------
    UsageError
        If the suite has no run of this name, or `seed` is out of range.

    Examples
    --------
    >>> fiducial = cl.synthetic.run_parameters("CV_0")
    >>> fiducial["Omega0"], fiducial["sigma8"], fiducial["seed"]
    (0.3, 0.8, 1)
    >>> cl.synthetic.run_parameters("1P_p7_2", suite="Astrid")["Omega_b"]
    0.09
    """
    check_choice("suite", suite, SUITES)
    return table_row(find_run_set(suite, run), run, seed)


def table_row(run_set: RunSet, run: str, seed: int) -> dict[str, float]:
    """Return a run's values by the names of its table's columns, for the archive's `seed`."""
    limits.MODEL_SEED.check("seed", seed)
    values = {column.name: column.fiducial for column in run_set.columns}
    number = 0 if run_set.name == "1P" else run_number(run)
    seed_offset = 0 if run_set.name in _SETS_OF_ONE_SEED else number
    if run_set.name == "1P":
        values |= _one_parameter_value(run_set, run)
    elif run_set.name == "EX":
        check_count(f"The number of {run}", number, 0, len(_EXTREMES) - 1)
        values |= _EXTREMES[number]
    elif run_set.name in _SAMPLED_SET_SIZES:
        check_count(f"The number of {run}", number, 0, _SAMPLED_SET_SIZES[run_set.name] - 1)
        values = _sampled_values(run_set, number, seed)
    if run_set.is_zoom:
        base, seed_offset = _zoom_base_and_pair(number)
        values["Mass"] = _sampled_values(run_set, base, seed)["Mass"]
        values["Surrogate"] = math.nan if base == number else base
    phase_seed = run_set.first_seed + seed_offset + _SEEDS_PER_ARCHIVE * int(seed)
    # Rounded, so that the model uses exactly what the table prints.
    return {name: float(f"{value:.6g}") for name, value in values.items()} | {"seed": phase_seed}


def model_parameters(run_set: RunSet, row: Mapping[str, float]) -> dict[str, float]:
    """Return the model's parameters, which are IllustrisTNG's 35, for a run's table row."""
    values = {name: parameter.fiducial for name, parameter in PARAMETERS.items()}
    for column in run_set.columns:
        if column.scales and column.name.startswith("A_"):
            values[column.scales] *= max(row[column.name], _WEAKEST_FEEDBACK)
        elif column.scales and column.fiducial != values[column.scales]:
            values[column.scales] *= row[column.name] / column.fiducial
        elif column.scales:
            values[column.scales] = row[column.name]
    return values


def run_number(run: str) -> int:
    """Return the number in a name such as "LH_17", or raise `UsageError` if it has none."""
    set_name, _, number = run.partition("_")
    if not _RUN_NUMBER.fullmatch(number):
        raise UsageError(f"Unknown run {run!r}. Name one like {set_name}_0.")
    return int(number)


def twin_of_run(run: str) -> str:
    """Return the name of a run's N-body twin, which 1P and EX runs of one cosmology share."""
    if not run.startswith("1P_"):
        return "EX_0" if run.startswith("EX_") else run
    number, step = _parse_variation(run)
    return run if step and number in _COSMOLOGICAL_PARAMETERS else "1P_p1_0"


def _sampled_values(run_set: RunSet, number: int, seed: int) -> dict[str, float]:
    """Return the parameters of a run in a set that samples all its parameters at once."""
    # Each suite's Latin hypercube has its own points, which its table gives to five decimals.
    is_hypercube = run_set.name == "LH"
    scrambling = int(seed) + (run_set.first_seed if is_hypercube else 0)
    fractions = _sobol_points(len(run_set.columns), scrambling)[number]
    values = {
        column.name: _interpolate(column, column.low, column.high, fraction)
        for column, fraction in zip(run_set.columns, fractions, strict=True)
    }
    return {name: round(value, 5) for name, value in values.items()} if is_hypercube else values


@cache
def _sobol_points(dimensions: int, seed: int) -> np.ndarray:
    """Return scrambled Sobol points over (run, parameter), each from 0 to 1."""
    from scipy.stats import qmc  # This is slow to import, and only some sets need it.

    return qmc.Sobol(dimensions, rng=seed).random(_SOBOL_ROWS)


def _zoom_base_and_pair(number: int) -> tuple[int, int]:
    """Return the number of a zoom's base run, which may be itself, and that of their pair."""
    earlier_pairs = 0
    for size in _ZOOM_BLOCKS:
        if (in_block := number - 2 * earlier_pairs) < 2 * size:
            break
        earlier_pairs += size
    return 2 * earlier_pairs + in_block % size, earlier_pairs + in_block % size


def _interpolate(column: TableColumn, start: float, end: float, fraction: float) -> float:
    """Return the value `fraction` of the way from `start` to `end`, on the parameter's scale."""
    return start * (end / start) ** fraction if column.log else start + (end - start) * fraction


def _parse_variation(run: str) -> tuple[int, int]:
    """Return the number of the parameter that a 1P run varies, counted from 1, and its step."""
    if not (match := _VARIATION.fullmatch(run)):
        raise UsageError(f"Unknown run {run!r}. Name one like 1P_p1_0 or 1P_p3_n1.")
    return int(match[1]), int(match[2].replace("n", "-"))


def _one_parameter_value(run_set: RunSet, run: str) -> dict[str, float]:
    """Return the name and the value of the one parameter that a 1P run varies.

    Four even steps span the parameter's range. The position of the fiducial value in that range
    decides how many of them go down and how many go up.
    """
    number, step = _parse_variation(run)
    check_count(f"The parameter of {run}", number, 1, len(run_set.columns))
    column = run_set.columns[number - 1]
    anchors = np.array([column.low, column.fiducial, column.high])
    below, above = np.diff(np.log(anchors) if column.log else anchors)
    steps_down = round(_ONE_PARAMETER_STEPS * below / (below + above))
    steps_up = _ONE_PARAMETER_STEPS - steps_down
    if not -steps_down <= step <= steps_up:
        steps = listing(
            str(valid_step).replace("-", "n") for valid_step in range(-steps_down, steps_up + 1)
        )
        raise UsageError(f"Unknown run {run!r}. The steps of p{number} are {steps}.")
    end, steps_to_end = (column.high, steps_up) if step > 0 else (column.low, steps_down)
    fraction = abs(step) / max(steps_to_end, 1)
    return {column.name: _interpolate(column, column.fiducial, end, fraction)}
