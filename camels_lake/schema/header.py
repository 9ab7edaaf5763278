"""What a snapshot's header says, interpreted and as stored."""

from typing import Any

import msgspec
import numpy as np

from camels_lake.schema.fields import QUANTITIES, Frame


def particles_per_side(rows: tuple[int, ...]) -> int:
    """Of the initial lattice, from the rows of each type: dark matter if there is any."""
    return max(1, round((rows[1] or max(rows)) ** (1 / 3)))


class Header(msgspec.Struct, frozen=True):
    """What a snapshot says of its box and particles, in the file's own units."""

    frame: Frame
    box_size: float  # in the file's own length unit
    rows: tuple[int, ...]  # by particle type, over all pieces
    mass_table: tuple[float, ...]
    cosmology: dict[str, float]  # under the parameters' names

    @property
    def size(self) -> float:
        """The side of the box in comoving Mpc/h."""
        return self.box_size * QUANTITIES["length"].scale("comoving", self.frame)


class Attribute(msgspec.Struct, frozen=True, array_like=True):
    """An HDF5 attribute, exactly."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def from_value(cls, value: Any) -> "Attribute":
        array = np.asarray(value)
        if array.dtype.kind == "O":
            array = array.astype(str)
        return cls(array.dtype.str, array.shape, array.tobytes())

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()[()]

    @property
    def json(self) -> Any:
        """The value as numbers, text and lists. What JSON cannot hold is spelt out."""
        array = np.asarray(self.value)
        if array.dtype.kind == "S":
            array = np.strings.decode(array, "utf-8", "replace")
        elif array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            return array.astype(str).tolist() if array.dtype.kind != "V" else self.data.hex()
        return array.tolist()


Attributes = dict[str, Attribute]


class TableHeader(msgspec.Struct, frozen=True):
    """What the files of a product other than a snapshot say of themselves. Zero: nothing."""

    a: float = 0.0
    size: float = 0.0  # of the box, in comoving Mpc/h
    cosmology: dict[str, float] = {}  # under the parameters' names
    unit_ratios: tuple[float, float, float] = (1.0, 1.0, 1.0)  # as in a Frame
    totals: tuple[int, ...] = ()  # rows, where a header states them: two copies must agree
