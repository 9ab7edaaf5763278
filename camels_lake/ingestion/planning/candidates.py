"""Finding the files that look like one product of one run, judging by their names.

On a web server, no more folders are listed than the selected outputs need.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.outputs import ListedOutputs
from camels_lake.schema.products import CMD_PRODUCTS, PER_OUTPUT_PRODUCTS, PRODUCTS
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.readers import READERS

# Before the release was renumbered its outputs ran from 0 to 33, so such a number is ambiguous.
_LAST_OLD_NUMBER = 33
_PIECES_FOLDER = re.compile(r"(snapdir|groups)_(\d+)")


def find_candidates(
    run: SourceRun,
    product: str,
    request: IngestRequest,
    list_folder: Callable[[Path], SourceFolder],
) -> tuple[list[FileSet], list[SourceFolder]]:
    """Return the sets of files that look like a product of a run, and the folders searched.

    Those of the product's own tree come first. If the source is one of the run's files or
    subfolders, only the files there are returned.
    """
    searched: list[SourceFolder] = []
    if run.named_file:
        named_product, files = run.named_file
        candidates = [files] if named_product == product else []
    else:
        candidates, searched = _search_folders(run, product, request, list_folder)
    if request.length_unit:
        candidates = [replace(files, length_unit=request.length_unit) for files in candidates]
    return candidates, searched


def _search_folders(
    run: SourceRun,
    product: str,
    request: IngestRequest,
    list_folder: Callable[[Path], SourceFolder],
) -> tuple[list[FileSet], list[SourceFolder]]:
    """Search a run's folders for a product, and return the sets of files and the folders searched.

    Where names are trusted, the search stops once they account for every selected output, and
    files whose names show another output are left out.
    """
    selected = _outputs_to_look_for(run, product, request)
    candidates: list[FileSet] = []
    searched: list[SourceFolder] = []

    def has_all_selected() -> bool:
        """Return whether the candidates' names already account for every selected output."""
        unambiguous = {f.number for f in candidates if (f.number or 0) > _LAST_OLD_NUMBER}
        from_names = {output_from_name(files, run.outputs) for files in candidates}
        return selected is not None and selected <= unambiguous | from_names

    def is_likely(name: str) -> bool:
        """Return False for a folder such as `snapdir_044` whose number was not selected."""
        numbered = _PIECES_FOLDER.fullmatch(name)
        return selected is None or not numbered or int(numbered[2]) in selected

    for path in _product_folders(run, product, request):
        for keep in (is_likely, lambda name: not is_likely(name)):
            if not has_all_selected() and (folder := list_folder(path).only(keep)).entries:
                found = READERS[product].find(folder, run.key)
                in_source = path in request.source.parents
                candidates += _only_named(found, request.source) if in_source else found
                searched.append(folder)
    if selected is not None:
        candidates = [
            f for f in candidates if output_from_name(f, run.outputs) in (None, *selected)
        ]
    return candidates, searched


def _outputs_to_look_for(run: SourceRun, product: str, request: IngestRequest) -> set[int] | None:
    """Return the snapshot numbers that the request can mean, or None to look at every file.

    Every file is looked at on a disk, where that is cheap, and if the selection depends on them.
    So is every array of CMD, whose name alone does not tell its output.
    """
    if not request.filesystem.is_remote or request.selector.steps_through_outputs:
        return None
    listed = run.common_outputs
    if product not in PER_OUTPUT_PRODUCTS or product in CMD_PRODUCTS or not listed:
        return None
    return set(request.selector.match_outputs(listed, dict(enumerate(listed.scale_factors))))


def _product_folders(run: SourceRun, product: str, request: IngestRequest) -> list[Path]:
    """Return those of a run's folders that may contain a product, the product's own tree first.

    The trees of whole sets' files, whose folders are long, are searched only for their own product.
    On a web server, so is any tree in which the release has no copy of the product.
    """
    own, is_remote = PRODUCTS[product], request.filesystem.is_remote
    others = {other.tree for other in PRODUCTS.values() if other.per_set or is_remote}
    others -= {own.tree, *own.copies_in}
    folders = [f for f in run.folders if own.tree in f.parts or others.isdisjoint(f.parts)]
    return sorted(folders, key=lambda folder: own.tree not in folder.parts)


def _only_named(file_sets: list[FileSet], source: Path) -> list[FileSet]:
    """Return the sets, or their alternatives, of which `source` is a file or a file's folder."""

    def is_in_source(files: FileSet) -> bool:
        """Return whether `source` is one of these files, or the folder that contains one."""
        # A gzipped file stands for the plain copy that is read in its place.
        return any(source in (p, p.parent, p.with_name(f"{p.name}.gz")) for p in files.paths)

    matching = (filter(is_in_source, (files, *files.alternatives)) for files in file_sets)
    return [first for alternatives in matching if (first := next(alternatives, None))]


def output_from_name(files: FileSet, listed: ListedOutputs | None) -> int | None:
    """Return the release's snapshot number that the files' name implies, or None.

    Numbered names from before the release's renumbering, such as `snap_033`, imply none.
    """
    if files.has_release_name:
        return files.number
    return listed.number_at(files.named_a) if listed and files.named_a else None


def is_mere_copy(files: FileSet, product: str) -> bool:
    """Return whether files lie in a tree that has only copies of a product, not in its own."""
    parts, own = files.paths[0].parts, PRODUCTS[product]
    return own.tree not in parts and any(tree in parts for tree in own.copies_in)
