"""The release's folder tree, filled from the model."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from camels_lake.errors import UsageError, check_choice
from camels_lake.schema.fields import WIND_MARKER
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.synthetic.cosmology import MPC, Cosmology
from camels_lake.synthetic.halos import Halos
from camels_lake.synthetic.lattice import Lattice
from camels_lake.synthetic.layout import FOLDERS, Layout, twin_of
from camels_lake.synthetic.matter import TRACERS
from camels_lake.synthetic.products import Request, write_family
from camels_lake.synthetic.runs import check_integer, run_parameters, set_of, write_table
from camels_lake.synthetic.snapshot import FIELDS

_COMPUTED = frozenset(["pk", "cmd"])
_MAPPED_FIELDS = (
    *("Masses", "Velocities", "Density", "InternalEnergy", "ElectronAbundance", "MagneticField"),
    *("NeutralHydrogenAbundance", "StarFormationRate", "GFM_Metallicity", "GFM_Metals"),
)


def write_archive(
    root: str | os.PathLike[str],
    *,
    runs: str | Iterable[str] = ("CV_0",),
    snapshots: int | Iterable[int] = (90,),
    particles: int = 32,
    box_size: float = 50.0,
    volume: str = "L50n512",
    products: str | Iterable[str] | None = None,
    pieces: int = 4,
    twins: bool = True,
    tracers: bool = True,
    fields: str | Iterable[str] | None = None,
    seed: int = 0,
) -> None:
    """Write synthetic IllustrisTNG runs and their parameter tables under `root`.

    A run's values depend only on its name, `particles`, `box_size` and `seed`. In an earlier
    synthetic archive, the same snapshots are replaced and the others are kept; a run's trees and
    Rockstar lists are replaced whole. Any other folder that already holds this volume is refused.

    Parameters
    ----------
    runs
        Names as in the release: `SB35_17`, `CV_0`, `1P_p3_n1`.
    snapshots
        Numbers from 0 (z = 15) to 90 (z = 0).
    particles
        Dark-matter particles per side; at least 4.
    box_size
        In comoving Mpc/h. `volume` is only the folder's name.
    products
        Any of `snapshot`, `subfind`, `sublink`, `sublink_gal`, `rockstar`, `consistent_trees`,
        `sfr`, `pk` and `cmd`. Default: all but the last two. Trees link the given `snapshots`.
        `cmd` maps snapshot 90, with a pixel to each particle spacing, of the sets whose `runs`
        count up from 0 without a gap.
    pieces
        Files per hydro snapshot and per hydro group catalog.
    twins, tracers
        Whether to write the N-body twins, and the tracers of the hydro runs.
    fields
        The fields to write besides `Coordinates` and `GFM_StellarFormationTime`. Default: all.
    """
    parameters = {run: run_parameters(run, seed) for run in _as_list(runs)}
    numbers = _as_list(snapshots)
    named = FIELDS if fields is None else _as_list(fields)
    chosen = _as_list(FOLDERS.keys() - _COMPUTED if products is None else products)
    if not parameters or not numbers or not chosen:
        raise UsageError("A synthetic archive needs at least one run, snapshot and product.")
    for product in chosen:
        check_choice("product", product, tuple(FOLDERS))
    for number in numbers:
        check_integer("A snapshot number", number, 0, len(SCALE_FACTORS) - 1)
    for field in named:
        check_choice("field", field, FIELDS)
    check_integer("particles", particles, 4)
    check_integer("pieces", pieces, 1)
    if not isinstance(box_size, Real) or not 0 < float(box_size) < math.inf:
        raise UsageError(f"box_size must be a positive length in Mpc/h, not {box_size!r}.")
    if not isinstance(volume, str) or not volume.replace("_", "").isalnum():
        raise UsageError(f"volume must be a folder name such as 'L50n512', not {volume!r}.")

    wanted = frozenset(["Coordinates", WIND_MARKER, *TRACERS, *named])
    layout = Layout(Path(root), volume)
    outputs = sorted({int(number) for number in numbers})
    request = Request(layout, frozenset(chosen), outputs, pieces, twins, tracers, wanted)
    if request.products & _COMPUTED:
        from camels_lake.synthetic import published  # which brings in the whole package

        sets = published.mapped_sets(parameters, outputs) if "cmd" in chosen else []
    layout.mark_as_synthetic()
    _write_tables(layout, parameters, seed)

    # Runs that differ in astrophysics alone share their halos and their twin.
    families: dict[tuple[Cosmology, int], dict[str, dict[str, float]]] = defaultdict(dict)
    for run, values in parameters.items():
        families[Cosmology.of(values), int(values["seed"])][run] = values
    for (cosmology, phases), family in families.items():
        lattice = Lattice(cosmology, int(particles), float(box_size) * MPC, phases)
        write_family(request, Halos(lattice), family)
        del lattice  # or two full-size boxes would be in memory at once

    if request.products & _COMPUTED:
        with TemporaryDirectory() as scratch:
            write_archive(
                source := Path(scratch, "source"),
                runs=parameters,
                snapshots=outputs if "pk" in chosen else outputs[-1],
                particles=particles,
                box_size=box_size,
                volume=volume,
                products="snapshot",
                pieces=1,
                twins=twins,
                tracers=False,
                fields=_MAPPED_FIELDS if sets else "Masses",
                seed=seed,
            )
            published.write_published(request, source, Path(scratch, "lake"), sets)


def _write_tables(layout: Layout, runs: Iterable[str], seed: int) -> None:
    sets: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        sets[set_of(run)] |= {run, twin_of(run)}
    for name, rows in sets.items():
        write_table(layout.table(name), rows, seed)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
