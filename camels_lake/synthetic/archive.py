"""The release's folder tree, filled from the model."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from camels_lake import limits
from camels_lake.errors import (
    ResourceError,
    UsageError,
    byte_size,
    check_choice,
    check_count,
    check_flags,
    is_number,
)
from camels_lake.runtime.memory import machine_memory
from camels_lake.schema.fields import WIND_MARKER
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.synthetic.layout import PRODUCT_FOLDERS, ArchiveLayout, twin_of_run
from camels_lake.synthetic.model.cosmology import MPC, LinearCosmology
from camels_lake.synthetic.model.halos import HaloModel
from camels_lake.synthetic.model.lattice import Lattice
from camels_lake.synthetic.model.matter import TRACER_FIELDS
from camels_lake.synthetic.model.populations import ALL_FIELDS
from camels_lake.synthetic.parameters import run_parameters, set_of_run, write_parameter_table
from camels_lake.synthetic.run_files import ArchiveOptions, write_runs_sharing_halos

_LEAST_BYTES = 48  # of memory for each site of the lattice, whatever is written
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
        Dark-matter particles per side, from 4 to 1,024.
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
    parameters = {run: run_parameters(run, seed) for run in _as_list("runs", runs)}
    numbers = _as_list("snapshots", snapshots)
    named = ALL_FIELDS if fields is None else _as_list("fields", fields)
    chosen = _as_list(
        "products", PRODUCT_FOLDERS.keys() - _COMPUTED if products is None else products
    )
    if not parameters or not numbers or not chosen:
        raise UsageError("A synthetic archive needs at least one run, snapshot and product.")
    for product in chosen:
        check_choice("product", product, tuple(PRODUCT_FOLDERS))
    for number in numbers:
        check_count("A snapshot number", number, 0, len(SCALE_FACTORS) - 1)
    for field in named:
        check_choice("field", field, ALL_FIELDS)
    limits.SYNTHETIC_SIDE.check("particles", particles)
    limits.PIECES.check("pieces", pieces)
    check_flags({"twins": twins, "tracers": tracers}, "twins tracers")
    _, largest, smallest = limits.SYNTHETIC_SIZE
    if not (is_number(box_size) and smallest <= box_size <= largest):
        raise UsageError(f"box_size is from {smallest} to {largest:,} Mpc/h, not {box_size!r}.")
    if not isinstance(volume, str) or not volume.replace("_", "").isalnum():
        raise UsageError(f"volume must be a folder name such as 'L50n512', not {volume!r}.")

    if (needed := _LEAST_BYTES * int(particles) ** 3) > machine_memory():
        raise ResourceError(
            f"A box of {particles}^3 particles needs more than {byte_size(needed)} of memory, but "
            f"this process may use {byte_size(machine_memory())}. Ask for fewer particles."
        )

    wanted = frozenset(["Coordinates", WIND_MARKER, *TRACER_FIELDS, *named])
    layout = ArchiveLayout(Path(root), volume)
    outputs = sorted({int(number) for number in numbers})
    request = ArchiveOptions(layout, frozenset(chosen), outputs, pieces, twins, tracers, wanted)
    if request.products & _COMPUTED:
        from camels_lake.synthetic.writers import (
            spectra_and_maps,  # which brings in the whole package
        )

        sets = spectra_and_maps.mappable_sets(parameters, outputs) if "cmd" in chosen else []
    layout.mark_as_synthetic()
    _write_tables(layout, parameters, seed)

    # Runs that differ in astrophysics alone share their halos and their twin.
    families: dict[tuple[LinearCosmology, int], dict[str, dict[str, float]]] = defaultdict(dict)
    for run, values in parameters.items():
        families[LinearCosmology.from_parameters(values), int(values["seed"])][run] = values
    for (cosmology, phases), family in families.items():
        lattice = Lattice(cosmology, int(particles), float(box_size) * MPC, phases)
        write_runs_sharing_halos(request, HaloModel(lattice), family)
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
            spectra_and_maps.write_spectra_and_maps(request, source, Path(scratch, "lake"), sets)


def _write_tables(layout: ArchiveLayout, runs: Iterable[str], seed: int) -> None:
    sets: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        sets[set_of_run(run)] |= {run, twin_of_run(run)}
    for name, rows in sets.items():
        write_parameter_table(layout.parameter_table_path(name), rows, seed)


def _as_list(word: str, value: Any) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return limits.LIST.listed(word, value) if several else [value]
