"""Write the runs' parameters: a table for each set, or in CAMELS-SAM a file for each run."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from camels_lake.schema.suites import natural_key
from camels_lake.synthetic.layout import ArchiveLayout
from camels_lake.synthetic.parameters import run_number
from camels_lake.synthetic.run_sets import SAM


def write_parameters(layout: ArchiveLayout, rows: Mapping[str, Mapping[str, float]]) -> None:
    """Write the `rows` of a set's runs, by run, and keep those of runs written earlier."""
    run_set = layout.run_set
    if run_set.suite == SAM:
        for run, row in rows.items():
            write_sam_parameters(layout.run_folder("rockstar", run), row)
        return
    names = list(next(iter(rows.values())))
    if run_set.is_zoom:
        # The first column has no name, and holds the run's number.
        heading: str | None = ",".join(["", *names])
        lines = [
            ",".join([str(run_number(run)), *map(_csv_cell, row.values())])
            for run, row in rows.items()
        ]
    else:
        heading = run_set.heading and " ".join([run_set.heading, *names])
        lines = [
            f"{run:<10} " + " ".join(f"{x:11.15g}" for x in {**row, **run_set.misprints}.values())
            for run, row in rows.items()
        ]
    _update_table(layout.parameter_table_path(), heading, lines)


def write_sam_parameters(folder: Path, row: Mapping[str, float]) -> None:
    """Write `CosmoAstro_params.txt`, which has the Santa Cruz model's own values and no names."""
    feedback = 1.7 * row["A_SN1"], row["A_SN2"] + 3, 0.002 * row["A_AGN"]
    values = row["Omega_m"], row["sigma_8"], *feedback, 0.5
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "CosmoAstro_params.txt").write_text(" ".join(f"{x:.5f}" for x in values) + "\n")


def _csv_cell(value: float) -> str:
    """Return a number as pandas writes it, which leaves NaN blank."""
    return "" if math.isnan(value) else repr(value)


def _update_table(path: Path, heading: str | None, lines: list[str]) -> None:
    """Add `lines` to a table, replacing any that have the same first cell, and sort them by it."""
    headings = [heading] if heading else []
    old_lines = path.read_text().splitlines()[len(headings) :] if path.exists() else []
    rows = {
        re.split("[ ,]", line.strip())[0]: line for line in [*old_lines, *lines] if line.strip()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    ordered = (rows[name] for name in sorted(rows, key=natural_key))
    path.write_text("\n".join([*headings, *ordered]) + "\n")
