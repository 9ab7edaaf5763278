"""The files of runs that share their halos, made output by output."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from camels_lake.synthetic.catalog import Catalog, hydro_catalog, nbody_catalog
from camels_lake.synthetic.epoch import Epoch, output_time
from camels_lake.synthetic.galaxies import Galaxies
from camels_lake.synthetic.halos import Halos
from camels_lake.synthetic.hdf5 import write_hydro, write_twin
from camels_lake.synthetic.hlists import write_rockstar
from camels_lake.synthetic.layout import SUITE, TWINS, Layout, twin_of
from camels_lake.synthetic.matter import Matter
from camels_lake.synthetic.membership import Membership
from camels_lake.synthetic.physics import Physics
from camels_lake.synthetic.sfr import write_sfr
from camels_lake.synthetic.snapshot import hydro_populations, nbody_population
from camels_lake.synthetic.subfind import write_subfind
from camels_lake.synthetic.sublink import write_sublink

_LINKED = frozenset(["sublink", "sublink_gal", "rockstar", "consistent_trees"])
_MEASURED = _LINKED | {"subfind"}


@dataclass(frozen=True)
class Request:
    layout: Layout
    products: frozenset[str]
    snapshots: list[int]
    pieces: int
    twins: bool
    tracers: bool
    fields: frozenset[str]


def write_family(request: Request, halos: Halos, runs: Mapping[str, Mapping[str, float]]) -> None:
    """Write every product that comes straight from the model, for runs and their twins."""
    physics = {run: Physics(halos, parameters) for run, parameters in runs.items()}
    twins = {twin_of(run) for run in runs if request.twins}
    histories: dict[tuple[str, str], dict[int, Catalog]] = defaultdict(dict)
    for number in request.snapshots if request.products & {"snapshot", *_MEASURED} else ():
        epoch = Epoch(halos, output_time(number, halos.lattice.seed))
        for run in runs:
            catalog = _write_hydro(request, run, number, Galaxies(epoch, physics[run]))
            if catalog and request.products & _LINKED:
                histories[SUITE, run][number] = catalog
        for twin in twins:
            catalog = _write_twin(request, twin, number, epoch)
            if catalog and request.products & _LINKED:
                histories[TWINS, twin][number] = catalog
        del epoch
    for (suite, run), catalogs in histories.items():
        _write_trees(request, halos, suite, run, catalogs)
    for run in runs if "sfr" in request.products else ():
        write_sfr(request.layout.folder("sfr", SUITE, run) / "extra_files/sfr.txt", physics[run])


def _write_trees(
    request: Request, halos: Halos, suite: str, run: str, catalogs: Mapping[int, Catalog]
) -> None:
    products, is_hydro = request.products, suite == SUITE
    if "sublink" in products:
        write_sublink(request.layout.folder("sublink", suite, run), catalogs, galaxies=False)
    if "sublink_gal" in products and is_hydro:
        write_sublink(request.layout.folder("sublink_gal", suite, run), catalogs, galaxies=True)
    if products & {"rockstar", "consistent_trees"}:
        folder = request.layout.folder("rockstar", suite, run)
        write_rockstar(folder, halos.lattice, catalogs, products, galaxies=is_hydro)


def _write_hydro(request: Request, run: str, number: int, galaxies: Galaxies) -> Catalog | None:
    populations = hydro_populations(galaxies, tracers=request.tracers)
    if "snapshot" in request.products:
        paths = request.layout.pieces("snapshot", SUITE, run, number, request.pieces)
        write_hydro(paths, galaxies.epoch, populations, request.fields)
    if not request.products & _MEASURED:
        return None
    catalog = hydro_catalog(galaxies, populations)
    if "subfind" in request.products:
        paths = request.layout.pieces("subfind", SUITE, run, number, request.pieces)
        write_subfind(paths, galaxies.epoch, catalog)
    return catalog


def _write_twin(request: Request, run: str, number: int, epoch: Epoch) -> Catalog | None:
    if "snapshot" in request.products:
        (path,) = request.layout.pieces("snapshot", TWINS, run, number, 1)
        write_twin(path, epoch, nbody_population(epoch), request.fields)
    if not request.products & _MEASURED:
        return None
    membership = Membership.of_nbody(epoch)
    catalog = nbody_catalog(membership)
    if "subfind" in request.products:
        paths = request.layout.pieces("subfind", TWINS, run, number, 1)
        write_subfind(paths, epoch, catalog, Matter(epoch, membership.sites).identity(0))
    return catalog
