"""The parameters that go with a run's name, and the tables that list them."""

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
    return run.partition("_")[0]


def run_parameters(run: str, seed: int = 0) -> dict[str, float]:
    """The 35 parameters of a synthetic run, and the `seed` that alone decides its phases.

    `SB35_n` is a point of a scrambled Sobol sequence over the release's ranges, `CV_n` is
    fiducial, and `1P_pX_S` takes the release's step S in parameter X.
    """
    limits.MODEL_SEED.check("seed", seed)
    if not isinstance(run, str) or not _RUN_NAME.fullmatch(run):
        raise UsageError(f"Unknown run {run!r}. Name one like SB35_17, CV_0 or 1P_p3_n1.")
    values = {name: parameter.fiducial for name, parameter in PARAMETERS.items()}
    varied = parse_variation(run)
    index = 0 if varied else int(run.rpartition("_")[2])
    if varied:
        values |= _one_step(run, *varied)
    elif set_of_run(run) == "SB35":
        check_count(f"The number of {run}", index, 0, _SOBOL_ROWS - 1)
        for parameter, fraction in zip(PARAMETERS.values(), _sobol(seed)[index], strict=True):
            values[parameter.name] = _between(parameter, *parameter.range, fraction)
    phases = _FIRST_SEED[set_of_run(run)] + index + _SEEDS_PER_ARCHIVE * int(seed)
    # Rounded, so that the model uses exactly what the table prints.
    return {name: float(f"{value:.6g}") for name, value in values.items()} | {"seed": phases}


def write_parameter_table(path: Path, runs: Iterable[str], seed: int) -> None:
    """Write a set's parameter table, keeping the rows of runs that were written earlier."""
    earlier = path.read_text().splitlines()[1:] if path.exists() else []
    rows = {line.split()[0]: line for line in earlier if line.strip()}
    for run in runs:
        values = run_parameters(run, seed).values()
        rows[run] = f"{run:<10} " + " ".join(f"{value:11.15g}" for value in values)
    header = " ".join(["#Name", *PARAMETERS, "seed"])
    lines = [header, *(rows[run] for run in sorted(rows, key=natural_key))]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


@cache
def _sobol(seed: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import, and only SB35 needs it

    return qmc.Sobol(len(PARAMETERS), rng=int(seed)).random(_SOBOL_ROWS)


def _between(parameter: Parameter, start: float, end: float, fraction: float) -> float:
    return start * (end / start) ** fraction if parameter.log else start + (end - start) * fraction


def _one_step(run: str, number: int, step: int) -> dict[str, float]:
    """Four even steps span the range, so the fiducial's place in it says how many go down."""
    check_count(f"The parameter of {run}", number, 1, len(PARAMETERS))
    parameter = list(PARAMETERS.values())[number - 1]
    low, high = parameter.range
    marks = np.array([low, parameter.fiducial, high])
    below, above = np.diff(np.log(marks) if parameter.log else marks)
    down = round(_ONE_PARAMETER_STEPS * below / (below + above))
    up = _ONE_PARAMETER_STEPS - down
    if not -down <= step <= up:
        steps = listing(str(known).replace("-", "n") for known in range(-down, up + 1))
        raise UsageError(f"Unknown run {run!r}. The steps of p{number} are {steps}.")
    end, steps_to_end = (high, up) if step > 0 else (low, down)
    fraction = abs(step) / max(steps_to_end, 1)
    return {parameter.name: _between(parameter, parameter.fiducial, end, fraction)}
