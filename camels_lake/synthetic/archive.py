"""Check the options of a synthetic archive, and write all its runs in the release's layout."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from camels_lake import limits
from camels_lake.errors import (
    ResourceError,
    UsageError,
    byte_size,
    check_choice,
    check_count,
    check_flags,
    is_number,
    listing,
    refusing_unknown_options,
)
from camels_lake.runtime.memory import machine_memory
from camels_lake.synthetic.codes.arepo import AREPO, SINGLE_PRECISION_AREPO
from camels_lake.synthetic.codes.gizmo import GIZMO
from camels_lake.synthetic.codes.mp_gadget import MP_GADGET
from camels_lake.synthetic.codes.swift import SWIFT
from camels_lake.synthetic.layout import PRODUCT_FOLDERS, ArchiveLayout, mark_as_synthetic
from camels_lake.synthetic.model.cosmology import MPC
from camels_lake.synthetic.model.zoom import PARENT_BOX_SIZE
from camels_lake.synthetic.parameters import table_row
from camels_lake.synthetic.run_files import SetOptions, write_set
from camels_lake.synthetic.run_sets import (
    ASTRID,
    EAGLE,
    SAM,
    SIMBA,
    SUITES,
    TNG,
    RunSet,
    find_run_set,
)

_MIN_BYTES_PER_SITE = 48  # The memory that each lattice site needs, whatever is written.
_CODES = {SIMBA: GIZMO, ASTRID: MP_GADGET, EAGLE: SWIFT}
_ROCKSTAR_PRODUCTS = ("rockstar", "consistent_trees")
_CMD_PRODUCTS = frozenset(["cmd", "cmd_grids"])
# These are computed from temporary snapshots, and do not come straight from the model.
_COMPUTED_PRODUCTS = _CMD_PRODUCTS | {"pk"}
_OPTIONAL_PRODUCTS = _COMPUTED_PRODUCTS | {"photometry"}


@refusing_unknown_options
def write_archive(
    root: str | os.PathLike[str],
    *,
    suite: str = TNG,
    runs: str | Iterable[str] = ("CV_0",),
    snapshots: int | Iterable[int] | None = None,
    particles: int = 32,
    box_size: float | None = None,
    volume: str | None = None,
    products: str | Iterable[str] | None = None,
    pieces: int = 4,
    twins: bool = True,
    tracers: bool | Literal["removed"] = True,
    winds: bool = True,
    fields: str | Iterable[str] | None = None,
    seed: int = 0,
) -> None:
    """Write synthetic runs of one suite and their parameter tables in the release's layout.

    The files are written before this function returns, and can be passed to `cl.ingest`. A run's
    physical values depend only on its parameters, `particles`, `box_size`, `winds` and `seed`. Each
    suite stores them with the names, units and oddities of its own simulation code.

    If `root` already contains a synthetic archive, the same snapshots are replaced and the others
    are kept, but a run's merger trees, Rockstar lists and photometry are replaced as a whole.

    Parameters
    ----------
    root
        The archive's top folder, which is created if need be.
    suite
        IllustrisTNG, SIMBA, Astrid or Swift-EAGLE, or CAMELS-SAM for its Rockstar files alone.
    runs
        Run names as in the release, such as `SB35_17`, `CV_0`, `1P_p3_n1` or the zoom `GZ28_0`.
        IllustrisTNG's CV and 1P are those of L50n512. `cl.synthetic.run_parameters` gives the
        runs' parameters.
    snapshots
        Snapshot numbers, which merger trees link. The default is the last, at z = 0. The sets of
        L50n512 and SB28 have 0 to 90, and CAMELS-SAM 0 to 99. The other sets of L25n256 have 14,
        18, 24, 28 and the even numbers from 32 to 90. The synthetic zooms have only 44, 61, 73, 81
        and 90.
    particles
        The number of dark-matter particles per side of the box, from 4 to 1,024.
    box_size
        The side of the box in comoving Mpc/h, by default that of the set in the release. For a zoom
        it is the side of the high-resolution region, by default 25, in a parent box of 200.
    volume
        The name of the volume's folder, by default the set's own in the release. It has no effect
        on the box size or the resolution.
    products
        Any of `snapshot`, `subfind`, `sublink`, `sublink_gal`, `rockstar`, `consistent_trees`,
        `sfr`, `photometry`, `pk`, `cmd` and `cmd_grids`. The default is all that the release has
        for the set, except the last four. Only subhalos with over 10 stars have `photometry`, which
        needs `particles` of about 16 or more. The `cmd` maps show z = 0. `cmd_grids` has Mgas, Mcdm
        and Mtot at those of z = 0, 0.5, 1, 1.5 and 2 whose nearest output is among `snapshots`.
        Both have one pixel per particle spacing, need snapshot 90, and are written only for sets
        whose `runs` count up from 0 without a gap.
    pieces
        The number of files of each hydro snapshot and group catalog of L50n512 or of a zoom. The
        sets of L25n256 have one.
    twins
        Whether to write the runs' N-body twins too.
    tracers
        Whether the hydro snapshots of L50n512 and of the zooms include tracer particles. With
        `"removed"`, their headers and catalogs count tracers that the snapshots do not hold.
    winds
        Whether IllustrisTNG has wind particles. Without them, it has the same gas as other suites.
    fields
        The particle fields to write, under the names that the suite's files give them. The default
        is all. Positions are always written, and so are IllustrisTNG's `GFM_StellarFormationTime`
        and tracer IDs, and the masses of the other suites.
    seed
        The seed of the archive, from 0. Another seed gives every run other initial phases, and the
        runs of sampled sets such as SB35 other parameters.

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
    check_choice("suite", suite, SUITES)
    runs_by_set: dict[str, list[str]] = defaultdict(list)
    for run in _as_list("runs", runs):
        runs_by_set[find_run_set(suite, run).name].append(run)
    numbers = None if snapshots is None else _as_list("snapshots", snapshots)
    product_names = None if products is None else _as_list("products", products)
    if [] in (list(runs_by_set), numbers, product_names):
        raise UsageError("A synthetic archive needs at least one run, snapshot and product.")
    field_names = None if fields is None else _as_list("fields", fields)
    sets = [
        plan_set(
            Path(root),
            find_run_set(suite, names[0]),
            names,
            snapshots=numbers,
            particles=particles,
            box_size=box_size,
            volume=volume,
            products=product_names,
            pieces=pieces,
            twins=twins,
            tracers=tracers,
            winds=winds,
            fields=field_names,
            seed=seed,
        )
        for names in runs_by_set.values()
    ]
    is_mapped = any(each.products & _CMD_PRODUCTS for each in sets)
    if _CMD_PRODUCTS.intersection(product_names or ()) and not is_mapped:
        raise UsageError(
            "CMD's maps and grids need snapshot 90, and a set whose runs count up from 0 without "
            "a gap, such as CV_0 and CV_1."
        )
    mark_as_synthetic(Path(root), (path for each in sets for path in each.layout.written_folders()))
    for options in sets:
        write_planned_set(options)


