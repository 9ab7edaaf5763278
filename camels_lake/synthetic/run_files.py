"""The files of runs that share their halos, made output by output."""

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
from camels_lake.synthetic.writers.rockstar import write_rockstar
from camels_lake.synthetic.writers.sfr import write_sfr_log
from camels_lake.synthetic.writers.snapshot import write_hydro_snapshot, write_twin_snapshot
from camels_lake.synthetic.writers.subfind import write_subfind
from camels_lake.synthetic.writers.sublink import write_sublink

_LINKED = frozenset(["sublink", "sublink_gal", "rockstar", "consistent_trees"])
_MEASURED = _LINKED | {"subfind"}


@dataclass(frozen=True)
class ArchiveOptions:
    layout: ArchiveLayout
    products: frozenset[str]
    snapshots: list[int]
    pieces: int
    twins: bool
    tracers: bool
    fields: frozenset[str]


def write_runs_sharing_halos(
    request: ArchiveOptions, halos: HaloModel, runs: Mapping[str, Mapping[str, float]]
) -> None:
    """Write every product that comes straight from the model, for runs and their twins."""
    physics = {run: Astrophysics(halos, parameters) for run, parameters in runs.items()}
    twins = {twin_of_run(run) for run in runs if request.twins}
    histories: dict[tuple[str, str], dict[int, SyntheticCatalog]] = defaultdict(dict)
    for number in request.snapshots if request.products & {"snapshot", *_MEASURED} else ():
        epoch = Epoch(halos, output_scale_factor(number, halos.lattice.seed))
        for run in runs:
            catalog = _write_hydro(request, run, number, GalaxyModel(epoch, physics[run]))
            if catalog and request.products & _LINKED:
                histories[SUITE, run][number] = catalog
        for twin in twins:
            catalog = _write_twin(request, twin, number, epoch)
            if catalog and request.products & _LINKED:
                histories[TWIN_SUITE, twin][number] = catalog
        del epoch
    for (suite, run), catalogs in histories.items():
        _write_trees(request, halos, suite, run, catalogs)
    for run in runs if "sfr" in request.products else ():
        write_sfr_log(
            request.layout.run_folder("sfr", SUITE, run) / "extra_files/sfr.txt", physics[run]
        )


def _write_trees(
    request: ArchiveOptions,
    halos: HaloModel,
    suite: str,
    run: str,
    catalogs: Mapping[int, SyntheticCatalog],
) -> None:
    products, is_hydro = request.products, suite == SUITE
    if "sublink" in products:
        write_sublink(request.layout.run_folder("sublink", suite, run), catalogs, galaxies=False)
    if "sublink_gal" in products and is_hydro:
        write_sublink(request.layout.run_folder("sublink_gal", suite, run), catalogs, galaxies=True)
    if products & {"rockstar", "consistent_trees"}:
        folder = request.layout.run_folder("rockstar", suite, run)
        write_rockstar(folder, halos.lattice, catalogs, products, galaxies=is_hydro)


def _write_hydro(
    request: ArchiveOptions, run: str, number: int, galaxies: GalaxyModel
) -> SyntheticCatalog | None:
    populations = hydro_populations(galaxies, tracers=request.tracers)
    if "snapshot" in request.products:
        paths = request.layout.prepare_piece_paths("snapshot", SUITE, run, number, request.pieces)
        write_hydro_snapshot(paths, galaxies.epoch, populations, request.fields)
    if not request.products & _MEASURED:
        return None
    catalog = hydro_catalog(galaxies, populations)
    if "subfind" in request.products:
        paths = request.layout.prepare_piece_paths("subfind", SUITE, run, number, request.pieces)
        write_subfind(paths, galaxies.epoch, catalog)
    return catalog


def _write_twin(
    request: ArchiveOptions, run: str, number: int, epoch: Epoch
) -> SyntheticCatalog | None:
    if "snapshot" in request.products:
        (path,) = request.layout.prepare_piece_paths("snapshot", TWIN_SUITE, run, number, 1)
        write_twin_snapshot(path, epoch, nbody_population(epoch), request.fields)
    if not request.products & _MEASURED:
        return None
    membership = GroupMembership.for_nbody(epoch)
    catalog = nbody_catalog(membership)
    if "subfind" in request.products:
        paths = request.layout.prepare_piece_paths("subfind", TWIN_SUITE, run, number, 1)
        write_subfind(paths, epoch, catalog, MatterParticles(epoch, membership.sites).identity(0))
    return catalog
