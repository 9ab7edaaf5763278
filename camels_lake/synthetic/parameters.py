"""Give each synthetic run its parameters, and write the tables that list them."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from camels_lake import limits
from camels_lake.errors import UsageError, check_count, listing
from camels_lake.schema.parameters import PARAMETERS, Parameter
from camels_lake.schema.suites import natural_key, parse_variation

_RUN_NAME = re.compile(r"(SB35|CV)_(0|[1-9]\d{0,3})|1P_p[1-9]\d{0,3}_(0|n?[1-9])")
_SOBOL_ROWS = 2048
_ONE_PARAMETER_STEPS = 4

# The seed of each set's first run in the release. Another archive seed shifts all of them.
_FIRST_SEED = {"SB35": 25000, "CV": 1, "1P": 18}
_SEEDS_PER_ARCHIVE = 100_000


def set_of_run(run: str) -> str:
    """Return the set in a run's name, such as "CV" for "CV_0"."""
    return run.partition("_")[0]


def run_parameters(run: str, seed: int = 0) -> dict[str, float]:
    """Return the 35 parameters of a synthetic run, and the seed of its initial phases.

    No file is read or written. These are the values that `cl.synthetic.write_archive` uses, and
    lists in its parameter tables.

    Parameters
    ----------
    run
        The run's name. `SB35_n` is point n, from 0 to 2,047, of a scrambled Sobol sequence over the
        release's parameter ranges. `CV_n` has the fiducial parameters. `1P_pX_S` differs from those
        by the release's step S in parameter X, where `n1` stands for -1.
    seed
        The seed of the archive, as passed to `cl.synthetic.write_archive`.

    Returns
    -------
    dict of str to float
        Each parameter by name, in the units of the release's tables and rounded to six significant
        digits. The last entry, `seed`, alone decides the run's initial phases.

    Raises
    ------
    UsageError
        If the name is not that of a run of SB35, CV or 1P, or `seed` is out of range.

    Examples
    --------
    >>> fiducial = cl.synthetic.run_parameters("CV_0")
    >>> fiducial["Omega0"], fiducial["sigma8"], fiducial["seed"]
    (0.3, 0.8, 1)
    >>> cl.synthetic.run_parameters("1P_p1_n1")["Omega0"]
    0.2
    """
    limits.MODEL_SEED.check("seed", seed)
    if not isinstance(run, str) or not _RUN_NAME.fullmatch(run):
        raise UsageError(f"Unknown run {run!r}. Name one like SB35_17, CV_0 or 1P_p3_n1.")
    values = {name: parameter.fiducial for name, parameter in PARAMETERS.items()}
    varied = parse_variation(run)
    index = 0 if varied else int(run.rpartition("_")[2])
    if varied:
        values |= _one_parameter_value(run, *varied)
    elif set_of_run(run) == "SB35":
        check_count(f"The number of {run}", index, 0, _SOBOL_ROWS - 1)
        for parameter, fraction in zip(
            PARAMETERS.values(), _sobol_points(seed)[index], strict=True
        ):
            values[parameter.name] = _interpolate(parameter, *parameter.range, fraction)
    phase_seed = _FIRST_SEED[set_of_run(run)] + index + _SEEDS_PER_ARCHIVE * int(seed)
    # Rounded, so that the model uses exactly what the table prints.
    return {name: float(f"{value:.6g}") for name, value in values.items()} | {"seed": phase_seed}


def write_parameter_table(path: Path, runs: Iterable[str], seed: int) -> None:
    """Write a set's parameter table, keeping the rows of runs that were written earlier.

    Each of `runs` gets a new row, with its `run_parameters` for the archive's `seed`.
    """
    old_lines = path.read_text().splitlines()[1:] if path.exists() else []
    rows = {line.split()[0]: line for line in old_lines if line.strip()}
    for run in runs:
        values = run_parameters(run, seed).values()
        rows[run] = f"{run:<10} " + " ".join(f"{value:11.15g}" for value in values)
    header = " ".join(["#Name", *PARAMETERS, "seed"])
    lines = [header, *(rows[run] for run in sorted(rows, key=natural_key))]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


@cache
def _sobol_points(seed: int) -> np.ndarray:
    """Return the scrambled Sobol points of SB35 over (run, parameter), each from 0 to 1."""
    from scipy.stats import qmc  # This is slow to import, and only SB35 needs it.

    return qmc.Sobol(len(PARAMETERS), rng=int(seed)).random(_SOBOL_ROWS)


def _interpolate(parameter: Parameter, start: float, end: float, fraction: float) -> float:
    """Return the value `fraction` of the way from `start` to `end`, on the parameter's scale."""
    return start * (end / start) ** fraction if parameter.log else start + (end - start) * fraction


def _one_parameter_value(run: str, number: int, step: int) -> dict[str, float]:
    """Return the name and the value of the one parameter that a 1P run varies.

    Four even steps span the range of parameter `number` (counted from 1). The position of the
    fiducial value in that range decides how many of them go down and how many go up.
    """
    check_count(f"The parameter of {run}", number, 1, len(PARAMETERS))
    parameter = list(PARAMETERS.values())[number - 1]
    low, high = parameter.range
    anchors = np.array([low, parameter.fiducial, high])
    below, above = np.diff(np.log(anchors) if parameter.log else anchors)
    steps_down = round(_ONE_PARAMETER_STEPS * below / (below + above))
    steps_up = _ONE_PARAMETER_STEPS - steps_down
    if not -steps_down <= step <= steps_up:
        steps = listing(
            str(valid_step).replace("-", "n") for valid_step in range(-steps_down, steps_up + 1)
        )
        raise UsageError(f"Unknown run {run!r}. The steps of p{number} are {steps}.")
    end, steps_to_end = (high, steps_up) if step > 0 else (low, steps_down)
    fraction = abs(step) / max(steps_to_end, 1)
    return {parameter.name: _interpolate(parameter, parameter.fiducial, end, fraction)}
