"""Finding and probing a run's files on a web server, with as few requests as possible.

The readers can only search folders on disk, so they are shown a temporary folder with an empty file
for each name that an index page lists.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py

from camels_lake.errors import SourceError
from camels_lake.ingestion.readers import READERS, find_product_files
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.header import TableHeader
from camels_lake.schema.outputs import SCALE_FACTORS, nearest_output
from camels_lake.schema.products import PER_OUTPUT_PRODUCTS, PRODUCTS, SNAPSHOT
from camels_lake.schema.selector import Selector
from camels_lake.schema.suites import is_release_volume
from camels_lake.sources.files import FileSet
from camels_lake.sources.formats.gadget_header import read_snapshot_header
from camels_lake.sources.formats.hdf5 import open_hdf5
from camels_lake.sources.products.cmd import find_maps
from camels_lake.sources.products.subfind import read_catalog_header
from camels_lake.sources.web.downloads import RemoteFileSet, local_copy_path, report_remote_paths
from camels_lake.sources.web.server import RemoteFileReader, RemoteSource

# Before the release was renumbered its outputs ran from 0 to 33, so such a number is ambiguous.
_LAST_OLD_NUMBER = 33
_HEADER_BYTES = 128 << 10  # enough of a text file to include its header
_PIECES_FOLDER = re.compile(r"(snapdir|groups)_(\d+)")
_TIMED_NAME = re.compile(r"hlist_(?P<a>\d+\.\d+)\.list.*|Pk_\w+_z=(?P<z>\d+\.\d+)\.txt.*")


def remote_candidates(run: SourceRun, product: str, request: IngestRequest) -> list[FileSet]:
    """Return the remote file sets of one product of a run, judging by the server's index pages.

    Files whose names show that their output is not selected are left out. No further folder is
    listed once every selected output is found.
    """
    assert request.remote is not None
    if product == "cmd":
        folders = _product_folders(run, product)
        return [files for folder in folders for files in find_maps(folder, run.key, request.remote)]
    selected, visited = _selected_outputs(run, product, request.selector), set[str]()
    candidates: list[FileSet] = []

    def has_all_selected() -> bool:
        """Return whether the candidates' names already account for every selected output."""
        unambiguous = {f.number for f in candidates if (f.number or 0) > _LAST_OLD_NUMBER}
        from_names = set(map(_output_from_name, candidates))
        return selected is not None and selected <= unambiguous | from_names

    def is_likely(name: str) -> bool:
        """Return False for a folder such as `snapdir_044` whose number was not selected."""
        numbered = _PIECES_FOLDER.fullmatch(name)
        return selected is None or not numbered or int(numbered[2]) in selected

    for folder in _product_folders(run, product):
        for name_filter in (is_likely, lambda name: True):
            if not has_all_selected():
                candidates += _find_in_folder(
                    request.remote, folder, run, product, name_filter, visited
                )
    if selected is None:
        return candidates
    return [files for files in candidates if _output_from_name(files) in (None, *selected)]


def _selected_outputs(run: SourceRun, product: str, selector: Selector) -> set[int] | None:
    """Return the snapshot numbers that a selector can mean, or None if it depends on the files."""
    if product not in PER_OUTPUT_PRODUCTS or not is_release_volume(run.volume):
        return None
    if selector.steps_through_outputs:
        return None
    return set(selector.match_outputs(run.volume, dict(enumerate(SCALE_FACTORS))))


def _product_folders(run: SourceRun, product: str) -> list[Path]:
    """Return those of a run's folders that may contain a product, the product's own tree first.

    Its own tree comes first because the release corrected its catalogs there.
    """
    own_tree, trees = PRODUCTS[product].folder, {other.folder for other in PRODUCTS.values()}
    other_trees = trees - {own_tree}
    if product == "subfind":  # these catalogs also lie beside the snapshots
        other_trees.discard("Sims")
    folders = (f for f in run.folders if own_tree in f.parts or other_trees.isdisjoint(f.parts))
    return sorted(folders, key=lambda folder: own_tree not in folder.parts)


