"""Finding and probing a run's units on a web server, with as few requests as will do.

The readers only know folders on disk, so they are shown empty stand-ins for what a page lists.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py

from camels_lake.errors import SourceError
from camels_lake.ingestion.readers import READERS
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.choices import select_snapshots
from camels_lake.schema.header import TableHeader
from camels_lake.schema.outputs import SCALE_FACTORS, nearest_output
from camels_lake.schema.products import PER_OUTPUT_PRODUCTS, PRODUCTS, SNAPSHOT
from camels_lake.schema.suites import is_release_volume
from camels_lake.sources.files import FileSet
from camels_lake.sources.formats.gadget_header import read_snapshot_header
from camels_lake.sources.formats.hdf5 import open_hdf5
from camels_lake.sources.products.cmd import find_maps
from camels_lake.sources.products.snapshot import find_snapshots
from camels_lake.sources.products.subfind import read_catalog_header
from camels_lake.sources.web.downloads import RemoteFileSet, local_copy_path, report_remote_paths
from camels_lake.sources.web.server import RemoteFileReader, RemoteSource

_LAST_OLD_NUMBER = 33
_TOP_BYTES = 128 << 10  # of a text file, which hold its header
_PIECES_FOLDER = re.compile(r"(snapdir|groups)_(\d+)")
_TIMED_NAME = re.compile(r"hlist_(?P<a>\d+\.\d+)\.list.*|Pk_\w+_z=(?P<z>\d+\.\d+)\.txt.*")


def remote_candidates(run: SourceRun, product: str, request: IngestRequest) -> list[FileSet]:
    """All of a product's units but those whose names show that they were not chosen."""
    assert request.remote is not None
    if product == "cmd":
        return [
            f
            for home in _product_folders(run, product)
            for f in find_maps(home, run.key, request.remote)
        ]
    chosen, taken = _selected_outputs(run, product, request), set[str]()
    found: list[FileSet] = []

    def is_settled() -> bool:
        sure = {f.number for f in found if (f.number or 0) > _LAST_OLD_NUMBER}
        return chosen is not None and chosen <= sure | set(map(_output_from_name, found))

    def is_likely(name: str) -> bool:
        numbered = _PIECES_FOLDER.fullmatch(name)
        return chosen is None or not numbered or int(numbered[2]) in chosen

    for folder in _product_folders(run, product):
        for allows in (is_likely, lambda name: True):
            if not is_settled():
                found += _find_in_folder(request.remote, folder, run, product, allows, taken)
    if chosen is None:
        return found
    return [files for files in found if _output_from_name(files) in (None, *chosen)]


def _selected_outputs(run: SourceRun, product: str, request: IngestRequest) -> set[int] | None:
    """The outputs that the request can mean, if that is known before any file is seen."""
    words = request.snapshot, request.z
    stepped = any(isinstance(word, slice) and word.step for word in words)
    if product not in PER_OUTPUT_PRODUCTS or not is_release_volume(run.volume) or stepped:
        return None
    return set(select_snapshots(*words, run.volume, dict(enumerate(SCALE_FACTORS))))


def _product_folders(run: SourceRun, product: str) -> list[Path]:
    """The product's own tree first, since the release corrected its catalogs there."""
    own, trees = PRODUCTS[product].folder, {each.folder for each in PRODUCTS.values()}
    foreign = trees - {own, *["Sims"] * (product == "subfind")}
    homes = (f for f in run.folders if own in f.parts or foreign.isdisjoint(f.parts))
    return sorted(homes, key=lambda folder: own not in folder.parts)


def _find_in_folder(
    remote: RemoteSource,
    folder: Path,
    run: SourceRun,
    product: str,
    allows: Callable[[str], bool],
    taken: set[str],
) -> list[FileSet]:
    """Among the folder's entries that are allowed and not yet `taken`, which they then are."""
    entries = {
        n: is_folder for n, is_folder in remote.list_folder(folder).items() if n not in taken
    }
    paths = []
    for name in filter(allows, entries):
        taken.add(name)
        if not entries[name]:
            paths.append(folder / name)
        elif re.fullmatch(PRODUCTS[product].marks, name):
            paths += [folder / name / inner for inner in remote.list_folder(folder / name)]
    if not paths:
        return []
    with tempfile.TemporaryDirectory() as name, report_remote_paths(folder, place := Path(name)):
        # Only their headers say which hlist an out list goes with.
        joining = product == "rockstar" and any(p.name.startswith("hlist") for p in paths)
        originals = {local_copy_path(path, place): path for path in paths}
        for local, path in originals.items():
            read = joining and path.name.startswith(("out_", "halos_"))
            local.write_bytes(remote.read_range(path, 0, _TOP_BYTES) if read else b"")
        here = local_copy_path(folder, place)
        held = READERS[product].find(here, run.key) if product in READERS else find_snapshots(here)
    return [
        RemoteFileSet(
            tuple(map(originals.__getitem__, f.paths)), f.number, f.stem, f.pieces, remote=remote
        )
        for f in held
    ]


def _output_from_name(files: FileSet) -> int | None:
    """In the release's volumes. Names from before its renumbering say nothing."""
    if files.has_release_name:
        return files.number
    named = _TIMED_NAME.fullmatch(files.paths[0].name)
    a = named and (float(named["a"]) if named["a"] else 1 / (1 + float(named["z"])))
    return nearest_output(a) if a else None


def probe_remote(files: RemoteFileSet, product: str, *, by_name: bool) -> TableHeader:
    """The header, fetched without the data. With `by_name`, not even that, if a name will do."""
    named = _output_from_name(files)
    if by_name and named is not None and named < len(SCALE_FACTORS):
        return TableHeader(SCALE_FACTORS[named])
    if product.startswith("sublink") or (by_name and product not in PER_OUTPUT_PRODUCTS):
        return TableHeader()
    if product in (SNAPSHOT, "subfind"):
        return _probe_hdf5(files, product)
    if product in ("pk", "sfr", "cmd"):  # whose probes open nothing
        return READERS[product].probe(files)
    with (
        tempfile.TemporaryDirectory() as name,
        report_remote_paths(files.paths[0], place := Path(name)),
    ):
        for path in _first_of_each_kind(files.paths):
            local_copy_path(path, place).write_bytes(files.remote.read_range(path, 0, _TOP_BYTES))
        return READERS[product].probe(
            files.with_local_paths([local_copy_path(p, place) for p in files.paths])
        )


def _first_of_each_kind(paths: tuple[Path, ...]) -> Iterator[Path]:
    return iter({path.name.partition("_")[0]: path for path in reversed(paths)}.values())


def _probe_hdf5(files: RemoteFileSet, product: str) -> TableHeader:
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
