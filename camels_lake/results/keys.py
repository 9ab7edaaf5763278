"""What names a result: its box, and the statistic, version, options and code that made it."""

from functools import cached_property

import msgspec

from camels_lake.store.log import RunKey
from camels_lake.store.records import fingerprint


class ResultKey(msgspec.Struct, frozen=True, dict=True):
    """Equal keys give equal results from equal data.

    Kept results are found by their keys for good, so how one is made must never change.
    """

    statistic: str  # the declared ID, or else the function's name
    version: str
    options: str  # a fingerprint
    code: str  # a fingerprint of a user's code and the data that it reaches; empty for a built-in

    @cached_property
    def digest(self) -> str:
        """The key as 32 hexadecimal digits."""
        return fingerprint([self.statistic, self.version, self.options, self.code])


def box_name(lake_id: str, run: RunKey, snapshot: int) -> str:
    """Return the 20 hexadecimal digits that stand for a box in the names of its results."""
    return fingerprint([lake_id, run, snapshot])[:20]
