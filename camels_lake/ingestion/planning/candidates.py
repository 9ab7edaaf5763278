"""Finding the files that look like one product of one run, judging by their names.

On a web server, no more folders are listed than the selected outputs need.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.outputs import OLD_OUTPUTS, OLD_VOLUME, ListedOutputs
from camels_lake.schema.products import CMD_PRODUCTS, PER_OUTPUT_PRODUCTS, PRODUCTS
from camels_lake.schema.suites import default_volume
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.layout import tree_folder, tree_name
from camels_lake.sources.readers import READERS

# Before the release was renumbered its outputs ran from 0 to 33, so such a number is ambiguous.
_LAST_OLD_NUMBER = 33
PIECES_FOLDER = re.compile(r"(snapdir|groups)_(\d+)")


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
        candidates = _originals(candidates, run, product, request, list_folder) + candidates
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
        numbered = PIECES_FOLDER.fullmatch(name)
        return selected is None or not numbered or int(numbered[2]) in selected

    for path in _product_folders(run, product, request):
        for keep in (is_likely, lambda name: not is_likely(name)):
            if has_all_selected():
                break
            if (folder := run.in_source(list_folder(path)).only(keep)).entries:
                found = READERS[product].find(folder, run.key)
                in_source = path in request.source.parents
                candidates += _only_named(found, request.source) if in_source else found
                searched.append(folder)
    if selected is not None:
        candidates = [
            f for f in candidates if output_from_name(f, run.outputs) in (None, *selected)
        ]
    return candidates, searched


def _originals(
    candidates: list[FileSet],
    run: SourceRun,
    product: str,
    request: IngestRequest,
    list_folder: Callable[[Path], SourceFolder],
) -> list[FileSet]:
    """Return the files in a product's own tree, outside the source, of which it has only copies.

    A web server is not searched above the source.
    """
    own = PRODUCTS[product]
    copies = [files for files in candidates if is_mere_copy(files, product)]
    if not copies or request.filesystem.is_remote or own.tree in map(tree_name, run.folders):
        return []
    numbers = {likely_number(files, run.outputs) for files in copies}
    volumes = [run.volume, ""] if run.volume == default_volume(run.suite) else [run.volume]
    paths = dict.fromkeys(
        tree.parent / own.folder / suite / volume / set_name / run.name
        for folder in run.folders
        if (tree := tree_folder(folder))
        for suite in (run.suite, folder.relative_to(tree).parts[0])
        for volume in volumes
        for set_name in (run.set, "")
    )
    for path in paths:
        is_folder = False
        with suppress(SourceError):
            is_folder = request.filesystem.is_folder(path)
        if is_folder:
            found = READERS[product].find(list_folder(path), run.key)
            return [files for files in found if likely_number(files, run.outputs) in numbers]
    return []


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
    trees = {folder: tree for folder in run.folders if (tree := tree_name(folder)) not in others}
    return sorted(trees, key=lambda folder: trees[folder] != own.tree)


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


def likely_number(files: FileSet, listed: ListedOutputs | None) -> int | None:
    """Return the number in the files' name or, for an old name like `snap_033`, its present one."""
    may_be_old = listed and listed.volume == OLD_VOLUME and not files.has_release_name
    if may_be_old and files.number is not None and files.number <= _LAST_OLD_NUMBER:
        return OLD_OUTPUTS[files.number]
    return files.number


def is_mere_copy(files: FileSet, product: str) -> bool:
    """Return whether files lie in a tree that has only copies of a product, not in its own."""
    folder, own = files.paths[0].parent, PRODUCTS[product]
    if not own.copies_in:
        return False
    return tree_name(folder.parent if own.is_subfolder(folder.name) else folder) in own.copies_in
