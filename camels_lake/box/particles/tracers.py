"""TODO."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass
TRACERS_PER_JOIN = 1 << 24  # tracers; each such stretch takes one pass over the parents' IDs
