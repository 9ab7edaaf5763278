"""Matching a run's products to its outputs by scale factor, however their files are numbered."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from camels_lake.errors import SourceError
from camels_lake.schema.choices import MAX_SCALE_FACTOR_ERROR
from camels_lake.schema.outputs import ListedOutputs, log_distance, matching_output, number_outputs
from camels_lake.schema.products import PRODUCTS
from camels_lake.sources.files import FileSet

# Where the listed times are rounded, a file whose time is this near in ln a to that of its own
# number keeps the number, even if a neighbour's is nearer.
_ROUNDED_TOLERANCE = 0.01


class OutputTime(NamedTuple):
    """The scale factor of one output, and which product and file it was taken from."""

    a: float
    product: str
    origin: str  # for messages
    # The number in the files' names, and whether the names are in the release's present style.
    file_number: tuple[int | None, bool] | None = None


@dataclass
class Timeline:
    """The outputs of one run by snapshot number, each dated by the first product that has it."""

    listed: ListedOutputs | None  # the outputs of its set, or None if it keeps its files' numbers
    outputs: dict[int, OutputTime] = field(default_factory=dict)

    def add(self, number: int, time: OutputTime) -> None:
        """Record an output's time, unless an earlier product has already given one."""
        self.outputs.setdefault(number, time)

    def output_number(
        self, a: float, product: str, file_number: int | None, origin: object
    ) -> int | None:
        """Return the number of the output at scale factor `a`, or else `file_number`.

        A result of None leaves the output to `number_by_order`. If the outputs are listed, a time
        that is near none of them raises a `SourceError` that names `origin`.
        """
        listed = self.listed
        if not listed or listed.rounded:
            matched = matching_output(a, self._scale_factors, PRODUCTS[product].tolerance)
            if matched is not None or not listed:
                return file_number if matched is None else matched
            if file_number and 0 < file_number < len(listed.scale_factors):
                own_time = listed.scale_factors[file_number]
                if log_distance(a, own_time) <= _ROUNDED_TOLERANCE:
                    return file_number
        if (number := listed.number_at(a)) is None:
            count = len(listed.scale_factors)
            raise SourceError(f"{origin} is at z = {1 / a - 1:.2f}, none of the {count} outputs.")
        return number

    @property
    def _scale_factors(self) -> dict[int, float]:
        """The scale factor of each output that is known so far, by its number."""
        return {number: time.a for number, time in self.outputs.items()}

    def actual_time(self, nominal_a: float) -> float:
        """Return the scale factor of the output that a file named by a round redshift shows.

        CMD calls z = 1.05 "1.0", for runs that have no output nearer to 1. That output is the
        nearest that the run's set has, unless the run has one at the very time. If outputs are not
        listed, it is the nearest known one within 5%, and without one `nominal_a` is returned.
        """
        known, listed = self._scale_factors, self.listed
        if not listed:
            number = matching_output(nominal_a, known, MAX_SCALE_FACTOR_ERROR)
        elif (number := listed.number_at(nominal_a)) not in known:
            number = listed.nearest(nominal_a)
        if number is None:
            return nominal_a
        a = known[number] if number in known or not listed else listed.scale_factors[number]
        # A name that is as exact as its decimals allow gives the same time in every lake.
        return nominal_a if log_distance(a, nominal_a) <= PRODUCTS["cmd"].tolerance else a

    def number_by_order(self, numbered: dict[float, int | None]) -> dict[float, int]:
        """Return a copy of {scale factor: snapshot number} with each None replaced by a number.

        The numbers follow from the order in time, counting this timeline's outputs too. They may be
        negative.
        """
        taken = set(numbered.values())
        others = {time.a: n for n, time in self.outputs.items() if n not in taken}
        return {a: n for a, n in number_outputs(others | numbered).items() if a in numbered}

    def check_time(self, number: int, a: float, product: str, files: FileSet) -> None:
        """Raise `SourceError` unless files at scale factor `a` can be output `number`.

        They must be at that output's time. If it is not known yet, a Subfind catalog must be at the
        time of the snapshot whose files have the same number. A negative `number` is always
        refused.
        """
        file_number = (files.number, files.has_release_name) if product == "subfind" else ()
        namesakes = (time for time in self.outputs.values() if time.file_number == file_number)
        time = self.outputs.get(number) or next(namesakes, None)
        if time and log_distance(a, time.a) > PRODUCTS[product].tolerance:
            raise SourceError(
                f"{files.paths[0]} is at a = {a:.5f}, but {time.origin} is at a = {time.a:.5f}, "
                "so they are not of the same output. Replace the one that is wrong."
            )
        if number < 0:
            raise SourceError(f"{files.paths[0]} is at a = {a:.5f}, before the run's output 0.")

    def check_stored_number(self, number: int, a: float, product: str, files: FileSet) -> None:
        """Raise `SourceError` if the lake stores files under another number than they now get.

        This happens where outputs are not listed, if an earlier version gave two products of one
        output different numbers.
        """
        if self.listed:
            return
        current = self.output_number(a, product, number, files)
        if current != number:
            assert current is not None
            raise SourceError(
                f"The lake took {files.paths[0]} for output {number} before it had "
                f"{self.outputs[current].origin}, which is at the same time and is output "
                f"{current}. Outputs cannot be renumbered: ingest them together into a new lake."
            )

    def number_scale_factors(
        self, scale_factors: Iterable[float], product: str, files: FileSet
    ) -> dict[int, float]:
        """Return {snapshot number: a} for the times at which a whole-run product has rows.

        Raises `SourceError` if a time contradicts this timeline, or two times get the same number.
        """
        numbered = {a: self.output_number(a, product, None, files.paths[0]) for a in scale_factors}
        if self.listed and self.listed.rounded and len(set(numbered.values())) < len(numbered):
            # Rounding has confused two neighbours, but the order of the times is certain.
            numbered = dict.fromkeys(numbered) | {max(numbered): numbered[max(numbered)]}
        outputs: dict[int, float] = {}
        for a, number in self.number_by_order(numbered).items():
            self.check_time(number, a, product, files)
            if outputs.setdefault(number, a) != a:
                raise SourceError(
                    f"{files.paths[0]} has rows at a = {outputs[number]:.5f} and a = {a:.5f}, "
                    f"which cannot both be output {number}."
                )
        return outputs
