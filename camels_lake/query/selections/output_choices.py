"""Successive choices of outputs, which are made again when fewer sets are selected.

`z=` picks among the outputs that all the selected sets have. So `sel(z=1).sel(set="SB28")` has to
revise its first step, to equal `sel(set="SB28").sel(z=1)`.
"""

import copy
from collections.abc import Mapping
from typing import NamedTuple

from camels_lake.errors import MissingDataError, listing, short_repr
from camels_lake.schema.outputs import ListedOutputs
from camels_lake.schema.selector import Selector


class OutputChoices(NamedTuple):
    """Choices by `snapshot` or `z`, each of which narrows the one before."""

    before: tuple[int, ...] | None  # the snapshots that the first chooses among; None for all
    selectors: tuple[Selector, ...] = ()
    # Whether the choices fail for the selected sets together. The error is put off, since they work
    # for one of those sets, which a later `sel` may select alone.
    fail: bool = False

    def then(self, selector: Selector) -> "OutputChoices":
        """Return these choices, followed by a selector's choice of outputs."""
        # A copy, since the user's list may change before the choice is made again.
        latest = Selector(snapshot=copy.copy(selector.snapshot), z=copy.copy(selector.z))
        return OutputChoices(self.before, (*self.selectors, latest))

    def snapshots(
        self, listed: ListedOutputs | None, stored: Mapping[int, float]
    ) -> tuple[int, ...]:
        """Return the snapshot numbers that the last choice gives.

        `listed` has the outputs of the selected sets, and `stored` the scale factor of each that
        the selected runs have in the lake. Raises `MissingDataError` if a choice gives none, or one
        that an earlier choice left out.
        """
        chosen = self.before
        for selector in self.selectors:
            among = {n: a for n, a in stored.items() if chosen is None or n in chosen}
            numbers = selector.match_outputs(listed, among)
            if not numbers or (chosen is not None and not set(numbers) <= set(chosen)):
                snapshot, z = selector.snapshot, selector.z
                asked = f"snapshot={short_repr(snapshot)}" if z is None else f"z={short_repr(z)}"
                available = listing(among if chosen is None else chosen, 16)
                raise MissingDataError(
                    f"{asked} is not among the selection's snapshots: {available}."
                )
            chosen = tuple(numbers)
        return chosen or ()


def describe_nearest_stored(number: int, listed: ListedOutputs, stored: Mapping[int, float]) -> str:
    """Return sentences that explain an output that `z=` picked, and name the lake's nearest."""
    nearest = min(stored, key=lambda other: abs(other - number))
    z, stored_z = (abs(1 / a - 1) for a in (listed.scale_factors[number], stored[nearest]))
    return (
        f"z= picks from the outputs of the selected sets, and snapshot {number} is at z = {z:.2f}. "
        f"The nearest in the lake is snapshot={nearest}, at z = {stored_z:.2f}."
    )
