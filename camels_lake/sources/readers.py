"""`ProductReader`, the protocol through which every product is read, and each product's reader."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from camels_lake.errors import SourceError
from camels_lake.schema.column_choice import ALL_COLUMNS, ColumnChoice
from camels_lake.schema.header import TableHeader
from camels_lake.schema.products import PRODUCTS_BY_COLUMN, SNAPSHOT
from camels_lake.schema.twins import RunKey
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.products import (
    cmd,
    cmd_arrays,
    consistent_trees,
    photometry,
    rockstar_outputs,
    sfr,
    snapshot,
    spectra,
    subfind,
    sublink,
)
from camels_lake.sources.products.tree_layout import read_forest
from camels_lake.sources.reader_output import TableSet
from camels_lake.sources.web.datasets import fetch_datasets


class ProductReader(NamedTuple):
    """The functions that ingestion needs for one product.

    Attributes
    ----------
    find
        Takes one folder of a run and the run's key, and returns a set of files for each output.
    probe
        Reads only the header of a set of files, on any file system.
    read
        Checks a set of files that `fetch_files` has yielded, and returns their fields, which
        are loaded on demand: a `SourceSnapshot` for a snapshot, and otherwise a `TableSet`. For
        the `PRODUCTS_BY_COLUMN` it also takes a `ColumnChoice`, and opens only those fields.
    recognise
        Takes a folder and the name of a file in it. Returns that file's set if its contents show
        it to be of this product, and otherwise None. The default recognises nothing.
    find_runs
        For a product whose files lie in a set's folder: takes that folder, the volume to assume,
        and a test of whether a "suite" or "set" of some name is selected. Returns the (suite,
        volume, set, name) of each run that has files there, or errors in their place.
    """

    find: Callable[[SourceFolder, RunKey], list[FileSet]]
    probe: Callable[[FileSet], TableHeader]
    read: Callable[..., Any]
    recognise: Callable[[SourceFolder, str], FileSet | None] = lambda folder, name: None
    find_runs: Callable[..., Iterable[tuple[str, str, str, str] | SourceError]] = lambda *_: ()


READERS = {
    SNAPSHOT: ProductReader(
        snapshot.find_snapshots,
        snapshot.probe_snapshot,
        snapshot.read_snapshot,
        snapshot.recognise_snapshot,
    ),
    "subfind": ProductReader(
        subfind.find_catalogs,
        subfind.probe_catalog,
        subfind.read_catalog,
        subfind.recognise_catalog,
    ),
    "rockstar": ProductReader(
        rockstar_outputs.find_outputs,
        rockstar_outputs.probe_output,
        rockstar_outputs.read_output,
        rockstar_outputs.recognise_output,
    ),
    "pk": ProductReader(spectra.find_spectra, spectra.probe_spectra, spectra.read_spectra),
    **{
        product: ProductReader(
            partial(cmd.find_arrays, product),
            cmd.probe_arrays,
            read,
            find_runs=partial(cmd.find_mapped_runs, product),
        )
        for product, read in (("cmd", cmd_arrays.read_maps), ("cmd_grids", cmd_arrays.read_grids))
    },
    **{
        product: ProductReader(
            partial(sublink.find_trees, product),
            sublink.probe_trees,
            partial(read_forest, sublink.read_trees),
            sublink.recognise_trees,
        )
        for product in ("sublink", "sublink_gal")
    },
    "consistent_trees": ProductReader(
        consistent_trees.find_trees,
        consistent_trees.probe_trees,
        partial(read_forest, consistent_trees.read_trees),
        consistent_trees.recognise_trees,
    ),
    "sfr": ProductReader(sfr.find_logs, sfr.probe_log, sfr.read_log),
    "photometry": ProductReader(
        photometry.find_photometry,
        photometry.probe_photometry,
        photometry.read_photometry,
        find_runs=photometry.find_photometry_runs,
    ),
}


# The products of which a web server can send single columns, and the datasets that those are.
REMOTE_DATASETS = {SNAPSHOT: snapshot.snapshot_datasets, "subfind": subfind.catalog_datasets}


def fetch_files(
    product: str, files: FileSet, choice: ColumnChoice, scratch: Path
) -> AbstractContextManager[FileSet]:
    """Return a context that yields a product's files, from which the chosen columns can be read.

    What is needed of remote files is first downloaded into `scratch`.
    """
    if files.is_downloaded and product in REMOTE_DATASETS and choice != ALL_COLUMNS:
        return fetch_datasets(files, REMOTE_DATASETS[product](files, choice), scratch)
    return files.on_disk(scratch)


def read_tables(product: str, files: FileSet, choice: ColumnChoice) -> TableSet:
    """Read a product other than a snapshot: the chosen fields if it can be split, or else all."""
    read = READERS[product].read
    return read(files, choice) if product in PRODUCTS_BY_COLUMN else read(files)


def recognise_file(
    folder: SourceFolder, name: str, products: Collection[str]
) -> tuple[str, FileSet]:
    """Return the product and the file set of a file whose name is not one of the release's.

    The first of `products` that recognises its contents is taken. A star-formation log is only
    columns of numbers, so it must be the one product asked for. Raises `SourceError` otherwise.
    """
    path = folder.path / name
    if list(products) == ["sfr"]:
        return "sfr", folder.file_set([path])
    for product in products:
        if files := READERS[product].recognise(folder, name):
            return product, files
    raise SourceError(
        f"{path} is not a snapshot, a halo catalog or a merger tree, or not one of the chosen "
        "products. For a star-formation log, add --products sfr. Published spectra, maps, grids "
        "and photometry are known only by their names, so rename those as in the release."
    )