def _find_in_folder(
    remote: RemoteSource,
    folder: Path,
    run: SourceRun,
    product: str,
    name_filter: Callable[[str], bool],
    visited: set[str],
) -> list[FileSet]:
    """Return the sets of files of a product in one remote folder and its product subfolders.

    Only entries that pass `name_filter` and are not yet in `visited` are searched. They are then
    added to `visited`.
    """
    paths = []
    for name, is_folder in remote.list_folder(folder).items():
        if name in visited or not name_filter(name):
            continue
        visited.add(name)
        if not is_folder:
            paths.append(folder / name)
        elif re.fullmatch(PRODUCTS[product].marks, name):
            paths += [folder / name / inner for inner in remote.list_folder(folder / name)]
    if not paths:
        return []
    with (
        tempfile.TemporaryDirectory() as name,
        report_remote_paths(folder, temporary := Path(name)),
    ):
        # Only their headers say which hlist an out list goes with.
        needs_headers = product == "rockstar" and any(p.name.startswith("hlist") for p in paths)
        originals = {local_copy_path(path, temporary): path for path in paths}
        for local, path in originals.items():
            fetch_header = needs_headers and path.name.startswith(("out_", "halos_"))
            local.write_bytes(remote.read_range(path, 0, _HEADER_BYTES) if fetch_header else b"")
        local_sets = find_product_files(product, local_copy_path(folder, temporary), run.key)
    remote_sets: list[FileSet] = []
    for files in local_sets:
        urls = tuple(originals[path] for path in files.paths)
        remote_sets.append(
            RemoteFileSet(urls, files.number, files.stem, files.pieces, remote=remote)
        )
    return remote_sets


def _output_from_name(files: FileSet) -> int | None:
    """Return the release's snapshot number that the files' name implies, or None.

    Numbered names from before the release's renumbering, such as `snap_033`, imply none.
    """
    if files.has_release_name:
        return files.number
    match = _TIMED_NAME.fullmatch(files.paths[0].name)
    if not match:
        return None
    a = float(match["a"]) if match["a"] else 1 / (1 + float(match["z"]))
    return nearest_output(a) if a else None


def probe_remote(files: RemoteFileSet, product: str, *, trust_names: bool) -> TableHeader:
    """Return the header of a set of remote files, without downloading their data.

    With `trust_names`, not even the header is fetched if the files' name gives the output.
    SubLink's trees always get an empty header, as does any whole-run product with `trust_names`.
    """
    number = _output_from_name(files)
    if trust_names and number is not None and number < len(SCALE_FACTORS):
        return TableHeader(SCALE_FACTORS[number])
    if product.startswith("sublink") or (trust_names and product not in PER_OUTPUT_PRODUCTS):
        return TableHeader()
    if product in (SNAPSHOT, "subfind"):
        return _probe_hdf5(files, product)
    if product in ("pk", "sfr", "cmd"):  # their probes look only at names
        return READERS[product].probe(files)
    with (
        tempfile.TemporaryDirectory() as name,
        report_remote_paths(files.paths[0], temporary := Path(name)),
    ):
        for path in _first_of_each_kind(files.paths):
            header = files.remote.read_range(path, 0, _HEADER_BYTES)
            local_copy_path(path, temporary).write_bytes(header)
        local_paths = [local_copy_path(path, temporary) for path in files.paths]
        return READERS[product].probe(files.with_local_paths(local_paths))


def _first_of_each_kind(paths: tuple[Path, ...]) -> Iterator[Path]:
    """Return the first path for each prefix of a file name, such as `hlist`, `out` or `halos`."""
    return iter({path.name.partition("_")[0]: path for path in reversed(paths)}.values())


def _probe_hdf5(files: RemoteFileSet, product: str) -> TableHeader:
    """Return the header of a remote snapshot or Subfind catalog, read with range requests.

    Only the first file is read. Raises `SourceError` if its header is a link, or pieces of a
    snapshot are missing.
    """
    path = files.paths[0]
    with open_hdf5(path, RemoteFileReader(files.remote, path, files.versions[0])) as file:
        links = (file.get(name, getlink=True) for name in ("Header", "Parameters"))
        if not all(isinstance(link, h5py.HardLink | None) for link in links):
            raise SourceError(f"{path}: its header is a link, which is never followed.")
        if product == SNAPSHOT:
            piece = read_snapshot_header(path, file)
            header = piece.header
            if len(files.paths) > 1 or piece.rows != header.rows:
                files.check_pieces(piece.pieces)
            return TableHeader(header.frame.a, header.size, header.cosmology, totals=header.rows)
        return read_catalog_header(path, file)
