"""Read SubLink's merger trees: `tree_extended.hdf5` or `tree.hdf5`, whole or in numbered pieces."""

import itertools
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.header import Attributes, TableHeader
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.trees import NO_NODE
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.formats.hdf5 import (
    HDF5Dataset,
    HDF5File,
    has_hdf5_object,
    list_objects,
    open_dataset,
    open_hdf5,
    read_attributes,
)
from camels_lake.sources.formats.hdf5_filters import read_rows
from camels_lake.sources.formats.hdf5_retries import fetching_between_attempts
from camels_lake.sources.formats.hdf5_segments import read_dataset
from camels_lake.sources.reader_output import (
    LazyField,
    SourceForest,
    TableFields,
    concatenate_lazily,
    links_to_rows,
)

_FILE_NAME = re.compile(r"(?P<stem>tree(_extended)?)(\.(?P<piece>\d+))?\.hdf5")
_RECORD_DATASET = "Tree"
_REQUIRED_FIELDS = "SubhaloID", "DescendantID", "FirstProgenitorID", "SnapNum", "SubfindID"
_PRODUCT_OF_FOLDER = {PRODUCTS[name].folder: name for name in ("sublink", "sublink_gal")}


def find_trees(product: str, folder: SourceFolder, run: object) -> list[FileSet]:
    """Return a list of one file set: the trees' best form, with the others as its alternatives.

    Extended trees are preferred to plain ones, and then whole files to pieces. `sublink` and
    `sublink_gal` use the same file names, so the nearest folder that is named for one of them
    decides, and the default is `sublink`. The result is empty if that is not `product`, or if there
    are no trees.
    """
    parts = reversed((*folder.filesystem.real_path(folder.path).parts, *folder.path.parts))
    named_products = (_PRODUCT_OF_FOLDER[part] for part in parts if part in _PRODUCT_OF_FOLDER)
    if next(named_products, "sublink") != product:
        return []
    forms: dict[tuple[str, bool], dict[int, Path]] = defaultdict(dict)
    for name in folder.entries:
        if match := _FILE_NAME.fullmatch(name):
            forms[match["stem"], not match["piece"]][int(match["piece"] or 0)] = folder.path / name
    if not forms:
        return []
    best, *alternatives = (  # Extended trees sort before plain ones, and whole files before pieces.
        folder.file_set(pieces.values(), stem=stem, pieces=tuple(pieces))
        for (stem, _), pieces in sorted(forms.items(), reverse=True)
    )
    return [replace(best, alternatives=tuple(alternatives))]


def recognise_trees(folder: SourceFolder, name: str) -> FileSet | None:
    """Return the file set of a file of any name if it holds SubLink's trees, or else None."""
    path = folder.path / name
    for stem, dataset in (("tree_extended", "SubhaloID"), ("tree", _RECORD_DATASET)):
        if has_hdf5_object(path, folder.filesystem, dataset):
            return folder.file_set([path], stem=stem)
    return None


def _is_in_pieces(files: FileSet) -> bool:
    """Return whether the trees are in numbered files, such as `tree.0.hdf5`."""
    match = _FILE_NAME.fullmatch(files.paths[0].name)
    return bool(match and match["piece"])


def _missing_piece_error(files: FileSet, evidence: str) -> SourceError:
    """Return the error that names the first missing piece, and the `evidence` that it exists."""
    absent = next(n for n in itertools.count() if n not in files.pieces)
    return UnfinishedError(
        f"{files.paths[0].parent} is incomplete: {evidence}, but there is no "
        f"{files.stem}.{absent}.hdf5. Restore the missing pieces and run again."
    )


@fetching_between_attempts
def probe_trees(files: FileSet) -> TableHeader:
    """Check that no piece is missing and that the first one opens. Return an empty header."""
    if _is_in_pieces(files):
        # The plain trees come in as many pieces as the extended ones.
        for form in (files, *files.alternatives):
            if len(files.pieces) <= max(form.pieces):
                raise _missing_piece_error(files, f"it has {form.paths[-1].name}")
    with open_hdf5(files.paths[0], files.filesystem):
        return TableHeader()