def plan_set(
    root: Path,
    run_set: RunSet,
    runs: Sequence[str],
    *,
    particles: int,
    seed: int,
    snapshots: Sequence[int] | None = None,
    box_size: float | None = None,
    volume: str | None = None,
    products: Sequence[str] | None = None,
    pieces: int = 4,
    twins: bool = True,
    tracers: bool | str = True,
    winds: bool = True,
    fields: Sequence[str] | None = None,
) -> SetOptions:
    """Check the options of `write_archive` for the runs of one set, and fill in the set's defaults.

    Nothing is written. Raises `UsageError` or `ResourceError` as `write_archive` does.
    """
    for run in runs:
        table_row(run_set, run, seed)
    limits.PIECES.check("pieces", pieces)
    check_flags({"twins": twins, "winds": winds}, "twins winds")
    if isinstance(tracers, str):
        check_choice("value of tracers", tracers, ["removed"])
    else:
        check_flags({"tracers": tracers}, "tracers")
        tracers = bool(tracers)
    box_size = run_set.box_size if box_size is None else box_size
    _check_box(run_set, particles, box_size)
    volume = run_set.volume if volume is None else volume
    if not isinstance(volume, str) or not volume.replace("_", "").isalnum():
        raise UsageError(f"volume must be a folder name such as 'L50n512', not {volume!r}.")
    is_old = run_set.is_first_generation
    code = _CODES.get(run_set.suite, SINGLE_PRECISION_AREPO if is_old else AREPO)
    known_fields = AREPO.field_names if run_set.suite == TNG else code.field_names
    for field in fields or ():
        check_choice("field", field, known_fields)
    outputs = _checked_outputs(run_set, snapshots)
    return SetOptions(
        ArchiveLayout(root, run_set, volume),
        code,
        list(dict.fromkeys(runs)),
        _checked_products(run_set, runs, outputs, products),
        outputs,
        int(particles),
        float(box_size),
        pieces=1 if is_old else pieces,
        twins=twins,
        tracers=False if is_old else tracers,
        winds=bool(winds) and run_set.suite == TNG,
        fields=frozenset([*code.required_fields, *(known_fields if fields is None else fields)]),
        seed=seed,
    )


