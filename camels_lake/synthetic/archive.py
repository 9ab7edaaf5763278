"""Check the options of a synthetic archive, and write all its runs in the release's layout."""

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

_MIN_BYTES_PER_SITE = 48  # The memory that each lattice site needs, whatever is written.
# These are computed from temporary snapshots, and do not come straight from the model.
_COMPUTED_PRODUCTS = frozenset(["pk", "cmd", "cmd_grids"])
_OPTIONAL_PRODUCTS = _COMPUTED_PRODUCTS | {"photometry"}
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
    """Write synthetic IllustrisTNG runs and their parameter tables in the release's layout.

    The files are written before this function returns, and can be passed to `cl.ingest`. A run's
    values depend only on its name, `particles`, `box_size` and `seed`.

    If `root` already contains a synthetic archive, the same snapshots are replaced and the others
    are kept, but a run's merger trees and Rockstar lists are replaced as a whole.

    Parameters
    ----------
    root
        The archive's top folder, which is created if need be.
    runs
        Run names as in the release, from the sets SB35, CV and 1P, such as `SB35_17`, `CV_0` or
        `1P_p3_n1`. `cl.synthetic.run_parameters` gives their parameters.
    snapshots
        Snapshot numbers, from 0 (z = 15) to 90 (z = 0). Merger trees link these snapshots.
    particles
        The number of dark-matter particles per side of the box, from 4 to 1,024.
    box_size
        The side of the box in comoving Mpc/h.
    volume
        The name of the volume's folder. It has no effect on the box size or the resolution.
    products
        Any of `snapshot`, `subfind`, `sublink`, `sublink_gal`, `rockstar`, `consistent_trees`,
        `sfr`, `photometry`, `pk`, `cmd` and `cmd_grids`. The default is all but the last four. The
        `cmd` maps show snapshot 90, and `cmd_grids` has Mgas, Mcdm and Mtot at z = 0, 0.5, 1, 1.5
        and 2. Both have one pixel per particle spacing, and are written only for sets whose `runs`
        count up from 0 without a gap.
    pieces
        The number of files of each hydro snapshot and each hydro group catalog.
    twins
        Whether to write the runs' N-body twins too.
    tracers
        Whether the hydro snapshots include tracer particles.
    fields
        The particle fields to write, besides `Coordinates`, `GFM_StellarFormationTime` and the
        tracers' IDs. The default is all fields.
    seed
        The seed of the archive, from 0. Another seed gives every run other initial phases, and the
        SB35 runs other parameters.

    Raises
    ------
    UsageError
        If an argument is invalid, or if `root` already has folders of this volume but is not a
        synthetic archive, since they may contain real data. Nothing is written then.
    ResourceError
        If a box with this many particles cannot fit in memory.

    See Also
    --------
    camels_lake.synthetic.run_parameters : The parameters of a synthetic run.

    Examples
    --------
    >>> cl.synthetic.write_archive(
    ...     "tiny", runs=["CV_0", "CV_1"], particles=8, products="snapshot", twins=False
    ... )
    >>> report = cl.ingest("tiny", "tiny_lake", progress=False)
    >>> cl.open_lake("tiny_lake").index.run.values.tolist()
    ['CV_0', 'CV_1']
    """
    parameters = {run: run_parameters(run, seed) for run in _as_list("runs", runs)}
    numbers = _as_list("snapshots", snapshots)
    field_names = ALL_FIELDS if fields is None else _as_list("fields", fields)
    product_names = _as_list(
        "products", PRODUCT_FOLDERS.keys() - _OPTIONAL_PRODUCTS if products is None else products
    )
    if not parameters or not numbers or not product_names:
        raise UsageError("A synthetic archive needs at least one run, snapshot and product.")
    for product in product_names:
        check_choice("product", product, tuple(PRODUCT_FOLDERS))
    for number in numbers:
        check_count("A snapshot number", number, 0, len(SCALE_FACTORS) - 1)
    for field in field_names:
        check_choice("field", field, ALL_FIELDS)
    limits.SYNTHETIC_SIDE.check("particles", particles)
    limits.PIECES.check("pieces", pieces)
    check_flags({"twins": twins, "tracers": tracers}, "twins tracers")
    _, largest, smallest = limits.SYNTHETIC_SIZE
    if not (is_number(box_size) and smallest <= box_size <= largest):
        raise UsageError(f"box_size is from {smallest} to {largest:,} Mpc/h, not {box_size!r}.")
    if not isinstance(volume, str) or not volume.replace("_", "").isalnum():
        raise UsageError(f"volume must be a folder name such as 'L50n512', not {volume!r}.")

    min_bytes = _MIN_BYTES_PER_SITE * int(particles) ** 3
    if min_bytes > machine_memory():
        raise ResourceError(
            f"A box of {particles}^3 particles needs more than {byte_size(min_bytes)} of memory, "
            f"but this process may use {byte_size(machine_memory())}. Ask for fewer particles."
        )

    written_fields = frozenset(["Coordinates", WIND_MARKER, *TRACER_FIELDS, *field_names])
    layout = ArchiveLayout(Path(root), volume)
    outputs = sorted({int(number) for number in numbers})
    options = ArchiveOptions(
        layout, frozenset(product_names), outputs, pieces, twins, tracers, written_fields
    )
    if options.products & _COMPUTED_PRODUCTS:
        # This is imported late, since it imports most of the package.
        from camels_lake.synthetic.writers import spectra_and_maps
    has_images = options.products & {"cmd", "cmd_grids"}
    map_sets = spectra_and_maps.mappable_sets(parameters, outputs) if has_images else []
    layout.mark_as_synthetic()
    _write_parameter_tables(layout, parameters, seed)

    # Runs that differ in astrophysics alone share their halos and their twin.
    families: dict[tuple[LinearCosmology, int], dict[str, dict[str, float]]] = defaultdict(dict)
    for run, values in parameters.items():
        families[LinearCosmology.from_parameters(values), int(values["seed"])][run] = values
    for (cosmology, phase_seed), family in families.items():
        lattice = Lattice(cosmology, int(particles), float(box_size) * MPC, phase_seed)
        write_runs_sharing_halos(options, HaloModel(lattice), family)
        del lattice  # Otherwise two full-size boxes would be in memory at once.

    if options.products & _COMPUTED_PRODUCTS:
        with TemporaryDirectory() as scratch:
            source = Path(scratch, "source")
            write_archive(
                source,
                runs=parameters,
                snapshots=outputs if options.products & {"pk", "cmd_grids"} else outputs[-1],
                particles=particles,
                box_size=box_size,
                volume=volume,
                products="snapshot",
                pieces=1,
                twins=twins,
                tracers=False,
                fields=_MAPPED_FIELDS if map_sets else "Masses",
                seed=seed,
            )
            spectra_and_maps.write_spectra_and_maps(
                layout.root,
                source,
                Path(scratch, "lake"),
                products=options.products,
                grid_side=int(particles),
                map_sets=map_sets,
                twins=twins,
            )


def _write_parameter_tables(layout: ArchiveLayout, runs: Iterable[str], seed: int) -> None:
    """Write the parameter table of each set, with rows for `runs` and for their twins."""
    sets: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        sets[set_of_run(run)] |= {run, twin_of_run(run)}
    for name, rows in sets.items():
        write_parameter_table(layout.parameter_table_path(name), rows, seed)


def _as_list(option: str, value: Any) -> list[Any]:
    """Return an option's values as a list. A string or a scalar becomes a list of one."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    return limits.LIST.listed(option, value) if is_collection else [value]
