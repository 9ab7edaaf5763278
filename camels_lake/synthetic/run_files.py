"""Compute runs that share their halos, one output at a time, and pass them to the writers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from camels_lake.synthetic.layout import SUITE, TWIN_SUITE, ArchiveLayout, twin_of_run
from camels_lake.synthetic.model.astrophysics import Astrophysics
from camels_lake.synthetic.model.epoch import Epoch, GroupMembership, output_scale_factor
from camels_lake.synthetic.model.galaxies import GalaxyModel
from camels_lake.synthetic.model.group_catalog import SyntheticCatalog, hydro_catalog, nbody_catalog
from camels_lake.synthetic.model.halos import HaloModel
from camels_lake.synthetic.model.matter import MatterParticles
from camels_lake.synthetic.model.populations import hydro_populations, nbody_population
from camels_lake.synthetic.writers.photometry import write_photometry
from camels_lake.synthetic.writers.rockstar import write_rockstar
from camels_lake.synthetic.writers.sfr import write_sfr_log
from camels_lake.synthetic.writers.snapshot import write_hydro_snapshot, write_twin_snapshot
from camels_lake.synthetic.writers.subfind import write_subfind
from camels_lake.synthetic.writers.sublink import write_sublink

# The products that need the catalogs of all outputs, and those that need any catalog.
_TREE_PRODUCTS = frozenset(["sublink", "sublink_gal", "rockstar", "consistent_trees", "photometry"])
_CATALOG_PRODUCTS = _TREE_PRODUCTS | {"subfind"}


@dataclass(frozen=True)
class ArchiveOptions:
    """The checked options of `write_archive` that say what to write, and where."""

    layout: ArchiveLayout
    products: frozenset[str]
    snapshots: list[int]
    pieces: int
    twins: bool
    tracers: bool
    fields: frozenset[str]


def write_runs_sharing_halos(
    options: ArchiveOptions, halos: HaloModel, runs: Mapping[str, Mapping[str, float]]
) -> None:
    """Write all products except spectra and maps, for runs that differ only in astrophysics.

    `runs` maps each run's name to its parameters. Their twins are written too, if requested.
    """
    physics = {run: Astrophysics(halos, parameters) for run, parameters in runs.items()}
    twins = {twin_of_run(run) for run in runs} if options.twins else set()
    tree_catalogs: dict[tuple[str, str], dict[int, SyntheticCatalog]] = defaultdict(dict)
    if options.products & {"snapshot", *_CATALOG_PRODUCTS}:
        for number in options.snapshots:
            epoch = Epoch(halos, output_scale_factor(number, halos.lattice.seed))
            for run in runs:
                catalog = _write_hydro_output(
                    options, run, number, GalaxyModel(epoch, physics[run])
                )
                if catalog and options.products & _TREE_PRODUCTS:
                    tree_catalogs[SUITE, run][number] = catalog
            for twin in twins:
                catalog = _write_twin_output(options, twin, number, epoch)
                if catalog and options.products & _TREE_PRODUCTS:
                    tree_catalogs[TWIN_SUITE, twin][number] = catalog
            del epoch  # Free its arrays before those of the next output are made.
    for (suite, run), catalogs in tree_catalogs.items():
        _write_trees(options, halos, suite, run, catalogs)
    if "sfr" in options.products:
        for run in runs:
            folder = options.layout.run_folder("sfr", SUITE, run)
            write_sfr_log(folder / "extra_files/sfr.txt", physics[run])


def _write_trees(
    options: ArchiveOptions,
    halos: HaloModel,
    suite: str,
    run: str,
    catalogs: Mapping[int, SyntheticCatalog],
) -> None:
    """Write a run's requested merger trees and Rockstar lists, from its catalogs by snapshot.

    An N-body twin gets no `sublink_gal` trees.
    """
    products, is_hydro = options.products, suite == SUITE
    if "sublink" in products:
        write_sublink(options.layout.run_folder("sublink", suite, run), catalogs, galaxies=False)
    if "sublink_gal" in products and is_hydro:
        write_sublink(options.layout.run_folder("sublink_gal", suite, run), catalogs, galaxies=True)
    if "photometry" in products and is_hydro:
        write_photometry(options.layout.photometry_path(run), halos.lattice, catalogs)
    if products & {"rockstar", "consistent_trees"}:
        folder = options.layout.run_folder("rockstar", suite, run)
        write_rockstar(folder, halos.lattice, catalogs, products, galaxies=is_hydro)


def _write_hydro_output(
    options: ArchiveOptions, run: str, number: int, galaxies: GalaxyModel
) -> SyntheticCatalog | None:
    """Write a hydro run's snapshot and Subfind catalog at one output, as far as requested.

    Returns the catalog, or None if no requested product needs one.
    """
    populations = hydro_populations(galaxies, tracers=options.tracers)
    if "snapshot" in options.products:
        paths = options.layout.prepare_piece_paths("snapshot", SUITE, run, number, options.pieces)
        write_hydro_snapshot(paths, galaxies.epoch, populations, options.fields)
    if not options.products & _CATALOG_PRODUCTS:
        return None
    catalog = hydro_catalog(galaxies, populations)
    if "subfind" in options.products:
        paths = options.layout.prepare_piece_paths("subfind", SUITE, run, number, options.pieces)
        write_subfind(paths, galaxies.epoch, catalog)
    return catalog


def _write_twin_output(
    options: ArchiveOptions, run: str, number: int, epoch: Epoch
) -> SyntheticCatalog | None:
    """Write a twin's snapshot and Subfind catalog at one output, as far as requested.

    Returns the catalog, or None if no requested product needs one.
    """
    if "snapshot" in options.products:
        (path,) = options.layout.prepare_piece_paths("snapshot", TWIN_SUITE, run, number, 1)
        write_twin_snapshot(path, epoch, nbody_population(epoch), options.fields)
    if not options.products & _CATALOG_PRODUCTS:
        return None
    membership = GroupMembership.for_nbody(epoch)
    catalog = nbody_catalog(membership)
    if "subfind" in options.products:
        paths = options.layout.prepare_piece_paths("subfind", TWIN_SUITE, run, number, 1)
        write_subfind(
            paths, epoch, catalog, MatterParticles(epoch, membership.sites).particle_ids(0)
        )
    return catalog
