"""What a cluster's work has been asked for in a lake, against which its coverage is counted."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from camels_lake.schema.products import WHOLE_RUN, WHOLE_RUN_PRODUCTS


def output_bits(numbers: Iterable[int]) -> int:
    """Return snapshot numbers as the bits of an integer, with `WHOLE_RUN` as the lowest."""
    return sum({1 << (number - WHOLE_RUN) for number in numbers})


def output_numbers(bits: int) -> list[int]:
    """Return the snapshot numbers that `output_bits` has packed, in ascending order."""
    return [bit + WHOLE_RUN for bit in range(bits.bit_length()) if bits >> bit & 1]


@dataclass
class SuiteRequests:
    """The runs and outputs of one suite and volume of a lake that work has been asked for."""

    location: str
    suite: str
    volume: str
    may_be_new: bool = False  # whether it is no error if the lake does not exist
    sets: dict[str, str] = field(default_factory=dict)  # by run; "" where the set is not known
    outputs: dict[str, dict[str, int]] = field(default_factory=dict)  # bits, by product and run

    def add(self, run: str, set_name: str, products: Iterable[str], bits: int) -> None:
        """Note that a run is asked for, with these products at the outputs `bits`."""
        self.sets[run] = set_name or self.sets.get(run, "")
        for product in products:
            by_run = self.outputs.setdefault(product, {})
            own_bits = 1 if product in WHOLE_RUN_PRODUCTS else bits & ~1
            by_run[run] = by_run.get(run, 0) | own_bits

    def remove(self, run: str, bits: int) -> None:
        """Stop expecting any product of a run at the outputs `bits`."""
        for by_run in self.outputs.values():
            if run in by_run:
                by_run[run] &= ~bits

    def copy(self) -> "SuiteRequests":
        """Return a copy that another thread may read."""
        outputs = {product: dict(by_run) for product, by_run in self.outputs.items()}
        return replace(self, sets=dict(self.sets), outputs=outputs)
