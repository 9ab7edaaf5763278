"""SubLink's trees: `tree_extended.hdf5` or `tree.hdf5`, whole or in numbered pieces."""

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
from camels_lake.sources.files import FileSet, list_folder
from camels_lake.sources.formats.hdf5 import (
    HDF5Dataset,
    HDF5File,
    list_objects,
    open_dataset,
    open_hdf5,
    read_attributes,
)
from camels_lake.sources.formats.hdf5_segments import read_dataset
from camels_lake.sources.reader_output import (
    LazyField,
    SourceForest,
    TableFields,
    concatenate_lazily,
    links_to_rows,
)

_NAME = re.compile(r"(?P<stem>tree(_extended)?)(\.(?P<piece>\d+))?\.hdf5")
_RECORDS = "Tree"
_LINKS = "SubhaloID", "DescendantID", "FirstProgenitorID", "SnapNum", "SubfindID"
_PRODUCTS = {PRODUCTS[name].folder: name for name in ("sublink", "sublink_gal")}


def find_trees(product: str, folder: Path, run: object) -> list[FileSet]:
    """The two products have the same files, so the nearest folder named for one tells which."""
    parts = reversed((*folder.resolve().parts, *folder.parts))
    if next((_PRODUCTS[part] for part in parts if part in _PRODUCTS), "sublink") != product:
        return []
    forms: dict[tuple[str, bool], dict[int, Path]] = defaultdict(dict)
    for entry in list_folder(folder):
        if match := _NAME.fullmatch(entry.name):
            forms[match["stem"], not match["piece"]][int(match["piece"] or 0)] = Path(entry)
    if not forms:
        return []
    best, *spares = (  # extended before plain, and whole before pieces
        FileSet(tuple(pieces.values()), None, stem, tuple(pieces))
        for (stem, _), pieces in sorted(forms.items(), reverse=True)
    )
    return [replace(best, alternatives=tuple(spares))]


def _is_in_pieces(files: FileSet) -> bool:
    return files.paths[0].name != f"{files.stem}.hdf5"


def _incomplete(files: FileSet, sign: str) -> SourceError:
    absent = next(n for n in itertools.count() if n not in files.pieces)
    return UnfinishedError(
        f"{files.paths[0].parent} is incomplete: {sign}, but there is no "
        f"{files.stem}.{absent}.hdf5. Restore the missing pieces and run again."
    )


def probe_trees(files: FileSet) -> TableHeader:
    # The plain trees come in as many pieces as the extended ones.
    for form in (files, *files.alternatives) if _is_in_pieces(files) else ():
        if len(files.pieces) <= max(form.pieces):
            raise _incomplete(files, f"it has {form.paths[-1].name}")
    with open_hdf5(files.paths[0]):
        return TableHeader()


def read_trees(files: FileSet) -> SourceForest:
    path, header = files.paths[0], probe_trees(files)
    attributes: dict[str, Attributes] = {}
    pieces = [_piece(path, attributes) for path in files.paths]
    filled = [piece for piece in pieces if piece[_LINKS[0]].shape[0]] or pieces[:1]
    forms = [{name: (f.dtype, f.shape[1:]) for name, f in piece.items()} for piece in filled]
    if any(form != forms[0] for form in forms):
        raise SourceError(f"{path}: the pieces of these trees differ in their fields.")
    fields: TableFields = {
        name: concatenate_lazily([piece[name] for piece in filled]) for name in filled[0]
    }
    own, descendant, progenitor, labels, ids = (np.asarray(fields[n], np.int64) for n in _LINKS)
    later, earlier = links_to_rows(path, _LINKS[0], own, descendant, progenitor)
    # One file may be a branch cut from its tree, but pieces hold whole trees between them.
    for links, rows in ((descendant, later), (progenitor, earlier)):
        if _is_in_pieces(files) and len(lost := links[(links != NO_NODE) & (rows == NO_NODE)]):
            raise _incomplete(files, f"its pieces link to SubhaloID {lost[0]}, which none holds")
    kept = {name: found for name, found in attributes.items() if found}
    is_extended = files.stem != "tree"
    return SourceForest(path, header, kept, fields, labels, ids, later, earlier, is_extended)


def _piece(path: Path, attributes: dict[str, Attributes]) -> dict[str, LazyField]:
    fields = {}
    with open_hdf5(path) as file:
        attributes.setdefault("/", read_attributes(file))
        for name, is_group in list_objects(path, file).items():
            node = file[name] if is_group else _open(path, file, name)
            attributes.setdefault(name, read_attributes(node))
            if is_group:
                continue
            for member in node.dtype.names or [None]:
                dtype = (node.dtype[member] if member else node.dtype).newbyteorder("=")
                load = partial(_load, path, name, member)
                fields[member or name] = LazyField(node.shape, dtype, load)
    if absent := [name for name in _LINKS if name not in fields]:
        raise SourceError(f"{path} is not a SubLink tree: it has no {listing(absent)}.")
    rows = fields[_LINKS[0]].shape[0]
    for name, field in fields.items():
        if field.shape[0] != rows:
            raise SourceError(
                f"{path} has {rows:,} rows of {_LINKS[0]}, but {field.shape[0]:,} of {name}."
            )
        if name in _LINKS and (field.dtype.kind != "i" or len(field.shape) > 1):
            raise SourceError(f"{path}: {name} is not one signed whole number for each row.")
    return fields


def _open(path: Path, file: HDF5File, name: str) -> HDF5Dataset:
    return open_dataset(path, file, name, records=name == _RECORDS)


def _load(path: Path, name: str, member: str | None) -> np.ndarray:
    with open_hdf5(path) as file:
        dataset = _open(path, file, name)
        return dataset.high_level.fields(member)[...] if member else read_dataset(path, dataset)
