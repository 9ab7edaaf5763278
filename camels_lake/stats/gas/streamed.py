"""The base of the statistics that add something up in one pass over all particles of a species."""

from abc import ABC, abstractmethod

from camels_lake.box import Box, FieldStream, stream_bytes


class StreamedStatistic(ABC):
    """The base of statistics that sum over one `Box.stream`. It adds `inputs` and `memory`."""

    @abstractmethod
    def stream(self, box: Box) -> FieldStream:
        """Open the fields that are summed. Reads no particles."""

    @property
    def sum_count(self) -> int:
        """How many sums each thread keeps, for `memory`. By default 0, for too few to matter."""
        return 0

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        self.stream(box)
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes of the blocks that are read at once, and of their sums."""
        return stream_bytes(box.row_counts(), self.sum_count)
