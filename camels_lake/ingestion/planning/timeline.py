"""Matching a run's products to its outputs by scale factor, however their files are numbered."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from camels_lake.errors import SourceError
from camels_lake.schema.outputs import log_distance, matching_output, nearest_output, number_outputs
from camels_lake.schema.products import PRODUCTS
from camels_lake.sources.files import FileSet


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

    is_release_volume: bool  # if so, its 91 outputs are known in advance
    outputs: dict[int, OutputTime] = field(default_factory=dict)

    def add(self, number: int, time: OutputTime) -> None:
        """Record an output's time, unless an earlier product has already given one."""
        self.outputs.setdefault(number, time)

    def output_number(
        self, a: float, product: str, file_number: int | None, origin: object
    ) -> int | None:
        """Return the number of the output at scale factor `a`, or else `file_number`.

        A result of None leaves the output to `number_by_order`. In the release's volumes, a time
        that is near none of the 91 outputs raises a `SourceError` that names `origin`.
        """
        if self.is_release_volume:
            if (number := nearest_output(a)) is None:
                raise SourceError(f"{origin} is at z = {1 / a - 1:.2f}, none of the 91 outputs.")
            return number
        scale_factors = {number: time.a for number, time in self.outputs.items()}
        matched = matching_output(a, scale_factors, PRODUCTS[product].tolerance)
        return file_number if matched is None else matched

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

        This happens outside the release's volumes, when a product that numbers the outputs is
        ingested after one that does not.
        """
        if self.is_release_volume:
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
        outputs: dict[int, float] = {}
        for a, number in self.number_by_order(numbered).items():
            self.check_time(number, a, product, files)
            if outputs.setdefault(number, a) != a:
                raise SourceError(
                    f"{files.paths[0]} has rows at a = {outputs[number]:.5f} and a = {a:.5f}, "
                    f"which cannot both be output {number}."
                )
        return outputs