def write_planned_set(options: SetOptions) -> None:
    """Write all that `plan_set` has planned for one set."""
    write_set(options)
    if computed := options.products & _COMPUTED_PRODUCTS:
        # This is imported late, since it imports most of the package.
        from camels_lake.synthetic.spectra_and_maps import write_spectra_and_maps

        write_spectra_and_maps(replace(options, products=computed))


def _check_box(run_set: RunSet, particles: int, box_size: float) -> None:
    """Raise `UsageError` for an invalid box, or `ResourceError` if it cannot fit in memory."""
    limits.SYNTHETIC_SIDE.check("particles", particles)
    smallest = limits.SYNTHETIC_SIZE.least
    largest = round(PARENT_BOX_SIZE / MPC / 2) if run_set.is_zoom else limits.SYNTHETIC_SIZE.most
    if not (is_number(box_size) and smallest <= box_size <= largest):
        raise UsageError(f"box_size is from {smallest} to {largest:,} Mpc/h, not {box_size!r}.")
    min_bytes = _MIN_BYTES_PER_SITE * int(particles) ** 3
    if min_bytes > machine_memory():
        raise ResourceError(
            f"A box of {particles}^3 particles needs more than {byte_size(min_bytes)} of memory, "
            f"but this process may use {byte_size(machine_memory())}. Ask for fewer particles."
        )


def _checked_outputs(run_set: RunSet, snapshots: Sequence[int] | None) -> list[int]:
    """Return the snapshot numbers in order, or raise `UsageError` if the set lacks one."""
    last = max(run_set.outputs)
    for number in snapshots or ():
        check_count("A snapshot number", number, 0, last)
        if number not in run_set.outputs:
            raise UsageError(
                f"The set {run_set.name} of {run_set.suite} has no snapshot {number}. Choose from "
                f"{', '.join(map(str, run_set.outputs))}."
            )
    return sorted({int(number) for number in snapshots or [last]})


def _checked_products(
    run_set: RunSet, runs: Sequence[str], outputs: Sequence[int], products: Sequence[str] | None
) -> frozenset[str]:
    """Return the products to write, or raise `UsageError` if the release lacks one for the set.

    An array of maps or grids does not name its runs, so CMD's products are left out unless the runs
    count up from 0 without a gap. They also need the last output.
    """
    available = released_products(run_set)
    if products is None:
        return frozenset(available) - _OPTIONAL_PRODUCTS
    for product in products:
        check_choice("product", product, tuple(PRODUCT_FOLDERS))
        if product not in available:
            raise UsageError(
                f"The set {run_set.name} of {run_set.suite} has no product {product!r}. Choose "
                f"from {listing(available, len(available))}."
            )
    is_gapless = set(runs) == {f"{run_set.name}_{number}" for number in range(len(set(runs)))}
    can_be_mapped = is_gapless and max(run_set.outputs) in outputs
    return frozenset(products) if can_be_mapped else frozenset(products) - _CMD_PRODUCTS


def released_products(run_set: RunSet) -> tuple[str, ...]:
    """Return the products that the release has for a set."""
    if run_set.suite == SAM:
        return _ROCKSTAR_PRODUCTS
    if run_set.is_zoom:
        return "snapshot", "subfind"
    lacking = (*_ROCKSTAR_PRODUCTS, "sfr") if run_set.suite == EAGLE else ()
    return tuple(product for product in PRODUCT_FOLDERS if product not in lacking)


def _as_list(option: str, value: Any) -> list[Any]:
    """Return an option's values as a list. A string or a scalar becomes a list of one."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    return limits.LIST.listed(option, value) if is_collection else [value]
