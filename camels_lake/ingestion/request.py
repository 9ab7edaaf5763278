"""`IngestRequest`, the checked arguments of an ingestion, and `SourceRun`, a run in its source."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from camels_lake.box.catalogs.source_columns import is_subfind_name, subfind_columns_for
from camels_lake.box.derived_fields import source_fields_for
from camels_lake.box.particles.membership import CATALOG_INPUTS
from camels_lake.errors import UsageError, check_choice
from camels_lake.execution.cluster_queues import shared_queues
from camels_lake.runtime.http import is_web_url
from camels_lake.schema.choices import as_list
from camels_lake.schema.fields import FIELD_PRESETS, LENGTH_UNITS
from camels_lake.schema.outputs import ListedOutputs, listed_outputs
from camels_lake.schema.products import SNAPSHOT
from camels_lake.schema.selector import Selector, select_products
from camels_lake.schema.trees import TREE_KINDS
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.filesystem import DISK, FileSystem
from camels_lake.sources.web.server import WebServer
from camels_lake.store.log import RunKey
from camels_lake.store.storage import Location, local_path
from camels_lake.store.stored_products import product_label


@dataclass(frozen=True)
class IngestRequest:
    """What to take from a source, and how."""

    source: Path
    selector: Selector
    products: tuple[str, ...]
    fields: frozenset[str] | None  # the particle fields to ingest; None for all
    parameter_tables: tuple[Path, ...]  # the user's own, which are preferred to the source's
    filesystem: FileSystem  # where the source lies
    # If given, these replace `fields`: stored names such as "PartType0/Masses" or "Group/GroupPos",
    # or "PartType0/" for a whole table. With none, only the header is ingested.
    columns: frozenset[str] | None = None
    catalog_columns: frozenset[str] | None = None  # the Subfind columns to ingest; None for all
    length_unit: str | None = None  # for headers that state none
    restore: bool = True  # if False, dropped data whose source is unchanged counts as done
    transient: bool = False  # the snapshots are fetched only on demand, so they may be freed again
    trust_file_names: bool = False  # fetch no remote header where a file's name gives its output
    min_file_age: float = 0.0  # files written to within this many seconds are left for later

    def columns_of(self, product: str) -> frozenset[str] | None:
        """Return the columns that are named for a product, or None to go by `fields`."""
        if self.columns is None and product == "subfind":
            return self.catalog_columns
        return self.columns

    def takes_some_columns(self, product: str) -> bool:
        """Return whether a product is a snapshot or a Subfind catalog that is not wanted whole."""
        if product == SNAPSHOT and self.fields is not None:
            return True
        return product in (SNAPSHOT, "subfind") and self.columns_of(product) is not None


@dataclass(frozen=True)
class SourceRun:
    """One run in a source: its names, and its folders in the trees of the various products."""

    suite: str
    volume: str
    name: str
    set: str
    folders: tuple[Path, ...]
    # The product and its files, if the source is one file whose name is not one of the release's.
    named_file: tuple[str, FileSet] | None = None
    renumbered: bool = False  # whether its outputs get the release's numbers, and not their files'
    # All the sets of its suite and volume that were selected, however the work is divided later.
    selected_sets: frozenset[str] = frozenset()
    file_of_set: str | None = None  # the source's name, if it is one file of a whole set's folder

    def in_source(self, folder: SourceFolder) -> SourceFolder:
        """Return one of the run's folders, without the other files if one of a set's was named."""
        return folder.only(lambda name: name == self.file_of_set) if self.file_of_set else folder

    @property
    def outputs(self) -> ListedOutputs | None:
        """The outputs that the run's set has, or None if it keeps its files' numbers."""
        return listed_outputs(self.suite, self.volume, [self.set]) if self.renumbered else None

    @property
    def common_outputs(self) -> ListedOutputs | None:
        """The outputs that all the selected sets have, among which `z=` picks; or else None."""
        sets = self.selected_sets | {self.set}
        return listed_outputs(self.suite, self.volume, sets) if self.renumbered else None

    @property
    def key(self) -> RunKey:
        """The suite, volume and name, which identify the run in a lake."""
        return self.suite, self.volume, self.name

    def label(self, snapshot: int | None = None, product: str | None = None) -> str:
        """Return the name in reports of the run or, if a product is given, of that product."""
        return product_label(self.key, snapshot, product) if product else " ".join(self.key)


def make_request(
    source: Location,
    selector: Selector,
    *,
    products: str | Iterable[str] | None,
    fields: str | Iterable[str] | None = None,
    parameters: Location | Iterable[Location] = (),
    length_unit: str | None = None,
) -> IngestRequest:
    """Check the arguments of `ingest` that say what to take, and return them as a request.

    Particle fields restrict snapshots, and catalog fields restrict Subfind catalogs. If only the
    latter are named, `products` defaults to those catalogs.
    """
    tables = [parameters] if isinstance(parameters, str | os.PathLike) else parameters
    if length_unit is not None:
        check_choice("length_unit", length_unit, LENGTH_UNITS)
    server = WebServer(str(source), shared_queues) if is_web_url(source) else None
    names = _resolve_fields(fields)
    catalog_names = set(filter(is_subfind_name, names or ()))
    if names and catalog_names:
        names = names - catalog_names or None
        if names is None and products is None:
            products = "subfind"
    chosen_products = select_products(products)
    catalog_columns = subfind_columns_for(catalog_names)
    if SNAPSHOT in chosen_products:
        catalog_columns |= CATALOG_INPUTS
    for product in TREE_KINDS.keys() & chosen_products:  # Trees are checked against their catalogs.
        compared = TREE_KINDS[product].check_fields.values()
        catalog_columns |= subfind_columns_for(filter(is_subfind_name, compared))
    return IngestRequest(
        source=server.root if server else _source_path(source),
        selector=selector,
        products=chosen_products,
        fields=names,
        catalog_columns=catalog_columns if catalog_names else None,
        parameter_tables=tuple(map(_source_path, tables)),
        filesystem=server or DISK,
        length_unit=length_unit,
    )


def _source_path(location: Location) -> Path:
    """Return the absolute path of a source or table on disk, without any "..".

    Symbolic links are not resolved, since the names along the path say which run this is. A URL, or
    anything else that is not a path, raises `UsageError`.
    """
    if not isinstance(location, str | os.PathLike) or "://" in os.fspath(location):
        raise UsageError(
            "A source is a path, or a URL with http:// or https://; a table is a path."
        )
    path = Path()
    for part in local_path(location).parts:
        if part != "..":
            path /= part
        elif path.is_symlink():  # ".." after a link leads to the parent of the link's target
            path = path.resolve().parent
        else:
            path = path.parent
    return path


def _resolve_fields(fields: str | Iterable[str] | None) -> frozenset[str] | None:
    """Return the source fields that `fields=` needs, expanding presets, derived fields and maps.

    None, which means all fields, is returned unchanged.
    """
    if fields is None:
        return None
    names = as_list("fields", fields, str, "a name")
    names = [field for name in names for field in FIELD_PRESETS.get(name, [name])]
    return frozenset(source_fields_for(names))
