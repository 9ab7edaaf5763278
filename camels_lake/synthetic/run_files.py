"""Compute the runs of a set, one output at a time, and pass them to the writers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from camels_lake.synthetic.codes.arepo import write_arepo_snapshot
from camels_lake.synthetic.codes.gadget import write_twin_snapshot
from camels_lake.synthetic.codes.simulation_code import OutputHeader, SimulationCode
from camels_lake.synthetic.layout import ArchiveLayout
from camels_lake.synthetic.model.astrophysics import Astrophysics, Fate
from camels_lake.synthetic.model.cosmology import MPC, LinearCosmology
from camels_lake.synthetic.model.epoch import Epoch, GroupMembership, output_scale_factor
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.group_catalog import SyntheticCatalog, hydro_catalog, nbody_catalog
from camels_lake.synthetic.model.halos import HaloModel
from camels_lake.synthetic.model.lattice import Lattice
from camels_lake.synthetic.model.matter import NBODY_FIELDS, TRACER_FIELDS, MatterParticles
from camels_lake.synthetic.model.populations import hydro_populations, nbody_population
from camels_lake.synthetic.model.zoom import PARENT_BOX_SIZE, ZoomRegion
from camels_lake.synthetic.parameters import model_parameters, table_row, twin_of_run
from camels_lake.synthetic.run_sets import SAM
from camels_lake.synthetic.writers import subfind
from camels_lake.synthetic.writers.parameter_tables import write_parameters
from camels_lake.synthetic.writers.photometry import write_photometry
from camels_lake.synthetic.writers.rockstar import write_rockstar, write_sam_rockstar
from camels_lake.synthetic.writers.sfr import write_sfr_log
from camels_lake.synthetic.writers.sublink import write_sublink

# The products that need the catalogs of all outputs, and those that need any catalog.
_WHOLE_RUN_PRODUCTS = frozenset(
    ["sublink", "sublink_gal", "rockstar", "consistent_trees", "photometry"]
)
_CATALOG_PRODUCTS = _WHOLE_RUN_PRODUCTS | {"subfind"}

_CatalogsByOutput = dict[int, SyntheticCatalog]


@dataclass(frozen=True)
class SetOptions:
    """What to write of one set, and where. The options are those of `write_archive`, checked.

    `code` gives the conventions of the hydro runs, and `box_size` is in comoving Mpc/h.
    """

    layout: ArchiveLayout
    code: SimulationCode
    runs: list[str]
    products: frozenset[str]
    snapshots: list[int]
    particles: int
    box_size: float
    pieces: int
    twins: bool
    tracers: bool | str
    winds: bool
    fields: frozenset[str]
    seed: int


def write_set(options: SetOptions) -> None:
    """Write the parameters of a set's runs, and all products that come straight from the model."""
    run_set = options.layout.run_set
    listed = {*options.runs, *map(twin_of_run, options.runs)}
    rows = {run: table_row(run_set, run, options.seed) for run in listed}
    write_parameters(options.layout, rows)

    # Runs that differ in astrophysics alone share their halos and their twin.
    families: dict[tuple[LinearCosmology, int], dict[str, dict[str, float]]] = defaultdict(dict)
    for run in options.runs:
        values = model_parameters(run_set, rows[run])
        families[LinearCosmology.from_parameters(values), int(rows[run]["seed"])][run] = values
    for (cosmology, phase_seed), family in families.items():
        lattice = Lattice(cosmology, options.particles, options.box_size * MPC, phase_seed)
        _write_runs_sharing_halos(options, HaloModel(lattice), family)
        del lattice  # Otherwise two full-size boxes would be in memory at once.


def _write_runs_sharing_halos(
    options: SetOptions, halos: HaloModel, runs: Mapping[str, Mapping[str, float]]
) -> None:
    """Write runs that differ only in astrophysics, and their twins if requested.

    `runs` maps each run's name to the model's parameters. CAMELS-SAM has only N-body runs.
    """
    layout, outputs = options.layout, options.layout.run_set.outputs
    if layout.suite == SAM:
        physics, nbody_layout, nbody_runs = {}, layout, set(runs)
    else:
        physics = {
            run: Astrophysics(halos, parameters, wind_particles=options.winds)
            for run, parameters in runs.items()
        }
        nbody_layout = layout.of_twins
        nbody_runs = {twin_of_run(run) for run in runs} if options.twins else set()
    hydro_catalogs: dict[str, _CatalogsByOutput] = defaultdict(dict)
    nbody_catalogs: dict[str, _CatalogsByOutput] = defaultdict(dict)
    keeps_catalogs = options.products & _WHOLE_RUN_PRODUCTS
    for number in options.snapshots if options.products & {"snapshot", *_CATALOG_PRODUCTS} else []:
        epoch = Epoch(halos, output_scale_factor(number, outputs[number], halos.lattice.seed))
        for run in physics:
            catalog = _write_hydro_output(options, run, number, GalaxyModel(epoch, physics[run]))
            if catalog and keeps_catalogs:
                hydro_catalogs[run][number] = catalog
        for run in nbody_runs:
            catalog = _write_nbody_output(options, run, number, epoch)
            if catalog and keeps_catalogs:
                nbody_catalogs[run][number] = catalog
        del epoch  # Free its arrays before those of the next output are made.
    for run, catalogs in hydro_catalogs.items():
        _write_whole_run(options.products, layout, run, halos.lattice, catalogs, is_hydro=True)
    for run, catalogs in nbody_catalogs.items():
        _write_whole_run(options.products, nbody_layout, run, halos.lattice, catalogs)
    if "sfr" in options.products:
        for run in physics:
            path = layout.run_folder("sfr", run) / "extra_files/sfr.txt"
            write_sfr_log(path, physics[run], outputs, options.code.sfr_columns)


