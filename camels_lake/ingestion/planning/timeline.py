"""Joining the products of a run by scale factor, whatever their files are numbered."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from camels_lake.errors import SourceError
from camels_lake.schema.outputs import log_distance, matching_output, nearest_output, number_outputs
from camels_lake.schema.products import PRODUCTS
from camels_lake.sources.files import FileSet


class OutputTime(NamedTuple):
    a: float
    product: str
    origin: str  # for messages
    file_number: tuple[int | None, bool] | None = (
        None  # its files' number, and if they are new-style
    )


@dataclass
class Timeline:
    """The outputs of one run, each timed by the first product that has it."""

    is_release_volume: bool  # its volume is one of the release's, whose 91 outputs are known
    outputs: dict[int, OutputTime] = field(default_factory=dict)

    def add(self, number: int, time: OutputTime) -> None:
        self.outputs.setdefault(number, time)

    def output_number(
        self, a: float, product: str, named: int | None, origin: object
    ) -> int | None:
        """The output that a product at `a` belongs to. None leaves it to `count`."""
        if self.is_release_volume:
            if (number := nearest_output(a)) is None:
                raise SourceError(f"{origin} is at z = {1 / a - 1:.2f}, none of the 91 outputs.")
            return number
        times = {number: time.a for number, time in self.outputs.items()}
        matched = matching_output(a, times, PRODUCTS[product].tolerance)
        return named if matched is None else matched

    def number_by_order(self, numbered: dict[float, int | None]) -> dict[float, int]:
        """Number the rest by their order among those that have numbers."""
        taken = set(numbered.values())
        others = {time.a: n for n, time in self.outputs.items() if n not in taken}
        return {a: n for a, n in number_outputs(others | numbered).items() if a in numbered}

    def check_time(self, number: int, a: float, product: str, files: FileSet) -> None:
        """Refuse a product that is not at the time of the output whose number or name it has."""
        name = (files.number, files.has_release_name) if product == "subfind" else ()
        namesakes = (time for time in self.outputs.values() if time.file_number == name)
        time = self.outputs.get(number) or next(namesakes, None)
        if time and log_distance(a, time.a) > PRODUCTS[product].tolerance:
            raise SourceError(
                f"{files.paths[0]} is at a = {a:.5f}, but {time.origin} is at a = {time.a:.5f}, "
                "so they are not of the same output. Replace the one that is wrong."
            )
        if number < 0:
            raise SourceError(f"{files.paths[0]} is at a = {a:.5f}, before the run's output 0.")

    def check_stored_number(self, number: int, a: float, product: str, files: FileSet) -> None:
        """Refuse a unit of the lake whose time a product that came later numbers differently."""
        if (
            not self.is_release_volume
            and (own := self.output_number(a, product, number, files)) != number
        ):
            assert own is not None
            raise SourceError(
                f"The lake took {files.paths[0]} for output {number} before it had "
                f"{self.outputs[own].origin}, which is at the same time and is output {own}. "
                "Outputs cannot be renumbered: ingest them together into a new lake."
            )

    def number_scale_factors(
        self, scales: Iterable[float], product: str, files: FileSet
    ) -> dict[int, float]:
        """The outputs at which a product of the whole run has rows."""
        numbered = {a: self.output_number(a, product, None, files.paths[0]) for a in scales}
        outputs: dict[int, float] = {}
        for a, number in self.number_by_order(numbered).items():
            self.check_time(number, a, product, files)
            if outputs.setdefault(number, a) != a:
                raise SourceError(
                    f"{files.paths[0]} has rows at a = {outputs[number]:.5f} and a = {a:.5f}, "
                    f"which cannot both be output {number}."
                )
        return outputs