def read_trees(files: FileSet) -> SourceForest:
    """Read the links of SubLink's trees as row numbers, and return them with lazy fields.

    Raises `SourceError` if the pieces differ in their fields, or link to a node that none of them
    has.
    """
    path, header = files.paths[0], probe_trees(files)
    attributes: dict[str, Attributes] = {}
    pieces = [_describe_piece(path, attributes) for path in files.paths]
    non_empty = [piece for piece in pieces if piece["SubhaloID"].shape[0]] or pieces[:1]
    layouts = [
        {name: (field.dtype, field.shape[1:]) for name, field in piece.items()}
        for piece in non_empty
    ]
    if any(layout != layouts[0] for layout in layouts):
        raise SourceError(f"{path}: the pieces of these trees differ in their fields.")
    fields: TableFields = {
        name: concatenate_lazily([piece[name] for piece in non_empty]) for name in non_empty[0]
    }
    node_ids, descendant_ids, progenitor_ids, snapshots, subfind_ids = (
        np.asarray(fields[name], np.int64) for name in _REQUIRED_FIELDS
    )
    descendant, progenitor = links_to_rows(
        path, "SubhaloID", node_ids, descendant_ids, progenitor_ids
    )
    # A single file may be a branch cut from its tree, but pieces together contain whole trees.
    if _is_in_pieces(files):
        for links, rows in ((descendant_ids, descendant), (progenitor_ids, progenitor)):
            dangling = links[(links != NO_NODE) & (rows == NO_NODE)]
            if len(dangling):
                evidence = f"its pieces link to SubhaloID {dangling[0]}, which none of them has"
                raise _missing_piece_error(files, evidence)
    attributes_to_keep = {name: values for name, values in attributes.items() if values}
    is_extended = files.stem != "tree"
    return SourceForest(
        path,
        header,
        attributes_to_keep,
        fields,
        snapshots,
        subfind_ids,
        descendant,
        progenitor,
        is_extended,
    )


def _describe_piece(path: Path, attributes: dict[str, Attributes]) -> dict[str, LazyField]:
    """Check one tree file and return its lazy fields. Its attributes are added to `attributes`."""
    fields = {}
    with open_hdf5(path) as file:
        attributes.setdefault("/", read_attributes(file))
        for name, is_group in list_objects(path, file).items():
            node = file[name] if is_group else _open_tree_dataset(path, file, name)
            attributes.setdefault(name, read_attributes(node))
            if is_group:
                continue
            for member in node.dtype.names or [None]:
                dtype = (node.dtype[member] if member else node.dtype).newbyteorder("=")
                load = partial(_load_field, path, name, member)
                fields[member or name] = LazyField(node.shape, dtype, load)
    if absent := [name for name in _REQUIRED_FIELDS if name not in fields]:
        raise SourceError(f"{path} is not a SubLink tree: it has no {listing(absent)}.")
    rows = fields["SubhaloID"].shape[0]
    for name, field in fields.items():
        if field.shape[0] != rows:
            raise SourceError(
                f"{path} has {rows:,} rows of SubhaloID, but {field.shape[0]:,} of {name}."
            )
        if name in _REQUIRED_FIELDS and (field.dtype.kind != "i" or len(field.shape) > 1):
            raise SourceError(f"{path}: {name} is not one signed whole number for each row.")
    return fields


def _open_tree_dataset(path: Path, file: HDF5File, name: str) -> HDF5Dataset:
    """Open a dataset of a tree file. Only the dataset `Tree` may consist of records."""
    return open_dataset(path, file, name, records=name == _RECORD_DATASET)


def _load_field(path: Path, name: str, member: str | None) -> np.ndarray:
    """Read the dataset `name` of a tree file, or only one `member` of its records."""
    with open_hdf5(path) as file:
        dataset = _open_tree_dataset(path, file, name)
        if member:
            return read_rows(path, dataset, 0, len(dataset), member)
        return read_dataset(path, dataset)
