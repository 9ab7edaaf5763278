"""Finding the outputs at which a source has one product of one run, with few requests."""

from dataclasses import dataclass, replace
from functools import partial

from camels_lake.ingestion.planning.candidates import (
    PIECES_FOLDER,
    find_candidates,
    likely_number,
    output_from_name,
)
from camels_lake.ingestion.planning.scan import scan_run
from camels_lake.ingestion.request import IngestRequest, SourceRun
from camels_lake.schema.outputs import OLD_VOLUME, ListedOutputs
from camels_lake.schema.products import CMD_PRODUCTS, PRODUCTS, WHOLE_RUN
from camels_lake.schema.selector import Selector
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.store.log import CommitLog

Outputs = dict[int, float]  # the scale factor of each output, which may be nominal, by its number


@dataclass(frozen=True)
class _ShallowFolder(SourceFolder):
    """A folder in which a subfolder such as `snapdir_090` is taken for its output, unlisted."""

    def subfolder(self, name: str) -> SourceFolder | None:
        """List a subfolder, unless it is one of an output's pieces."""
        return None if PIECES_FOLDER.fullmatch(name) else super().subfolder(name)


def presumed_outputs(product: str, listed: ListedOutputs) -> Outputs:
    """Return the outputs that a product has in the release, for a run whose set has `listed`."""
    if PRODUCTS[product].whole_run:
        return {WHOLE_RUN: 0.0}
    return {number: listed.scale_factors[number] for number in listed.numbers}


def list_outputs(run: SourceRun, product: str, request: IngestRequest, log: CommitLog) -> Outputs:
    """Return the outputs at which a run's folders have a product, damaged files included.

    Headers are read only if the files' names do not tell their outputs.
    """
    request = replace(request, products=(product,), selector=Selector())
    folder_type = SourceFolder if run.volume == OLD_VOLUME else _ShallowFolder
    list_folder = partial(folder_type.listed, request.filesystem)
    candidates, _ = find_candidates(run, product, request, list_folder)
    if not candidates:
        return {}
    if PRODUCTS[product].whole_run:
        return {WHOLE_RUN: 0.0}
    if (listed := run.outputs) and product not in CMD_PRODUCTS:
        numbers = _numbers_from_names(candidates, listed)
        if all(n is not None and n < len(listed.scale_factors) for n in numbers):
            return {n: listed.scale_factors[n] for n in sorted(set(numbers))}  # type: ignore[index, type-var, misc]
    contents = log.run_contents(run.key) if run.key in log.runs else None
    scan = scan_run(run, contents, request, log.storage)[0][product]
    damaged = {item.number: item.a for item in scan.unusable if item.a and item.number is not None}
    return damaged | {number: item.a for number, item in scan.usable.items()}


def _numbers_from_names(candidates: list[FileSet], listed: ListedOutputs) -> list[int | None]:
    """Return the output that each set of files is named after, or None if its name does not say.

    Names such as `snap_033` are in the old numbering only if none of them goes beyond that.
    """
    older = [files for files in candidates if files.pieces and not files.has_release_name]
    is_old = all(likely_number(files, listed) != files.number for files in older)

    def number_of(files: FileSet) -> int | None:
        """Return the output of one set of files."""
        if files not in older:
            return output_from_name(files, listed)
        return likely_number(files, listed) if is_old else files.number

    return list(map(number_of, candidates))
