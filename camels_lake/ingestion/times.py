"""Joining the products of a run by scale factor, whatever their files are numbered."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from camels_lake.errors import SourceError
from camels_lake.schema.outputs import count_outputs, distance, matching_output, nearest_output
from camels_lake.schema.products import PRODUCTS
from camels_lake.sources.files import Files


class Time(NamedTuple):
    a: float
    product: str
    origin: str  # for messages
    name: tuple[int | None, bool] | None = None  # its files' number, and if they are new-style


@dataclass
class Timeline:
    """The outputs of one run, each timed by the first product that has it."""

    released: bool  # its volume is one of the release's, whose 91 outputs are known
    outputs: dict[int, Time] = field(default_factory=dict)

    def add(self, number: int, time: Time) -> None:
        self.outputs.setdefault(number, time)

    def number(self, a: float, product: str, named: int | None, origin: object) -> int | None:
        """The output that a product at `a` belongs to. None leaves it to `count`."""
        if self.released:
            if (number := nearest_output(a)) is None:
                raise SourceError(f"{origin} is at z = {1 / a - 1:.2f}, none of the 91 outputs.")
            return number
        times = {number: time.a for number, time in self.outputs.items()}
        matched = matching_output(a, times, PRODUCTS[product].tolerance)
        return named if matched is None else matched

    def count(self, numbered: dict[float, int | None]) -> dict[float, int]:
        """Number the rest by their order among those that have numbers."""
        taken = set(numbered.values())
        others = {time.a: n for n, time in self.outputs.items() if n not in taken}
        return {a: n for a, n in count_outputs(others | numbered).items() if a in numbered}

    def check(self, number: int, a: float, product: str, files: Files) -> None:
        """Refuse a product that is not at the time of the output whose number or name it has."""
        name = (files.number, files.has_released_name) if product == "subfind" else ()
        namesakes = (time for time in self.outputs.values() if time.name == name)
        time = self.outputs.get(number) or next(namesakes, None)
        if time and distance(a, time.a) > PRODUCTS[product].tolerance:
            raise SourceError(
                f"{files.paths[0]} is at a = {a:.5f}, but {time.origin} is at a = {time.a:.5f}, "
                "so they are not of the same output. Replace the one that is wrong."
            )
        if number < 0:
            raise SourceError(f"{files.paths[0]} is at a = {a:.5f}, before the run's output 0.")

    def check_kept(self, number: int, a: float, product: str, files: Files) -> None:
        """Refuse a unit of the lake whose time a product that came later numbers differently."""
        if not self.released and (own := self.number(a, product, number, files)) != number:
            assert own is not None
            raise SourceError(
                f"The lake took {files.paths[0]} for output {number} before it had "
                f"{self.outputs[own].origin}, which is at the same time and is output {own}. "
                "Outputs cannot be renumbered: ingest them together into a new lake."
            )

    def place(self, scales: Iterable[float], product: str, files: Files) -> dict[int, float]:
        """The outputs at which a product of the whole run has rows."""
        numbered = {a: self.number(a, product, None, files.paths[0]) for a in scales}
        outputs: dict[int, float] = {}
        for a, number in self.count(numbered).items():
            self.check(number, a, product, files)
            if outputs.setdefault(number, a) != a:
                raise SourceError(
                    f"{files.paths[0]} has rows at a = {outputs[number]:.5f} and a = {a:.5f}, "
                    f"which cannot both be output {number}."
                )
        return outputs
