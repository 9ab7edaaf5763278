"""The table of functions that find, probe and read each product other than the snapshot."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from camels_lake.ingestion import published_spectra
from camels_lake.ingestion.tree_layout import read_forest
from camels_lake.schema.header import TableHeader
from camels_lake.schema.products import SNAPSHOT
from camels_lake.schema.twins import RunKey
from camels_lake.sources.files import FileSet
from camels_lake.sources.products import (
    cmd,
    consistent_trees,
    rockstar_outputs,
    sfr,
    subfind,
    sublink,
)
from camels_lake.sources.products.snapshot import find_snapshots
from camels_lake.sources.reader_output import TableSet


class ProductReader(NamedTuple):
    """The three functions that ingestion needs for one product."""

    find: Callable[
        [Path, RunKey], list[FileSet]
    ]  # Takes one folder of a run and the run's key, and returns a set of files for each output.
    probe: Callable[[FileSet], TableHeader]  # reads only the header
    read: Callable[[FileSet], TableSet]


READERS = {
    "pk": ProductReader(
        published_spectra.find_spectra,
        published_spectra.probe_spectra,
        published_spectra.read_spectra,
    ),
    "cmd": ProductReader(cmd.find_maps, cmd.probe_maps, cmd.read_maps),
    "sfr": ProductReader(sfr.find_logs, sfr.probe_log, sfr.read_log),
    "rockstar": ProductReader(
        rockstar_outputs.find_outputs, rockstar_outputs.probe_output, rockstar_outputs.read_output
    ),
    "subfind": ProductReader(subfind.find_catalogs, subfind.probe_catalog, subfind.read_catalog),
    **{
        product: ProductReader(
            partial(sublink.find_trees, product),
            sublink.probe_trees,
            partial(read_forest, sublink.read_trees),
        )
        for product in ("sublink", "sublink_gal")
    },
    "consistent_trees": ProductReader(
        consistent_trees.find_trees,
        consistent_trees.probe_trees,
        partial(read_forest, consistent_trees.read_trees),
    ),
}


def find_product_files(product: str, folder: Path, run: RunKey) -> list[FileSet]:
    """Return the sets of files of any product, the snapshot included, in one folder of a run."""
    return find_snapshots(folder) if product == SNAPSHOT else READERS[product].find(folder, run)
