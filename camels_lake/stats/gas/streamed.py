"""The base of the statistics that add something up in one pass over all particles of a species."""

from abc import ABC, abstractmethod

from camels_lake.box import Box, FieldStream, stream_bytes


class StreamedStatistic(ABC):
    """The declarations `inputs` and `memory` of a statistic that sums over one `Box.stream`."""

    @abstractmethod
    def stream(self, box: Box) -> FieldStream:
        """Open the fields that are summed. Reads no particles."""

    @property
    def sum_count(self) -> int:
        """How many sums each thread keeps, if they are so many that their memory matters."""
        return 0

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return 0, since nothing is cached on the way."""
        self.stream(box)
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes of the blocks that are read at once, and of their sums."""
        return stream_bytes(box.row_counts(), self.sum_count)