def _write_whole_run(
    products: frozenset[str],
    layout: ArchiveLayout,
    run: str,
    lattice: Lattice,
    catalogs: _CatalogsByOutput,
    *,
    is_hydro: bool = False,
) -> None:
    """Write those of a run's `products` that are made from its catalogs at all outputs.

    An N-body run gets no `sublink_gal` trees and no photometry.
    """
    # SubLink counts a set's own outputs, so its numbers are not the files' where there are 34.
    numbers = list(layout.run_set.outputs)
    counted = {numbers.index(number): catalog for number, catalog in catalogs.items()}
    if "sublink" in products:
        write_sublink(layout.run_folder("sublink", run), counted, galaxies=False)
    if "sublink_gal" in products and is_hydro:
        write_sublink(layout.run_folder("sublink_gal", run), counted, galaxies=True)
    if "photometry" in products and is_hydro:
        write_photometry(layout.photometry_path(run), lattice, catalogs)
    if products & {"rockstar", "consistent_trees"}:
        folder = layout.run_folder("rockstar", run)
        if layout.suite == SAM:
            write_sam_rockstar(folder, lattice, catalogs, products)
        else:
            write_rockstar(folder, lattice, catalogs, products, galaxies=is_hydro)


def _write_hydro_output(
    options: SetOptions, run: str, number: int, galaxies: GalaxyModel
) -> SyntheticCatalog | None:
    """Write a hydro run's snapshot and Subfind catalog at one output, as far as requested.

    Returns the catalog, or None if no requested product needs one.
    """
    layout, code, header = options.layout, options.code, _output_header(options, galaxies.epoch)
    zoom = ZoomRegion(galaxies.membership) if layout.run_set.is_zoom else None
    populations = hydro_populations(galaxies, tracers=bool(options.tracers))
    if "snapshot" in options.products:
        stored = code.stored_populations(galaxies.epoch, populations)
        fields = options.fields.difference(TRACER_FIELDS)
        if options.tracers is True:
            fields |= set(TRACER_FIELDS)
        paths = layout.prepare_piece_paths("snapshot", run, number, options.pieces)
        code.write_snapshot(paths, header, zoom.embed_particles(stored) if zoom else stored, fields)
    if not options.products & _CATALOG_PRODUCTS:
        return None
    catalog = subfind.with_element_columns(
        hydro_catalog(galaxies, populations), code.catalog_elements
    )
    if options.tracers == "removed":
        catalog = subfind.with_tracers_counted(catalog)
    if zoom:
        catalog = zoom.embed_catalog(catalog)
    if "subfind" in options.products:
        paths = layout.prepare_piece_paths("subfind", run, number, options.pieces)
        subfind.write_subfind(paths, header, catalog, _member_ids(code, galaxies), is_hydro=True)
    return catalog


def _member_ids(code: SimulationCode, galaxies: GalaxyModel) -> np.ndarray | None:
    """Return the IDs that a hydro catalog lists, with all types mixed, or None if it lists none."""
    if code.baryon_ids is None:
        return None
    sites = galaxies.membership.sites
    baryons = code.baryon_ids(galaxies, sites)
    dark_matter = MatterParticles(galaxies.epoch, sites).particle_ids(0).astype(baryons.dtype)
    is_member = np.column_stack([np.ones(len(sites), bool), galaxies.fate[sites] >= Fate.HOT])
    return np.column_stack([dark_matter, baryons])[is_member]


def _write_nbody_output(
    options: SetOptions, run: str, number: int, epoch: Epoch
) -> SyntheticCatalog | None:
    """Write an N-body run's snapshot and Subfind catalog at one output, as far as requested.

    Returns the catalog, or None if no requested product needs one.
    """
    layout, header = options.layout.of_twins, _output_header(options, epoch)
    zoom = ZoomRegion(GroupMembership.for_nbody(epoch)) if layout.run_set.is_zoom else None
    pieces = options.pieces if zoom else 1
    if "snapshot" in options.products:
        paths = layout.prepare_piece_paths("snapshot", run, number, pieces)
        population, fields = nbody_population(epoch), options.fields.intersection(NBODY_FIELDS)
        if zoom:
            stored = zoom.embed_particles({1: population})
            write_arepo_snapshot(paths, header, stored, fields | {"Masses"})
        else:
            write_twin_snapshot(paths[0], header, population, fields)
    if not options.products & _CATALOG_PRODUCTS:
        return None
    membership = zoom.membership if zoom else GroupMembership.for_nbody(epoch)
    catalog = nbody_catalog(membership)
    if layout.run_set.is_first_generation:
        catalog = subfind.with_zero_baryon_columns(catalog)
    if "subfind" in options.products:
        ids = MatterParticles(epoch, membership.sites).particle_ids(0)
        if zoom and catalog.groups:
            ids = zoom.with_coarse_ids(ids, catalog.groups["GroupLen"])
            catalog = zoom.embed_catalog(catalog)
        paths = layout.prepare_piece_paths("subfind", run, number, pieces)
        subfind.write_subfind(paths, header, catalog, ids, is_hydro=False)
    return catalog


def _output_header(options: SetOptions, epoch: Epoch) -> OutputHeader:
    """Return what the headers state of an output. The box of a zoom is its parent's."""
    header = OutputHeader.of(epoch)
    return replace(header, box_size=PARENT_BOX_SIZE) if options.layout.run_set.is_zoom else header
