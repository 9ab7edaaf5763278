"""Numbering the outputs of the user's own suites and volumes, around those that a lake stores."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from camels_lake.errors import DamagedLakeError, SourceError
from camels_lake.ingestion.planning.timeline import Timeline
from camels_lake.schema.outputs import log_distance
from camels_lake.schema.products import PER_OUTPUT_PRODUCTS, PRODUCTS
from camels_lake.sources.files import FileSet
from camels_lake.store.manifest import read_any_manifest
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import RunContents, data_folder_path

_ROUNDING = 2e-4  # the most by which two files of one product and output differ in ln a
_NUMBER_IN_NAME = re.compile(r"_(\d{1,4})(\.\d+)?\.hdf5$")


class FoundOutput(NamedTuple):
    """The files of one output, their scale factor, and their number if that is already certain."""

    files: FileSet
    a: float
    number: int | None


class StoredOutputs:
    """A run's outputs in a lake, as one product's new files have to be matched with them.

    The products that are scanned before this one are left to the run's `Timeline`.
    """

    def __init__(self, product: str, contents: RunContents | None, lake: Storage) -> None:
        """Collect each output's scale factor, and the tolerance within which files are of it."""
        self.product, self._contents, self._lake = product, contents, lake
        self.scale_factors: dict[int, float] = {}
        self._tolerances: dict[int, float] = {}
        own = PRODUCTS[product].tolerance
        for name in reversed(PER_OUTPUT_PRODUCTS[PER_OUTPUT_PRODUCTS.index(product) :]):
            tolerance = max(own, PRODUCTS[name].tolerance)
            for number, stored in (contents.stored_products(name) if contents else {}).items():
                self.scale_factors[number] = stored.a
                self._tolerances[number] = min(own, _ROUNDING) if name == product else tolerance

    def matches(self, a: float) -> list[tuple[float, int]]:
        """Return the distance in ln a and the number of each output that may be at this time."""
        distances = ((log_distance(a, time), number) for number, time in self.scale_factors.items())
        return [pair for pair in distances if pair[0] <= self._tolerances[pair[1]]]

    def is_new_version(self, found: FoundOutput) -> bool:
        """Return whether files replace the output of their own number.

        They do if it is at their time, or was made from a file of the same name.
        """
        contents, number = self._contents, found.files.number
        if contents is None or number is None:
            return False
        if (stored := contents.stored_products(self.product).get(number)) is None:
            return False
        if log_distance(found.a, stored.a) <= self._tolerances[number]:
            return True
        names = _source_names(contents, self.product, number, self._lake)
        return any(path.name in names for path in found.files.paths)


def _source_names(contents: RunContents, product: str, number: int, lake: Storage) -> list[str]:
    """Return the names of the files that a stored output was made from, or [] if it is damaged."""
    folder_id = contents.stored_products(product)[number].folder_id
    prefix = data_folder_path(contents.run, number, folder_id, product)
    try:
        return [file.name for file in read_any_manifest(lake, prefix, product).sources]
    except DamagedLakeError:
        return []


def check_numbers_fit_sublink(
    scanned: Mapping[str, Mapping[int, FileSet]], contents: RunContents | None, lake: Storage
) -> None:
    """Raise `SourceError` unless a run's snapshots or its catalogs have their files' numbers.

    SubLink's trees state no times, so other numbers would put their nodes at wrong redshifts.
    `scanned` has the source's snapshots and Subfind catalogs, by product and number.
    """
    renumbered = []
    for product, in_source in scanned.items():
        names = {number: [files.paths[0].name] for number, files in in_source.items()}
        if contents:
            for number in contents.stored_products(product).keys() - names.keys():
                names[number] = _source_names(contents, product, number, lake)[:1]
        moved = [
            f"{name} is output {number}"
            for number in sorted(names)
            for name in names[number]
            if (match := _NUMBER_IN_NAME.search(name)) and int(match[1]) != number
        ]
        if names and not moved:
            return
        renumbered += moved
    if renumbered:
        raise SourceError(
            f"SubLink's trees refer to outputs by their files' numbers, but {renumbered[0]} in "
            "this lake, which had other products first. Make a new lake, snapshots first."
        )


def number_own_outputs(
    found: Sequence[FoundOutput], stored: StoredOutputs, timeline: Timeline, *, is_named: bool
) -> list[int]:
    """Return the snapshot number of each of a product's outputs, in a user's own suite or volume.

    An output takes the number that the lake has for its time, or else the one in its files' names,
    or else one from its order in time. If that is taken by another time, it gets the next after all
    others. A clash with the `timeline` is instead left for `Timeline.check_time` to refuse, unless
    the file `is_named` by the user, and so has a number that is only a guess.
    """
    numbers = _join_stored_outputs(found, stored)
    taken = {*stored.scale_factors, *timeline.outputs, *numbers.values()}

    def can_keep(number: int) -> bool:
        """Return whether a number is free, or contradicts the timeline and is to be refused."""
        is_refused = number in timeline.outputs or (number < 0 and bool(timeline.outputs))
        return (number >= 0 and number not in taken) or (is_refused and not is_named)

    for index, (files, _, _) in enumerate(found):
        if index not in numbers and files.number is not None and can_keep(files.number):
            numbers[index] = files.number
    taken |= set(numbers.values())
    by_time = {found[index].a: number for index, number in numbers.items()}
    unnumbered = dict.fromkeys(sorted({output.a for output in found} - by_time.keys()))
    in_lake = {a: number for number, a in stored.scale_factors.items()}
    in_order = timeline.number_by_order(in_lake | by_time | unnumbered)
    for a in unnumbered:
        by_time[a] = in_order[a] if can_keep(in_order[a]) else max(taken, default=-1) + 1
        taken.add(by_time[a])
    return [numbers.get(index, by_time[output.a]) for index, output in enumerate(found)]


def _join_stored_outputs(found: Sequence[FoundOutput], stored: StoredOutputs) -> dict[int, int]:
    """Return the numbers, by index in `found`, that are certain or belong to stored outputs.

    Each stored output goes to the files that are nearest to it in time, and to their copies.
    """
    numbers = {}
    for index, output in enumerate(found):
        if output.number is not None:
            numbers[index] = output.number
        elif output.files.number is not None and stored.is_new_version(output):
            numbers[index] = output.files.number
    identities = [(output.a, output.files.number) for output in found]
    owners = {number: identities[index] for index, number in numbers.items()}
    matches = [
        (distance, number, index)
        for index, output in enumerate(found)
        if index not in numbers
        for distance, number in stored.matches(output.a)
    ]
    for _, number, index in sorted(matches):
        identity = identities[index]
        if index not in numbers and owners.setdefault(number, identity) == identity:
            numbers[index] = number
    return numbers
